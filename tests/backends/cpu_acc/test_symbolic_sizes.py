"""How often CpuAcc compiles for inputs of changing size, and what it then computes."""

import gc
import logging
import tracemalloc

import numpy as np
import pytest

import shoal
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.kernels import normalization
from shoal.backends.cpu_acc.lowering import support
from shoal.backends.host.device import Device
from shoal.graph import ops
from shoal.graph.interpreter import Interpreter

from support.cluster import as_model
from support.dynamic_graphs import (
    ON_IMAGES,
    ON_SEQUENCES,
    POSITIONS,
    Net,
    assert_like_reference,
    item,
    network,
)
from support.needs import corpus

IMAGE = None, None, None, 16


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that CpuAcc compiles, or finds in its cache."""
    graphs, compile_it = [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: graphs.append(a[1]) or compile_it(*a))
    return graphs


def image(*sizes):
    return [np.random.default_rng(sizes).normal(size=(*sizes, 16)).astype(np.float32)]


def program_of(graph, **options):
    return Device(CpuAcc(**{"threads": 1, **options})).compile(graph).program


@pytest.mark.parametrize("first", [(1, 1), (3, 4), (9, 9)])
def test_one_compile_serves_all_lengths_and_batches(first, compiled):
    steps = "positions", "dense", "attention", "layer norm", "heads", "mean", "convolution"
    graph = network(*map(ON_SEQUENCES.get, steps))
    program = program_of(graph)
    for sizes in first, (1, 1), (2, 1), (1, 4), (4, 4), (1, 17), (5, 64), (2, POSITIONS):
        assert_like_reference(graph, item(*sizes), program(*item(*sizes)))
    assert len(compiled) == 1


def test_one_compile_serves_all_images_with_the_same_results_on_any_threads(compiled):
    steps = "3x3", "depthwise by 2", "1x1", "gate", "linear by 0.6", "average pool", "transposed"
    graph = network(*map(ON_IMAGES.get, steps), shape=IMAGE)
    alone, shared = program_of(graph), program_of(graph, threads=3)
    for sizes in (1, 40, 52), (1, 5, 7), (1, 150, 131), (1, 141, 149), (3, 71, 90), (1, 37, 610):
        (result,) = alone(*image(*sizes))
        assert_like_reference(graph, image(*sizes), [result])
        for (each,) in shared(*image(*sizes)), *shared.batch([image(*sizes)] * 4):
            np.testing.assert_array_equal(each, result, strict=True)
    assert len(compiled) == 2


def test_a_cache_that_starts_empty_needs_no_second_compile(compiled):
    net = Net()
    past = net.input("past", (None, None, 4), np.float32)
    present = net.apply(ops.Concat(1), past, net.x)
    graph = net.finish({"y": ON_SEQUENCES["attention"](net, present), "present": present})
    program, (cache,) = program_of(graph), item(1, 0)
    for length in 7, 1, 1, 3:
        arrays = [*item(1, length), cache]
        assert_like_reference(graph, arrays, results := program(*arrays))
        cache = results[1]
    assert len(compiled) == 1


def test_a_size_that_breaks_a_guard_is_compiled_again_and_says_so(compiled, caplog):
    graph = network(lambda n, x: n.apply(ops.Exp(), n.cut(x, 1, 0, 10)))
    program = program_of(graph)
    with caplog.at_level(logging.INFO, "shoal.backends.host.symbolic"):
        for length in 4, 9, 30, 10, 11, 5:
            assert_like_reference(graph, item(1, length), program(*item(1, length)))
    assert len(compiled) == 2
    assert "[1, 30, 4] are compiled again" in caplog.text


def test_a_kernel_that_takes_only_numbers_gets_each_exact_shape(compiled, caplog, monkeypatch):
    def softmax(steps, node, epilogue):
        node.output.dims[1].bit_length()
        normalization.softmax(steps, node, epilogue)

    monkeypatch.setitem(
        support.RULES, ops.Softmax, support.RULES[ops.Softmax]._replace(lower=softmax)
    )
    graph = network(lambda n, x: n.apply(ops.Softmax(1, beta=0.123), x))
    program = program_of(graph)
    for length in 4, 9, 4:
        assert_like_reference(graph, item(2, length), program(*item(2, length)))
    assert [g.inputs[0].dims for g in compiled if not g.is_symbolic] == [(2, 4, 4), (2, 9, 4)]
    assert "[2, 9, 4] are compiled for that alone" in caplog.text


def test_a_batch_of_one_is_compiled_as_a_fixed_shape(compiled):
    graph = network(ON_SEQUENCES["dense"], shape=(None, 5, 4))
    program = program_of(graph)
    for batch in 1, 2, 7, 1, 3:
        assert_like_reference(graph, item(batch, 5), program(*item(batch, 5)))
    assert [graph.is_symbolic for graph in compiled] == [False, True]


def test_another_process_finds_the_program_whatever_its_first_shape(monkeypatch):
    graph = network(ON_IMAGES["3x3 by 2"], ON_IMAGES["nearest"], shape=IMAGE)
    program_of(graph)(*image(1, 9, 12))
    monkeypatch.delattr(CpuAcc, "build")
    assert_like_reference(graph, image(2, 31, 8), program_of(graph)(*image(2, 31, 8)))


def test_an_infinity_runs_again_without_winograd_at_any_shape():
    graph = network(ON_IMAGES["3x3"], shape=IMAGE)
    program = program_of(graph)
    for sizes in (1, 20, 24), (2, 9, 31):
        (x,) = image(*sizes)
        x[0, 3, 4, 5] = np.inf
        np.testing.assert_allclose(program(x)[0], Interpreter(graph)(x)[0], atol=1e-4)


def test_memory_does_not_grow_with_the_number_of_shapes():
    program = program_of(network(ON_IMAGES["depthwise"], ON_IMAGES["linear"], shape=IMAGE))
    program(*image(1, 40, 40))
    tracemalloc.start()
    try:
        used = []
        for heights in range(2, 5), range(5, 20):
            for height in heights:
                for width in range(2, 20):
                    program(*image(1, height, width))
            gc.collect()  # which also empties the lists of free objects
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 20_000


def test_photos_of_all_sizes_compile_once(compiled):
    graph = shoal.load(corpus("models", "yunet_n_dynamic.onnx")).graph
    program = program_of(graph)
    for height, width in (64, 64), (32, 160), (96, 32):
        x = np.random.default_rng(0).uniform(0, 255, (1, 3, height, width)).astype(np.float32)
        assert_like_reference(graph, [x], program(x))
    assert len(compiled) == 1


def test_an_empty_item_does_not_cost_the_network_its_backend():
    graph = network(ON_SEQUENCES["lookup"])
    with shoal.compile(as_model(graph), ["CpuAcc", "CpuRef"]) as net:
        assert net.run(item(1, 0))["y"].shape == (1, 0, 4)
        assert {backend for _, backend in net.placement} == {"CpuAcc"}


def test_inputs_that_do_not_fit_are_refused_by_their_own_shapes():
    with shoal.compile(as_model(network(ON_SEQUENCES["positions"])), ["CpuAcc"]) as net:
        assert net.run(item(1, POSITIONS))["y"].shape == (1, POSITIONS, 4)
        with pytest.raises(shoal.InputError, match=rf"\[1, {POSITIONS + 1}, 4\]"):
            net.run(item(1, POSITIONS + 1))
