"""Half precision: its kernels, and the checks that keep it from giving wrong answers.

On x86, LLVM emulates the arithmetic, and F16C rounds each result as Arm does.
"""

from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal.backends.conformance import cases
from shoal.backends.conformance.case import FORMATS, CaseBuilder
from shoal.backends.cpu_acc.backend import CpuAcc
from shoal.backends.cpu_acc.lowering.halves import candidates, halved_tensors
from shoal.backends.cpu_acc.runtime.half_program import CHECK_PERIOD, FIRST_CHECKS
from shoal.backends.cpu_ref import CpuRef
from shoal.graph import ops
from shoal.graph.ir import Graph, Node

from support.halves import hidden_overflow, layers
from support.labelled import labelled
from support.needs import corpus

OPERATORS = [
    *("conv", "conv_transpose", "dense", "mat*mul", "*pool", "mean", "resize", "softmax"),
    *("layer_norm", "concat", "split", "transpose", "add", "mul", "prelu"),
    *("depthwise", "activation", "chain"),
]


@pytest.fixture
def backend():
    backend = CpuAcc(threads=2)
    if not backend.target.converts_halves or backend.target.name == "neon":
        pytest.skip("this CPU has no halves")
    backend.fp16 = True
    yield backend
    backend.close()


def noise(graph, seed=0, scale=1.0):
    return np.random.default_rng(seed).random(graph.inputs[0].dims, np.float32) * scale


