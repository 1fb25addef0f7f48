"""The device memory and the queue for one batch at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from shoal.backends.gpu_acc.gpu import Gpu, bind_kernel
from shoal.backends.gpu_acc.kernels.kernel import Launch
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.storage import INDEX_ERROR, BatchTensor, ConstantTensor, Memory
from shoal.graph.errors import InputError
from shoal.graph.ir import Array

_OVERWRITE = cl.map_flags.WRITE_INVALIDATE_REGION


class CompiledPlan(NamedTuple):
    """What all workspaces of a subgraph share."""

    plan: GpuPlan
    program: cl.Program
    constants: Mapping[Memory, cl.Buffer]
    launches: Mapping[int, Sequence[Launch]]  # by the batch size that they are scheduled for


class _MappedBuffer:
    """A tensor that the host writes or reads in place, on unified memory."""

    def __init__(self, gpu: Gpu, queue: cl.CommandQueue, slot: BatchTensor, capacity: int) -> None:
        self.buffer = gpu.allocate(capacity * slot.nbytes, for_host=True)
        self._queue, self._slot = queue, slot

    def write(self, arrays: Sequence[Array]) -> None:
        rows = _mapped(self._queue, self.buffer, self._slot, len(arrays), _OVERWRITE)
        _fill(rows, arrays)
        _unmap(self._queue, rows)

    def request(self, count: int) -> None:
        """Nothing is copied."""

    def read(self, count: int) -> list[Array]:
        rows = _mapped(self._queue, self.buffer, self._slot, count, cl.map_flags.READ)
        copies = [row.copy() for row in rows]
        _unmap(self._queue, rows)
        return copies


class _StagedBuffer:
    """A tensor that is staged in pinned host memory, so that the copy is asynchronous."""

    def __init__(self, gpu: Gpu, queue: cl.CommandQueue, slot: BatchTensor, capacity: int) -> None:
        self.buffer = gpu.allocate(capacity * slot.nbytes)
        pinned = gpu.allocate(capacity * slot.nbytes, for_host=True)
        self._rows = _mapped(queue, pinned, slot, capacity, cl.map_flags.WRITE)  # never unmapped
        self._queue = queue
        self._copies: list[cl.Event] = []  # pyopencl waits for a copy whose event is dropped

    def write(self, arrays: Sequence[Array]) -> None:
        rows = self._rows[: len(arrays)]
        _fill(rows, arrays)
        self._copies = [cl.enqueue_copy(self._queue, self.buffer, rows, is_blocking=False)]

    def request(self, count: int) -> None:
        rows = self._rows[:count]
        self._copies.append(cl.enqueue_copy(self._queue, rows, self.buffer, is_blocking=False))

    def read(self, count: int) -> list[Array]:
        self._copies.clear()
        return [row.copy() for row in self._rows[:count]]


class Workspace:
    """Runs up to `capacity` items. While one workspace computes, another can transfer."""

    def __init__(
        self, gpu: Gpu, compiled: CompiledPlan, capacity: int, timed: bool = False
    ) -> None:
        self.capacity = capacity
        self.queue = gpu.queue(timed)
        self._compiled, plan = compiled, compiled.plan
        transfer = _MappedBuffer if gpu.is_unified else _StagedBuffer
        self._io: dict[Memory, _MappedBuffer | _StagedBuffer] = {
            slot: transfer(gpu, self.queue, slot, capacity) for slot in plan.io if slot.size
        }
        self._results = [slot for slot in self._io if slot in plan.outputs]
        self._buffers: dict[Memory, cl.Buffer] = {
            **compiled.constants,
            **{slot: transfer.buffer for slot, transfer in self._io.items()},
            INDEX_ERROR: gpu.upload(np.zeros(1, INDEX_ERROR.dtype)),
        }
        for slots in plan.buffer_groups:
            shared = gpu.allocate(capacity * max(slot.nbytes for slot in slots))
            self._buffers |= dict.fromkeys(slots, shared)
        self._functions: dict[int, list[cl.Kernel]] = {}
        self._calls: list[tuple[cl.Kernel, tuple[int], tuple[int]]] = []
        self._count = 0

    def start(self, items: Sequence[Sequence[Array]]) -> None:
        """Queues a batch, and does not wait for it."""
        for memory, arrays in zip(
            self._compiled.plan.inputs, zip(*items, strict=True), strict=True
        ):
            if memory in self._io:
                self._io[memory].write(arrays)
        self.compute(len(items))
        for slot in self._results:
            self._io[slot].request(len(items))
        self.queue.flush()

    def compute(self, count: int) -> list[cl.Event]:
        """Queues one launch for each layer, on inputs that are on the device."""
        if count != self._count:
            self._calls, self._count = self._calls_for(count), count
        queue, enqueue = self.queue, cl.enqueue_nd_range_kernel
        return [enqueue(queue, function, total, group) for function, total, group in self._calls]

    def collect(self) -> list[list[Array]]:
        """Waits for the batch, and returns each item's outputs."""
        plan, count = self._compiled.plan, self._count
        self.queue.finish()
        if plan.checks_indices:
            fault = np.zeros(1, INDEX_ERROR.dtype)
            cl.enqueue_copy(self.queue, fault, self._buffers[INDEX_ERROR])
            if fault.any():
                raise InputError("an index of a gather is out of range")
        results: list[list[Array]] = [[] for _ in range(count)]
        for tensor, memory in zip(plan.graph.outputs, plan.outputs, strict=True):
            if memory in self._io:
                arrays = self._io[memory].read(count)
            else:
                value = (
                    memory.value
                    if isinstance(memory, ConstantTensor)
                    else np.empty(0, memory.dtype)
                )
                arrays = [value.copy() for _ in range(count)]
            for outputs, array in zip(results, arrays, strict=True):
                outputs.append(array.reshape(tensor.dims))
        return results

    def _calls_for(self, count: int) -> list[tuple[cl.Kernel, tuple[int], tuple[int]]]:
        nearest = min(self._compiled.launches, key=lambda size: max(size / count, count / size))
        launches = self._compiled.launches[nearest]
        if nearest not in self._functions:
            self._functions[nearest] = [
                bind_kernel(
                    self._compiled.program, x.name, [self._buffers[m] for m in x.kernel.memories]
                )
                for x in launches
            ]
        calls = []
        for function, launch in zip(self._functions[nearest], launches, strict=True):
            function.set_arg(0, np.uint32(count))
            group = launch.schedule.group
            calls.append((function, (launch.schedule.groups(count) * group,), (group,)))
        return calls


def _mapped(
    queue: cl.CommandQueue, buffer: cl.Buffer, slot: BatchTensor, count: int, flags: cl.map_flags
) -> Array:
    rows: Array = cl.enqueue_map_buffer(queue, buffer, flags, 0, (count, slot.size), slot.dtype)[0]
    return rows


def _unmap(queue: cl.CommandQueue, rows: Array) -> None:
    assert isinstance(rows.base, cl.MemoryMap)
    rows.base.release(queue)


def _fill(rows: Array, arrays: Sequence[Array]) -> None:
    for row, array in zip(rows, arrays, strict=True):
        row.reshape(array.shape)[...] = array
