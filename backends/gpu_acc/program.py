"""A subgraph that is compiled for a GPU."""

import logging
from collections import deque
from collections.abc import Sequence

import pyopencl as cl

from shoal.backends.backend import DeviceLost
from shoal.backends.gpu_acc.gpu import Gpu, duration
from shoal.backends.gpu_acc.kernels.kernel import ceil_div, program_source
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.program_cache import ProgramCache
from shoal.backends.gpu_acc.storage import ConstantTensor, Memory
from shoal.backends.gpu_acc.tuner import Tuner
from shoal.backends.gpu_acc.workspace import CompiledPlan, Workspace
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph

log = logging.getLogger(__name__)

WORKSPACE_BYTES = 1 << 30
MEMORY_DIVISOR = 16  # a workspace takes at most 1/16 of the device's memory; two callers need four

_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


class GpuProgram:
    """Any number of threads may call it at once."""

    def __init__(self, graph: Graph, gpu: Gpu, tuner: Tuner, cache: ProgramCache) -> None:
        plan = GpuPlan(graph, gpu.target)
        launches = {size: tuner.launches(plan.kernels, size) for size in gpu.target.batch_sizes}
        source = program_source(
            [x for scheduled in launches.values() for x in scheduled], gpu.target
        )
        used = dict.fromkeys(memory for kernel in plan.kernels for memory in kernel.memories)
        constants: dict[Memory, cl.Buffer] = {
            memory: gpu.upload(memory.value)
            for memory in used
            if isinstance(memory, ConstantTensor)
        }
        self._gpu = gpu
        self._compiled = CompiledPlan(plan, cache.program(source), constants, launches)
        self._max_batch = plan.max_batch(
            min(gpu.device.global_mem_size // MEMORY_DIVISOR, WORKSPACE_BYTES)
        )
        self._idle = deque([self.workspace(1)])

    def __call__(self, *arrays: Array) -> list[Array]:
        return self.batch([arrays])[0]

    def batch(self, items: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """If the device runs out of memory, this and later batches are split."""
        while True:
            size = min(self._max_batch, len(items))
            try:
                return self._run(items, size) if items else []
            except cl.Error as error:
                code, message = error.code, str(error)  # the traceback holds device memory
            self._idle.clear()
            if not self._gpu.responds():
                raise DeviceLost(f"{self._gpu.name} no longer responds: {message}")
            if size == 1 or code not in _OUT_OF_MEMORY:
                raise BackendError(f"{self._gpu.name} failed: {message}")
            self._max_batch = size // 2
            log.warning(
                "%s is out of memory: batches shrink to %d", self._gpu.name, self._max_batch
            )

    def profile(self, *arrays: Array) -> list[tuple[tuple[str, ...], float]]:
        """The nodes of each launch, and its seconds on the device, for one item."""
        workspace = Workspace(self._gpu, self._compiled, 1, timed=True)
        workspace.start([arrays])
        workspace.collect()
        kernels = self._compiled.plan.kernels
        return [
            (kernel.nodes, duration(e)) for kernel, e in zip(kernels, workspace.events, strict=True)
        ]

    def workspace(self, capacity: int) -> Workspace:
        return Workspace(self._gpu, self._compiled, capacity)

    def close(self) -> None:
        self._idle.clear()
        del self._compiled

    def _run(self, items: Sequence[Sequence[Array]], max_batch: int) -> list[list[Array]]:
        """In equal parts, two in flight. A workspace is discarded after an error."""
        size = ceil_div(len(items), ceil_div(len(items), max_batch))
        results: list[list[Array]] = []
        busy: deque[Workspace] = deque()
        for first in range(0, len(items), size):
            if len(busy) == 2:
                results += busy[0].collect()
                busy.rotate()
            else:
                busy.append(self._take(size))
            busy[-1].start(items[first : first + size])
        for workspace in busy:
            results += workspace.collect()
        self._idle += busy
        return results

    def _take(self, size: int) -> Workspace:
        try:
            while (workspace := self._idle.pop()).capacity < size:
                del workspace  # frees its memory before a larger one is allocated
        except IndexError:
            return self.workspace(max(min(1 << (size - 1).bit_length(), self._max_batch), size))
        return workspace