def distance(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def past_first_checks(backend, graph):
    program = backend.compile(graph)
    for seed in range(FIRST_CHECKS):
        program(noise(graph, seed))
    assert program.halves == list(graph.nodes)
    return program


def among_halves(graph):
    """With nodes before and after, so that the graph's own inputs and outputs become halves."""
    inputs = [replace(t, name=f"{t.name} before") for t in graph.inputs]
    before = [
        Node(x.name, ops.Concat(0), (x,), (t,)) for x, t in zip(inputs, graph.inputs, strict=True)
    ]
    after = [
        Node(f"{t.name} {op.kind}", op, (t,), (replace(t, name=f"{t.name} {op.kind}"),))
        for t in graph.outputs
        for op in (ops.Neg(), ops.Abs())
    ]
    return Graph(tuple(inputs), tuple(n.output for n in after), (*before, *graph.nodes, *after))


@pytest.mark.parametrize("operator", OPERATORS)
def test_kernels_read_and_write_halves(backend, operator):
    tried = 0
    for case in cases(f"{operator}/*/float32"):
        (item,), tensors = case.items(1), case.graph.inputs + case.graph.outputs
        is_plain = all(t.dtype == np.float32 and t.rank and t.size for t in tensors)
        if not is_plain or not all(backend.supports(n) is True for n in case.graph.nodes):
            continue
        graph, item = among_halves(case.graph), [array.clip(-100, 100) for array in item]
        expected = CpuRef().compile(graph)(*item)
        constants = [t.value for t in graph.tensors.values() if t.value is not None]
        if not all(np.abs(array).max(initial=0) < 1000 for array in (*constants, *expected)):
            continue
        assert halved_tensors(graph, graph.nodes) >= {t.name for t in tensors}
        outputs = backend._compile(graph, True, graph.nodes)(*item)
        for y, wanted in zip(outputs, expected, strict=True):
            tolerance = 0.02 * np.abs(wanted).max()
            np.testing.assert_allclose(y, wanted, rtol=0, atol=tolerance, err_msg=case.name)
        tried += 1
    assert tried


@pytest.mark.parametrize("op", [ops.Sigmoid(), ops.Silu()])
def test_the_sigmoid_is_near_for_every_half(backend, op):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = x[np.isfinite(x)]
    b = CaseBuilder(FORMATS["float32"], seed=0)
    graph = among_halves(b.finish({"y": b.op(op, b.data(x.shape))}))
    outputs = backend._compile(graph, True, graph.nodes)(x)
    np.testing.assert_allclose(outputs, CpuRef().compile(graph)(x), rtol=5e-3, atol=3e-4)


@pytest.mark.parametrize("hider", [ops.Clip(0, 6), ops.Sigmoid(), ops.Tanh()])
@pytest.mark.parametrize("in_batch", [False, True])
def test_an_overflow_is_found_between_checks_though_the_result_is_finite(backend, hider, in_batch):
    graph, item = hidden_overflow(hider)
    program, (expected,) = past_first_checks(backend, graph), CpuRef().compile(graph)(item)
    items = [[noise(graph)], [item], [noise(graph)], [noise(graph)]]
    (y,) = program.batch(items)[1] if in_batch else program(item)
    np.testing.assert_allclose(y, expected, atol=1e-6)
    assert graph.nodes[0] not in program.halves


def test_only_the_layers_that_overflow_stay_in_float32(backend):
    graph = layers(1, 1, 1000, 1000, 0.001, 0.001, 1, 1)
    program, x = backend.compile(graph), noise(graph)
    program(x)
    assert program.halves == [*graph.nodes[:3], *graph.nodes[5:]]
    assert 0 < distance(program(x)[0], x) < 0.01


def test_layers_that_drift_stay_in_float32(backend):
    graph = layers(1, 1, 1e-4, 1e-4, 1e4, 1e4, 1, 1)
    program, x = backend.compile(graph), noise(graph)
    assert distance(program(x)[0], x) < 1e-6
    assert program.halves == [*graph.nodes[:3], *graph.nodes[5:]]
    assert 0 < distance(program(x)[0], x) < 0.01


def test_drift_that_starts_later_is_found_by_the_next_check(backend):
    graph = layers(1, 1)
    program, x = past_first_checks(backend, graph), noise(graph, scale=1e-8)
    results = program.batch([[x]] * (CHECK_PERIOD + 2))
    assert len(results) == CHECK_PERIOD + 2
    assert all(distance(y, x) < 1e-6 for (y,) in results[CHECK_PERIOD:])


def test_blank_items_and_nans_are_no_checks(backend):
    graph = layers(1, 1)
    program, x = backend.compile(graph), noise(graph, scale=1e-8)
    for _ in range(FIRST_CHECKS):
        program(np.zeros_like(x))
        assert np.isnan(program(x * np.nan)[0]).all()
    assert program.halves == list(graph.nodes)
    assert distance(program(x)[0], x) < 1e-6


def test_a_weight_beyond_the_range_keeps_its_layer_in_float32():
    graph = layers(1, 1e5, 1)
    assert candidates(graph) == [graph.nodes[0], graph.nodes[2]]


def test_a_long_sum_does_not_stall(backend):
    """In halves, 2048 + 1 is 2048."""
    b = CaseBuilder(FORMATS["float32"], seed=0)
    weights, bias = b.constant(np.ones((32, 20000), np.float32)), b.constant(np.zeros(32, "f4"))
    graph = b.finish({"y": b.op(ops.Dense(), b.data((6, 20000)), weights, bias)})
    (y,) = backend._compile(graph, True, graph.nodes)(np.ones((6, 20000), np.float32))
    np.testing.assert_allclose(y, 20000, rtol=5e-3)


@pytest.mark.parametrize(
    ("name", "inputs", "scale", "offset", "first_class"),
    [
        ("tiny_resnet8_cifar10_f32", "cifar10", 1, 0, 0),
        ("tfs_mobilenet_v1_0.25_224_f32", "imagenet200", 1 / 127.5, -1, 1),
    ],
)
def test_top_1_is_within_a_point(backend, name, inputs, scale, offset, first_class):
    model = shoal.load(corpus("models", f"{name}.tflite"))
    labels, items = labelled(inputs, model.inputs[0].shape[1])
    items = items[:, None].astype(np.float32) * scale + offset
    scores = []
    for each in backend, "CpuAcc":
        with shoal.compile(model, [each]) as net:
            scores.append(np.concatenate([y for x in items for y in net.run([x]).values()]))
    halves, floats = (np.sum(y.argmax(1) == labels + first_class) for y in scores)
    assert not np.array_equal(*scores)
    assert abs(halves - floats) <= len(labels) / 100
