"""A backend in use: Shoal's side of the contract, which checks all that a backend returns."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeGuard

import numpy as np

from shoal.backends.backend import Backend, DeviceLost, ModelFile, Program, Unsupported
from shoal.backends.files import scratch_folder
from shoal.backends.host.compile_policy import CompileOnDemand
from shoal.backends.host.failures import Failure, FailureKind, describe
from shoal.backends.host.phased import Phased
from shoal.backends.host.registry import BUILT_IN, shipped_class, start
from shoal.backends.host.specialization import Specialized, close_program, needs_binding, run_batch
from shoal.backends.host.symbolic import Symbolic
from shoal.backends.identity import BackendId
from shoal.backends.lru import LruCache
from shoal.graph.decomposition import decompose, parts
from shoal.graph.errors import BackendError, InputError, ModelError
from shoal.graph.ir import Array, Graph, Known, Node, Tensor
from shoal.graph.ops import Product, ShapeOf
from shoal.graph.ops.composite import Composite
from shoal.graph.shapes.binding import binding_key
from shoal.graph.shapes.phases import fits_a_phase, has_data_dependent_shape
from shoal.graph.shapes.sizes import is_shape_arithmetic

REFUSED_SHAPES = 4096  # that are remembered
DEPENDS_ON_DATA = "its shapes depend on the data"
SOME_PARTS = "it takes only some of its parts"

Refusals = Sequence[str | None]
"""For each node of a graph, why a backend does not take it, or None if it does."""

Watch = Callable[[str], AbstractContextManager[object]]
"""Surrounds each call into a backend ("supports", "compile" or "run"), so that a hang is seen."""


class Artifact(NamedTuple):
    """A backend's own precompiled file for a model."""

    name: str
    data: bytes
    tolerance: float | None = None  # in place of the backend's own

    @classmethod
    def read(cls, path: str | os.PathLike[str], tolerance: float | None = None) -> "Artifact":
        try:
            return cls(Path(path).name, Path(path).read_bytes(), tolerance)
        except OSError as error:
            raise ModelError(f"cannot read the artifact {path}: {error.strerror}") from error


