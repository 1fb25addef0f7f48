"""What a driver sends to actors besides tensors: graphs, hooks, and the user's own objects."""

import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from ray import cloudpickle

from shoal.backends.host.batch import StageTask
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.hooks import Hooks, Prepared
from shoal.cluster.ray_runtime import object_store
from shoal.graph.errors import InputError
from shoal.graph.ir import Graph, Tensor
from shoal.graph.serialization import dumps, loads
from shoal.scheduler.planning.partition import subgraph

SMALL_CONSTANT = 4096  # bytes; an outline keeps these, since sizes and axes are among them
_registering = threading.Lock()


class SerializedGraph(NamedTuple):
    """In an outline, the large constants are left out, and read as zeros."""

    data: bytes
    omitted: frozenset[str] = frozenset()

    @classmethod
    def whole(cls, graph: Graph) -> "SerializedGraph":
        return cls(dumps(graph))

    @classmethod
    def outline(cls, graph: Graph) -> "SerializedGraph":
        large = {
            name: replace(tensor, value=None)
            for name, tensor in graph.tensors.items()
            if tensor.value is not None and tensor.value.nbytes > SMALL_CONSTANT
        }
        return cls(dumps(_with(graph, large, (*graph.inputs, *large.values()))), frozenset(large))

    def graph(self, nodes: Sequence[int] | None = None) -> Graph:
        graph = loads(self.data)
        if self.omitted:
            zeros = {
                t.name: replace(t, value=np.broadcast_to(np.zeros((), t.dtype), t.dims))
                for t in graph.inputs
                if t.name in self.omitted
            }
            graph = _with(graph, zeros, tuple(t for t in graph.inputs if t.name not in zeros))
        return graph if nodes is None else subgraph(graph, nodes)


def _with(graph: Graph, tensors: dict[str, Tensor], inputs: tuple[Tensor, ...]) -> Graph:
    nodes = (
        replace(n, inputs=tuple(tensors.get(t.name, t) for t in n.inputs)) for n in graph.nodes
    )
    return Graph(inputs, graph.outputs, tuple(nodes))


def pickled(value: object, what: str) -> bytes:
    if type(value) in (bytes, str):  # a file or a line, for which cloudpickle is slow to set up
        return pickle.dumps(value)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InputError(f"{what} cannot be pickled: {describe(error)}") from error


def put_hooks(hooks: Hooks) -> Any:
    """A reference to them. Boards lack the user's own modules, so those go by value."""
    with _registering:
        modules = {_own_module(hooks.preprocess), _own_module(hooks.postprocess)} - {None}
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return object_store.put(pickled(hooks, "the hooks"))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def with_loaded_hooks(task: StageTask, board: str) -> StageTask:
    """Replaces its references by hooks that take pickled items, and return pickled results."""
    if not (reference := task.preprocess or task.postprocess):
        return task
    before: Callable[..., Any]
    after: Callable[..., Any]
    try:
        hooks = _get_hooks(reference)
        before, after = partial(_before, hooks), partial(_after, hooks)
    except (Exception, SystemExit) as error:
        failure = Failure(
            FailureKind.HOOK, f"the hooks cannot be loaded on {board}: {describe(error)}"
        )
        before = after = lambda *_: failure
    return task._replace(
        preprocess=task.preprocess and before, postprocess=task.postprocess and after
    )


@lru_cache(maxsize=8)
def _get_hooks(reference: Any) -> Hooks:
    hooks: Hooks = pickle.loads(object_store.get(reference))
    return hooks


def _before(hooks: Hooks, data: bytes) -> Prepared | Failure:
    try:
        item = pickle.loads(data)
    except (Exception, SystemExit) as error:
        return Failure(FailureKind.INPUT, f"the item cannot be unpickled: {describe(error)}")
    return hooks.before(item)


def _after(hooks: Hooks, outputs: dict[str, Any], context: Any) -> bytes | Failure:
    result = hooks.after(outputs, context)
    try:
        return result if isinstance(result, Failure) else pickled(result, "the result")
    except InputError as error:
        return Failure(FailureKind.HOOK, str(error))


def _own_module(function: Callable[..., Any] | None) -> ModuleType | None:
    """The function's module, unless that is installed."""
    name = getattr(getattr(function, "func", function), "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or name.startswith("shoal."):
        return None
    is_installed = "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))
    return None if is_installed else sys.modules[name]
