"""Max and average pooling."""

import math
from collections.abc import Callable, Sequence

from shoal.backends.cpu_acc.codegen.blocks import Block, computed_as
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, F64, I32, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels import tables
from shoal.backends.cpu_acc.kernels.axes import Axis, as_image, as_plane, window_axes
from shoal.backends.cpu_acc.kernels.epilogue.elementwise import dequantized
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import clamp, quantize
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue, Operand, Register
from shoal.backends.cpu_acc.kernels.lines import Fold, total
from shoal.backends.cpu_acc.kernels.mapping import forward
from shoal.backends.cpu_acc.kernels.reductions import fold, largest
from shoal.backends.cpu_acc.kernels.sliding import Combiner, Tap, slide
from shoal.graph.ir import DType, Node, Tensor
from shoal.graph.ops import AveragePool, Pool
from shoal.graph.shapes.symbolic import is_symbolic, same_shape

LONGEST_WINDOW = 256
SMALL_WINDOW = 25  # larger ones take two passes, across and then down


def covers_all(op: Pool, x: Tensor) -> bool:
    is_plain = op.window.spans == op.kernel and same_shape(op.kernel, x.shape[1:-1])
    return (
        is_plain
        and op.window.output(op.kernel) == (1,) * len(op.kernel)
        and not any(map(any, op.window.pads(op.kernel)))
    )


def max_pool(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    epilogue.begin_with(clamp(node))
    _pool(steps, node, largest(node.inputs[0].dtype, keeps_nan=True), epilogue)


def average_pool(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    op, (x,), clamped = node.op, node.inputs, clamp(node)
    assert isinstance(op, AveragePool)
    sizes, outputs = x.dims[1:-1], node.output.dims[1:-1]

    def counts(dtype: DType, divisor: int = 1) -> Operand:
        if not is_symbolic(*sizes):
            return epilogue.constant(op.counts(sizes) // divisor, dtype)
        if not any(axis.is_padded for axis in window_axes(op.window, sizes, outputs)) or (
            op.count_padding and not op.ceil_mode
        ):
            return epilogue.constant(math.prod(op.kernel) // divisor, dtype)
        table = epilogue.operand(steps.table(tables.pool_counts, node, sizes, (1, *outputs, 1)))
        return lambda register: (table(register) // divisor).to(dtype)

    if x.quantization and op.rounding != "float":
        count, half = counts(F64), counts(I32, 2)

        def mean(register: Register, sums: Value) -> Value:
            rounded = (sums < 0).select(sums - half(register), sums + half(register))
            return clamped(register, (rounded.to(F64) / count(register)).to(I32))

        epilogue.begin_with(mean)
        return _pool(steps, node, total(x.dtype), epilogue)
    count = counts(F32)

    def real_mean(register: Register, sums: Value) -> Value:
        real = sums / count(register)
        return clamped(register, quantize(real, node.output, "float") if x.quantization else real)

    epilogue.begin_with(real_mean)
    if not x.quantization:
        return _pool(steps, node, total(F32), epilogue)
    # One pass adds in CpuRef's order, on which the rounding depends.
    image, source = as_image(x.rank), forward(steps, steps.read(x))
    pooler = _Pooler(source, total(F32), lambda value: dequantized(value, x))
    pooler.pad_value = x.quantized.zero_point
    axes = as_plane(window_axes(op.window, x.dims[1:-1], node.output.dims[1:-1]))
    return slide(steps, source.map(image), axes, pooler, epilogue.map(image))


def _pool(steps: Steps, node: Node, how: Fold, epilogue: Epilogue) -> None:
    op, (source,) = node.op, node.inputs
    assert isinstance(op, Pool)
    x, image = steps.read(source), as_image(source.rank)
    if covers_all(op, source):
        return fold(steps, x, range(1, source.rank - 1), how, epilogue)
    down, across = as_plane(window_axes(op.window, source.dims[1:-1], node.output.dims[1:-1]))
    x = forward(steps, x).map(image)
    if math.prod(op.kernel) > SMALL_WINDOW and min(down.taps, across.taps) > 1:
        narrow = steps.temporary((*x.shape[:2], across.outputs, x.shape[3]), computed_as(x.dtype))
        slide(steps, x, (Axis(down.inputs, down.inputs), across), _Pooler(x, how), Epilogue(narrow))
        x, across = narrow, Axis(across.outputs, across.outputs)
    return slide(steps, x, (down, across), _Pooler(x, how), epilogue.map(image))


class _Pooler(Combiner):
    def __init__(
        self, x: TensorView, how: Fold, convert: Callable[[Value], Value] = lambda v: v
    ) -> None:
        self._x, self._how, self._convert = x, how, convert
        self.pad_value = how.start

    def start(self, kernel: Kernel, block: Block) -> Value:
        return kernel.number(self._how.start, self._how.dtype, kernel.target.lanes)

    def operand(self, lines: Sequence[Value]) -> Value:
        return self._convert(lines[0].to(computed_as(self._x.dtype)) - self._x.flip)

    def add(self, kernel: Kernel, block: Block, total: Value, operand: Value, tap: Tap) -> Value:
        return self._how.combine(total, operand)
