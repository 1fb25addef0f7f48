"""A compiled subgraph as plain data, which is what the disk cache keeps."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgpack
import numpy as np

from shoal.backends.compiler.arena import Lifetime, plan_arena
from shoal.backends.cpu_acc.codegen.compiler import function_key
from shoal.backends.cpu_acc.codegen.kernel import Step
from shoal.backends.cpu_acc.codegen.row_access import RowAccess
from shoal.backends.cpu_acc.codegen.views import ALIGNMENT, Allocation, aligned
from shoal.backends.cpu_acc.lowering.lower import Lowered
from shoal.backends.cpu_acc.scheduling.layer_fusion import Chain, find_chains
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array
from shoal.graph.serialization import fingerprint
from shoal.graph.weights import LARGE

Address = tuple[str, int, int]  # a place, which of its kind, and a byte offset into that


class KernelCall(NamedTuple):
    nodes: Sequence[str]
    function: str
    arguments: Sequence[Address]
    rows: int
    cycles: float
    grain: int
    parts: int
    reads: RowAccess | None  # of the intermediates to its neighbours in a chain
    writes: RowAccess | None


class Schedule(NamedTuple):
    """Functions and constants are keys in the code cache."""

    chains: Sequence[tuple[Sequence[KernelCall], int, int]]  # each with its strip and its room
    constants: Sequence[str]
    arena_bytes: int
    scratch_bytes: int
    input_bytes: Sequence[int]
    outputs: Sequence[tuple[Sequence[int], str]]  # shapes and types
    flushes: bool
    may_overflow: bool

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self))

    @staticmethod
    def unpack(packed: bytes) -> "Schedule":
        chains, *rest = msgpack.unpackb(packed)
        for calls, *_ in chains:
            calls[:] = (KernelCall(*c[:-2], *(s and RowAccess(*s) for s in c[-2:])) for c in calls)
        return Schedule(chains, *rest)


def make_schedule(lowered: Lowered, inputs: int, target: Target) -> tuple[Schedule, list[Array]]:
    """Also the constants, in the order of the schedule's keys."""
    steps, arguments, flushes, may_overflow = lowered
    chains = find_chains(steps, target.core.cache_bytes)
    offsets, arena_bytes = plan_arena(_lifetimes(steps, chains), ALIGNMENT)
    constants, addresses = _place_constants(steps)
    addresses |= {buffer: ("argument", at, 0) for at, buffer in enumerate(arguments)}
    addresses |= {buffer: ("arena", 0, offset) for buffer, offset in offsets.items()}

    def call(at: int, chain: Chain) -> KernelCall:
        step = steps[at]
        reads = step.reads if at > chain.steps[0] else None
        writes = step.writes if at < chain.steps[-1] else None
        intermediates = {
            f[0]: (place, 0, 0) for f, place in ((reads, "read"), (writes, "written")) if f
        }
        bases = [
            intermediates.get(view.buffer) or addresses[view.buffer] for view in step.arguments
        ]
        located = [
            (place, number, offset + view.byte_offset)
            for (place, number, offset), view in zip(bases, step.arguments, strict=True)
        ]
        accesses = reads and reads[1], writes and writes[1]
        return KernelCall(
            step.nodes, function_key(step.source, target), located, *step.extent, *accesses
        )

    result = Schedule(
        [([call(at, chain) for at in chain.steps], chain.strip, chain.room) for chain in chains],
        [fingerprint(constant) for constant in constants],
        arena_bytes,
        max((step.scratch_bytes for step in steps), default=0),
        [buffer.array.nbytes for buffer in arguments[:inputs]],
        [(buffer.array.shape, buffer.array.dtype.name) for buffer in arguments[inputs:]],
        flushes,
        may_overflow,
    )
    return result, constants


def _buffers(steps: Iterable[Step], place: str) -> list[Allocation]:
    buffers = (view.buffer for step in steps for view in step.arguments)
    return [buffer for buffer in dict.fromkeys(buffers) if buffer.place == place]


def _place_constants(steps: Sequence[Step]) -> tuple[list[Array], dict[Allocation, Address]]:
    small, large, addresses = bytearray(), list[Array](), dict[Allocation, Address]()
    for buffer in _buffers(steps, "constant"):
        if buffer.array.nbytes >= LARGE:  # stored apart, for other shapes to share
            large.append(buffer.array)
            addresses[buffer] = "constant", len(large), 0
        else:
            addresses[buffer] = "constant", 0, len(small)
            small += buffer.array.tobytes().ljust(aligned(buffer.array.nbytes), b"\0")
    # An empty file cannot be mapped.
    return [np.frombuffer(small or bytes(1), np.uint8), *large], addresses


def _lifetimes(steps: Sequence[Step], chains: Sequence[Chain]) -> dict[Allocation, Lifetime]:
    """Counted in chains, as the steps of one all run at once."""
    lifetimes: dict[Allocation, Lifetime] = {}
    for at, chain in enumerate(chains):
        members = [steps[number] for number in chain.steps]
        intermediates = {step.reads[0] for step in members[1:] if step.reads}
        for buffer in (
            buffer for buffer in _buffers(members, "arena") if buffer not in intermediates
        ):
            first = lifetimes[buffer].first if buffer in lifetimes else at
            lifetimes[buffer] = Lifetime(buffer.array.nbytes, first, at)
    return lifetimes