class Device:
    """Turns whatever a backend raises or returns into an answer, a result or a `ShoalError`."""

    def __init__(self, backend: Backend, watch: Watch = nullcontext) -> None:
        self.backend = backend
        self.id = BackendId(backend.id)
        self.watch = watch
        self.is_built_in = type(backend).__module__.startswith("shoal.") and self.id in BUILT_IN
        self.takes_models = _overrides(backend, "compile_model")
        self.reads_files = _overrides(backend, "compile_part")
        self.takes_parts = (
            _overrides(backend, "compile") or self.reads_files or not self.takes_models
        )
        # Apart, so that compiling one network does not hold up another's inference.
        self.run_lock, self._compile_lock = _lock(backend.concurrency), _lock(backend.concurrency)

    def refusals(self, graph: Graph) -> Refusals:
        if not self.takes_parts:
            return [None] * len(graph.nodes)
        with self._compile_lock, self.watch("supports"):
            reasons = [self._refusal_of_parts(node) for node in graph.nodes]
        # As after a detector's NMS, where there is less to compute than to compile.
        dependent = set(filter(has_data_dependent_shape, graph.nodes))
        if self.backend.dynamic_shapes or any(isinstance(n.op, Product) for n in dependent):
            return reasons
        pairs = zip(graph.nodes, reasons, strict=True)
        return [DEPENDS_ON_DATA if node in dependent else reason for node, reason in pairs]

    def accepted(self, graph: Graph) -> Graph:
        """The graph, with the fused nodes that the backend refuses in parts."""
        fused = [node for node in graph.nodes if isinstance(node.op, Composite)]
        if not fused or self.reads_files:
            return graph
        with self._compile_lock, self.watch("supports"):
            refused = list(filter(self._refusal, fused))
        return decompose(graph, refused)

    def compile(self, graph: Graph, model: ModelFile | None = None) -> "Executable":
        """`model` is for a device that `reads_files`, which deals with dynamic shapes itself."""
        graph = self.accepted(graph)
        if model:
            program = self._compiled(lambda: self.backend.compile_part(graph, model))
        elif self.backend.dynamic_shapes or not needs_binding(graph):
            program = self._compiled(lambda: self.backend.compile(graph))
        elif self._takes_symbols and any(map(has_data_dependent_shape, graph.nodes)):
            program = Phased(graph, self._for_symbols)
        elif self._takes_symbols:
            program = self._for_symbols(graph)
        elif self.is_built_in:
            program = CompileOnDemand(
                graph, self._compile_bound, partial(_on_cpu, graph, self.watch), self.id
            )
        else:
            program = Specialized(graph, self._compile_bound)
        return Executable(self, graph, program)

    def compile_model(self, model: ModelFile, artifact: Artifact | None) -> "Executable":
        if model.variables and not self.backend.takes_variables:
            raise BackendError(f"{self.id} cannot carry the model's state from call to call")
        with ExitStack() as files:
            if artifact:
                path = files.enter_context(scratch_folder()) / artifact.name
                path.write_bytes(artifact.data)
                model = replace(model, artifact=path)
            program = self._compiled(lambda: self.backend.compile_model(model))
            executable = Executable(self, Graph(model.inputs, model.outputs, ()), program)
            executable.resources.push(files.pop_all())
            if artifact and artifact.tolerance is not None:
                executable.tolerance = artifact.tolerance
            return executable

    def _refusal_of_parts(self, node: Node) -> str | None:
        """A fused node is taken if all of its parts are."""
        reason = self._refusal(node)
        if not reason or self.reads_files or not (pieces := parts(node)):
            return reason
        taken = [piece for piece in pieces if not self._refusal(piece)]
        if len(taken) == len(pieces):
            return None
        computes = any(not (p.op.moves_data or is_shape_arithmetic(p)) for p in taken)
        return SOME_PARTS if computes and not self.is_built_in else reason

    def _refusal(self, node: Node) -> str | None:
        if not self.backend.dynamic_shapes:
            if is_shape_arithmetic(node):
                return None
            if has_data_dependent_shape(node):
                if not (self._takes_symbols and fits_a_phase(node)):
                    return DEPENDS_ON_DATA
                if isinstance(node.op, ShapeOf):
                    return None
        try:
            answer = self.backend.supports(node)
        except (Exception, SystemExit) as error:
            return f"supports() raised {describe(error)}"
        if isinstance(answer, Unsupported):
            return answer.reason
        return None if answer else "not supported"

    @property
    def _takes_symbols(self) -> bool:
        return self.is_built_in and getattr(self.backend, "takes_symbols", False)

    def _for_symbols(self, graph: Graph) -> Program:
        return Symbolic(graph, self._compile_bound, self._has_kernel)

    def _has_kernel(self, node: Node) -> bool:
        return bool(self.backend.supports(node))

    def _compile_bound(self, graph: Graph) -> Program:
        for node in graph.nodes:
            if reason := self._refusal(node):
                raise _CompileError(f"{self.id} cannot take {node.name!r} at this shape: {reason}")
        return self._compiled(lambda: self.backend.compile(graph))

    def _compiled(self, compile_it: Callable[[], Program]) -> Program:
        try:
            with self._compile_lock, self.watch("compile"):
                program = compile_it()
        except (Exception, SystemExit) as error:
            raise _CompileError(f"{self.id} failed to compile: {describe(error)}") from error
        if not callable(program):
            raise _CompileError(f"{self.id} compiled to {type(program).__name__}, not a callable")
        return program


