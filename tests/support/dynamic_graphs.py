"""Seeded random graphs of dynamic shapes, each with items of random sizes."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.errors import InputError, ModelError
from shoal.graph.interpreter import Interpreter
from shoal.graph.quantization import Quantization
from shoal.graph.rewriter import Rewriter
from shoal.graph.shapes.binding import bind
from shoal.graph.shapes.sizes import is_shape_arithmetic

from support.odd_cases import odd_cases

WIDTH = 4
POSITIONS = 70
SIZES = [0, 1, 1, 2, 3, 4, 5, 7, 8, 11, 16, 17, 23, 32, 37, 67]
BYTES = Quantization.per_tensor(0.03, 9)


class Net(Builder):
    """Its input is a sequence `[batch, length, 4]` by default."""

    def __init__(self, shape=(None, None, WIDTH)):
        super().__init__()
        self.random = np.random.default_rng(0)
        self.x = self.input("x", shape, np.float32)

    def weights(self, *shape):
        return self.constant(self.random.normal(size=shape), np.float32)

    def lists(self, *lists):
        return [self.constant(entries, np.int64) for entries in lists]

    def size(self, x, axis):
        return self.apply(ops.Gather(), self.apply(ops.ShapeOf(), x), *self.lists([axis]))

    def reshape(self, x, *sizes):
        return self.apply(ops.Reshape(zero_copies=True), x, *self.lists(sizes))

    def cut(self, x, axis, start, end, step=1):
        return self.apply(ops.Slice((axis,)), x, *self.lists([start], [end], [step]))

    def to_bytes(self, x):
        return self.apply(ops.Quantize(np.dtype(np.int8)), x, quantization=BYTES)

    def on_bytes(self, op, *inputs):
        result = self.apply(op, *map(self.to_bytes, inputs), quantization=BYTES)
        return self.apply(ops.Dequantize(), result)

    def swapped(self, x):
        return self.apply(ops.Transpose((0, 2, 1)), x)


def network(*steps, shape=(None, None, WIDTH)):
    net = Net(shape)
    x = net.x
    for step in steps:
        x = step(net, x)
    return net.finish({"y": x})


def item(batch, length):
    shape = batch, length, WIDTH
    return [np.random.default_rng(shape).normal(size=shape).astype(np.float32)]


def _plus(op):
    """Positions are those of the input, which other steps' rounding cannot move."""

    def step(n, x):
        result = n.apply(op, n.x if isinstance(op, ops.ArgMax | ops.ArgMin) else x)
        return n.apply(ops.Add(), x, n.apply(ops.Cast(x.dtype), result))

    return step


def _attention(n, x):
    scores = n.apply(ops.Softmax(2), n.apply(ops.MatMul(), x, n.swapped(x)))
    return n.apply(ops.MatMul(), scores, x)


def _positions(n, x):
    start, step = n.lists([0], [1])
    table = n.weights(POSITIONS, WIDTH)
    return n.apply(ops.Add(), x, n.apply(ops.Slice((0,)), table, start, n.size(x, 1), step))


def _cut_to_length(n, x):
    """As transformers cut their masks to the length of the keys."""
    start, step = n.lists([0], [1])
    cut = n.apply(ops.Slice((1,)), x, start, n.size(x, 1), step)
    return n.apply(ops.Add(), x, cut)


def _best_by_place(n, x, axis):
    places = n.apply(ops.Sub(), n.apply(ops.ArgMax(axis, True), n.x), *n.lists(1))  # -1 wraps
    return n.apply(ops.Add(), x, n.apply(ops.GatherElements(axis), x, places))


def _countdown(n, x):
    """Its entries for one length are no prefix of those for a longer one."""
    length = n.apply(ops.Squeeze((0,)), n.size(x, 1))
    steps = n.apply(ops.Cast(x.dtype), n.apply(ops.Range(), length, *n.lists(0, -1)))
    return n.apply(ops.Div(), x, n.apply(ops.Unsqueeze((1,)), steps))


def _length_as_size_and_number(n, x):
    length = n.size(x, 1)
    ones = n.apply(ops.BroadcastTo(), n.apply(ops.ReduceMax((0, 1, 2)), x), length)
    shares = n.apply(ops.Cast(x.dtype), n.apply(ops.Add(), n.apply(ops.ArgMax(2), n.x), length))
    return n.apply(ops.Add(), x, n.apply(ops.Unsqueeze((2,)), n.apply(ops.Div(), ones, shares)))


def _lookup(n, x):
    indices = n.apply(ops.Cast(np.dtype(np.int64)), n.apply(ops.Clip(-2.5, 2.5), n.x))
    return n.apply(ops.Add(), x, n.apply(ops.Gather(), n.weights(3), indices))


def _dynamic_quantize(n, x):
    """Its range is read off the input, which other steps' rounding cannot move."""
    stored, scale, zero = n.apply_many(ops.DynamicQuantize(), n.apply(ops.Exp(), n.x))
    weights = n.constant(
        n.random.integers(-9, 9, (WIDTH, WIDTH)), np.int8, Quantization((0.01,), (0,))
    )
    dense = n.apply(ops.DynamicDense(), stored, scale, zero, weights, n.weights(WIDTH))
    return n.apply(ops.Add(), x, dense)


