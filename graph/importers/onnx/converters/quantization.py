"""Between integers and floats.

ONNX's integers carry no quantisation, so each operator puts it on and takes it off again. Forms
that neither a `Quantization` nor `Blocks` can hold become plain arithmetic.
"""

import ml_dtypes
import numpy as np

from shoal.graph import ops
from shoal.graph.blockwise import Blocks
from shoal.graph.importers.onnx.converters.elementwise import converted
from shoal.graph.importers.onnx.operation import MICROSOFT, Operation, axis_of, converts
from shoal.graph.importers.onnx.tensors import element_type
from shoal.graph.ir import DType, Tensor
from shoal.graph.ops.dynamic import DequantizeWeights
from shoal.graph.quantization import Quantization

_BYTES = (np.int8, np.uint8)
_ACTIVATIONS = (*_BYTES, np.int16)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize(
    o: Operation,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = (
        zero.dtype if zero else element_type(output_dtype) if output_dtype else np.dtype("uint8")
    )
    x = o.cast(x, np.float32)
    quantization = None if block_size else _parameters(x, scale, zero, axis)
    if quantization and quantization.axis is None and dtype in _ACTIVATIONS:
        stored = o.apply(ops.Quantize(dtype, rounding="float"), x, quantization=quantization)
        return o.relabel(stored, None)
    steps = o.apply(ops.Div(), x, _spread(o, scale, x, axis, block_size))
    if "int" in dtype.name:
        steps = o.apply(ops.Round(), steps)
    if zero:
        steps = o.apply(ops.Add(), steps, _spread(o, zero, x, axis, block_size))
    return _saturated(o, steps, dtype, saturate)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    o: Operation,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    quantization = None if block_size else _parameters(x, scale, zero, axis)
    if matrix := _in_blocks(o, x, scale, zero, axis, block_size):
        real = matrix
    elif quantization and x.value is not None and x.dtype in (*_ACTIVATIONS, np.int32):
        real = o.apply(DequantizeWeights(rounding="float"), o.relabel(x, quantization))
    elif quantization and quantization.axis is None and x.dtype in _ACTIVATIONS:
        real = o.apply(ops.Dequantize(rounding="float"), o.relabel(x, quantization))
    else:
        real = o.cast(x, np.float32)
        if zero:
            real = o.apply(ops.Sub(), real, _spread(o, zero, x, axis, block_size))
        real = o.apply(ops.Mul(), real, _spread(o, scale, x, axis, block_size))
    usual = scale.dtype if scale.dtype.itemsize > 1 else real.dtype
    if o.call.kind == "DequantizeLinear" and not output_dtype and scale.name in o.notes.halves:
        o.notes.halves.add(real.name)
    return o.cast(real, element_type(output_dtype) if output_dtype else usual)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(o: Operation, x: Tensor) -> list[Tensor]:
    return o.apply_many(ops.DynamicQuantize(), x)


def _in_blocks(
    o: Operation, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor | None:
    """A constant matrix in blocks, or of under 8 bits, stays packed."""
    given = [t.value for t in (x, scale, zero or o.constant(0)) if t.value is not None]
    is_narrow = x.dtype.name in ("int4", "uint4", "int2", "uint2")
    if len(given) < 3 or x.rank != 2 or not (is_narrow or (block_size and x.dtype in _BYTES)):
        return None
    # Blocks lie along `axis`. Without them, it is the axis of the rows.
    is_turned = scale.size > 1 and axis_of(axis, 2) == (0 if block_size else 1)
    integers, scales, zeros = (a.T if is_turned and a.ndim == 2 else a for a in given)
    if not block_size:
        scales, zeros = scales.reshape(-1, 1), zeros.reshape(-1, 1)
    integers = integers.astype(np.int8) if is_narrow else integers
    blocks = Blocks(integers, scales, zeros, block_size or integers.shape[1])
    if not blocks.can_pack or scale.size == 1:
        return None
    return o.transpose(blocks.add_to(o), (1, 0) if is_turned else (0, 1))


def _parameters(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> Quantization | None:
    if scale.value is None or (zero and (zero.value is None or zero.dtype.kind not in "iu")):
        return None
    scales = tuple(scale.value.astype(np.float32).ravel().tolist())
    zeros = zero.entries if zero else (0,)
    if not all(0 < each < np.inf for each in scales) or len(zeros) not in (1, len(scales)):
        return None
    zero_points = tuple(np.broadcast_to(np.array(zeros), len(scales)).tolist())
    return Quantization(scales, zero_points, None if len(scales) == 1 else axis_of(axis, x.rank))


def _spread(o: Operation, parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, as floats that broadcast against `x`."""
    parameter = o.cast(parameter, np.float32)
    if block_size:
        axis = axis_of(axis, x.rank)
        blocks = o.compute(ops.Div(), o.count_up_to(o.size(x, axis)), block_size)
        return o.apply(ops.Gather(axis), parameter, blocks)
    if parameter.shape in ((), (1,)):
        return o.scalar(parameter)
    return o.along(parameter, axis_of(axis, x.rank), x.rank) if parameter.rank == 1 else parameter


def _saturated(o: Operation, x: Tensor, dtype: DType, saturate: int) -> Tensor:
    if "int" not in dtype.name:
        return converted(o, x, dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)
    return o.cast(o.apply(ops.Clip(float(limits.min), float(limits.max)), x), dtype)
