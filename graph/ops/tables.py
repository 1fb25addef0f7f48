"""The tables by which TFLite evaluates functions of quantised numbers."""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from shoal.graph.ir import Array
from shoal.graph.quantization import round_ties_away, saturate

_INT16 = np.dtype(np.int16)


def c_function(name: str, x: Array) -> Array:
    """A float32 function of the C library, such as "expf". NumPy's differ in the last bit."""
    function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, _libm()))
    return np.fromiter(map(function, x.ravel().tolist()), np.float32, x.size).reshape(x.shape)


@cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6")


def tabulate(function: Callable[[Array], Any], low: Any, high: Any, steps_per_unit: Any) -> Array:
    """513 samples from `low` to `high`, in the precision of those two.

    Each is moved by half the error that a straight line would make in the middle of its segment.
    """
    step = (high - low) / 512
    points = low + np.arange(513, dtype=type(step)) * step
    exact = function(points) * steps_per_unit
    samples = round_ties_away(exact).astype(exact.dtype)
    chords = round_ties_away((exact[1:] + samples[:-1]) / 2)
    middles = round_ties_away(function(points[:-1] + step / 2) * steps_per_unit)
    last = round_ties_away(function(np.array([high])) * steps_per_unit)
    moved = samples[:-1] - round_ties_away((chords - middles) / 2)
    return saturate(np.concatenate([moved, last]), _INT16).astype(np.int64)


def interpolate(table: Array, x: Array) -> Array:
    """Looks int16 values up in a table from `tabulate`."""
    x = x.astype(np.int64)
    index = 256 + (x >> 7)
    slope = (table[index + 1] - table[index]).astype(np.int16)
    return np.asarray((table[index] + ((slope * (x & 127) + 64) >> 7)).astype(np.int16), np.int64)


@cache
def softmax_tables() -> tuple[Array, Array]:
    """`exp` from -10 to 0, and `1 / (1 + x)` from 0 to 1, both with 15 fraction bits."""
    return tabulate(np.exp, -10.0, 0.0, 2**15), tabulate(lambda x: 1 / (1 + x), 0.0, 1.0, 2**15)


def sigmoid_positions(x: Array, scale: float, exact_shifts: tuple[int, ...]) -> Array:
    """Stored values in units of 1 / 12288. Scales near `2**(shift - 12)` count as exactly that."""
    x, shift = x.astype(np.int64), math.log2(scale) + 12
    if round(shift) in exact_shifts and abs(shift - round(shift)) < 1e-3:
        return x * (3 << round(shift))
    multiplier, shift = scale * 12288, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = multiplier * 2, shift + 1
    return np.asarray((x * int(min(multiplier, 2**31)) + (1 << shift >> 1)) >> shift)


def upper_sigmoid(positions: Array, fraction_bits: int, top: int) -> Array:
    """`sigmoid(|positions| / 24)`, with 16 more fraction bits than its input. It ends at `top`."""
    table, magnitudes = _sigmoid_table(), np.abs(positions)
    index = np.minimum(magnitudes >> fraction_bits, 255)
    rise = (magnitudes & ((1 << fraction_bits) - 1)) * np.diff(table, append=0)[index]
    return np.where(index < 255, (table[index] << fraction_bits) + rise, top << fraction_bits)


@cache
def _sigmoid_table() -> Array:
    here, middle, following = (
        2**16 / (1 + np.exp(-(np.arange(255) + k) / 24)) for k in (0, 0.5, 1)
    )
    samples = np.rint(here + (middle - (here + following) / 2) / 2)
    return np.append(samples, 2**16 - 1).astype(np.int64)
