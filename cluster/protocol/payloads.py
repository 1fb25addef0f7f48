"""What a driver sends to actors besides tensors: graphs, hooks, and the user's own objects."""

import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ray import cloudpickle

from shoal.backends.host.failures import describe
from shoal.backends.host.hooks import Hooks
from shoal.cluster.ray_runtime import object_store, relay_client
from shoal.graph.errors import InputError

_registering = threading.Lock()


class SerializedGraph(NamedTuple):
    """Its large constants travel apart."""

    data: bytes
    digests: tuple[str, ...]  # of their blobs


class Claim(NamedTuple):
    """What one stage needs, in bytes."""

    weights: int
    working: int
    blobs: Mapping[str, int]  # the large ones among its weights, by digest
    is_allocated: bool = False  # its weights are out of the available memory already


def pickled(value: object, what: str) -> bytes:
    if type(value) in (bytes, str):  # a file or a line, for which cloudpickle is slow to set up
        return pickle.dumps(value)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise InputError(f"{what} cannot be pickled: {describe(error)}") from error


class ShippedHooks(NamedTuple):
    key: str  # by which an actor keeps them loaded, until their `map` ends
    reference: Any
    timeout: float


def put_hooks(hooks: Hooks) -> Any:
    """A reference to them. Boards lack the user's own modules, so those go by value."""
    with _registering:
        modules = {*_own_modules(hooks.preprocess), *_own_modules(hooks.postprocess)}
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return object_store.put(pickled(hooks, "the hooks"))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _own_modules(function: Callable[..., Any] | None) -> list[ModuleType]:
    """Its module, unless that is installed, and for other machines the modules beside it."""
    name = getattr(getattr(function, "func", function), "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or name.startswith("shoal."):
        return []
    if "-packages/" in file or file.startswith(sysconfig.get_path("stdlib")):
        return []
    names, folder = {name}, Path(file).parent
    for other, module in sys.modules.copy().items() if relay_client.current else ():
        beside = str(folder / f"{other}.py"), str(folder / other / "__init__.py")
        if other != "shoal" and getattr(module, "__dict__", {}).get("__file__") in beside:
            names.add(other)
    return [sys.modules[name] for name in names if sys.modules[name].__name__ == name]
