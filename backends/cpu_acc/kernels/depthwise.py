"""Depthwise convolution: by multiply-adds of floats or integers, or by dot products of bytes."""

from collections.abc import Sequence

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import Block
from shoal.backends.cpu_acc.codegen.instructions import interleave
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I8, I16, I32, Value, join
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.axes import Axes
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.layer import Layer
from shoal.backends.cpu_acc.kernels.mapping import copy, forward
from shoal.backends.cpu_acc.kernels.sliding import Combiner, Tap, slide
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, DType

MOST_TAPS = 128  # so that sums of 8-bit products stay below 2**23, and exact in float32


def depthwise(steps: Steps, x: TensorView, axes: Axes, layer: Layer, epilogue: Epilogue) -> None:
    if (multiplier := epilogue.shape[-1] // x.shape[-1]) > 1:
        repeated = steps.temporary((*x.shape, multiplier), x.dtype)
        copy(steps, x.map(lambda array: array[..., None]), repeated)
        x = repeated.reshape((*x.shape[:-1], -1))
    x = forward(steps, x)
    combiner: Combiner
    if layer.is_float:
        combiner = _Floats(layer.weights, layer.bias, steps.floats)
    elif steps.target.has_dot_products and axes[0].taps > 1:
        combiner = _Dots(steps.target, x, layer)
    elif steps.target.is_arm:
        combiner = _Integers(x, layer)
    else:
        bias = layer.bias_for(layer.zero_point + x.flip)
        if np.abs(bias).max() < 2**23:
            combiner = _Floats(layer.weights, bias)
        else:
            combiner, stored = (
                _Floats(layer.weights, np.zeros_like(bias)),
                epilogue.constant(bias, I32),
            )
            epilogue.begin_with(lambda register, value: value.to(I32) + stored(register))
    combiner.pad_value = layer.zero_point
    slide(steps, x, axes, combiner, epilogue)


def _by_channel(kernel: Kernel, block: Block, numbers: Array, dtype: DType) -> Value:
    table = kernel.constant(numbers, dtype) + block.origin[-1]
    return table.gather(block.offsets((1,)))


class _Floats(Combiner):
    def __init__(self, weights: Array, bias: Array, dtype: DType = F32) -> None:
        self._weights, self._bias, self._dtype = weights[..., 0], bias, dtype
        self.width = 4 // dtype.itemsize
        self._loaded: dict[object, Value] = {}

    def start(self, kernel: Kernel, block: Block) -> Value:
        self._loaded.clear()
        return _by_channel(kernel, block, self._bias, self._dtype)

    def operand(self, lines: Sequence[Value]) -> Value:
        (values,) = lines
        return values.to(self._dtype) if values.dtype.kind == "f" else values.to(I32).to(F32)

    def add(self, kernel: Kernel, block: Block, total: Value, operand: Value, tap: Tap) -> Value:
        (down,), across = tap
        key = tap, block.cells.count(None)
        if key not in self._loaded:
            self._loaded[key] = _by_channel(
                kernel, block, self._weights[:, down, across], self._dtype
            )
        return operand.fma(self._loaded[key], total)


class _Integers(Combiner):
    """Arm's multiplies of eight lanes. Where weights allow, two products are added in 16 bits."""

    width = 2

    def __init__(self, x: TensorView, layer: Layer) -> None:
        self._weights = layer.weights[..., 0]
        self._dtype = I8 if np.abs(self._weights).max() < 128 else I16
        shift = int(np.iinfo(I8).min - np.iinfo(x.dtype).min)
        self._flips = shift != x.flip
        self._bias = layer.bias_for(layer.zero_point + shift)
        self._waiting: dict[Block, Value] = {}
        self.registers = 3 if self._dtype == I8 else 2

    def start(self, kernel: Kernel, block: Block) -> Value:
        return _by_channel(kernel, block, self._bias, I32)

    def operand(self, lines: Sequence[Value]) -> Value:
        values = lines[0].to(I8)
        return (values ^ -128 if self._flips else values).to(I16)

    def add(self, kernel: Kernel, block: Block, total: Value, operand: Value, tap: Tap) -> Value:
        (down,), across = tap
        weights = _by_channel(kernel, block, self._weights[:, down, across], self._dtype).to(I16)
        if self._dtype == I16:
            return total + operand.to(I32) * weights.to(I32)
        if block not in self._waiting:
            self._waiting[block] = operand * weights
            return total
        return total + (self._waiting.pop(block) + operand * weights).to(I32)

    def end(self, block: Block, total: Value) -> Value:
        return (
            total + self._waiting.pop(block).opaque().to(I32) if block in self._waiting else total
        )


class _Dots(Combiner):
    depth = 4

    def __init__(self, target: Target, x: TensorView, layer: Layer) -> None:
        self._madd = multiply_add.for_bytes(target, rows=1)
        if target.is_arm:  # eight channels take no more loads than four, and few more zips
            self.width = self.registers = 2
        shift = int(np.iinfo(self._madd.data).min - np.iinfo(x.dtype).min)
        self._flips = shift != x.flip
        self._bias = layer.bias_for(layer.zero_point + shift)
        # Weights less a zero point may not fit a byte: they are then the sum of two or three.
        self._pieces, rest = list[Array](), layer.weights[..., 0]
        while rest.any() or not self._pieces:
            self._pieces.append(rest.clip(-128, 127))
            rest = rest - self._pieces[-1]

    def start(self, kernel: Kernel, block: Block) -> Value:
        return _by_channel(kernel, block, self._bias, I32)

    def operand(self, lines: Sequence[Value]) -> Value:
        values = _interleaved(lines).to(self._madd.data)
        return values ^ 128 if self._flips else values

    def add(self, kernel: Kernel, block: Block, total: Value, operand: Value, tap: Tap) -> Value:
        downs, across = tap
        for piece in self._pieces:
            quads = np.zeros((len(piece), 4), I8)
            for line, down in enumerate(downs):
                if down is not None:
                    quads[:, line] = piece[:, down, across]
            if piece is self._pieces[0] or quads.any():
                weights = _by_channel(kernel, block, quads.view(I32), I32).bits_as(I8)
                total = self._madd.step(total, operand, weights)
        return total


def _interleaved(lines: Sequence[Value]) -> Value:
    """A register with a byte of each line in every lane. Bytes of absent lines are arbitrary."""
    code, dtype = lines[0].code, lines[0].dtype
    if not code.target.is_avx512:
        return interleave([*lines, *[lines[-1]] * 3][:4])
    # Given these as plain shuffles, LLVM merges them, and then needs twice as many.
    pairs = [join(lines[at : at + 2]).bits_as(I32) for at in range(0, len(lines), 2)]
    tables = [pair.pick([*range(pair.lanes), *[None] * (16 - pair.lanes)]) for pair in pairs]
    places = [start + part for part in range(4) for start in (0, 4, 16, 20)]
    order = code.numbers(places, I32).opaque()
    permute = "llvm.x86.avx512.vpermi2var.d.512"
    words = code.call(permute, order, tables[0].frozen(), order, tables[-1].frozen())
    return words.bits_as(dtype).pick([n // 16 * 16 + n % 4 * 4 + n % 16 // 4 for n in range(64)])
