"""Fuses consecutive steps into chains, which run strip by strip so that rows stay in cache.

The intermediate tensors of a chain never exist in full.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.kernel import Step

# Neither takes more than a third of a thread's cache.
_SMALLEST_INTERMEDIATE = 160 << 10  # bytes: less stays in the cache by itself
_STRIP_BYTES = 160 << 10  # in all intermediates together, if one grain of rows allows


class Chain(NamedTuple):
    steps: range
    strip: int  # rows of the last step
    room: int  # bytes that its intermediates may take


def find_chains(steps: Sequence[Step], cache_bytes: int) -> list[Chain]:
    """The chains that leave the fewest bytes of intermediates whole. One may hold a single step."""
    smallest, strip_bytes = (
        min(n, cache_bytes // 3) for n in (_SMALLEST_INTERMEDIATE, _STRIP_BYTES)
    )
    users = Counter(buffer for step in steps for buffer in {v.buffer for v in step.arguments})

    def intermediate_before(at: int) -> int:
        writes, reads = steps[at - 1].writes, steps[at].reads
        if not (at and writes and reads and writes[0] is reads[0] and users[reads[0]] == 2):
            return 0
        return reads[1].nbytes * (reads[0].place == "arena" and reads[1].nbytes >= smallest)

    def room(chain: Sequence[Step], share: float) -> int:
        """Within a share of the cache that also holds the weights, which every strip reads."""
        return min(2 * strip_bytes, int(share * cache_bytes) - _weight_bytes(chain))

    def fits(chain: Sequence[Step]) -> bool:
        return _intermediate_bytes(chain, _strip(chain, strip_bytes)) <= room(chain, 3 / 4)

    intermediates = [intermediate_before(at) for at in range(len(steps))]
    best = [(0, 0)]  # for the steps before each: the bytes left whole, and their last chain's start
    for end in range(1, len(steps) + 1):
        first = end - 1
        while intermediates[first] and fits(steps[first - 1 : end]):
            first -= 1
        best.append(min((best[at][0] + intermediates[at], at) for at in range(first, end)))
    chains, end = [], len(steps)
    while end:
        first = best[end][1]
        chain = steps[first:end]
        # More room would save moves, but push the chain's input and output out of the cache.
        chains.append(Chain(range(first, end), _strip(chain, strip_bytes), room(chain, 1 / 2)))
        end = first
    return chains[::-1]


def _strip(steps: Sequence[Step], strip_bytes: int) -> int:
    rows, _, grain, _ = steps[-1].extent
    if len(steps) == 1:
        return rows
    budget = max(strip_bytes, _intermediate_bytes(steps, grain))
    sizes = range(grain, rows + 1, grain)
    return sizes[bisect_right(sizes, budget, key=partial(_intermediate_bytes, steps)) - 1]


def _intermediate_bytes(steps: Sequence[Step], rows: int) -> int:
    """What the intermediates hold while the last step does so many rows."""
    total = 0
    for consumer, producer in zip(steps[:0:-1], steps[-2::-1], strict=True):
        assert consumer.reads and producer.writes
        reads, writes = consumer.reads[1], producer.writes[1]
        fresh = rows * reads.stride * reads.pitch
        rows = max(-(-fresh // writes.pitch), producer.extent.grain)
        total += rows * writes.pitch + max(reads.span - reads.stride, 0) * reads.pitch
    return total


def _weight_bytes(steps: Sequence[Step]) -> int:
    buffers = {view.buffer for step in steps for view in step.arguments}
    return sum(buffer.array.nbytes for buffer in buffers if buffer.place == "constant")
