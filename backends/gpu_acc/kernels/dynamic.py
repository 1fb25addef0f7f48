"""ONNX's dynamic quantisation, in which each item has a scale and a zero point of its own."""

from dataclasses import replace

import numpy as np

from shoal.backends.compiler.operands import BYTES, are_constant_when_bound
from shoal.backends.gpu_acc.kernels import products, reductions
from shoal.backends.gpu_acc.kernels.code import ClCode
from shoal.backends.gpu_acc.kernels.elementwise import channels_of, finish, per_element
from shoal.backends.gpu_acc.kernels.indexing import lanes_for
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.kernels.quantized import per_channel
from shoal.graph.ir import Array, Node
from shoal.graph.quantization import Quantization

_MIDDLE = 128


def quantize_refusal(node: Node) -> str | None:
    return None if node.inputs[0].dtype == np.float32 else "its DynamicQuantize is for float32"


def quantize(code: ClCode) -> ClKernel:
    (x,), (values, scale, zero) = code.node.inputs, code.node.outputs
    if code.result is not values:
        is_scale, axes = code.result is scale, tuple(range(x.rank))
        result = ["value" if is_scale else _saturated("value")]
        return reductions.per_row(code, axes, "range", result, IS_SCALE=int(is_scale))
    (step,), (shift,) = code.operand(scale, 1), code.operand(zero, 1)
    inverse = code.let("float", f"quotient(1, {step})")
    reals = code.operand(x, lanes_for(channels_of(x)))
    return per_element(
        code, [_saturated(f"rint(divide({r}, {step}, {inverse})) + {shift}") for r in reals]
    )


def dense_refusal(node: Node) -> str | None:
    x, _, _, weights, bias = node.inputs
    if (
        x.dtype != np.uint8
        or weights.dtype not in BYTES
        or not are_constant_when_bound(weights, bias)
    ):
        return "its DynamicDense takes uint8, constant weights of 8 bits and a constant bias"
    return products.depth_refusal(weights.shape[1:])


def dense(code: ClCode) -> ClKernel:
    """Sums as if the zero point were in the middle, and corrects for it in the epilogue."""
    x, scale, zero, weights, bias = code.node.inputs

    def finish_sums(code: ClCode, width: int, _: Array | None) -> None:
        (step,), (shift,) = code.operand(scale, 1), code.operand(zero, 1)
        totals = weights.quantized.centre(weights.constant).sum(1).astype(np.int32)
        columns = zip(
            code.split("int", "value", width),
            per_channel(code, totals, width),
            per_channel(code, np.array(weights.quantized.scales, np.float32), width),
            code.operand(bias, width),
            strict=True,
        )
        lanes = [
            f"(float)({value} - ({shift} - {_MIDDLE}) * {total}) * ({step} * {unit}) + {addend}"
            for value, total, unit, addend in columns
        ]
        finish(code, lanes)

    centred = replace(x, quantization=Quantization.per_tensor(1, _MIDDLE))
    return products.layer(code, centred, weights, finish_sums)


def _saturated(real: str) -> str:
    return f"fmin(fmax({real}, 0.0f), 255.0f)"
