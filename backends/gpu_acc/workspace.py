"""The device memory and the queue for one batch at a time."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from shoal.backends.gpu_acc.gpu import Gpu, bind_kernel, enqueue, wait
from shoal.backends.gpu_acc.kernels.kernel import Launch
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.storage import INDEX_ERROR, ConstantTensor, Memory
from shoal.backends.gpu_acc.transfers import MappedBuffer, StagedBuffer
from shoal.graph.errors import InputError
from shoal.graph.ir import Array


class CompiledPlan(NamedTuple):
    """What all workspaces of a subgraph share."""

    plan: GpuPlan
    program: cl.Program
    constants: Mapping[Memory, cl.Buffer]
    launches: Mapping[int, Sequence[Launch]]  # by the batch size that they are scheduled for


class _Call(NamedTuple):
    function: cl.Kernel
    group: int
    ranges: Sequence[tuple[int, int]]


class Workspace:
    """Runs up to `capacity` items. While one workspace computes, another can transfer."""

    def __init__(
        self, gpu: Gpu, compiled: CompiledPlan, capacity: int, timed: bool = False
    ) -> None:
        self.capacity, self._target = capacity, gpu.target
        self.queue = gpu.queue(timed)
        self._compiled, plan = compiled, compiled.plan
        transfer = MappedBuffer if gpu.is_unified else StagedBuffer
        self._io: dict[Memory, MappedBuffer | StagedBuffer] = {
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
        self._calls: list[_Call] = []
        self._count = 0
        self.events: list[list[cl.Event]] = []  # of each kernel, in the last batch

    def start(self, items: Sequence[Sequence[Array]]) -> None:
        """Queues a batch, and does not wait for it."""
        columns = zip(*items, strict=True)
        for memory, arrays in zip(self._compiled.plan.inputs, columns, strict=True):
            if memory in self._io:
                self._io[memory].write(arrays)
        self.compute(len(items))
        for slot in self._results:
            self._io[slot].request(len(items))
        self.queue.flush()

    def compute(self, count: int) -> None:
        """Queues the kernels, on inputs that are on the device."""
        if count != self._count:
            self._calls, self._count = self._calls_for(count), count
        self.events = [enqueue(self.queue, *call) for call in self._calls]

    def collect(self) -> list[list[Array]]:
        """Waits for the batch, and returns each item's outputs."""
        plan, count = self._compiled.plan, self._count
        transfers = (transfer.events for transfer in self._io.values())
        wait(self.queue, list(chain(*self.events, *transfers)))
        if plan.checks_indices:
            flag = np.zeros(1, INDEX_ERROR.dtype)
            cl.enqueue_copy(self.queue, flag, self._buffers[INDEX_ERROR])
            if flag.any():
                raise InputError("an index of a gather is out of range")
        results: list[list[Array]] = [[] for _ in range(count)]
        for tensor, memory in zip(plan.graph.outputs, plan.outputs, strict=True):
            for outputs, array in zip(results, self._read(memory), strict=True):
                outputs.append(array.reshape(tensor.dims))
        return results

    def _read(self, memory: Memory) -> list[Array]:
        if memory in self._io:
            return self._io[memory].read(self._count)
        value = memory.value if isinstance(memory, ConstantTensor) else np.empty(0, memory.dtype)
        return [value.copy() for _ in range(self._count)]

    def _calls_for(self, count: int) -> list[_Call]:
        program, schedules = self._compiled.program, self._compiled.launches
        nearest = min(schedules, key=lambda size: max(size / count, count / size))
        if nearest not in self._functions:
            self._functions[nearest] = [
                bind_kernel(program, x.name, [self._buffers[m] for m in x.kernel.memories])
                for x in schedules[nearest]
            ]
        calls = []
        for function, launch in zip(self._functions[nearest], schedules[nearest], strict=True):
            function.set_arg(0, np.uint32(count))
            calls.append(_Call(function, launch.schedule.group, launch.ranges(count, self._target)))
        return calls
