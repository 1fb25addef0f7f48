"""The arithmetic of quantised results. Its functions are in `prelude.cl`."""

from collections.abc import Sequence

import numpy as np

from shoal.backends.compiler.operands import BYTES
from shoal.backends.gpu_acc.kernels.code import ClCode, Lanes, literal
from shoal.graph.ir import Array, Tensor
from shoal.graph.quantization import Rounding, fixed_points


def every_byte(tensor: Tensor) -> Array:
    """All values of an 8-bit tensor's type, in the order of their bits."""
    return np.arange(256, dtype=np.uint8).view(tensor.dtype)


def look_up(code: ClCode, table: Array, *keys: Lanes) -> Lanes:
    """Entries of a table that has an axis in the order of `every_byte` for each key."""
    if table.dtype in BYTES and table.tobytes() == bytes(range(256)):
        return keys[0]
    pointer = code.table(table)
    return [
        pointer.load(" * 256 + ".join(f"(uchar)({key})" for key in lane))
        for lane in zip(*keys, strict=True)
    ]


def rescale(code: ClCode, sums: Lanes, scales: Array, rounding: Rounding) -> Lanes:
    """Multiplies integers by one scale, or by that of their channel."""
    operands: Sequence[Array]
    if rounding == "float":
        operands = [scales.astype(np.float32)]
    elif rounding == "double":
        operands = [part.astype(np.int32) for part in fixed_points(scales)]
    else:
        fractions, exponents = np.frexp(scales.astype(np.float64))
        mantissas = np.ldexp(fractions * (exponents >= -55), 64).astype(np.uint64)
        operands = [mantissas.view(np.int64), np.clip(exponents + 55, 0, 64).astype(np.int32)]
    columns = [per_channel(code, operand, len(sums)) for operand in operands]
    return [f"rescale_{rounding}({', '.join(lane)})" for lane in zip(sums, *columns, strict=True)]


def per_channel(code: ClCode, values: Array, width: int) -> Lanes:
    """From a table even if there is only one, so that layers that differ in it share a kernel."""
    table = code.table(values)
    if values.size == 1:
        return code.load(table, "0", 1) * width
    return code.load(table, "channel", width)


def stored(centred: str, output: Tensor, bounds: tuple[int, int] | None = None) -> str:
    """Adds the output's zero point, and clamps to these bounds or to its type."""
    low, high = bounds or (np.iinfo(output.dtype).min, np.iinfo(output.dtype).max)
    zero = output.quantized.zero_point
    return f"min(max({centred}, {low - zero}), {high - zero}) + {zero}"


def dequantize(value: str, source: Tensor) -> str:
    return f"((float)({value} - {source.quantized.zero_point}) * {literal(source.quantized.scale)})"


def quantize(real: str, output: Tensor, rounding: Rounding) -> str:
    scale = np.float32(output.quantized.scale)
    steps = f"divide({real}, {literal(float(scale))}, {literal(float(1 / scale))})"
    rounded = f"{'rint' if rounding == 'float' else 'round'}({steps})"
    return stored(f"(int)fmin(fmax({rounded}, -0x1p17f), 0x1p17f)", output)  # NaN is the lowest
