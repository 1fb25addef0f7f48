"""Recurrent layers, against LiteRT's reference kernels."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from support.litert import random_array
from support.tflite_models import Net, nets, units

RELU, RELU6, TANH = 1, 3, 4
float_or_hybrid = mark.parametrize("hybrid", [False, True], ids=["float32", "hybrid"])


def floats(net, *shape):
    return net.constant(net.values(shape) / 8)


def weights(net, hybrid, *shape, dtype=np.int8):
    if not hybrid:
        return floats(net, *shape)
    limit = np.iinfo(dtype).max
    values = np.maximum(random_array(net.random, shape, dtype), -limit)
    return net.constant(values, None, units(net.random.uniform(0.3, 0.6) / limit))


def state(net, *shape, dtype="float32", units=None):
    return net.tensor(shape, dtype, units, isVariable=True)


class Lstm:
    """Draws one LSTM's form, and makes its tensors."""

    def __init__(self, net, quantized=False, plain=False):
        self.net, self.quantized = net, quantized
        self.batch, self.steps, self.depth, self.cells = net.shape(4, 4, least=2, most=7)
        self.coupled, self.peepholes, self.projected, self.normalized = (
            net.flag() and not plain for _ in range(4)
        )
        self.outputs = net.between(2, 6) if self.projected else self.cells

    def gates(self, make):
        return [None if self.coupled else make(), make(), make(), make()]

    def weights(self):
        net, integer = self.net, self.net.is_quantized

        def matrix(*shape, dtype=np.int8):
            return weights(net, self.quantized, *shape, dtype=dtype)

        def bias(size):
            return (
                net.ints(net.random.integers(-3000, 3000, size)) if integer else floats(net, size)
            )

        peepholes = self.gates(lambda: matrix(self.cells, dtype=np.int16 if integer else np.int8))
        projection = [matrix(self.outputs, self.cells), net.choice(bias(self.outputs), None)]
        return [
            *self.gates(lambda: matrix(self.cells, self.depth)),
            *self.gates(lambda: matrix(self.cells, self.outputs)),
            *(peepholes[:3] if self.peepholes else [None] * 3),
            *self.gates(lambda: bias(self.cells)),
            *(projection if self.projected else [None] * 2),
        ]

    def states(self, hidden=None, cell=None):
        types = ("int8", "int16") if hidden else ("float32", "float32")
        return [
            state(self.net, self.batch, self.outputs, dtype=types[0], units=hidden),
            state(self.net, self.batch, self.cells, dtype=types[1], units=cell),
        ]

    def gains(self):
        if not self.normalized:
            return [None] * 4
        return self.gates(lambda: weights(self.net, self.net.is_quantized, self.cells, dtype="i2"))

    def input(self, time_major):
        shape = [self.steps, self.batch] if time_major else [self.batch, self.steps]
        return self.net.input([*shape, self.depth], free=[0 if time_major else 1])

    def options(self, table, **fields):
        net = self.net
        clips = net.choice(0.0, 0.7), net.choice(0.0, 0.4)
        activation = TANH if net.is_quantized else net.choice(TANH, TANH, RELU6)
        return table(activation, *clips, asymmetricQuantizeInputs=net.flag(), **fields)


@mark.parametrize("form", ["plain", "any", "hybrid"])
def test_sequence_lstm(form):
    for net in nets(count=12):
        lstm = Lstm(net, form == "hybrid", form == "plain")
        options = lstm.options(schema.UnidirectionalSequenceLSTMOptionsT, timeMajor=net.flag())
        inputs = lstm.input(options.timeMajor), *lstm.weights(), *lstm.states(), *lstm.gains()
        net.check(net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, options=options))


def test_sequence_lstm_in_integers():
    for net in nets("int8", 20):
        lstm, hidden = Lstm(net, quantized=True), net.units(1)
        if lstm.peepholes:  # LiteRT takes their number from the outputs, not from the cells
            lstm.outputs = lstm.cells
        options = lstm.options(schema.UnidirectionalSequenceLSTMOptionsT, timeMajor=net.flag())
        states = lstm.states(hidden, units(2.0 ** -net.between(10, 13)))
        inputs = lstm.input(options.timeMajor), *lstm.weights(), *states, *lstm.gains()
        inner = [net.tensor([0], "int16", units(net.random.uniform(1, 3) / 4096)) for _ in range(4)]
        inner.append(net.tensor([0], "int8", net.units(1) if lstm.projected else hidden))
        kind, to = "UNIDIRECTIONAL_SEQUENCE_LSTM", net.output(units=hidden)
        net.check(net.op(kind, *inputs, to=to, options=options, intermediates=inner))


