"""A function being generated for one step of a network, with the memory that it uses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.code import Code
from shoal.backends.cpu_acc.codegen.memory import Pointer, pointer_at
from shoal.backends.cpu_acc.codegen.row_access import BufferAccess
from shoal.backends.cpu_acc.codegen.values import I64, U8, Index, Value, least, unravel
from shoal.backends.cpu_acc.codegen.views import (
    Allocation,
    TensorView,
    aligned,
    constant_view,
    size_argument,
)
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import DType
from shoal.graph.shapes.symbolic import Size, common_factor, is_symbolic, split

# What a kernel returns if it fails, or else a message's address. The runner reports the largest.
BAD_INDEX, OUT_OF_RANGE = 1, 2


class Extent(NamedTuple):
    """The work of a step: rows by parts, which threads share by ranges of either.

    A range of rows is never shorter than `grain`, unless the rows are symbolic. Such a range, or
    one of symbolic parts, may even be empty. `cycles` is a rough estimate for all of the work.
    """

    rows: int
    cycles: float
    grain: int = 1
    parts: int = 1


class Step(NamedTuple):
    nodes: tuple[str, ...]
    source: str
    arguments: tuple[TensorView, ...]
    scratch_bytes: int
    extent: Extent
    reads: BufferAccess | None = None
    writes: BufferAccess | None = None


class Kernel(Code):
    """`run(arguments, scratch, first row, end row, first part, end part)`.

    It returns 0 unless it fails. Weights and other numbers of the model stay out of the code as far
    as they can, so that equal layers share one function.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target, parameters=6)
        self.rows = self.parameters[2], self.parameters[3]
        self.parts = self.parameters[4], self.parameters[5]
        self._arguments: list[TensorView] = []
        self._pointers: dict[tuple[Allocation, int], Pointer] = {}
        self._shifts: dict[Allocation, tuple[Allocation, Index]] = {}
        self._pool = bytearray()  # small constants, behind the first argument
        self._pooled: dict[bytes, int] = {}
        self._pool_pointer = self._argument(0, constant=True)
        self._scratch_bytes = 0

    def pointer(self, view: TensorView) -> Pointer:
        """To the view's first element."""
        if view.buffer in self._shifts:
            buffer, offset = self._shifts[view.buffer]
            return (self.pointer(replace(view, buffer=buffer)).to(U8) + offset).to(view.stored)
        key = view.buffer, view.byte_offset
        if key not in self._pointers:
            self._arguments.append(view)
            constant = view.buffer.place == "constant"
            self._pointers[key] = self._argument(len(self._arguments), constant)
        return self._pointers[key].to(view.stored)

    def shifted(self, buffer: Allocation, offset: Index) -> Allocation:
        """Stands for the buffer in views that lie `offset` bytes further on than they say."""
        self._shifts[alias := replace(buffer)] = buffer, offset
        return alias

    def fail(self, message: str) -> None:
        """Ends the item with an `InputError`."""
        self.leave(self.constant(list(f"{message}\0".encode()), U8).address)

    def size(self, size: Size) -> Value:
        varying, fixed = split(size)
        return self.pointer(size_argument(varying)).address + fixed

    def constant(self, values: ArrayLike, dtype: DType) -> Pointer:
        data = np.asarray(values).astype(dtype).tobytes()
        if data not in self._pooled:
            self._pooled[data] = len(self._pool)
            self._pool += data.ljust(aligned(len(data)), b"\0")
        return (self._pool_pointer + self._pooled[data]).to(dtype)

    def splat(self, number: float, dtype: DType, lanes: int = 0) -> Value:
        """A register full of a number that is kept out of the code."""
        return self.constant(number, dtype).load().splat(lanes or self.target.lanes)

    def scratch(self, count: int, dtype: DType) -> Pointer:
        """Memory of the calling thread, for this call alone."""
        start = self._scratch_bytes
        self._scratch_bytes += aligned(count * dtype.itemsize)
        with self.at_entry():
            return (pointer_at(self.parameters[1], U8) + start).to(dtype)

    def spans(
        self, total: int, span: int, among: tuple[Index, Index] | None = None
    ) -> Iterator[tuple[Index, int]]:
        """Cuts `total` into spans, and gives the start and the fixed length of each.

        The body is generated twice if the last is shorter. `among` is a range of span numbers.
        """
        if is_symbolic(total):
            yield from self._symbolic_spans(total, span, among)
            return
        whole, rest = divmod(total, span)
        first, end = among if among and total > span else (0, whole + 1)
        if whole:
            for number in self.range(first, least(end, whole)):
                yield number * span, span
        if rest and isinstance(end, int):
            yield whole * span, rest
        elif rest:
            with self.when(self.index(end) > whole):
                yield whole * span, rest

    def positions(
        self, shape: Sequence[int], among: tuple[Index, Index] | None = None
    ) -> Iterator[tuple[Index, ...]]:
        """Loops over every position in a shape, or over those with a range of flat numbers."""
        count = math.prod(shape)
        for number in self.range(
            *(among if among and (is_symbolic(count) or count > 1) else (0, count))
        ):
            yield unravel(number, shape)

    def step(self, nodes: tuple[str, ...], extent: Extent) -> Step:
        pool = constant_view(np.frombuffer(self._pool, U8))
        extent = extent._replace(grain=int(extent.grain))  # it is part of the code
        return Step(nodes, self.text(), (pool, *self._arguments), self._scratch_bytes, extent)

    def _symbolic_spans(
        self, total: int, span: int, among: tuple[Index, Index] | None
    ) -> Iterator[tuple[Index, int]]:
        """What is left over is cut into powers of two."""
        whole, unit = total // span, math.gcd(common_factor(total), span)
        first, end = among or (0, whole + 1)
        for number in self.range(first, least(end, whole)):
            yield number * span, span
        if unit == span:
            return
        rest = self.index(total % span)
        if among:
            rest = ((self.index(first) <= whole) & (self.index(end) > whole)).select(rest, 0)
        for bit in (1 << n for n in reversed(range((span - unit).bit_length()))):
            if bit >= unit & -unit:
                with self.when((rest & bit) > 0):
                    yield (rest & -2 * bit) + whole * span, bit

    def _argument(self, position: int, constant: bool) -> Pointer:
        with self.at_entry():
            address = (pointer_at(self.parameters[0], I64) + position).load()
            return pointer_at(address, U8, constant)
