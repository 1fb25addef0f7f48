"""A compiled subgraph as plain data, which is what the disk cache keeps."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import msgpack
import numpy as np

from shoal.backends.compiler.arena import Lifetime, plan_arena, plan_symbolic_arena
from shoal.backends.cpu_acc.codegen.compiler import function_key
from shoal.backends.cpu_acc.codegen.kernel import Step
from shoal.backends.cpu_acc.codegen.row_access import RowAccess
from shoal.backends.cpu_acc.codegen.steps import Table
from shoal.backends.cpu_acc.codegen.views import ALIGNMENT, Allocation, aligned
from shoal.backends.cpu_acc.lowering.lower import Lowered
from shoal.backends.cpu_acc.scheduling.layer_fusion import Chain, find_chains
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, Graph
from shoal.graph.serialization import fingerprint
from shoal.graph.shapes.symbolic import Size, current_trace, variable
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


class Sizing(NamedTuple):
    """What a schedule of symbolic sizes needs besides. Formulas are Python, in strings."""

    symbols: int
    guards: Sequence[str]
    definitions: Sequence[tuple[str, str]]  # names that other formulas use, with their own
    tables: Sequence[tuple[str, int, Sequence[int]]]  # a function, a node's position, and sizes
    cycles: float


class Schedule(NamedTuple):
    """Functions and constants are keys in the code cache.

    With a `sizing`, each size, offset and estimate may be a formula.
    """

    chains: Sequence[tuple[Sequence[KernelCall], int, int]]  # each with its strip and its room
    constants: Sequence[str]
    arena_bytes: int
    scratch_bytes: int
    input_bytes: Sequence[int]
    outputs: Sequence[tuple[Sequence[int], str]]  # shapes and types
    flushes: bool
    may_overflow: bool
    sizing: Sizing | None = None

    @property
    def calls(self) -> list[KernelCall]:
        return [call for calls, *_ in self.chains for call in calls]

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self, default=lambda size: cast(Size, size).text))

    @staticmethod
    def unpack(packed: bytes) -> "Schedule":
        chains, *rest, sizing = msgpack.unpackb(packed)
        for calls, *_ in chains:
            calls[:] = (KernelCall(*c[:-2], *(s and RowAccess(*s) for s in c[-2:])) for c in calls)
        return Schedule(chains, *rest)._replace(sizing=sizing and Sizing(*sizing))


def make_schedule(
    lowered: Lowered, graph: Graph, tables: Sequence[Table], target: Target
) -> tuple[Schedule, list[Array]]:
    """Also the constants, in the order of the schedule's keys."""
    steps, arguments, flushes, may_overflow = lowered
    inputs, scratch = len(graph.inputs) + len(tables), [step.scratch_bytes for step in steps]
    if graph.is_symbolic:
        chains = [Chain(range(at, at + 1), 0, 0) for at in range(len(steps))]
        offsets, arena_bytes, names = plan_symbolic_arena(_lifetimes(steps, chains), ALIGNMENT)
        names.append(("scratch", f"max(0,0,{','.join(map(str, dict.fromkeys(scratch)))})"))
        scratch_bytes, sizing = variable("scratch"), _sizing(graph, steps, tables, names)
    else:
        chains = find_chains(steps, target.core.cache_bytes)
        offsets, arena_bytes = plan_arena(_lifetimes(steps, chains), ALIGNMENT)
        scratch_bytes, sizing = max(scratch, default=0), None
    constants, addresses = _place_constants(steps)
    addresses |= dict.fromkeys(_buffers(steps, "size"), ("size", 0, 0))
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
        scratch_bytes,
        [buffer.array.nbytes for buffer in arguments[:inputs]],
        [(buffer.array.shape, buffer.array.dtype.name) for buffer in arguments[inputs:]],
        flushes,
        may_overflow,
        sizing,
    )
    return Schedule.unpack(result.pack()) if sizing else result, constants


def _sizing(
    graph: Graph, steps: Sequence[Step], tables: Sequence[Table], names: Sequence[tuple[str, str]]
) -> Sizing:
    trace, positions = current_trace(), {node: at for at, node in enumerate(graph.walk())}
    recipes = [(table.function.__name__, positions[table.node], table.sizes) for table in tables]
    cycles = sum(step.extent.cycles for step in steps)
    return Sizing(len(trace.values), list(trace.guards), names, recipes, cycles)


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
