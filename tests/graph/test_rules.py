"""Each operator's own rules for its cost and its symbols."""

import numpy as np

from shoal import ops
from shoal.graph.builder import Builder
from shoal.graph.shapes.symbols import SymbolTable
from shoal.graph.work import operations, work
from shoal.scheduler.planning.cost_model import CostModel
from shoal.testing import cases


def test_every_operator_has_a_cost_and_keeps_only_the_sizes_that_it_says():
    for case in cases():
        for node in case.graph.walk():
            assert 0 <= operations(node) < 1e9, case.name
            symbols = node.op.symbols(node, SymbolTable())
            for symbol, dim in zip(symbols, node.outputs[0].shape, strict=False):
                assert not isinstance(symbol, int) or dim in (symbol, None), case.name


def test_an_lstm_costs_its_products():
    steps, batch, hidden, builder = 50, 2, 64, Builder()
    x = builder.input("x", (steps, batch, 4 * hidden), np.float32)
    shapes = (4 * hidden, hidden), (3, hidden), (batch, hidden), (batch, hidden)
    weights, extra, *states = (builder.constant(np.zeros(shape), np.float32) for shape in shapes)
    lengths = builder.constant([steps] * batch, np.int64)
    y, *_ = builder.apply_many(ops.Lstm(), x, weights, extra, lengths, *states)
    (node,) = builder.finish({"y": y}).nodes
    assert operations(node) == 2 * steps * batch * weights.size


def dense(width):
    builder = Builder()
    x = builder.input("x", (1, width), np.float32)
    weights, bias = (builder.constant(np.ones(s), np.float32) for s in ((width, width), width))
    return builder.finish({"y": builder.apply(ops.Dense(), x, weights, bias)})


def test_a_branch_has_the_weights_and_the_work_of_its_graphs():
    builder, branch = Builder(), dense(1024)
    inputs = builder.input("c", (), bool), builder.input("x", (1, 1024), np.float32)
    graph = builder.finish({"y": builder.apply(ops.If(branch, dense(1024)), *inputs)})
    assert CostModel(graph).memory.weights([0]) == graph.weight_bytes == 2 * 4 * 1025 * 1024
    assert 1 < work(graph.nodes[0]) / work(branch.nodes[0]) < 1.02
