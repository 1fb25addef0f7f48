"""A graph as kernels in running order, and the memory that they need."""

from collections import defaultdict
from collections.abc import Sequence

from shoal.backends.compiler.arena import Lifetime, plan_arena
from shoal.backends.compiler.fusion import fuse
from shoal.backends.gpu_acc.kernels import table
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.rewrites import prepare
from shoal.backends.gpu_acc.storage import INDEX_ERROR, BatchTensor, Memory, Storage
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.errors import BackendError
from shoal.graph.ir import Graph


class GpuPlan:
    def __init__(self, graph: Graph, target: GpuTarget) -> None:
        for node in graph.nodes:
            if reason := table.refusal(node):
                raise BackendError(f"GpuAcc cannot take {node.name!r}: {reason}")
        graph = prepare(graph, target)
        groups = fuse(graph, table.can_fuse)
        storage = Storage(graph, groups, target.fp16)
        self.graph = graph
        self.inputs = [storage[tensor] for tensor in graph.inputs]
        self.outputs = [storage[tensor] for tensor in graph.outputs]
        kernels = [k for group in groups for k in table.generate(group, storage, target)]
        self.kernels = _needed(kernels, self.outputs)
        self.checks_indices = any(INDEX_ERROR in kernel.memories for kernel in self.kernels)
        # What the host writes or reads has a buffer of its own. The rest share theirs.
        self.io = list(
            dict.fromkeys(m for m in self.inputs + self.outputs if isinstance(m, BatchTensor))
        )
        self.buffer_groups = _buffer_groups(self.kernels, [INDEX_ERROR, *self.io])

    def max_batch(self, nbytes: int) -> int:
        """The largest batch that indices can address, and that takes no more memory than this."""
        buffers = [*self.buffer_groups, *([transfer] for transfer in self.io)]
        item_bytes = sum(max(slot.nbytes for slot in slots) for slots in buffers)
        largest = max((slot.size for slots in buffers for slot in slots), default=0)
        return max(min(nbytes // max(item_bytes, 1), table.MAX_ELEMENTS // max(largest, 1)), 1)


def _needed(kernels: Sequence[ClKernel], outputs: Sequence[Memory]) -> list[ClKernel]:
    """Without the moves whose readers took the elements from their source."""
    read, needed = set(outputs), []
    for kernel in reversed(kernels):
        if kernel.output in read:
            read.update(kernel.memories)
            needed.append(kernel)
    return needed[::-1]


def _buffer_groups(
    kernels: Sequence[ClKernel], excluded: Sequence[BatchTensor]
) -> list[list[BatchTensor]]:
    """The intermediate tensors, in sets with disjoint lifetimes. Each set shares one buffer.

    Whole buffers, and not parts of one: NVIDIA's driver can crash as it releases sub-buffers.
    """
    lifetimes: dict[BatchTensor, Lifetime] = {}
    for step, kernel in enumerate(kernels):
        for memory in kernel.memories:
            if isinstance(memory, BatchTensor) and memory not in excluded:
                first = lifetimes[memory].first if memory in lifetimes else step
                lifetimes[memory] = Lifetime(memory.nbytes, first, step)
    # Aligned to the largest, two tensors in the arena have the same offset or do not overlap.
    offsets, _ = plan_arena(lifetimes, max((slot.nbytes for slot in lifetimes), default=1))
    groups = defaultdict(list)
    for slot, offset in offsets.items():
        groups[offset].append(slot)
    return list(groups.values())