def _gram(n, x):
    return n.apply(ops.MatMul(), x, n.on_bytes(ops.MatMul(), n.swapped(n.x), n.x))


def _first(n, x):
    return n.apply(ops.Sub(), x, n.apply(ops.Gather(1), x, *n.lists([0])))


def _halves(n, x):
    return n.apply(ops.Concat(2), *n.apply_many(ops.Split(2), x, *n.lists([1, 3]))[::-1])


def _padded(*pads):
    return lambda n, x: n.apply(ops.Pad(), x, *n.lists(pads), n.constant(1, x.dtype))


ON_SEQUENCES = {
    "attention": _attention,
    "positions": _positions,
    "cut to length": _cut_to_length,
    "channel by place": lambda n, x: _best_by_place(n, x, 2),
    "running sum": _plus(ops.CumSum(1)),
    "countdown": _countdown,
    "length as size and number": _length_as_size_and_number,
    "lookup": _lookup,
    "dynamic quantize": _dynamic_quantize,
    "8-bit matmul": _gram,
    "8-bit sum": lambda n, x: n.apply(ops.Add(), x, n.on_bytes(ops.Sum((1,), True), n.x)),
    "round to int8": lambda n, x: n.apply(ops.Add(), x, n.apply(ops.RoundToInt8((1, 2)), n.x)),
    "dense": lambda n, x: n.apply(ops.Dense(), x, n.weights(WIDTH, WIDTH), n.weights(WIDTH)),
    "layer norm": lambda n, x: n.apply(ops.LayerNorm((2,), 1), x, n.weights(4), n.weights(4)),
    "heads": lambda n, x: n.reshape(n.reshape(x, 0, 0, 2, 2), 0, -1, WIDTH),
    "halves": _halves,
    "wider": lambda n, x: n.cut(_padded([0, 0], [0, 0], [1, 0])(n, x), 2, 0, WIDTH),
    "first by gather": _first,
    "first by slice": lambda n, x: n.apply(ops.Add(), x, n.cut(x, 1, 0, 1)),
    "softmax": _plus(ops.Softmax(1)),
    "log softmax": _plus(ops.LogSoftmax(1)),
    "l2 norm": _plus(ops.L2Norm(1)),
    "sum": _plus(ops.Sum((0, 1), True)),
    "mean": _plus(ops.Mean((1, 2), True)),
    "max": _plus(ops.ReduceMax((1,), True)),
    "min": _plus(ops.ReduceMin((0, 1), True)),
    "arg max": _plus(ops.ArgMax(1, True)),
    "arg min": _plus(ops.ArgMin(1, True)),
    "convolution": lambda n, x: n.apply(
        ops.Conv(padding="same"), x, n.weights(WIDTH, 3, WIDTH), n.weights(WIDTH)
    ),
    "pool": lambda n, x: n.apply(ops.MaxPool((3,), padding="same"), x),
    "concat": lambda n, x: n.cut(n.apply(ops.Concat(1), n.x, x), 1, 1, 2**40, 2),
    "pad": _padded([0, 0], [1, -1], [0, 0]),
    "reverse": lambda n, x: n.cut(x, 1, -1, -(2**40), -1),
    "last by slice": lambda n, x: n.apply(ops.Add(), x, n.cut(x, 1, -1, 2**40)),
    "last by gather": lambda n, x: n.apply(ops.Add(), x, n.apply(ops.Gather(1), x, *n.lists([-1]))),
    "fourth": lambda n, x: n.apply(ops.Add(), x, n.cut(x, 1, 3, 4)),
    "merge": lambda n, x: n.reshape(n.reshape(x, 0, -1), 0, -1, WIDTH),
    "scramble": lambda n, x: n.swapped(n.reshape(x, 0, WIDTH, -1)),
    "norm over time": lambda n, x: n.apply(ops.LayerNorm((1, 2)), x, n.weights(4), n.weights(4)),
    "8-bit softmax": lambda n, x: n.apply(ops.Add(), x, n.on_bytes(ops.Softmax(1), n.x)),
    "8-bit mean": lambda n, x: n.apply(ops.Add(), x, n.on_bytes(ops.Mean((1,), True), n.x)),
    "softmin": _plus(ops.Softmax(1, beta=-1)),
    "last arg max": _plus(ops.ArgMax(1, True, last=True)),
    "backward running sum": _plus(ops.CumSum(1, reverse=True)),
    "step by place": lambda n, x: _best_by_place(n, x, 1),
}


def _conv(op, side, columns=None):
    def step(n, x):
        channels = x.shape[-1]
        groups = channels if op.groups > 1 else 1
        shape = columns or channels, side, side, channels // groups
        weights = n.constant(n.random.normal(size=shape) / np.prod(shape[1:]) ** 0.5, np.float32)
        return n.apply(replace(op, groups=groups), x, weights, n.weights(shape[0]))

    return step


