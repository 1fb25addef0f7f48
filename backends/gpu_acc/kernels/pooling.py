"""Maximum and average pooling."""

import math
from dataclasses import replace

import numpy as np

from shoal.backends.gpu_acc.kernels import reductions
from shoal.backends.gpu_acc.kernels.code import ClCode, Lanes
from shoal.backends.gpu_acc.kernels.elementwise import clamped, per_element
from shoal.backends.gpu_acc.kernels.indexing import lanes_for
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.kernels.quantized import dequantize, every_byte, look_up, quantize
from shoal.backends.gpu_acc.kernels.windows import SlidingWindow
from shoal.graph.ir import Node
from shoal.graph.ops import AveragePool, MaxPool, Pool
from shoal.graph.ops.pooling import LONGEST_ORDERED_SUM
from shoal.graph.ops.reduction import LONGEST_BYTE_SUM

KINDS = (MaxPool, AveragePool)

_FLOAT = np.dtype(np.float32)


def refusal(node: Node) -> str | None:
    assert isinstance(node.op, KINDS)
    most = LONGEST_ORDERED_SUM if _adds_in_order(node) else LONGEST_BYTE_SUM
    is_long = node.output.quantization and math.prod(node.op.kernel) > most
    return f"its quantised windows hold at most {most} values" if is_long else None


def _adds_in_order(node: Node) -> bool:
    """With ONNX's rounding, a quantised average is summed in floats, whose order matters."""
    op = node.op
    return isinstance(op, AveragePool) and op.rounding == "float" and bool(node.output.quantization)


def generate(code: ClCode) -> ClKernel:
    op, x = code.node.op, code.node.inputs[0]
    assert isinstance(op, KINDS)
    in_order = _adds_in_order(code.node)
    kind = "int" if x.quantization and not in_order else "float"
    operation = "LARGER" if isinstance(op, MaxPool) else "PLUS"
    if _is_global(op, x.dims[1:-1]) and not in_order:
        axes = tuple(range(1, x.rank - 1))
        return reductions.fold(code, axes, kind, operation, lambda t: _pooled(code, op, t, kind))

    width, pointer, channels = lanes_for(x.dims[-1]), code.pointer(x), x.dims[-1]
    pads, pixels = op.window.pads(x.dims[1:-1]), code.result.dims[:-1]
    sliding = SlidingWindow(op.window, pads, x.dims, pixels, 1, pointer.item_stride)
    access = sliding.forward(f"at / {channels}", "tap")
    totals = [f"total{lane}" for lane in range(width)]
    runs, taps = [f"run{lane}" for lane in range(width)], math.prod(op.kernel)
    length = reductions.run_length(taps)

    def declare(names: Lanes) -> None:
        code.add(*(f"{kind} {name} = {reductions.identity(operation, kind)};" for name in names))

    def combine(names: Lanes, terms: Lanes) -> None:
        code.add(*(f"{n} = {operation}({n}, {t});" for n, t in zip(names, terms, strict=True)))

    declare(totals)
    code.add(f"for (uint first = 0; first < {taps}; first += {length}) {{")
    declare(runs)
    code.add(f"for (uint tap = first; tap < min(first + {length}, {taps}u); tap++)")
    code.add(f"if ({access.inside}) {{")
    lanes = code.load(pointer, f"{access.element} + channel", width)
    combine(runs, [dequantize(lane, x) if in_order else lane for lane in lanes])
    code.add("}")
    combine(totals, runs)
    code.add("}")
    return per_element(code, _pooled(code, op, totals, kind), taps)


def _is_global(op: Pool, sizes: tuple[int, ...]) -> bool:
    window = op.window
    return window.kernel == window.spans == sizes and not any(map(any, window.pads(sizes)))


def _pooled(code: ClCode, op: MaxPool | AveragePool, totals: Lanes, kind: str) -> Lanes:
    """The results, from each window's largest value or sum."""
    node = code.node
    x, output = node.inputs[0], node.output
    if isinstance(op, MaxPool):
        if not x.quantization:
            return clamped(code, totals, op.clamp, _FLOAT)
        single = replace(op, kernel=(1,), strides=(), dilations=(), padding="valid")
        (table,) = replace(node, op=single).evaluate(every_byte(x).reshape(1, 1, -1))
        lowest = np.iinfo(x.dtype).min  # of a window that lies wholly in the padding
        return look_up(code, table, [f"max({total}, {lowest})" for total in totals])

    counts = op.counts(x.dims[1:-1]).ravel()
    pixel = f"at / {x.dims[-1]} % {counts.size}"
    if kind == "int":
        count = code.let("int", code.table(np.maximum(counts, 1), np.int32).load(pixel))
        low, high = op.stored_bounds(output)
        means = [f"({t} + ({t} < 0 ? -{count} : {count}) / 2) / {count}" for t in totals]
        return [f"min(max({mean}, {low}), {high})" for mean in means]
    with np.errstate(divide="ignore"):
        divisors = (counts.astype(_FLOAT), 1 / counts.astype(_FLOAT))
    count, inverse = (code.let("float", code.table(table).load(pixel)) for table in divisors)
    means = clamped(code, [f"divide({t}, {count}, {inverse})" for t in totals], op.clamp, _FLOAT)
    return [quantize(mean, output, op.rounding) for mean in means] if x.quantization else means
