"""The backend, and its options."""

import os
import threading
from pathlib import Path
from typing import get_args

from shoal.backends.backend import Backend, Program, Unavailable, Unsupported
from shoal.backends.gpu_acc.discovery import find_devices
from shoal.backends.gpu_acc.target import Tiling
from shoal.graph.errors import BackendError
from shoal.graph.ir import Graph, Node

File = str | os.PathLike[str] | None


class GpuAcc(Backend):
    """One OpenCL device. docs/gpu.md explains the options.

    pyopencl and the kernel generators are imported only once there is a device.
    """

    id = "GpuAcc"
    device_type = "gpu"
    host_driven = True
    concurrency = 2  # one batch is transferred while another is computed

    def __init__(
        self,
        named: bool = False,
        device: int = 0,
        *,
        fp16: bool = False,
        tiling: Tiling | None = None,
        tuning: str = "none",
        tuning_file: File = None,
        cache_file: File = None,
    ) -> None:
        devices = find_devices(named)
        if device not in range(len(devices)):
            raise Unavailable(f"there is no device {device!r}: the last is {len(devices) - 1}")

        from shoal.backends.gpu_acc.gpu import Gpu
        from shoal.backends.gpu_acc.program_cache import ProgramCache
        from shoal.backends.gpu_acc.tuner import LEVELS, Tuner

        _check_choice("tuning", tuning, tuple(LEVELS))
        _check_choice("tiling", tiling, (*get_args(Tiling), None))
        _check_choice("fp16", fp16, (False, True))
        self.fp16, self.device_count = fp16, len(devices)
        self.gpu = Gpu(devices[device], tiling, fp16)
        self.memory = self.gpu.device.global_mem_size
        self._tuner = Tuner(self.gpu, tuning, _path(tuning_file))
        self._cache = ProgramCache(self.gpu, _path(cache_file))
        self._compiling = threading.Lock()  # two at once would each save their own files

    def supports(self, node: Node) -> bool | Unsupported:
        from shoal.backends.gpu_acc.kernels.table import refusal

        reason = refusal(node)
        return Unsupported(reason) if reason else True

    def compile(self, graph: Graph) -> Program:
        from shoal.backends.gpu_acc.program import GpuProgram

        with self._compiling:
            return GpuProgram(graph, self.gpu, self._tuner, self._cache)

    def describe(self) -> str:
        gpu = self.gpu
        features = {
            gpu.target.tiling: True,
            "dot products": gpu.target.dot != "none",
            "matrix instructions": gpu.target.mma,
            "fp16": self.fp16,
        }
        used = ", ".join(name for name, is_used in features.items() if is_used)
        return f"{gpu.name}, OpenCL driver {gpu.device.driver_version}, {used}"


def _check_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise BackendError(f"GpuAcc's {option} is one of {list(choices)}, not {value!r}")


def _path(file: File) -> Path | None:
    return Path(file).expanduser() if file else None
