"""The operands and the epilogue of a sum of products."""

import numpy as np
from numpy.typing import DTypeLike

from shoal.backends.gpu_acc.kernels.code import ClCode, ClPointer, Lanes, vector_type
from shoal.backends.gpu_acc.kernels.elementwise import clamped, finish
from shoal.backends.gpu_acc.kernels.kernel import Macros
from shoal.backends.gpu_acc.kernels.quantized import per_channel, rescale, stored
from shoal.backends.gpu_acc.storage import HALF
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.ir import Array, Tensor
from shoal.graph.ops import Product


def unit_of(x: Tensor) -> str:
    """The type of the sums."""
    return "int" if x.quantization else "float"


def unit_macros(x: Tensor, is_packed: bool = False) -> Macros:
    multiply_add = "dot_bytes4" if is_packed else "TIMES_PLUS" if x.quantization else "fma"
    return {"UNIT": unit_of(x), "UNIT4": f"{unit_of(x)}4", "MULTIPLY_ADD": multiply_add}


def partial_sums(x: Tensor, target: GpuTarget, is_packed: bool) -> Macros:
    """A Mali multiplies integers at a quarter of its rate for floats, which are exact to 2**24."""
    if not x.quantization or target.tiling == "tiles" or (is_packed and target.dot != "none"):
        return {}
    multiply_add = "dot_bytes_in_floats" if is_packed else "FMA_OF_INTEGERS"
    return {
        "MULTIPLY_ADD": multiply_add,
        "PARTIAL4": "float4",
        "RUN": 256,
        "TO_TOTAL": "convert_int4",
    }


def term(pointer: ClPointer, source: Tensor | None, index: str, width: int) -> str:
    """Elements as they are multiplied: integers are widened, and their zero point is subtracted."""
    value = pointer.load(index, width)
    if pointer.dtype.kind == "f":
        return value
    zero = source.quantized.zero_point if source else 0
    return f"(convert_{vector_type('int', width)}({value}) - {zero})"


def centred_weights(code: ClCode, weights: Tensor) -> Array:
    """Constant weights less their zero points, or as halves if that is asked for and they fit."""
    values = weights.constant
    if weights.quantization:
        zeros = weights.quantization.broadcast(values.ndim)[1]
        return np.asarray(values - zeros.astype(np.int16))
    is_halved = code.target.fp16 and np.abs(values).max() <= np.finfo(HALF).max
    return values.astype(HALF) if is_halved else values


def finish_sums(code: ClCode, width: int, correction: Array | None = None) -> None:
    """From `value`: adds the bias and any correction to it, requantises, clamps and stores."""
    node, op = code.node, code.node.op
    assert isinstance(op, Product)
    x, output = node.inputs[0], node.output
    lanes = code.split(unit_of(x), "value", width)
    biases = [tensor.constant for tensor in node.inputs[2:]]
    corrections = [] if correction is None else [correction]

    def plus(lanes: Lanes, addends: list[Array], dtype: DTypeLike) -> Lanes:
        if not addends:
            return lanes
        totals = per_channel(code, np.sum(addends, 0).astype(dtype), width)
        return [f"{lane} + {total}" for lane, total in zip(lanes, totals, strict=True)]

    if output.quantization:
        lanes = plus(lanes, biases + corrections, np.int32)
        centred = rescale(code, lanes, op.scales(node), op.rounding)
        return finish(code, [stored(lane, output, op.stored_bounds(output)) for lane in centred])
    if x.quantization:
        scales = per_channel(code, op.scales(node).astype(np.float32), width)
        pairs = zip(plus(lanes, corrections, np.int32), scales, strict=True)
        lanes = [f"(float)({lane}) * {scale}" for lane, scale in pairs]
    return finish(code, clamped(code, plus(lanes, biases, np.float32), op.clamp, output.dtype))
