"""Seeded random recurrent layers, loops, branches, scatters and Fourier transforms."""

from dataclasses import replace

import numpy as np

from shoal.backends.conformance.case import Case
from shoal.graph import ops
from shoal.graph.quantization import Quantization

from support.odd_cases import CHANNELS, _numbers, _pick, _viewed


def control_cases(count, first=0):
    for number in range(first, first + count):
        kind = KINDS[number % len(KINDS)]
        yield Case(f"{kind.__name__}/{number}", "int8" if kind is integer_lstm else "float32", kind)


def _flag(s):
    return _pick(s, True, False)


def _sizes(s):
    """Steps of time, the batch and the cells."""
    return _pick(s, 0, 1, 2, 5, 5), _pick(s, 1, 1, 2, 7), _pick(s, *CHANNELS)


def _hybrid_weights(s, dims):
    integers = s.random.integers(-127, 128, dims)
    integers[..., 0, 0] = _pick(s, 127, 127, 100)  # without 127, they do not pass for bytes
    scales = s.random.uniform(0.5, 1, (*dims[:-2], 1, 1)) / 100 / np.sqrt(dims[-1])
    return s.constant(np.float32(integers) * np.float32(scales), np.float32)


def recurrent(s):
    (steps, batch, cells), clip = _sizes(s), _pick(s, np.inf, 1.5)
    op = _pick(
        s,
        *(ops.Rnn((ops.Clip(0.0),)), ops.Gru(), ops.Gru(reset_after=True)),
        *(ops.Lstm(), ops.Lstm(coupled=True), ops.Lstm(cell_clip=0.5)),
    )
    op, is_lstm = replace(op, reverse=_flag(s), clip=clip), isinstance(op, ops.Lstm)
    x = (
        _viewed(s, (steps, batch, op.gates * cells))
        if steps
        else s.data((0, batch, op.gates * cells))
    )
    extra = s.fixed((3, cells) if is_lstm else (cells,), *_pick(s, (-1, 1), (0, 0)))
    lengths = _pick(s, s.sizes(steps), s.integers((batch,), 0, steps + 2))
    states = [s.data((_pick(s, 1, batch), cells), -1, 1) for _ in range(1 + is_lstm)]
    return s.apply_many(op, x, s.weights((op.gates * cells, cells)), extra, lengths, *states)


def hybrid(s):
    """One step, since a float's last bit can move the next one's rounding by a whole step."""
    _, batch, cells = _sizes(s)
    op = _pick(s, ops.HybridRnn(), ops.HybridRnn(asymmetric=True), ops.DynamicLstm())
    x, weights = s.data((1, batch, op.gates * cells)), _hybrid_weights(s, (op.gates * cells, cells))
    states = [s.data((batch, cells), -1, 1) for _ in range(1 + (op.gates > 1))]
    return s.apply_many(op, x, weights, s.fixed((3, cells)), s.sizes(1), *states)


def _variant(s):
    (steps, batch, cells), inputs = _sizes(s), _pick(s, *CHANNELS)
    form = {name: _flag(s) for name in ("coupled", "normalized", "projected", "reverse")}
    form |= {"cell_clip": _pick(s, np.inf, 0.7), "projection_clip": _pick(s, np.inf, 0.4)}
    cells += 3 * form["normalized"]  # a norm of one or two cells magnifies every rounding
    outputs = _pick(s, *CHANNELS) if form["projected"] else cells
    weights = (
        (4, cells, inputs),
        (4, cells, outputs),
        *[(4, cells)] * 3,
        (outputs, cells),
        (outputs,),
    )
    return form, [(steps, batch, inputs), (batch, outputs), (batch, cells)], weights


def extended_lstm(s):
    (form, (x, *states), shapes), rounded = _variant(s), _pick(s, None, "symmetric", "asymmetric")
    parameters = [s.fixed(dims, -1, 1) for dims in shapes]
    for at in 0, 1, 5:
        parameters[at] = _hybrid_weights(s, shapes[at])
    inputs = (s.data(dims) for dims in ((1, *x[1:]) if rounded else x, *states))
    return s.apply_many(ops.ExtendedLstm(rounded=rounded, **form), *inputs, *parameters)


def integer_lstm(s):
    form, (x, hidden, cell), shapes = _variant(s)
    types = np.int8, np.int8, np.int16, np.int16, np.int32, np.int8, np.int32
    reaches = 127, 127, _pick(s, 0, 2**15 - 1), 2**15 - 1, 2**13, 127, 2**10
    scales = 2**-9, 2**-9, 2**-15, 2**-14, 1, 2**-9, 1
    parameters = []
    for at, (dims, dtype, reach) in enumerate(zip(shapes, types, reaches, strict=True)):
        each = np.float32(s.random.uniform(0.5, 1, 4 if at < 5 else 1) * scales[at]).tolist()
        units = Quantization(tuple(each), (0,) * len(each), 0 if at < 5 else None)
        parameters.append(s.constant(s.random.integers(-reach, reach + 1, dims), dtype, units))
    x, hidden = s.data(x), s.data(hidden, -1, 1.3)
    memory = Quantization.per_tensor(2.0 ** _pick(s, -11, -12, -15))
    cell = s.constant(s.random.integers(-(2**15), 2**15, cell), np.int16, memory)
    op = ops.IntegerLstm(result_scale=0.007, result_zero_point=_pick(s, 0, -9, 20), **form)
    units = [hidden.quantization, hidden.quantization, memory]
    return s.apply_many(op, x, hidden, cell, *parameters, quantizations=units)


