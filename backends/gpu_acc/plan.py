"""A graph as kernels in running order, and the memory that they need."""

from collections import defaultdict
from collections.abc import Sequence

from shoal.backends.compiler.arena import Lifetime, plan_arena
from shoal.backends.compiler.fusion import fuse
from shoal.backends.gpu_acc.kernels import table
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.storage import FAULT, Slot, Storage
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.errors import BackendError
from shoal.graph.ir import Graph


class GpuPlan:
    def __init__(self, graph: Graph, target: GpuTarget) -> None:
        for node in graph.nodes:
            if reason := table.refusal(node):
                raise BackendError(f"GpuAcc cannot take {node.name!r}: {reason}")
        groups = fuse(graph, table.joins)
        storage = Storage(graph, groups, target.fp16)
        self.graph = graph
        self.kernels = [k for group in groups for k in table.generate(group, storage, target)]
        self.inputs = [storage[tensor] for tensor in graph.inputs]
        self.outputs = [storage[tensor] for tensor in graph.outputs]
        self.checks_indices = any(FAULT in kernel.memories for kernel in self.kernels)
        # What the host writes or reads has a buffer of its own. The rest share theirs.
        self.ports = list(
            dict.fromkeys(m for m in self.inputs + self.outputs if isinstance(m, Slot))
        )
        self.shares = _shares(self.kernels, [FAULT, *self.ports])

    def most_items(self, nbytes: int) -> int:
        """The largest batch that indices can address, and that takes no more memory than this."""
        buffers = [*self.shares, *([port] for port in self.ports)]
        item_bytes = sum(max(slot.nbytes for slot in slots) for slots in buffers)
        largest = max((slot.size for slots in buffers for slot in slots), default=0)
        return max(min(nbytes // max(item_bytes, 1), table.MOST_ELEMENTS // max(largest, 1)), 1)


def _shares(kernels: Sequence[ClKernel], excluded: Sequence[Slot]) -> list[list[Slot]]:
    """The intermediate tensors, in sets that can take turns in one buffer.

    Whole buffers, and not parts of one: NVIDIA's driver can crash as it releases sub-buffers.
    """
    lifetimes: dict[Slot, Lifetime] = {}
    for step, kernel in enumerate(kernels):
        for memory in kernel.memories:
            if isinstance(memory, Slot) and memory not in excluded:
                first = lifetimes[memory].first if memory in lifetimes else step
                lifetimes[memory] = Lifetime(memory.nbytes, first, step)
    # Aligned to the largest, two tensors in the arena either start together or do not meet.
    offsets, _ = plan_arena(lifetimes, max((slot.nbytes for slot in lifetimes), default=1))
    shares = defaultdict(list)
    for slot, offset in offsets.items():
        shares[offset].append(slot)
    return list(shares.values())