@float_or_hybrid
def test_two_steps_of_an_lstm_share_their_variables(hybrid):
    for net in nets(count=4):
        lstm = Lstm(net, hybrid)
        tensors = *lstm.weights(), *lstm.states(), *lstm.gains()
        options = lstm.options(schema.LSTMOptionsT)
        steps = [net.input([lstm.batch, lstm.depth], free=()) for _ in range(2)]
        net.check([net.op("LSTM", x, *tensors, options=options) for x in steps])


def test_basic_lstm():
    net = Net()
    operands = (
        net.input([2, 3]),
        net.input([2, 4]),
        floats(net, 16, 7),
        floats(net, 16),
        net.input([2, 4]),
    )
    options = schema.LSTMOptionsT(TANH, kernelType=schema.LSTMKernelType.BASIC)
    net.check(net.op("LSTM", *operands, to=[net.output() for _ in range(4)], options=options)[:2])


@float_or_hybrid
def test_bidirectional_lstm(hybrid):
    for net in nets():
        lstm, table = Lstm(net, hybrid), schema.BidirectionalSequenceLSTMOptionsT
        options = lstm.options(table, timeMajor=net.flag())
        # LiteRT writes merged outputs to the wrong places unless time comes first.
        options.mergeOutputs = options.timeMajor and net.flag()
        x, backward = lstm.input(options.timeMajor), net.flag() and lstm.input(options.timeMajor)
        inputs = x, *lstm.weights(), *lstm.weights(), *lstm.states(), *lstm.states(), backward
        to = [net.output() for _ in range(2 - options.mergeOutputs)]
        net.check(
            net.op("BIDIRECTIONAL_SEQUENCE_LSTM", *inputs, *[None] * 8, to=to, options=options)
        )


def rnn(net, hybrid):
    """For a batch of 3, with 5 inputs and 4 cells."""
    return weights(net, hybrid, 4, 5), weights(net, hybrid, 4, 4), floats(net, 4), state(net, 3, 4)


@float_or_hybrid
def test_rnns(hybrid):
    for net in nets():
        time_major, activation, asymmetric = net.flag(), net.choice(RELU, TANH), net.flag()
        x, shared = net.input([6, 3, 5] if time_major else [3, 6, 5], free=()), rnn(net, hybrid)
        options = schema.RNNOptionsT(activation, asymmetric)
        results = [net.op("RNN", net.input([3, 5]), *shared, options=options) for _ in range(2)]
        options = schema.SequenceRNNOptionsT(time_major, activation, asymmetric)
        results.append(net.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *rnn(net, hybrid), options=options))
        options = schema.BidirectionalSequenceRNNOptionsT(time_major, activation, net.flag())
        inputs = (
            x,
            *rnn(net, False),
            *rnn(net, False),
            None,
            None,
            None,
        )  # LiteRT's hybrid one crashes
        to = [net.output() for _ in range(2 - options.mergeOutputs)]
        net.check(results + net.op("BIDIRECTIONAL_SEQUENCE_RNN", *inputs, to=to, options=options))


@float_or_hybrid
def test_svdf(hybrid):
    for net in nets(count=4):
        rank, bias = net.between(1, 2), net.choice(floats(net, 3), None)
        filters = weights(net, hybrid, 3 * rank, 5), weights(net, hybrid, 3 * rank, 4)
        tensors = *filters, bias, state(net, 2, 12 * rank)
        options = schema.SVDFOptionsT(rank, net.choice(0, RELU), net.flag())
        net.check([net.op("SVDF", net.input([2, 5]), *tensors, options=options) for _ in range(3)])


def test_svdf_in_integers():
    for net in nets("int8", 8):
        rank, bias = net.between(1, 2), net.ints(net.random.integers(-(2**26), 2**26, 3))
        filters = weights(net, True, 3 * rank, 5), weights(net, True, 3 * rank, 4, dtype=np.int16)
        memory = state(
            net, 2, 12 * rank, dtype="int16", units=units(net.random.uniform(1, 3) / 2**13)
        )
        tensors, options = (*filters, bias, memory), schema.SVDFOptionsT(rank, RELU)
        inputs = [net.input([2, 5]) for _ in range(3)]
        net.check([net.op("SVDF", x, *tensors, options=options) for x in inputs])