class Executable:
    """A subgraph that is compiled on a device."""

    def __init__(self, device: Device, graph: Graph, program: Program) -> None:
        self.device = device
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.program = program
        self.takes_batches = hasattr(program, "batch")
        self.reference: Executable | None = None  # the same on a built-in backend, to check it
        self.tolerance = device.backend.tolerance
        self.resources = ExitStack()
        self._graph = graph
        self._refused = LruCache[Failure](REFUSED_SHAPES)

    def run(self, items: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array] | Failure]:
        """Each item's outputs, or why it has none. The caller holds the device's run lock."""
        if not self._refused:
            return self._run(items)
        refusals = [self._refused.find(binding_key(self._graph, arrays)) for arrays in items]
        others = [arrays for arrays, refusal in zip(items, refusals, strict=True) if not refusal]
        results = iter(self._run(others))
        return [refusal or next(results) for refusal in refusals]

    def close(self) -> None:
        with self.resources, self.device.run_lock:
            close_program(self.program)

    def _run(self, items: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array] | Failure]:
        try:
            return self._attempt(items)
        except DeviceLost:
            raise
        except (Exception, SystemExit) as error:
            if len(items) == 1 and isinstance(error, InputError | _CompileError):
                return [self._failure(error, items[0])]
        results = [self._alone(arrays) for arrays in items]
        # An item is not the cause if one of zeros, of the same shapes, fails too.
        kind = FailureKind.SHAPE if needs_binding(self._graph) else FailureKind.BACKEND
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for at, arrays in enumerate(items):
            groups[tuple(array.shape for array in arrays)].append(at)
        for group in groups.values():
            faults = [r for at in group if _is_item_fault(r := results[at])]
            if len(faults) == len(group) and _is_item_fault(
                self._alone([np.zeros_like(array) for array in items[group[0]]])
            ):
                for at, fault in zip(group, faults, strict=True):
                    results[at] = replace(fault, kind=kind)
        return results

    def _alone(self, arrays: Sequence[Array]) -> Sequence[Array] | Failure:
        try:
            return self._attempt([arrays])[0]
        except DeviceLost:
            raise
        except (Exception, SystemExit) as error:
            return self._failure(error, arrays)

    def _failure(self, error: BaseException, arrays: Sequence[Array]) -> Failure:
        if isinstance(error, InputError):
            return Failure(FailureKind.INPUT, describe(error))
        if isinstance(error, _CompileError):  # it is remembered, since compiling is slow
            key = binding_key(self._graph, arrays)
            return self._refused.get(key, lambda: Failure(FailureKind.SHAPE, str(error)))
        return Failure(FailureKind.ITEM, f"{self.device.id} failed: {describe(error)}")

    def _attempt(self, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
        if self.takes_batches and len(items) > 1:
            with self.device.watch("run"):
                results = run_batch(self.program, items)
            if len(results) != len(items):
                raise BackendError(f"it gave {len(results)} results for {len(items)} items")
            return results if self.device.is_built_in else list(map(self._checked, results))
        results = []
        for arrays in items:
            with self.device.watch("run"):
                outputs = self.program(*arrays)
            results.append(outputs if self.device.is_built_in else self._checked(outputs))
        return results

    def _checked(self, outputs: Sequence[Array]) -> list[Array]:
        """Copies, since a plug-in may hand back its input, or a buffer that it will use again."""
        if not isinstance(outputs, Sequence) or len(outputs) != len(self.outputs):
            raise BackendError(f"it must return a sequence of {len(self.outputs)} arrays")
        arrays = [np.array(output, order="C") for output in outputs]
        for tensor, array in zip(self.outputs, arrays, strict=True):
            if array.dtype != tensor.dtype or not fits(array.shape, tensor):
                raise BackendError(
                    f"it returned {array.dtype}{list(array.shape)} for {tensor.name!r}, "
                    f"which is {tensor.dtype}{list(tensor.shape)}"
                )
        return arrays


class _CompileError(BackendError):
    """Tells a failure to compile for a new shape from a failure to run."""


def _on_cpu(graph: Graph, watch: Watch) -> Program:
    """On one core of this board, for the shapes that another device has not compiled."""
    with suppress(BackendError):
        device = Device(start(shipped_class("CpuAcc"), {"threads": 1}), watch)
        if not any(device.refusals(graph)):
            return device.compile(graph).program
    return shipped_class("CpuRef")().compile(graph)


def _is_item_fault(result: object) -> TypeGuard[Failure]:
    return isinstance(result, Failure) and result.kind is FailureKind.ITEM


def fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    if tensor.known is Known.NO_RANK:
        return True
    return len(shape) == tensor.rank and all(
        wanted in (None, size) for wanted, size in zip(tensor.shape, shape, strict=True)
    )


def shaped(array: Array, tensor: Tensor) -> Array:
    """The array as that input, with a leading 1 added if it was left out."""
    if fits(array.shape, tensor):
        return array
    if fits((1, *array.shape), tensor):
        return array[None]
    raise InputError(
        f"input {tensor.name!r} must have shape {list(tensor.shape)}, not {list(array.shape)}"
    )


def _lock(concurrency: int) -> AbstractContextManager[object]:
    """A plain lock is by far the quicker."""
    return threading.Semaphore(concurrency) if concurrency > 1 else threading.Lock()


def _overrides(backend: Backend, method: str) -> bool:
    return getattr(type(backend), method) is not getattr(Backend, method)