def _resized(mode, scale, coordinates="half_pixel"):
    """With sizes that are computed in floats, as exporters do."""

    def step(n, x):
        sides = n.apply(ops.Gather(), n.apply(ops.ShapeOf(), x), *n.lists([1, 2]))
        real = n.apply(ops.Mul(), n.apply(ops.Cast(x.dtype), sides), n.constant(scale, x.dtype))
        sizes = n.apply(ops.Cast(sides.dtype), n.apply(ops.Ceil(), real))
        return n.apply(ops.Resize((1, 2), mode, coordinates), x, sizes)

    return step


def _pyramid(n, x):
    """It takes only even sides."""
    small = n.apply(ops.MaxPool((2, 2), (2, 2), padding="same"), x)
    return n.apply(ops.Concat(3), x, _resized("nearest", 2, "asymmetric")(n, small))


def _bordered(mode):
    pads = [0, 0], [1, 2], [2, 0], [0, 0]
    return lambda n, x: n.apply(ops.Pad(mode), x, *n.lists(pads), n.constant(1, x.dtype))


def _channels_first(n, x):
    planes = n.apply(ops.Softmax(3), n.apply(ops.Transpose((0, 3, 1, 2)), x))
    return n.apply(ops.Transpose((0, 2, 3, 1)), planes)


ON_IMAGES = {
    "3x3": _conv(ops.Conv(padding="same"), 3, 24),
    "3x3 valid": _conv(ops.Conv(), 3, 5),
    "3x3 by 2": _conv(ops.Conv((2, 2), padding="same"), 3, 16),
    "1x1": _conv(ops.Conv(), 1, 70),
    "depthwise": _conv(ops.Conv(padding="same", groups=2), 3),
    "depthwise by 2": _conv(ops.Conv((2, 2), padding="same", groups=2), 5),
    "transposed": _conv(ops.ConvTranspose((2, 2), padding="same"), 3, 8),
    "max pool": lambda n, x: n.apply(ops.MaxPool((3, 3), (2, 2), (), ((1, 1), (1, 1)), True), x),
    "wide pool": lambda n, x: n.apply(ops.MaxPool((7, 7), padding="same"), x),
    "average pool": lambda n, x: n.apply(ops.AveragePool((3, 2), padding="same"), x),
    "gate": lambda n, x: n.apply(ops.Mul(), x, n.apply(ops.Mean((1, 2), True), x)),
    "nearest": _resized("nearest", 2),
    "nearest by 0.7": _resized("nearest", 0.7),
    "linear": _resized("linear", 2, "align_corners"),
    "linear by 0.6": _resized("linear", 0.6),
    "pyramid": _pyramid,
    "border": _bordered("constant"),
    "edge": _bordered("edge"),
    "channels first": _channels_first,
}


def random_case(seed):
    """A name, a graph, and items. They are chains of those steps, or the odd layers."""
    random = np.random.default_rng(seed)
    if seed % 2:
        return loosened_case(*odd_cases(1, seed // 2), random)
    steps, shape = ON_SEQUENCES, (None, None, WIDTH)
    if seed % 4:
        steps, shape = ON_IMAGES, (None, None, None, int(random.choice([3, 16, 20])))
    names = [list(steps)[seed // 4 % len(steps)], *random.choice(list(steps), 2)]
    shapes = (
        [dim or random.choice(SIZES[: 6 if axis == 0 else None]) for axis, dim in enumerate(shape)]
        for _ in range(8)
    )
    items = [[random.normal(size=shape).astype(np.float32)] for shape in shapes]
    return ", ".join(names), network(*map(steps.get, names), shape=shape), items


def loosened_case(case, random):
    """Each size of its inputs that can change is dynamic, wherever it stands."""
    (given,), graph = case.items(1), case.graph

    def loosened(sizes):
        shapes = (tuple(None if n in sizes else n for n in t.shape) for t in graph.inputs)
        inputs = [replace(t, shape=shape) for t, shape in zip(graph.inputs, shapes, strict=True)]
        return Rewriter(graph, ()).rebuild(inputs)

    def resized(sizes):
        return [np.resize(array, [sizes.get(n, n) for n in array.shape]) for array in given]

    free = []
    for size in sorted({n for array in given for n in array.shape}):
        with suppress(ModelError, InputError):
            bind(loosened([size]), resized({size: size + 1}))
            if not any(refusal(node, TARGETS["neon"]) for node in _computing(loosened([size]))):
                free.append(size)
    # A size of 1 is often a batch, or broadcasts: it stays small.
    draws = ({n: random.choice(SIZES[: 5 if n < 3 else -1]) for n in free} for _ in range(5))
    return case.name, loosened(free), [given, *map(resized, draws)]


def _computing(graph):
    return [node for node in graph.nodes if not is_shape_arithmetic(node)]


def expected_of(graph, arrays):
    """CpuRef's results, or None if the item does not fit."""
    with suppress(InputError):
        bind(graph, arrays)
        return Interpreter(graph)(*arrays)
    return None


def assert_like_reference(graph, arrays, results, share=1e-4):
    for result, expected in zip(results, Interpreter(graph)(*arrays), strict=True):
        np.testing.assert_allclose(
            result, expected, atol=share * abs(expected).max(initial=0), strict=True
        )
