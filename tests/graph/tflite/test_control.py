"""Branches, loops, calls and variables, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from shoal.backends.cpu_ref import CpuRef
from shoal.graph.errors import InputError, ModelError
from shoal.graph.importers import load

from support.tflite_models import Net, nets


def function(net, kind):
    """A subgraph that applies one operator to two inputs."""
    inner = net.subgraph()
    return inner.returns(inner.op(kind, inner.input([2, 3]), inner.input([3])))


def loop(net, step, *state, trips=4):
    """Runs `step(body, counter, *state)` until a counter reaches `trips`."""
    condition, body = net.subgraph(), net.subgraph()
    counter, *_ = _parameters(condition, state)
    condition.returns(
        condition.op("LESS", counter, condition.ints(trips), to=condition.output(bool))
    )
    counter, *values = _parameters(body, state)
    body.returns([body.op("ADD", counter, body.ints(1)), *step(body, counter, *values)])
    options = schema.WhileOptionsT(condition.index, body.index)
    to = [net.output("int32"), *map(net.like, state)]
    return net.op("WHILE", net.ints(0), *state, to=to, options=options)


def _parameters(net, state):
    return [net.given(np.int32(0)), *(net.given(np.zeros(t.shape, t.dtype)) for t in state)]


def variable(net):
    handle = net.tensor([], "uint8", type=schema.TensorType.RESOURCE)
    return net.op("VAR_HANDLE", to=handle, options=schema.VarHandleOptionsT("", "total"))


@mark.parametrize("taken", [True, False])
def test_if(taken):
    for net in nets(count=2):
        options = schema.IfOptionsT(function(net, "ADD"), function(net, "MUL"))
        operands = net.operand([taken], bool), net.input([2, 3]), net.input([3])
        net.check(net.op("IF", *operands, to=net.output(), options=options))


@mark.parametrize("trips", [0, 4])
def test_a_loop_over_the_rows_of_a_tensor(trips):
    def step(body, counter, total, rows):
        row = body.op("GATHER", rows, counter, options=schema.GatherOptionsT())
        return body.op("TANH", body.op("ADD", total, row)), rows

    for net in nets(count=2):
        net.check(loop(net, step, net.input([3]), net.input([4, 3]), trips=trips))


def test_a_loop_whose_state_grows():
    def step(body, counter, x):
        return [body.op("CONCATENATION", x, x, options=schema.ConcatenationOptionsT(1))]

    net = Net()
    grown = loop(net, step, net.input([2, 1]))[1]
    assert load(net.file(grown)).outputs[0].shape == (2, None)
    net.check(net.op("NEG", grown))


def test_a_composite_is_its_decomposition():
    net = Net()
    options = schema.StableHLOCompositeOptionsT("example.product", function(net, "MUL"))
    x, y = net.input([2, 3]), net.input([3])
    twice = net.op(
        "STABLEHLO_COMPOSITE",
        net.op("STABLEHLO_COMPOSITE", x, y, options=options),
        y,
        options=options,
    )
    (result,) = net.run(twice)
    np.testing.assert_array_equal(result, net.arrays[0] * net.arrays[1] * net.arrays[1])


def test_variables_that_are_not_carried_start_afresh_for_each_item():
    net = Net()
    setup = net.subgraph()
    setup.op("ASSIGN_VARIABLE", variable(setup), setup.constant([1, 2, 3], "f4"), to=[])
    net.op("CALL_ONCE", to=[], options=schema.CallOnceOptionsT(setup.index))
    x, handle = net.input([3]), variable(net)
    before = net.op("READ_VARIABLE", handle, to=net.output())
    net.op("ASSIGN_VARIABLE", handle, net.op("ADD", before, x), to=[])
    after = net.op("READ_VARIABLE", handle, to=net.output())
    net.check([before, after])
    program = CpuRef().compile(load(net.file(after), stateful=False).graph)
    np.testing.assert_array_equal(program(*net.arrays), program(*net.arrays))


def test_a_variable_that_a_loop_assigns_is_refused():
    def step(body, counter, x):
        body.op("ASSIGN_VARIABLE", variable(body), x, to=[])
        return [x]

    net = Net()
    loop(net, step, x := net.input([3]))
    with pytest.raises(ModelError, match="variables inside a branch or a loop"):
        load(net.file(net.op("NEG", x)))


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_ITERATIONS", "10")
    net = Net()
    with pytest.raises(InputError, match="SHOAL_MAX_ITERATIONS"):
        net.run(loop(net, lambda body, counter, x: [x], net.input([3]), trips=2**31 - 1))


def test_a_subgraph_that_calls_itself_is_refused():
    net = Net()
    y = net.op("IF", net.given(np.array([True])), to=net.output(), options=schema.IfOptionsT(0, 0))
    with pytest.raises(ModelError, match="calls itself"):
        load(net.file(y))