def inner_graph(s, like, draw):
    """`draw` takes a builder, and inputs like these tensors."""
    b = type(s)((s.dtype, s.rounding), int(s.random.integers(2**31)))
    outputs = draw(b, *(b.input(f"x{at}", t.shape, t.dtype) for at, t in enumerate(like)))
    return b.finish({f"y{at}": y for at, y in enumerate(outputs)})


def _changed(b, x, depth=1):
    """A few layers that keep the shape of a matrix."""
    for _ in range(2):
        kind = _pick(b, "dense", "softmax", "flip", "none", *["branch", "loop"][: 2 * depth])
        if kind == "dense":
            x = b.op(ops.Tanh(), b.layer(ops.Dense(), x, (x.dims[1], x.dims[1])))
        elif kind == "softmax":
            x = b.op(ops.Softmax(_pick(b, 0, 1)), x)
        elif kind == "flip":
            x = b.op(ops.Slice((0,)), x, b.sizes(-1), b.sizes(-1000), b.sizes(-1))
        elif kind == "branch":
            x = _branch(b, b.op(ops.Greater(), b.op(ops.Sum((0, 1)), x), b.fixed(())), x, depth - 1)
        elif kind == "loop":
            x = _counted(b, x, b.constant(np.ones((2, *x.dims)), np.float32), depth - 1)[0]
    return x


def _branch(s, condition, x, depth):
    sides = (inner_graph(s, [x], lambda b, x: [_changed(b, x, depth)]) for _ in range(2))
    return s.op(ops.If(*sides), condition, x)


def _counted(s, x, rows, depth):
    def body(b, at, going, x, rows):
        y = _changed(b, b.op(ops.Add(), x, b.op(ops.Gather(), rows, at)), depth)
        return [going, y, x]

    inputs = s.constant(rows.dims[0], np.int64), s.constant(True), x, rows
    return s.apply_many(ops.Loop(inner_graph(s, inputs, body), 1, is_counted=True), *inputs)


def _matrix(s):
    return _viewed(s, (_pick(s, 1, 3, 18), _pick(s, *CHANNELS)))


def branch(s):
    return _branch(s, s.integers(_pick(s, (), (1,)), 0, 2, bool), _matrix(s), 1)


def counted_loop(s):
    x = _matrix(s)
    return _counted(s, x, s.data((_pick(s, 1, 4), *x.dims)), 1)


def while_loop(s):
    """It swaps two parts of its state, and fills the rows of a third."""

    def condition(b, at, end, *_):
        return [b.op(ops.Less(), at, end)]

    def body(b, at, end, x, y, rows):
        place = b.op(ops.Reshape(), at, b.sizes(1))
        rows = b.op(ops.ScatterNd(), rows, place, x)
        return [b.op(ops.Add(), at, b.constant(1, np.int32)), end, y, _changed(b, x), rows]

    x = _matrix(s)
    state = s.constant(0, np.int32), s.integers((), 0, 5), x, s.data(x.dims), s.data((4, *x.dims))
    return s.apply_many(ops.While(*(inner_graph(s, state, g) for g in (condition, body))), *state)


def scatter(s):
    dims, reduction = _numbers(s, 2, 19, 3), _pick(s, "none", "none", "add", "mul", "max", "min")
    dtype = _pick(s, np.float32, np.float32, np.int8, np.int64)

    def values(shape):
        return _viewed(s, shape) if dtype == np.float32 else s.integers(shape, -99, 99, dtype)

    if _flag(s):
        axis, shape = _pick(s, 0, 1, 2), [_pick(s, 1, n) for n in dims]
        indices = s.integers(shape, -dims[axis], dims[axis], np.int64)
        return s.op(ops.ScatterElements(reduction, axis), values(dims), indices, values(shape))
    depth, points = _pick(s, 1, 2, 3), _numbers(s, 1, 4, _pick(s, 1, 2))
    indices = s.integers((*points, depth), -min(dims), min(dims))
    return s.op(ops.ScatterNd(reduction), values(dims), indices, values((*points, *dims[depth:])))


def transform(s):
    length = _pick(s, 1, 2, 3, 8, 12, 14, 49, 64, 100, 121, 126, 400, 512)
    op = ops.Dft(_pick(s, 0, 1), inverse=_flag(s), onesided=_flag(s))
    dims = [_pick(s, 1, 3, 17, 33)] * 2
    dims[op.axis] = max(length + _pick(s, 0, 0, -5, 3), 1)
    parts = 1 + op.inverse if op.onesided else _pick(s, 1, 2)
    return s.op(op, _viewed(s, (*dims, parts)), s.constant(length))


KINDS = [
    *(recurrent, integer_lstm, transform, extended_lstm, recurrent, hybrid),
    *(branch, counted_loop, while_loop, scatter, transform),
]
