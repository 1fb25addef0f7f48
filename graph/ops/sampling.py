"""Operators that read `[N, *spatial, C]` at positions which are data."""

import math
from itertools import product
from typing import Literal

import numpy as np

from shoal.graph.ir import Array, Node, Spec, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.ops.numeric import Numeric
from shoal.graph.ops.resize import TAPS
from shoal.graph.ops.rules import new_symbols, same_batch
from shoal.graph.ops.shapes import common_dim
from shoal.graph.work import elements

__all__ = ["GridSample", "RoiAlign"]


class GridSample(Numeric):
    """Reads `x` at each point of `grid [N, *output, axes]`, giving `[N, *output, C]`.

    A point lists its coordinates last axis first. They run from -1 to 1, between the outer pixels'
    edges or, with `align_corners`, their centres.
    """

    symbols = same_batch
    mode: Literal["nearest", "linear", "cubic"] = "linear"
    padding: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False

    def infer(self, x: Tensor, grid: Tensor) -> Spec:
        common_dim(x.rank - 2, grid.shape[-1])
        return Spec(
            (common_dim(x.shape[0], grid.shape[0]), *grid.shape[1:-1], x.shape[-1]), x.dtype
        )

    def operations(self, node: Node) -> int:
        return elements(node.output) * int(TAPS[self.mode] ** (node.output.rank - 2))

    def real(self, x: Array, grid: Array) -> Array:
        images = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
        axes = [self._taps(grid[..., -1 - at], size) for at, size in enumerate(x.shape[1:-1])]
        result = np.zeros((*grid.shape[:-1], x.shape[-1]), np.result_type(x, grid))
        for taps in product(*axes):
            indices, weights = zip(*taps, strict=True)
            result += x[images, *indices] * np.prod(weights, 0)[..., None]
        return result

    def _taps(self, points: Array, size: int) -> list[tuple[Array, Array]]:
        """The indices and weights along one axis."""
        margin = 0 if self.align_corners else 0.5
        centres = (points + 1) / 2 * (size - 1 + 2 * margin) - margin
        if self.mode == "nearest":
            taps = [(np.rint(centres), np.ones_like(centres))]
        else:
            radius = 1 if self.mode == "linear" else 2
            positions = [np.floor(centres) + offset for offset in range(1 - radius, radius + 1)]
            taps = [(at, self._weight(np.abs(at - centres))) for at in positions]
        if self.padding == "zeros":
            taps = [(at, np.where((at >= 0) & (at < size), weight, 0)) for at, weight in taps]
        if self.padding == "reflection":
            span = max(size - 1 + 2 * margin, 1)
            taps = [
                (span - np.abs((at + margin) % (2 * span) - span) - margin, w) for at, w in taps
            ]
        return [(np.clip(np.nan_to_num(at), 0, size - 1).astype(np.intp), w) for at, w in taps]

    def _weight(self, distance: Array) -> Array:
        if self.mode == "linear":
            return np.asarray(1 - distance)
        near, far = (np.polyval(p, distance) for p in ([1.25, -2.25, 0, 1], [-0.75, 3.75, -6, 3]))
        return np.where(distance <= 1, near, far).astype(distance.dtype)


class RoiAlign(Numeric):
    """Pools each of `boxes [R, 4]`, in its one of `images [R]`, to `[R, *size, C]`.

    A box is `(left, top, right, bottom)`. Each output pixel is the mean of `samples` squared
    bilinear samples, or with none stated, of about one for each input pixel. With `largest` it is
    the largest weighted term of any sample.
    """

    symbols = new_symbols
    size: tuple[int, int]
    samples: int = 0
    scale: float = 1.0
    half_pixel: bool = True
    largest: bool = False

    def infer(self, x: Tensor, boxes: Tensor, images: Tensor) -> Spec:
        (_, _, _, channels), (count, corners) = x.shape, boxes.shape
        common_dim(corners, 4)
        return Spec((common_dim(count, *images.shape), *self.size, channels), x.dtype)

    def operations(self, node: Node) -> int:
        return elements(node.output) * (TAPS["linear"] * (self.samples or 2)) ** 2

    def real(self, x: Array, boxes: Array, images: Array) -> Array:
        result = np.zeros((len(boxes), *self.size, x.shape[-1]), x.dtype)
        boxes = boxes * self.scale - 0.5 * self.half_pixel
        for pooled, (left, top, right, bottom), image in zip(result, boxes, images, strict=True):
            rows, down = self._taps(top, bottom, self.size[0], x.shape[1])
            columns, across = self._taps(left, right, self.size[1], x.shape[2])
            TENSOR_BYTES.check(rows.size * columns.size * x[0, 0, 0].nbytes)
            terms = x[image][rows][:, :, columns] * np.multiply.outer(down, across)[..., None]
            if terms.size:
                samples = rows.shape[1] * columns.shape[1] // 4
                pooled[...] = terms.max((1, 3)) if self.largest else terms.sum((1, 3)) / samples
        return result

    def _taps(self, start: float, end: float, bins: int, size: int) -> tuple[Array, Array]:
        """Indices and weights `[bins, 2 * samples]` along one axis."""
        step = (end - start if self.half_pixel else max(end - start, 1)) / bins
        samples = self.samples if self.samples > 0 else max(math.ceil(step), 0)
        TENSOR_BYTES.check(bins * samples * 64)
        points = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * step
        inside = np.tile((points >= -1) & (points <= size), 2)
        low, share = np.divmod(np.clip(points, 0, size - 1), 1)
        indices = np.minimum(np.hstack([low, low + 1]), size - 1).astype(np.intp)
        return indices, np.hstack([1 - share, share]) * inside
