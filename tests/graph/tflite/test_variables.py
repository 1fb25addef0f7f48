"""Which variables last between calls. Results are those of one LiteRT interpreter."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import shoal

from support.litert import assert_matches, reference
from support.stateful import alternating_sum, assign, firsts, frames, in_litert, initialise, read
from support.tflite_models import Net

TANH = schema.ActivationFunctionType.TANH


def matrix(net, *shape):
    return net.constant(net.values(shape) / 8)


def state(net, *shape):
    return net.tensor(shape, "float32", isVariable=True)


def rnn(steps=None, time_major=False, uses=1):
    net = Net()
    tensors = matrix(net, 4, 3), matrix(net, 4, 4), matrix(net, 4), state(net, 2, 4)
    if steps is None:
        x, options = net.input([2, 3]), schema.RNNOptionsT(TANH)
        return net.file([net.op("RNN", x, *tensors, options=options) for _ in range(uses)][-1])
    x = net.input([steps, 2, 3] if time_major else [2, steps, 3])
    options = schema.SequenceRNNOptionsT(time_major, TANH)
    return net.file(net.op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *tensors, options=options))


def lstm(steps):
    net = Net()
    tensors = [matrix(net, 4, columns) for columns in (3, 4) for _ in range(4)]
    tensors += [None] * 3 + [matrix(net, 4) for _ in range(4)] + [None] * 2
    tensors += state(net, 1, 4), state(net, 1, 4)
    x, options = net.input([1, steps, 3]), schema.UnidirectionalSequenceLSTMOptionsT(TANH)
    return net.file(net.op("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *tensors, options=options))


def svdf():
    net = Net()
    tensors = matrix(net, 6, 3), matrix(net, 6, 4), matrix(net, 3), state(net, 2, 24)
    return net.file(net.op("SVDF", net.input([2, 3]), *tensors, options=schema.SVDFOptionsT(2)))


def delay():
    """One variable takes the other's value, and a third is never changed."""
    net = Net()
    initialise(net, near=[[0, 0, 0]], far=[[7, 7, 7]], gain=[[1, 2, 3]])
    x, y = net.input([1, 3]), net.op("MUL", read(net, "far"), read(net, "gain"))
    assign(net, "far", read(net, "near"))
    assign(net, "near", x)
    return net.file(y)


def history():
    """Its variable grows by a row in each call."""
    net = Net()
    initialise(net, rows=[[1, 1, 1]])
    options = schema.ConcatenationOptionsT(0)
    rows = net.op("CONCATENATION", read(net, "rows", ()), net.input([1, 3]), options=options)
    assign(net, "rows", rows)
    return net.file(net.op("NEG", rows))


def scratch():
    """Its variable is always assigned before it is read."""
    net = Net()
    initialise(net, copy=[[0, 0, 0]])
    assign(net, "copy", net.input([1, 3]))
    return net.file(net.op("NEG", read(net, "copy")))


LASTING = {
    "resource": alternating_sum,
    "delay": delay,
    "rnn": rnn,
    "svdf": svdf,
    "one step": lambda: rnn(1),
    "one step, time first": lambda: rnn(1, time_major=True),
    "one step of an lstm": lambda: lstm(1),
}
WHOLE_SEQUENCES = {
    "rnn": lambda: rnn(5),
    "lstm": lambda: lstm(5),
    "unrolled": lambda: rnn(uses=3),
}


def results(data, backend="CpuRef", **options):
    with shoal.compile(data, backend, **options) as net:
        items = frames(6, *net.inputs[0].shape)
        return items, firsts(net.map(items))


@pytest.mark.parametrize("backend", ["CpuRef", "LiteRt"])
@pytest.mark.parametrize("name", LASTING)
def test_state_that_is_meant_to_last_is_carried(name, backend):
    items, found = results(data := LASTING[name](), backend)
    assert_matches(found, in_litert(data, items))


def test_a_variable_may_grow():
    items, found = results(data := history(), "LiteRt,CpuRef")
    assert_matches(found, in_litert(data, items))


@pytest.mark.parametrize("name", WHOLE_SEQUENCES)
def test_a_whole_sequence_is_independent_unless_the_user_says_otherwise(name):
    items, found = results(data := WHOLE_SEQUENCES[name]())
    assert_matches(found, [reference(data, item)[0] for item in items])
    assert_matches(results(shoal.load(data), stateful=True)[1], in_litert(data, items))
    with pytest.raises(shoal.InputError, match="stateful=True"):
        shoal.compile(data, ["CpuRef"]).stream()


@pytest.mark.parametrize("backend", ["CpuRef", "LiteRt"])
def test_the_user_can_have_each_item_start_afresh(backend):
    items, found = results(shoal.load(data := alternating_sum()), backend, stateful=False)
    np.testing.assert_equal(found, [reference(data, item)[0] for item in items])


def test_only_what_one_call_leaves_for_the_next_is_state():
    model = shoal.load(delay())
    assert sorted(v.input for v in model.variables) == ["variable/far", "variable/near"]
    assert (len(model.inputs), len(model.outputs)) == (1, 1)
    assert not shoal.load(scratch()).is_stateful


def test_state_that_an_unknown_operator_changes_is_refused():
    net = Net()
    y = net.op("CIRCULAR_BUFFER", net.input([1, 3]), state(net, 1, 6))
    with pytest.raises(shoal.ModelError, match=r"state cannot be carried.*stateful=False"):
        shoal.load(net.file(y))
