"""Fourier transforms of any length, by Cooley and Tukey's method in place.

Each lane has a line of its own, so a butterfly is the same for every lane and needs no shuffles.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block, in_registers, load, store
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I32, I64, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView, merged
from shoal.graph.ir import Node
from shoal.graph.ops import Dft
from shoal.graph.shapes.symbolic import is_symbolic

LONGEST = 1 << 16
LARGEST_FACTOR = 1024  # a prime costs its own size for each element
_UNROLLED = 5  # butterflies of up to this many points are written out


class _Complex(NamedTuple):
    real: Value
    imag: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def times(self, real: Value | float, imag: Value | float) -> "_Complex":
        return _Complex(
            self.real.fma(real, -(self.imag * imag)), self.real.fma(imag, self.imag * real)
        )

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imag)


def factors(length: int) -> list[int]:
    found, rest = [], length
    for factor in 4, *range(2, math.isqrt(length) + 1):
        while rest % factor == 0:
            found.append(factor)
            rest //= factor
    return [*found, rest] if rest > 1 else found


def dft(steps: Steps, node: Node) -> None:
    op, (x, length) = node.op, node.inputs
    assert isinstance(op, Dft)
    source, result = (
        view.map(lambda array: np.moveaxis(array, op.axis, -2))
        for view in (steps.read(x), steps.write(node.output))
    )
    *outer, rows = merged([source, result], range(x.rank - 2))
    source, result = (view.reshape((*outer, rows, *view.shape[-2:])) for view in (source, result))
    kernel, size, lanes = steps.kernel(), int(length.entries[0] or 0), steps.target.lanes
    widths = (lanes, 4, 1) if is_symbolic(rows) else (min(rows, lanes),)
    for position in kernel.positions(outer, kernel.parts):
        for row, width in kernel.shrinking_tiles(*kernel.rows, widths):
            _Transform(kernel, op, size, (*position, row), width).run(source, result)
    cycles = math.prod(outer) * rows * size * (3 + sum(factors(size)) / widths[0])
    steps.add(kernel, Extent(rows, cycles, widths[0], math.prod(outer)))


class _Transform:
    """Of `width` lines from `origin`. An inverse is the conjugate of the conjugate's transform."""

    def __init__(
        self, kernel: Kernel, op: Dft, length: int, origin: tuple[Index, ...], width: int
    ) -> None:
        self._kernel, self._op, self._length = kernel, op, length
        self._origin, self._width, self._lanes = origin, width, kernel.target.lanes
        angles = -2 * np.pi / length * np.arange(length + 1)
        self._roots = kernel.constant(np.stack([np.cos(angles), np.sin(angles)], 1), F32)

    def run(self, x: TensorView, result: TensorView) -> None:
        kernel, length = self._kernel, self._length
        # Two real samples make one complex one, which halves the work.
        is_paired = x.shape[-1] == 1 and not self._op.inverse and length % 2 == 0
        count = length // 2 if is_paired else length
        radices = factors(count)
        data = kernel.scratch(2 * count * self._lanes, F32)
        places = kernel.constant(np.arange(count).reshape(radices).T.ravel(), I32)
        for at in kernel.range(0, count):
            value = self._pair(x, at) if is_paired else self._element(x, kernel.index(at))
            self._put(data, (places + at).load().to(I64), value)
        span = 1
        for radix in reversed(radices):
            self._pass(data, count, span, radix)
            span *= radix
        for at in kernel.range(0, result.shape[-2]):
            value = self._unpaired(data, kernel.index(at)) if is_paired else self._get(data, at)
            if self._op.inverse:
                value = _Complex(value.real * (1 / length), value.imag * (-1 / length))
            for part in range(result.shape[-1]):
                store(kernel, result, [self._block(at, part)], [value[part]])

    def _block(self, at: Index, part: int) -> Block:
        cells = [(lane, 0, 0) for lane in range(self._width)]
        return in_registers((*self._origin, at, part), cells, self._lanes)[0]

    def _sample(self, x: TensorView, at: Index, part: int = 0) -> Value:
        """Zero past the end."""
        kernel, size = self._kernel, x.shape[-2]
        value = Variable(kernel.number(0, F32, self._lanes))
        if part < x.shape[-1]:
            with kernel.when(kernel.index(at) < size):
                value.value = load(kernel, x, self._block(at, part))
        return value.value

    def _pair(self, x: TensorView, at: Index) -> _Complex:
        return _Complex(self._sample(x, 2 * at), self._sample(x, 2 * at + 1))

    def _element(self, x: TensorView, at: Value) -> _Complex:
        op = self._op
        source = at.at_most(self._length - at) if op.inverse and op.onesided else at
        value = _Complex(self._sample(x, source), self._sample(x, source, 1))
        if not op.inverse:
            return value
        return _Complex(value.real, source.equals(at).select(-value.imag, value.imag))

    def _unpaired(self, data: Pointer, at: Value) -> _Complex:
        """From the spectra of the even and of the odd samples, which lie mixed in `data`."""
        half = self._length // 2
        own = self._get(data, at % half)
        mirrored = self._get(data, (self._length - at) % half).conjugate()
        real, imag = self._root(at)
        whole = own.plus(mirrored).plus(own.minus(mirrored).times(imag, -real))
        return _Complex(whole.real * 0.5, whole.imag * 0.5)

    def _pass(self, data: Pointer, count: int, span: int, radix: int) -> None:
        """Joins each `radix` transforms of `span` points into one."""
        kernel, step = self._kernel, self._length // (span * radix)
        for start in kernel.range(0, count, span * radix):
            for k in kernel.range(0, span):

                def twiddled(n: Index, first: Index = start + k, k: Index = k) -> _Complex:
                    value = self._get(data, first + n * span)
                    is_plain = span == 1 or (isinstance(n, int) and n == 0)
                    return value if is_plain else value.times(*self._root(k * n * step))

                if radix <= _UNROLLED:
                    results = enumerate(_butterfly([twiddled(n) for n in range(radix)]))
                    for n, value in results:
                        self._put(data, start + k + n * span, value)
                    continue
                terms = kernel.scratch(2 * radix * self._lanes, F32)
                for at in kernel.range(0, radix):
                    self._put(terms, at, twiddled(at))
                for at, value in self._sums(terms, radix):
                    self._put(data, start + k + at * span, value)

    def _sums(self, terms: Pointer, radix: int) -> Iterator[tuple[Index, _Complex]]:
        """A butterfly by its definition."""
        kernel = self._kernel
        for at in kernel.range(0, radix):
            parts = [Variable(part) for part in self._get(terms, 0)]
            for n in kernel.range(1, radix):
                root = self._root(n * at % radix * (self._length // radix))
                for part, term in zip(parts, self._get(terms, n).times(*root), strict=True):
                    part.value += term
            yield at, _Complex(*(part.value for part in parts))

    def _root(self, power: Index) -> tuple[Value, Value]:
        real, imag = ((self._roots + (2 * power + part)).load() for part in (0, 1))
        return real, imag

    def _get(self, data: Pointer, at: Index) -> _Complex:
        lanes = self._lanes
        return _Complex(*((data + (2 * at + part) * lanes).load(lanes) for part in (0, 1)))

    def _put(self, data: Pointer, at: Index, value: _Complex) -> None:
        for part in 0, 1:
            (data + (2 * at + part) * self._lanes).store(value[part])


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    if len(x) == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if len(x) == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        d = _Complex(d.imag, -d.real)
        return [a.plus(c), b.plus(d), a.minus(c), b.minus(d)]
    results = []
    for k in range(len(x)):
        total = x[0]
        for n, term in enumerate(x[1:], 1):
            angle = -2 * math.pi * n * k / len(x)
            total = total.plus(term.times(math.cos(angle), math.sin(angle)) if k else term)
        results.append(total)
    return results
