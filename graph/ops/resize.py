"""Resampling, one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np

from shoal.graph.ir import Array, DType, KnownSymbols, Node, Spec, Symbols, Tensor
from shoal.graph.ops.numeric import Numeric
from shoal.graph.ops.rules import without
from shoal.graph.ops.shapes import with_dim
from shoal.graph.quantization import rounding_shift
from shoal.graph.work import elements

__all__ = ["Resize"]

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis

_FRACTION_BITS = 10
_TIE_WIDTH = 1e-6  # ONNX Runtime takes a position this near to a half for a tie

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
]
Nearest = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "ceil_if_shrinking"]


class Resize(Numeric):
    """Gives `axes` the sizes in the second input. The attributes mean what they do in ONNX.

    `scales`, one for each axis, stand in for the ratios of the sizes when coordinates are mapped.
    Computed scales are a third input instead.

    Coordinates are mapped in float32, whose rounding decides which neighbour is the nearest. They
    are divided by the scale as in ONNX Runtime or, with `single_precision`, multiplied by its
    inverse as in TFLite.
    """

    shape_operands = (1, 2)
    axes: tuple[int, ...]
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinates: Coordinates = "half_pixel"
    nearest: Nearest = "floor"
    scales: tuple[float, ...] = ()
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    single_precision: bool = False

    def infer(self, x: Tensor, sizes: Tensor, scales: Tensor | None = None) -> Spec:
        if scales and scales.shape != (len(self.axes),):
            raise ValueError("it takes one scale for each axis")
        shape = x.shape
        for axis, size in zip(self.axes, sizes.entries, strict=True):
            if size is not None and size < 0:
                raise ValueError(f"{size} is no size")
            shape = with_dim(shape, axis, size)
        return Spec(shape, x.dtype)

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return without(known.of(node.inputs[0]), self.axes)

    def operations(self, node: Node) -> int:
        return elements(node.output) * TAPS[self.mode] * len(self.axes)

    def resolved(self, shape: Sequence[int], sizes: Array, scales: Array | None = None) -> Self:
        """The operator whose `taps` hold for these operands."""
        if [shape[axis] for axis in self.axes] == sizes.tolist():
            return replace(self, scales=())  # ONNX Runtime and PyTorch copy, whatever the scales
        return self if scales is None else replace(self, scales=tuple(scales.tolist()))

    def resolved_for(self, node: Node) -> Self:
        """`resolved`, for a node of fixed shapes."""
        sizes = np.take(node.output.dims, self.axes)
        return self.resolved(node.inputs[0].dims, sizes, *(t.constant for t in node.inputs[2:]))

    def repeats(self, axis: int, factor: int) -> bool:
        """Whether an axis of any size that grows by this factor has each element so many times."""
        scale = self.scales[self.axes.index(axis)] if self.scales else factor
        # Then float32 is exact, and the rounding is the same in every period.
        is_exact = scale == factor and factor in (1, 2, 4, 8, 16, 32)
        is_periodic = self.coordinates in ("asymmetric", "half_pixel", "tf_half_pixel_for_nn")
        if self.mode != "nearest" or not (is_exact and is_periodic):
            return False
        return bool(
            (self.taps(axis, 3, 3 * factor)[0].ravel() == np.arange(3).repeat(factor)).all()
        )

    def real(self, x: Array, sizes: Array, scales: Array | None = None) -> Array:
        op = self.resolved(x.shape, sizes, scales)
        for axis, size in zip(self.axes, sizes.tolist(), strict=True):
            indices, weights = op.taps(axis, x.shape[axis], size)
            if self.mode == "nearest":
                x = np.take(x, indices[:, 0], axis)
                continue
            weights = weights.astype(np.result_type(x.dtype, np.float32))
            terms = _terms(axis, x.ndim, indices, weights)
            x = np.asarray(sum(np.take(x, index, axis) * weight for index, weight in terms))
        return x

    def fixed_point(self, node: Node, x: Array, sizes: Array, *scales: Array) -> Array:
        is_bilinear = self.mode == "linear" and len(self.axes) == 2 and not self.antialias
        keeps_scale = node.inputs[0].quantization == node.output.quantization
        if not (is_bilinear and keeps_scale and sizes.all()):
            return self.through_floats(node, x, sizes, *scales)
        down, across = (
            _terms(axis, x.ndim, *self.stored_taps(x.dtype, x.shape[axis], size))
            for axis, size in zip(self.axes, sizes.tolist(), strict=True)
        )
        # The order of the terms and of their factors decides how float32 rounds.
        total = sum(
            np.take(np.take(x, rows, self.axes[0]), columns, self.axes[1]) * share_y * share_x
            for columns, share_x in across
            for rows, share_y in down
        )
        if x.dtype == np.uint8:
            return np.asarray(np.trunc(total + np.float32(0.5)))
        return rounding_shift(np.asarray(total), 2 * _FRACTION_BITS)

    def stored_taps(self, dtype: DType, old: int, new: int) -> tuple[Array, Array]:
        """`taps` for a quantised bilinear resize: weights are float32 for uint8, else Q10."""
        if dtype == np.uint8:
            one, centres = 1, self._single_centres(old, new)
        else:
            spanned, steps = self._ratio(old, new)
            one = 1 << _FRACTION_BITS
            step = (spanned * one + steps // 2) // steps
            offset = step // 2 - one // 2 if self.coordinates == "half_pixel" else 0
            centres = np.arange(new) * step + offset
        indices = np.clip([centres // one, -(-centres // one)], 0, old - 1)
        share = centres - indices[0] * one
        return indices.T.astype(np.int64), np.stack([one - share, share], 1)

    def taps(self, axis: int, old: int, new: int) -> tuple[Array, Array]:
        """The input positions and weights, both `[new, taps]`, that make each output position."""
        if not old or not new:
            return np.zeros((new, 1), np.int64), np.ones((new, 1))
        scale = float(np.float32(self.scales[self.axes.index(axis)] if self.scales else new / old))
        if old == new and (scale == 1 or self.antialias):
            return np.arange(new)[:, None], np.ones((new, 1))
        centres = self._centres(old, new, scale).astype(np.float64)[:, None]
        if self.mode == "nearest":
            indices = self._nearest(centres, scale)
            weights = np.ones_like(centres)
        else:
            shrink = min(scale, 1) if self.antialias else 1
            radius = math.ceil((1 if self.mode == "linear" else 2) / shrink)
            indices = np.floor(centres) + np.arange(1 - radius, radius + 1)
            weights = self._filter(np.abs(indices - centres) * shrink)
            if self.exclude_outside:
                weights = weights * ((indices >= 0) & (indices < old))
            weights = weights / weights.sum(1, keepdims=True)
        return np.clip(indices, 0, old - 1).astype(np.int64), weights

    def _centres(self, old: int, new: int, scale: float) -> Array:
        """Where each output position falls in the input."""
        if self.single_precision:
            return self._single_centres(old, new)
        positions = np.arange(new, dtype=np.float32)
        match self.coordinates:
            case "asymmetric":
                return positions / scale
            case "align_corners":
                return positions * (old - 1) / max(new - 1, 1)
            case "tf_half_pixel_for_nn":
                return (positions + 0.5) / scale
            case "pytorch_half_pixel" if new == 1:
                return positions
            case "half_pixel_symmetric":  # ONNX Runtime sums this one in float64
                offset = old / 2 * (1 - new / (np.float32(scale) * old))
                centres = offset + (positions.astype(np.float64) + 0.5) / scale - 0.5
                return np.asarray(centres, np.float32)
        return (positions + 0.5) / scale - 0.5

    def _ratio(self, old: int, new: int) -> tuple[int, int]:
        return (old - 1, new - 1) if self.coordinates == "align_corners" and new > 1 else (old, new)

    def _single_centres(self, old: int, new: int) -> Array:
        spanned, steps = self._ratio(old, new)
        before = 0.5 * (self.coordinates in ("half_pixel", "tf_half_pixel_for_nn"))
        after = 0.5 * (self.coordinates == "half_pixel")
        step = np.float32(spanned) / np.float32(steps)
        return np.asarray((np.arange(new, dtype=np.float32) + before) * step - after)

    def _nearest(self, centres: Array, scale: float) -> Array:
        half = 0.5 if self.single_precision else 0.5 + _TIE_WIDTH
        offset = {"round_prefer_floor": -half, "round_prefer_ceil": half}.get(self.nearest, 0)
        rounds_up = self.nearest in ("ceil", "round_prefer_floor") or (
            self.nearest == "ceil_if_shrinking" and scale < 1
        )
        return np.asarray(np.ceil(centres + offset) if rounds_up else np.floor(centres + offset))

    def _filter(self, distances: Array) -> Array:
        if self.mode == "linear":
            return np.asarray(np.maximum(1 - distances, 0))
        a = self.cubic_a
        near = np.polyval([a + 2, -a - 3, 0, 1], distances)
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], distances)
        return np.where(distances <= 1, near, np.where(distances < 2, far, 0))


def _terms(axis: int, rank: int, indices: Array, weights: Array) -> list[tuple[Array, Array]]:
    """For each tap, its positions and its weights, shaped to multiply along the axis."""
    along = (-1,) + (1,) * (rank - axis - 1)
    return [(index, w.reshape(along)) for index, w in zip(indices.T, weights.T, strict=True)]
