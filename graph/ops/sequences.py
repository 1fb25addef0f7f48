"""Operators that count, accumulate or reverse along one axis."""

import math
from typing import ClassVar

import numpy as np

from shoal.graph.ir import Array, Node, Op, Spec, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.ops.numeric import Numeric
from shoal.graph.ops.rules import like_input, new_symbols, per_output
from shoal.graph.ops.shapes import common_dim, with_dim

__all__ = ["CumProd", "CumSum", "Range", "ReverseSequence"]


class Range(Op):
    """From `start` up to `limit`, which is left out, in steps of `delta`."""

    shape_operands = (0, 1, 2)
    symbols = new_symbols
    operations = per_output

    def infer(self, start: Tensor, limit: Tensor, delta: Tensor) -> Spec:
        values = [tensor.value for tensor in (start, limit, delta) if tensor.value is not None]
        if len(values) == 3:
            return Spec((_count(*values),), start.dtype)
        if delta.value is None or not delta.value.item() or any(v.item() % 1 for v in values):
            return Spec((None,), start.dtype)
        (first,), (end,) = start.entries, limit.entries
        if first is None or end is None:
            return Spec((None,), start.dtype)
        count = -((first - end) // int(delta.value.item()))
        return Spec((0 if count < 0 else count,), start.dtype)

    def evaluate(self, node: Node, start: Array, limit: Array, delta: Array) -> Array:
        count = _count(start, limit, delta)
        TENSOR_BYTES.check(count * start.itemsize)
        return np.asarray(start.item() + np.arange(count) * delta.item())


class Cumulative(Numeric):
    """Running results. With `exclusive`, each leaves out its own element."""

    symbols = like_input
    operations = per_output
    function: ClassVar[np.ufunc]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Tensor) -> Spec:
        with_dim(x.shape, self.axis, None)
        return Spec(x.shape, x.dtype)

    def real(self, x: Array) -> Array:
        order = slice(None, None, -1 if self.reverse else 1)
        running = self.function.accumulate(np.moveaxis(x, self.axis, 0)[order], 0)
        if self.exclusive:
            first = np.full_like(running[:1], self.function.identity)
            running = np.concatenate([first, running[:-1]])
        return np.moveaxis(running[order], 0, self.axis)


class CumSum(Cumulative):
    function = np.add


class CumProd(Cumulative):
    function = np.multiply


class ReverseSequence(Op):
    """Reverses the first `lengths[i]` steps of each sequence `i`."""

    moves_data = True
    symbols = like_input
    operations = per_output
    batch_axis: int
    time_axis: int

    def infer(self, x: Tensor, lengths: Tensor) -> Spec:
        common_dim(x.shape[self.batch_axis], *lengths.shape)
        return Spec(x.shape, x.dtype)

    def evaluate(self, node: Node, x: Array, lengths: Array) -> Array:
        result = x.copy()
        sequences = np.moveaxis(result, (self.batch_axis, self.time_axis), (0, 1))
        for sequence, length in zip(sequences, lengths.tolist(), strict=True):
            if not 0 <= length <= len(sequence):
                raise ValueError(f"a sequence of {len(sequence)} steps has no length {length}")
            sequence[:length] = sequence[:length][::-1]
        return result


def _count(start: Array, limit: Array, delta: Array) -> int:
    span, step = limit.item() - start.item(), delta.item()
    if not step or not math.isfinite(span / step):
        raise ValueError(f"steps of {step} never cover {span}")
    return max(int(-(-span // step)) if start.dtype.kind in "iu" else math.ceil(span / step), 0)
