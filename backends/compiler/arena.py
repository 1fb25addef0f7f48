"""Lays buffers out in one block of memory, so that those with disjoint lifetimes share it."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from shoal.graph.shapes.symbolic import example, variable

Key = TypeVar("Key", bound=Hashable)


class Lifetime(NamedTuple):
    nbytes: int
    first: int  # the steps that write it first and read it last, both inclusive
    last: int


def plan_arena(buffers: Mapping[Key, Lifetime], alignment: int) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. Largest first, each into the lowest gap."""
    offsets: dict[Key, int] = {}
    placed: list[tuple[int, int, Lifetime]] = []  # start, end
    for key, buffer in sorted(buffers.items(), key=lambda entry: -entry[1].nbytes):
        size = -(-buffer.nbytes // alignment) * alignment
        offset = 0
        for start, end, _ in sorted(
            p for p in placed if p[2].first <= buffer.last and buffer.first <= p[2].last
        ):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, buffer))
    return offsets, max((end for _, end, _ in placed), default=0)


def plan_symbolic_arena(
    buffers: Mapping[Key, Lifetime], alignment: int
) -> tuple[dict[Key, int], int, list[tuple[str, str]]]:
    """For sizes that are symbolic. Buffers take turns in slots, each as large as its largest.

    Offsets are variables, and the last result has the formula for each of their names.
    """
    slots: list[dict[Key, Lifetime]] = []
    for key, buffer in sorted(buffers.items(), key=lambda entry: -example(entry[1].nbytes)):
        for slot in slots:
            if all(own.last < buffer.first or buffer.last < own.first for own in slot.values()):
                slot[key] = buffer
                break
        else:
            slots.append({key: buffer})
    offsets, start, definitions = dict[Key, int](), 0, []
    for number, slot in enumerate(slots):
        offsets |= dict.fromkeys(slot, start)
        sizes = ",".join(dict.fromkeys(str(buffer.nbytes) for buffer in slot.values()))
        definitions.append((f"a{number}", f"{start}-(max(0,{sizes})//-{alignment})*{alignment}"))
        start = variable(f"a{number}")
    return offsets, start, definitions
