"""Brings a file's quantised matrices to the packed form of `ops.blockwise`."""

import math
from typing import NamedTuple

import numpy as np

from shoal.graph.builder import Builder
from shoal.graph.ir import Array, Tensor
from shoal.graph.ops.blockwise import DequantizeBlocks, packed
from shoal.graph.quantization import Quantization
from shoal.graph.weights import spilled

SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128
_FEWEST_WEIGHTS = 1 << 14  # with a scale for each row. Fewer are faster as floats.


class Blocks(NamedTuple):
    """`integers [O, depth]`, with `scales` and `zeros` that broadcast to `[O, blocks]`."""

    integers: Array
    scales: Array
    zeros: Array
    block: int

    @classmethod
    def of_rows(cls, integers: Array, quantization: Quantization) -> "Blocks | None":
        """For a matrix with one scale, or one for each row."""
        if integers.ndim != 2 or quantization.axis or integers.size < _FEWEST_WEIGHTS:
            return None
        return cls(integers, *quantization.broadcast(2), block=integers.shape[1])

    @property
    def can_pack(self) -> bool:
        is_bytes = self.integers.size and self.integers.dtype in (np.int8, np.uint8)
        return bool(is_bytes) and self._packed_block >= SHORTEST_BLOCK

    @property
    def _packed_block(self) -> int:
        """Long blocks are cut into shorter ones, with the same scale."""
        depth = self.integers.shape[1]
        return math.gcd(self.block if self.block < depth else depth + -depth % 32, _LONGEST_BLOCK)

    def add_to(self, b: Builder) -> Tensor:
        """The float matrix. Its integers take as few bits as they fit."""
        (rows, depth), block = self.integers.shape, self._packed_block
        low = int(self.integers.min())
        bits = next(n for n in (2, 4, 8) if int(self.integers.max()) - low < 2**n)
        codes = np.pad((self.integers - low).view(np.uint8), ((0, 0), (0, -depth % block)))

        def spread(values: Array) -> Array:
            given = np.broadcast_to(values, (rows, -(-depth // self.block)))
            return given.take(np.arange(0, depth, block) // self.block, axis=1)

        zeros = spread(self.zeros).astype(np.float32) - low
        zeros = zeros.astype(np.uint8) if np.isin(zeros, range(256)).all() else zeros
        stored = (
            packed(codes, bits).reshape(rows, -1, block * bits // 8),
            spread(self.scales).astype(np.float32),
            np.array(zeros[0, 0]) if (zeros == zeros[0, 0]).all() else zeros,
        )
        constants = (b.constant(spilled(array)) for array in stored)
        return b.apply(DequantizeBlocks(bits, block, depth), *constants)
