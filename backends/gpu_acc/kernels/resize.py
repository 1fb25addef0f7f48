"""Resampling. The operator supplies each axis's taps, and the order in which they are summed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shoal.backends.gpu_acc.kernels import movement
from shoal.backends.gpu_acc.kernels.code import ClCode, Lanes, register_type
from shoal.backends.gpu_acc.kernels.elementwise import channels_of, per_element
from shoal.backends.gpu_acc.kernels.indexing import coordinate, lanes_for, offset, strides_of
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.kernels.quantized import dequantize, every_byte, look_up, quantize
from shoal.backends.gpu_acc.strided import flat_indices
from shoal.graph.ir import Array, Node
from shoal.graph.ops import Resize

MAX_AXES = 4


class Tap(NamedTuple):
    """The names of two variables."""

    offset: str
    weight: str


def refusal(node: Node) -> str | None:
    assert isinstance(node.op, Resize)
    if node.op.mode != "nearest" and (node.op.antialias or len(node.op.axes) > MAX_AXES):
        return f"it interpolates along at most {MAX_AXES} axes, and without antialiasing"
    return movement.refusal(node)


def generate(code: ClCode) -> ClKernel:
    node, op = code.node, code.node.op
    assert isinstance(op, Resize)
    op, (x, sizes, *_) = op.resolved_for(node), node.inputs
    if op.mode == "nearest":
        lanes = movement.rearranged(code, op.real(flat_indices(x), sizes.constant))
        if x.quantization:
            table = replace(op, axes=()).through_floats(node, every_byte(x), np.zeros(0, int))
            lanes = look_up(code, table, lanes)
        return per_element(code, lanes)
    sampler = _Sampler(code, op)
    keeps_scale = x.quantization and x.quantization == node.output.quantization
    if keeps_scale and op.rounding != "float" and op.mode == "linear" and len(op.axes) == 2:
        return per_element(code, sampler.stored_bilinear())
    lanes = sampler.real()
    if x.quantization:
        lanes = [quantize(lane, node.output, op.rounding) for lane in lanes]
    return per_element(code, lanes, 4 ** len(op.axes))  # a cubic has four taps on each axis


class _Sampler:
    def __init__(self, code: ClCode, op: Resize) -> None:
        self._code, self._op, self._x = code, op, code.node.inputs[0]
        self._pointer = code.pointer(self._x)
        self._old, self._new = self._x.dims, code.result.dims
        self._width = 1 if self._x.rank - 1 in op.axes else lanes_for(channels_of(self._x))
        kept = [s * (axis not in op.axes) for axis, s in enumerate(strides_of(self._old))]
        self._start = code.let("uint", offset("at", self._new, kept, self._pointer.item_stride))

    def real(self) -> Lanes:
        axes = []
        for axis in self._op.axes:
            indices, weights = self._op.taps(axis, self._old[axis], self._new[axis])
            used = weights.any(0)
            axes.append(self._taps(axis, indices[:, used], weights[:, used].astype(np.float32)))
        return self._interpolated(axes, [])

    def stored_bilinear(self) -> Lanes:
        dtype = self._x.dtype
        down, across = (
            self._taps(axis, *self._op.stored_taps(dtype, self._old[axis], self._new[axis]))
            for axis in self._op.axes
        )
        terms = [
            [f"{lane} * {row.weight} * {column.weight}" for lane in self._read([row, column])]
            for column in across
            for row in down
        ]
        rounded = "(int)({} + 0.5f)" if dtype == np.uint8 else "rounding_shift({}, 20)"
        return [rounded.format(" + ".join(lane)) for lane in zip(*terms, strict=True)]

    def _interpolated(self, axes: Sequence[Sequence[Tap]], chosen: Sequence[Tap]) -> Lanes:
        """The first axis is summed first, as in NumPy: the order affects a quantised result."""
        if not axes:
            lanes = self._read(chosen)
            return [dequantize(lane, self._x) for lane in lanes] if self._x.quantization else lanes
        terms = [
            [f"{lane} * {tap.weight}" for lane in self._interpolated(axes[:-1], [*chosen, tap])]
            for tap in axes[-1]
        ]
        return [self._code.let("float", " + ".join(lane)) for lane in zip(*terms, strict=True)]

    def _read(self, taps: Sequence[Tap]) -> Lanes:
        index = " + ".join([self._start, *(tap.offset for tap in taps)])
        return self._code.load(self._pointer, index, self._width)

    def _taps(self, axis: int, indices: Array, weights: Array) -> list[Tap]:
        code, count = self._code, indices.shape[1]
        offsets = code.table(indices * strides_of(self._old)[axis], np.int32)
        shares = code.table(weights, np.float32 if weights.dtype.kind == "f" else np.int32)
        places = [f"{coordinate('at', self._new, axis)} * {count} + {tap}" for tap in range(count)]
        return [
            Tap(
                code.let("uint", offsets.load(place)),
                code.let(register_type(shares.dtype), shares.load(place)),
            )
            for place in places
        ]
