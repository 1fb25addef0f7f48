"""Weights of 2, 4 or 8 bits that stay packed, with a scale for each block of a row.

`codes [O, blocks, bytes]` hold unsigned integers, the first in a byte's lowest bits. A weight is
`scale * (code - zero)`, with `scales [O, blocks]`, and `zeros` like them or a single one.
"""

from typing import TYPE_CHECKING

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.composite import Composite
from shoal.graph.ops.conversion import RoundToInt8, round_to_int8
from shoal.graph.ops.layout import Reshape
from shoal.graph.ops.linear import Dense
from shoal.graph.ops.rules import new_symbols, per_output
from shoal.graph.ops.shapes import common_dim
from shoal.graph.ops.slicing import Pad
from shoal.graph.work import elements

if TYPE_CHECKING:
    from shoal.graph.composer import Composer

__all__ = ["BlockDense"]


class Blockwise(Op):
    """Rows have `depth` weights. The last block may reach past them."""

    bits: int
    block: int
    depth: int

    def rows(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> int:
        shape = codes.dims[0], -(-self.depth // self.block)
        fits = scales.shape == shape and zeros.shape in ((), shape) and codes.dtype == np.uint8
        if not fits or codes.shape != (*shape, self.block * self.bits / 8):
            raise ValueError(f"they are not blocks of {self.block} weights of {self.bits} bits")
        return shape[0]

    def weights(self, codes: Array, scales: Array, zeros: Array) -> Array:
        """`[O, depth]`, as floats."""
        real = unpacked(codes, self.bits).astype(np.float32)
        real -= zeros[..., None]
        real *= scales[..., None]
        return real.reshape(len(real), real.shape[1] * self.block)[:, : self.depth]


class BlockDense(Blockwise, Composite):
    """A fully connected layer with no bias: `x [..., depth]` gives `[..., O]`.

    With `rounds_input`, each block of `x` first goes through `RoundToInt8`.
    """

    rounds_input: bool = False

    def infer(self, x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Spec:
        common_dim(x.shape[-1], self.depth)
        if any(tensor.value is None for tensor in (codes, scales, zeros)):
            raise ValueError("its weights must be constants")
        return Spec((*x.shape[:-1], self.rows(codes, scales, zeros)), x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[0])[:-1]

    def operations(self, node: Node) -> int:
        return 2 * elements(node.output) * self.depth

    def evaluate(self, node: Node, x: Array, *stored: Array) -> Array:
        if self.rounds_input:
            padded = np.pad(x, self._pads(x.ndim))
            blocks = padded.reshape(*x.shape[:-1], padded.shape[-1] // self.block, self.block)
            x = round_to_int8(blocks, (x.ndim,), False).reshape(padded.shape)[..., : self.depth]
        return np.asarray(x @ self.weights(*stored).T)

    def decompose(self, c: "Composer", x: Tensor, *stored: Tensor) -> Tensor:
        def reshaped(y: Tensor, *tail: int) -> Tensor:
            return c.apply(Reshape(zero_copies=True), y, c.sizes(*[0] * (x.rank - 1), *tail))

        weights, rounded = self.weights(*(tensor.constant for tensor in stored)), x
        if self.rounds_input:
            blocks = stored[0].dims[1]
            if self.depth % self.block:
                weights = np.pad(weights, self._pads(2))
                rounded = c.compute(Pad(), x, c.constant(self._pads(x.rank), np.int64), 0)
            rounded = c.apply(RoundToInt8((x.rank,)), reshaped(rounded, blocks, self.block))
            rounded = reshaped(rounded, blocks * self.block)
        bias = c.constant(np.zeros(len(weights), x.dtype))
        return c.apply(Dense(), rounded, c.constant(weights), bias)

    def _pads(self, rank: int) -> list[tuple[int, int]]:
        return [*[(0, 0)] * (rank - 1), (0, -self.depth % self.block)]


class DequantizeBlocks(Blockwise):
    """Keeps weights packed until the rewrites have seen their readers. No backend meets it."""

    foldable = False
    symbols = new_symbols
    operations = per_output

    def infer(self, codes: Tensor, scales: Tensor, zeros: Tensor) -> Spec:
        return Spec((self.rows(codes, scales, zeros), self.depth), np.dtype(np.float32))

    def evaluate(self, node: Node, *stored: Array) -> Array:
        return self.weights(*stored)


def unpacked(codes: Array, bits: int) -> Array:
    """A byte for each integer, along the last axis."""
    fields = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*codes.shape[:-1], codes.shape[-1] * len(fields))


def packed(integers: Array, bits: int) -> Array:
    """The inverse of `unpacked`."""
    fields = 8 // bits
    return np.asarray(sum(integers[..., at::fields] << at * bits for at in range(fields)), np.uint8)
