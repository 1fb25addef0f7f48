"""Loads and stores in generated code. None touches a byte outside the range that it is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from shoal.backends.cpu_acc.codegen.values import (
    I32,
    I64,
    Emitter,
    Index,
    Value,
    power_of_two,
    type_name,
)
from shoal.graph.ir import DType
from shoal.graph.shapes.symbolic import Size, is_symbolic, split

Offsets = tuple[int | None, ...]  # for each lane; None is a lane that is not used


@dataclass(eq=False, slots=True)
class Pointer:
    """Adding to it counts elements. What is `constant` need not be loaded again after a store."""

    code: Emitter
    name: str
    dtype: DType
    constant: bool = False

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, Size):
            varying, fixed = split(offset)
            return self + self.code.index(varying) + fixed
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        name = self.code.pure(f"getelementptr {type_name(self.dtype)}, {self}, {index}")
        return Pointer(self.code, name, self.dtype, self.constant)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, self.name, dtype, self.constant)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return replace(self, name=self.code.pure(f"select {condition}, {other}, {self}"))

    def load(self, count: int = 0, lanes: int = 0, in_place: bool = False) -> Value:
        """A scalar, or `count` elements followed by zeros up to `lanes`.

        `in_place` keeps LLVM from moving the load, or merging it with another.
        """
        code, lanes = self.code, lanes or count
        if code.target.is_avx512 and count & (count - 1):
            zeros = code.number(0, self.dtype, lanes)
            mask = code.first_lanes(count, lanes)
            name = f"llvm.masked.load.{zeros.suffix}.p0"
            return code.call(
                name, zeros, f"ptr align 1 {self.name}", mask, zeros, pure=self.constant
            )
        instruction = (
            f"load {'volatile ' * in_place}{type_name(self.dtype, count)}, {self}, align 1"
        )
        if self.constant and not in_place:
            name = code.pure(instruction + ", !invariant.load !{}")
        else:
            name = code.assign(instruction)
        value = Value(code, name, self.dtype, count)
        if count == lanes:
            return value
        return value.pick([min(n, count) for n in range(lanes)], value.like(0))

    def store(self, value: Value, count: int | None = None) -> None:
        """A scalar, a vector, or its first `count` lanes."""
        if count is not None and self.code.target.is_avx512 and count & (count - 1):
            mask = self.code.first_lanes(count, value.lanes)
            address = f"ptr align 1 {self.name}"
            self.code.perform(f"llvm.masked.store.{value.suffix}.p0", value, address, mask)
        else:
            stored = value if count is None else value.part(0, count)
            self.code.line(f"store {stored}, {self}, align 1")

    def gather(self, offsets: Offsets, into: Value | None = None) -> Value:
        """The elements at fixed offsets, by few wide loads. Unused lanes keep those of `into`."""
        if is_symbolic(*offsets):
            for start, fixed in _by_start(offsets):
                into = (self + start).gather(fixed, into)
            return cast(Value, into)
        lanes, first = len(offsets), offsets[0]
        if first is not None and offsets == tuple(range(first, first + lanes)):
            return (self + first).load(lanes)
        reach = max(lanes, self.code.target.vector_bytes // self.dtype.itemsize)
        left = sorted({offset for offset in offsets if offset is not None})
        while left:
            window = [offset for offset in left if offset < left[0] + reach]
            start, count, left = left[0], window[-1] - left[0] + 1, left[len(window) :]
            sources = [at - start if at in window else None for at in offsets]
            if into is None and sources == [*range(count), *[None] * (lanes - count)]:
                into = (self + start).load(count, lanes)
                continue
            # Unused lanes get an element too: an undefined one would spoil its neighbours.
            loaded = (self + start).load(count, power_of_two(count)).pick([n or 0 for n in sources])
            blend = [n if source is None else lanes + n for n, source in enumerate(sources)]
            into = loaded if into is None else into.pick(blend, loaded)
        return self.code.number(0, self.dtype, lanes) if into is None else into

    def scatter(self, value: Value, offsets: Offsets) -> None:
        """Stores lanes at fixed offsets, each run of neighbours at once."""
        if is_symbolic(*offsets):
            for distance, fixed in _by_start(offsets):
                (self + distance).scatter(value, fixed)
            return
        runs: dict[int, list[int]] = {}  # lanes, by the offset at which the run would continue
        for offset, lane in sorted((at, n) for n, at in enumerate(offsets) if at is not None):
            runs[offset + 1] = [*runs.pop(offset, ()), lane]
        for end, run in runs.items():
            start, is_word = self + (end - len(run)), run == list(range(run[0], run[0] + 4))
            if is_word and value.dtype.itemsize == 1 and run[0] % 4 == value.lanes % 4 == 0:
                # LLVM would widen a vector of four bytes, only to narrow it again.
                start.store(value.bits_as(I32).lane(run[0] // 4))
                continue
            spare = [None] * (power_of_two(len(run)) - len(run))
            start.store(value.pick([*run, *spare]), len(run))

    def lookup(self, indices: Value) -> Value:
        """The element at each lane's index. Every lane must be in range."""
        code, lanes = self.code, indices.lanes
        addresses = code.pure(f"getelementptr {type_name(self.dtype)}, {self}, {indices}")
        zeros = code.number(0, self.dtype, lanes)
        arguments = f"<{lanes} x ptr> align 1 {addresses}", code.first_lanes(lanes, lanes), zeros
        name = f"llvm.masked.gather.{zeros.suffix}.v{lanes}p0"
        return code.call(name, zeros, *arguments, pure=self.constant)

    def prefetch(self) -> None:
        """Asks for the line to be brought to the second-level cache. Any address is harmless."""
        self.code.perform("llvm.prefetch.p0", self, "i32 0", "i32 2", "i32 1")

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.pure(f"ptrtoint {self} to i64"), I64)


class Cursor:
    """A pointer that moves on in a loop."""

    def __init__(self, start: Pointer) -> None:
        self._start = start
        with start.code.at_entry():
            self._slot = start.code.assign("alloca ptr")
        start.code.line(f"store {start}, ptr {self._slot}")

    @property
    def pointer(self) -> Pointer:
        return replace(self._start, name=self._start.code.assign(f"load ptr, ptr {self._slot}"))

    def advance(self, elements: int) -> None:
        code = self._start.code
        following = code.counter("ptr", (self.pointer + elements).name)
        code.line(f"store ptr {following}, ptr {self._slot}")


def _by_start(offsets: Offsets) -> Iterator[tuple[int, Offsets]]:
    """The lanes whose offsets differ only by numbers: their common part, and those numbers."""
    groups: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for lane, offset in enumerate(offsets):
        if offset is not None:
            start, number = split(offset)
            groups[start][lane] = number
    for start, numbers in groups.items():
        yield start, tuple(map(numbers.get, range(len(offsets))))


def pointer_at(address: Value, dtype: DType, constant: bool = False) -> Pointer:
    return Pointer(address.code, address.code.pure(f"inttoptr {address} to ptr"), dtype, constant)
