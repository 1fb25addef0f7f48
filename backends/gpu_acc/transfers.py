"""The buffers through which a batch's inputs and outputs pass between the host and the device."""

from collections.abc import Sequence

import pyopencl as cl

from shoal.backends.gpu_acc.gather import gather
from shoal.backends.gpu_acc.gpu import Gpu
from shoal.backends.gpu_acc.storage import BatchTensor
from shoal.graph.ir import Array


class MappedBuffer:
    """A tensor that the host writes or reads in place, on unified memory."""

    def __init__(self, gpu: Gpu, queue: cl.CommandQueue, slot: BatchTensor, capacity: int) -> None:
        self.buffer = gpu.allocate(capacity * slot.nbytes, for_host=True)
        self.events: list[cl.Event] = []
        self._queue, self._slot = queue, slot

    def write(self, arrays: Sequence[Array]) -> None:
        flags = cl.map_flags.WRITE_INVALIDATE_REGION
        rows = _map(self._queue, self.buffer, self._slot, len(arrays), flags)
        for row, array in zip(rows, arrays, strict=True):
            row.reshape(array.shape)[...] = array
        self.events = [_unmap(self._queue, rows)]

    def request(self, count: int) -> None:
        """Nothing is copied."""

    def read(self, count: int) -> list[Array]:
        rows = _map(self._queue, self.buffer, self._slot, count, cl.map_flags.READ)
        copies = [row.copy() for row in rows]
        _unmap(self._queue, rows)
        return copies


class StagedBuffer:
    """A tensor that is staged in pinned host memory, so that the copy is asynchronous."""

    def __init__(self, gpu: Gpu, queue: cl.CommandQueue, slot: BatchTensor, capacity: int) -> None:
        self.buffer = gpu.allocate(capacity * slot.nbytes)
        self.events: list[cl.Event] = []  # pyopencl waits for a copy whose event is dropped
        pinned = gpu.allocate(capacity * slot.nbytes, for_host=True)
        self._rows = _map(queue, pinned, slot, capacity, cl.map_flags.WRITE)  # never unmapped
        self._queue = queue

    def write(self, arrays: Sequence[Array]) -> None:
        rows = self._rows[: len(arrays)]
        gather(rows, arrays)
        self.events = [cl.enqueue_copy(self._queue, self.buffer, rows, is_blocking=False)]

    def request(self, count: int) -> None:
        rows = self._rows[:count]
        self.events.append(cl.enqueue_copy(self._queue, rows, self.buffer, is_blocking=False))

    def read(self, count: int) -> list[Array]:
        self.events.clear()
        return list(self._rows[:count].copy())  # each copy would wait for the GIL


def _map(
    queue: cl.CommandQueue, buffer: cl.Buffer, slot: BatchTensor, count: int, flags: cl.map_flags
) -> Array:
    rows: Array = cl.enqueue_map_buffer(queue, buffer, flags, 0, (count, slot.size), slot.dtype)[0]
    return rows


def _unmap(queue: cl.CommandQueue, rows: Array) -> cl.Event:
    assert isinstance(rows.base, cl.MemoryMap)
    return rows.base.release(queue)
