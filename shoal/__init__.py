"""Runs .tflite and .onnx networks over a cluster of small boards.

docs/interface.md lists what is public.
"""

import importlib
from typing import TYPE_CHECKING

from shoal.graph.errors import (
    BackendError,
    ClusterError,
    DeadlineExceeded,
    InputError,
    ItemError,
    ModelError,
    PlacementError,
    ShoalError,
)

if TYPE_CHECKING:
    from shoal import backends as backends
    from shoal import bench as bench
    from shoal import jobs as jobs
    from shoal import onnx_backend as onnx_backend
    from shoal import ops as ops
    from shoal import testing as testing
    from shoal.api.buffers import Buffer as Buffer
    from shoal.api.compile import compile as compile
    from shoal.api.local import CompiledNetwork as CompiledNetwork
    from shoal.api.model_files import load as load
    from shoal.api.network import Stream as Stream
    from shoal.api.predictor import Predictor as Predictor
    from shoal.api.remote import PreparedNetwork as PreparedNetwork
    from shoal.api.runtime import Runtime as Runtime
    from shoal.backends.host.device import Artifact as Artifact
    from shoal.backends.host.hooks import Prepared as Prepared
    from shoal.backends.identity import BackendId as BackendId
    from shoal.backends.identity import DeviceSpec as DeviceSpec
    from shoal.bench import benchmark as benchmark
    from shoal.delegate import Delegate as Delegate
    from shoal.graph.model import Model as Model
    from shoal.jobs import run_job as run_job

    __version__: str

# Each is imported when it is first used, so that `import shoal` does not even load NumPy.
_MODULE_OF = {
    "Artifact": "shoal.backends.host.device",
    "BackendId": "shoal.backends.identity",
    "Buffer": "shoal.api.buffers",
    "CompiledNetwork": "shoal.api.local",
    "Delegate": "shoal.delegate",
    "DeviceSpec": "shoal.backends.identity",
    "Model": "shoal.graph.model",
    "Predictor": "shoal.api.predictor",
    "Prepared": "shoal.backends.host.hooks",
    "PreparedNetwork": "shoal.api.remote",
    "Runtime": "shoal.api.runtime",
    "Stream": "shoal.api.network",
    "benchmark": "shoal.bench",
    "compile": "shoal.api.compile",
    "load": "shoal.api.model_files",
    "run_job": "shoal.jobs",
}
_SUBMODULES = ("backends", "bench", "jobs", "onnx_backend", "ops", "testing")

__all__ = [
    "BackendError",
    "ClusterError",
    "DeadlineExceeded",
    "InputError",
    "ItemError",
    "ModelError",
    "PlacementError",
    "ShoalError",
    *_MODULE_OF,
]


def _import_on_use(name: str) -> object:
    if name in _MODULE_OF:
        return getattr(importlib.import_module(_MODULE_OF[name]), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"shoal.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("shoal")
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker that saw it would accept any misspelt name
    __getattr__ = _import_on_use
