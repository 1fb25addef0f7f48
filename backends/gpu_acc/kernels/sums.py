"""The operands and the epilogue of a sum of products."""

from typing import Literal, NamedTuple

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

Operands = Literal["plain", "packed bytes", "halves"]

_EXACT_RUN = 256  # steps, whose products of bytes sum to at most 2**24
_HALF_RUN = 32  # steps that are summed in a half


def unit_of(x: Tensor) -> str:
    """The type of the sums."""
    return "int" if x.quantization else "float"


class Arithmetic(NamedTuple):
    """How a product's operands are stored. That and the device decide how they are summed."""

    unit: str  # the type of the sums
    operands: Operands = "plain"

    def parts(self, target: GpuTarget) -> int:
        """The 16-bit numbers that an operand is for matrix instructions, or 0 if it cannot be."""
        if not target.mma or self.unit != "float":
            return 0
        return 1 if self.operands == "halves" else 3

    @property
    def macros(self) -> Macros:
        plain = "fma" if self.unit == "float" else "TIMES_PLUS"
        multiply_add = "dot_bytes4" if self.operands == "packed bytes" else plain
        macros = {"UNIT": self.unit, "UNIT4": f"{self.unit}4", "MULTIPLY_ADD": multiply_add}
        return {**macros, "HALVES": 1} if self.operands == "halves" else macros

    def device_macros(self, target: GpuTarget) -> Macros:
        """A Mali multiplies floats four times as fast as integers, and halves two at a time."""
        if self.operands == "halves" and target.tiling == "tiles":
            return {"FACTOR4": "float4", "TO_FACTORS": "from_halves"}
        if self.operands == "halves":
            factors = {"FACTOR4": "half4", "TO_FACTORS": "as_half4"}
            return {**factors, "PARTIAL4": "half4", "RUN": _HALF_RUN, "TO_TOTAL": "convert_float4"}
        if self.unit == "float" or target.tiling == "tiles":
            return {}
        runs = {"PARTIAL4": "float4", "RUN": _EXACT_RUN, "TO_TOTAL": "convert_int4"}
        if self.operands == "plain":
            factors = {"FACTOR4": "float4", "TO_FACTORS": "convert_float4"}
            return {**runs, **factors, "MULTIPLY_ADD": "fma"}
        return {**runs, "MULTIPLY_ADD": "dot_bytes_in_floats"} if target.dot == "none" else {}


def term(pointer: ClPointer, source: Tensor | None, index: str, width: int) -> str:
    """Elements as they are multiplied: integers are widened, and their zero point is subtracted."""
    value = pointer.load(index, width)
    if pointer.dtype.kind == "f":
        return value
    zero = source.quantized.zero_point if source else 0
    return f"(convert_{vector_type('int', width)}({value}) - {zero})"


def centred_weights(weights: Tensor, as_halves: bool = False) -> Array:
    """Constant weights less their zero points, or as halves if that is asked for and they fit."""
    values = weights.constant
    if weights.quantization:
        zeros = weights.quantization.broadcast(values.ndim)[1]
        return np.asarray(values - zeros.astype(np.int16))
    is_halved = as_halves and np.abs(values).max() <= np.finfo(HALF).max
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
