"""Seeded random layers of odd shapes, that read from and write to odd views."""

import numpy as np

from shoal.backends.conformance.case import EVERY, Case
from shoal.graph import ops

CHANNELS = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 40, 65]


def odd_cases(count, first=0):
    """Each is a layer between two random rearrangements, with a random epilogue."""
    formats = [*EVERY, "float32", "float32", "int8"]
    for number in range(first, first + count):
        layer = LAYERS[number % len(LAYERS)]
        number_format = formats[number // len(LAYERS) % len(formats)]
        yield Case(f"{layer.__name__}/{number}", number_format, _drawing(layer))


def odd_int16_cases(count, first=0):
    for number in range(first, first + count):
        layer = LAYERS[number % len(LAYERS)]
        yield Case(f"{layer.__name__}/{number}", "int16", _drawing(layer))


def _drawing(layer):
    return lambda s: _placed(s, _finished(s, layer(s)))


def _pick(s, *choices):
    return choices[s.random.integers(len(choices))]


def _numbers(s, low, high, count=2):
    return tuple(s.random.integers(low, high + 1, count).tolist())


def _viewed(s, dims):
    """An input of this shape: as it comes, transposed, or cut from a larger one."""
    kind, rank = _pick(s, "plain", "plain", "transposed", "sliced"), len(dims)
    if kind == "plain":
        return s.data(dims)
    if kind == "transposed":
        order = s.random.permutation(rank)
        source = s.data([dims[axis] for axis in np.argsort(order)])
        return s.op(ops.Transpose(tuple(order.tolist())), source)
    axis, step = int(s.random.integers(rank)), _pick(s, 1, 1, 2, -1)
    length = dims[axis] * abs(step)
    source = s.data([length + 3 if at == axis else n for at, n in enumerate(dims)])
    start, end = (2, 2 + length) if step > 0 else (length, 0)
    return s.op(ops.Slice((axis,)), source, s.sizes(start), s.sizes(end), s.sizes(step))


def _finished(s, y):
    kind = _pick(s, "none", "none", "activation", "residual", "gate")
    if kind == "none" or y.dtype != s.dtype or not y.rank:
        return y
    if kind == "activation":
        return s.op(_pick(s, ops.HardSwish(), ops.Sigmoid(), ops.Clip(0.0, 6.0)), y)
    dims = y.dims if kind == "residual" else [_pick(s, 1, n) for n in y.dims]
    return s.op(ops.Add() if kind == "residual" else ops.Mul(), y, _viewed(s, dims))


def _placed(s, y):
    if y.dtype != s.dtype or not y.rank or _pick(s, True, False):
        return y
    axis = int(s.random.integers(y.rank))
    other = s.data_like(y, [2 if at == axis else n for at, n in enumerate(y.dims)])
    return s.op(ops.Concat(axis), other, y, other)


def _window(s, channels, most_taps=4):
    rank = _pick(s, 1, 2, 2, 2)
    kernel, strides = _numbers(s, 1, most_taps, rank), _numbers(s, 1, _pick(s, 1, 3), rank)
    dilations = _numbers(s, 1, _pick(s, 1, 1, 3), rank)
    sizes = [(k - 1) * d + _pick(s, 1, 2, 5, 9, 21) for k, d in zip(kernel, dilations, strict=True)]
    padding = _pick(s, "valid", "same", tuple(_numbers(s, 0, k - 1) for k in kernel))
    return _viewed(s, (_pick(s, 1, 1, 2), *sizes, channels)), kernel, strides, dilations, padding


def conv(s):
    groups, depth, columns = _pick(s, 1, 1, 1, 2, 3), _pick(s, *CHANNELS), _pick(s, *CHANNELS)
    x, kernel, *window = _window(s, groups * depth)
    op = ops.Conv(*window, groups, clamp=_pick(s, (-np.inf, np.inf), (0.0, 6.0)))
    return s.layer(op, x, (groups * columns, *kernel, depth))


def pointwise(s):
    x = _viewed(s, (_pick(s, 1, 2), *_numbers(s, 1, 12), _pick(s, *CHANNELS, 130)))
    return s.layer(ops.Conv(_numbers(s, 1, 2)), x, (_pick(s, *CHANNELS, 150), 1, 1, x.dims[-1]))


def depthwise(s):
    channels = _pick(s, *CHANNELS)
    x, kernel, *window = _window(s, channels, most_taps=5)
    op = ops.Conv(*window, channels, clamp=_pick(s, (-np.inf, np.inf), (0.0, 6.0)))
    return s.layer(op, x, (channels * _pick(s, 1, 1, 1, 2), *kernel, 1))


def three_by_three(s):
    x = _viewed(s, (_pick(s, 1, 2), *_numbers(s, 7, 22), _pick(s, 16, 19, 32, 48)))
    op = ops.Conv(padding=_pick(s, "same", "same", "valid"))
    return s.layer(op, x, (_pick(s, 16, 20, 32, 48), 3, 3, x.dims[-1]))


def conv_transpose(s):
    groups, depth = _pick(s, 1, 1, 2), _pick(s, *CHANNELS[:9])
    x = _viewed(s, (1, *_numbers(s, 2, 6), groups * depth))
    window = _numbers(s, 1, 2), _numbers(s, 1, 2), _pick(s, "valid", "same")
    dims = (groups * _pick(s, *CHANNELS[:9]), *_numbers(s, 1, 4), depth)
    return s.layer(ops.ConvTranspose(*window, groups), x, dims)


def matmul(s):
    rows, depth, columns = (_pick(s, *CHANNELS) for _ in range(3))
    a = _viewed(s, (_pick(s, 1, 2), 3, rows, depth))
    return s.op(ops.MatMul(), a, _viewed(s, (_pick(s, 1, 3), depth, columns)))


def pool(s):
    x, *window = _window(s, _pick(s, *CHANNELS), most_taps=7)
    window[2] = ()  # with dilation, a window can miss every element
    op = _pick(s, ops.MaxPool, ops.AveragePool)(*window)
    return s.op(op, x, quantization=x.quantization)


def reduction(s):
    x = _viewed(s, [_pick(s, *CHANNELS[:12]) for _ in range(_pick(s, 1, 2, 3, 3))])
    axes = tuple(sorted({*_numbers(s, 0, x.rank - 1)}))
    kind = _pick(s, ops.Mean, ops.Sum, ops.ReduceMax, ops.ArgMax, ops.Softmax)
    if kind is ops.ArgMax:
        return s.op(kind(axes[0], last=_pick(s, True, False)), x)
    if kind is ops.Softmax and s.rounding != "float":
        return s.op(kind(axes[0]), x)
    op = (ops.Mean if kind is ops.Softmax else kind)(axes, _pick(s, True, False))
    return s.op(op, x, quantization=x.quantization if kind is ops.ReduceMax else None)


def resize(s):
    x = _viewed(s, (_pick(s, 1, 2), *_numbers(s, 1, 9), _pick(s, *CHANNELS)))
    mode = "nearest" if s.rounding == "float" else _pick(s, "nearest", "linear", "linear")
    op = ops.Resize((1, 2), mode, _pick(s, "half_pixel", "align_corners", "asymmetric"))
    return s.op(op, x, s.sizes(*_numbers(s, 1, 20)), quantization=x.quantization)


def movement(s):
    x = _viewed(s, [_pick(s, *CHANNELS[:12]) for _ in range(3)])
    axis, kind = int(s.random.integers(3)), _pick(s, "gather", "shuffle", "pad", "reshape")
    if kind == "gather":
        return s.op(ops.Gather(axis), x, s.integers((2, 3), -x.dims[axis], x.dims[axis]))
    if kind == "shuffle":
        return s.op(ops.Gather(axis), x, s.sizes(*s.random.permutation(x.dims[axis])))
    if kind == "reshape":
        return s.op(ops.Reshape(), x, s.sizes(x.dims[-1], -1))
    pads = s.sizes(*(_numbers(s, 0, 2) for _ in range(3)))
    return s.op(ops.Pad(_pick(s, "constant", "edge", "wrap")), x, pads, s.constant(7, x.dtype))


LAYERS = [
    *(conv, pointwise, depthwise) * 2,
    *(three_by_three, conv_transpose, matmul, pool, reduction, resize, movement),
]
