"""The built-in backends, each imported only when it is wanted, and how any backend is started."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

from shoal.backends.backend import Backend
from shoal.backends.host.failures import describe
from shoal.graph.errors import BackendError


class BackendInfo(NamedTuple):
    """What is known of a backend that comes with Shoal before its class is imported."""

    path: str
    device_type: str = "cpu"
    last_resort: bool = False


BUILT_IN = {
    "CpuAcc": BackendInfo("shoal.backends.cpu_acc:CpuAcc"),
    "GpuAcc": BackendInfo("shoal.backends.gpu_acc:GpuAcc", "gpu"),
    "CpuRef": BackendInfo("shoal.backends.cpu_ref:CpuRef", last_resort=True),
}
# Other runtimes behind the plug-in interface. They run only when they are named.
PEERS = {
    "LiteRt": BackendInfo("shoal.backends.peers.litert:LiteRt"),
    "OnnxRuntime": BackendInfo("shoal.backends.peers.onnx_runtime:OnnxRuntime"),
}
SHIPPED = BUILT_IN | PEERS

Options = Mapping[str, Any]


def shipped_class(backend: str) -> type[Backend]:
    try:
        found: type[Backend] = pkgutil.resolve_name(SHIPPED[backend].path)
    except Exception as error:
        raise BackendError(f"{backend} cannot be loaded: {describe(error)}") from error
    return found


def start(kind: type[Backend], options: Options, **offered: object) -> Backend:
    """An instance, with the user's options, and those of `offered` that its constructor names.

    Shoal offers `threads`, and `named`: whether the user asked for this backend by name.
    """
    taken = inspect.signature(kind).parameters
    extras = {key: value for key, value in offered.items() if key in taken and value is not None}
    try:
        return kind(**{**extras, **options})
    except BackendError:
        raise
    except Exception as error:
        raise BackendError(f"{kind.id} failed to start: {describe(error)}") from error
