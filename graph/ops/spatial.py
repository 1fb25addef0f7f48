"""Operators across the pixels and channels of `[N, *spatial, C]`."""

from typing import Any

import numpy as np

from shoal.graph.ir import Array, Dim, Node, Op, Spec, Tensor
from shoal.graph.ops.numeric import Numeric
from shoal.graph.ops.rules import like_input, per_output, same_batch
from shoal.graph.ops.shapes import product
from shoal.graph.work import elements

__all__ = ["DepthToSpace", "LocalResponseNorm", "SpaceToDepth"]


class BlockShuffle(Op):
    """Channels run `(row, column, channel)`, or `(channel, row, column)` if `channel_major`."""

    moves_data = True
    symbols = same_batch
    operations = per_output
    block: int
    channel_major: bool = False


class DepthToSpace(BlockShuffle):
    """Spreads each pixel's channels over a square block of pixels."""

    @property
    def order(self) -> tuple[int, ...]:
        """From the input with its channels split in three to `(N, H, row, W, column, C)`."""
        return (0, 1, 4, 2, 5, 3) if self.channel_major else (0, 1, 3, 2, 4, 5)

    def infer(self, x: Tensor) -> Spec:
        batch, height, width, channels = x.shape
        sizes = (product((size, self.block)) for size in (height, width))
        return Spec((batch, *sizes, _divided(channels, self.block**2)), x.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        (batch, height, width, channels), block = x.shape, self.block
        depth = channels // block**2
        parts = (depth, block, block) if self.channel_major else (block, block, depth)
        moved = x.reshape(batch, height, width, *parts).transpose(self.order)
        return moved.reshape(batch, height * block, width * block, depth)


class SpaceToDepth(BlockShuffle):
    """Gathers each square block of pixels into the channels of one."""

    @property
    def order(self) -> tuple[int, ...]:
        """From `(N, H, row, W, column, C)` to the output with its channels split in three."""
        return (0, 1, 3, 5, 2, 4) if self.channel_major else (0, 1, 3, 2, 4, 5)

    def infer(self, x: Tensor) -> Spec:
        batch, height, width, channels = x.shape
        sizes = (_divided(size, self.block) for size in (height, width))
        return Spec((batch, *sizes, product((channels, self.block**2))), x.dtype)

    def evaluate(self, node: Node, x: Array) -> Array:
        (batch, height, width, channels), block = x.shape, self.block
        rows, columns = height // block, width // block
        moved = x.reshape(batch, rows, block, columns, block, channels).transpose(self.order)
        return moved.reshape(batch, rows, columns, channels * block**2)


class LocalResponseNorm(Numeric):
    """`x / (bias + alpha * sum of squares) ** beta`, over `size` channels around each."""

    symbols = like_input
    size: int
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5

    def infer(self, x: Tensor) -> Spec:
        return Spec(x.shape, x.dtype)

    def operations(self, node: Node) -> int:
        return 2 * self.size * elements(node.output)

    def real(self, x: Array) -> Any:
        channels = x.shape[-1]
        before, after = min((self.size - 1) // 2, channels), min(self.size // 2, channels)
        squares = np.pad(np.square(x), [(0, 0)] * (x.ndim - 1) + [(before, after)])
        sums = sum(squares[..., start : start + channels] for start in range(before + after + 1))
        return x / (self.bias + self.alpha * sums) ** self.beta


def _divided(size: Dim, divisor: int) -> Dim:
    if divisor < 1 or (size is not None and size % divisor):
        raise ValueError(f"{size} does not divide by {divisor}")
    return None if size is None else size // divisor
