"""How often backends compile for inputs of changing size, and what they then compute."""

import hashlib
import uuid

import numpy as np
import pytest

import shoal
from shoal.backends import Backend, CpuRef
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.kernels import layer
from shoal.backends.host.compile_policy import KEPT_CAPACITIES, CompileOnDemand
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.interpreter import Interpreter
from shoal.graph.serialization import dumps, fingerprint, loads
from shoal.graph.shapes.binding import bind

from support.cluster import as_model
from support.needs import corpus
from support.sequences import BYTES, PADDABLE, POSITIONS, UNPADDABLE, Net, item, network


class Counted(list):
    """A program on the interpreter, and the first input's shape in each graph that it compiled."""

    def __init__(self, graph, name=None):
        self.program = CompileOnDemand(graph, self.compile, name or uuid.uuid4().hex)

    def compile(self, graph):
        self.append(graph.inputs[0].dims)
        return CpuRef().compile(graph)


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that CpuAcc compiles."""
    graphs, compile_it = [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: graphs.append(a[1]) or compile_it(*a))
    return graphs


def assert_like_reference(graph, arrays, results, share=1e-4):
    for result, expected in zip(results, Interpreter(graph)(*arrays), strict=True):
        np.testing.assert_allclose(result, expected, atol=share * abs(expected).max(), strict=True)


def test_any_lengths_take_a_bounded_number_of_compiles():
    graph = network(PADDABLE["softmax"])
    counted = Counted(graph)
    items = [item(1, length) for length in np.random.default_rng(0).permutation(257)]
    for arrays, results in zip(items, counted.program.batch(items), strict=True):
        np.testing.assert_allclose(results, Interpreter(graph)(*arrays), atol=1e-5)
    assert len(counted) == len(set(counted)) == 24 + 1  # and one of the lengths 0 and 1


def test_an_empty_item_does_not_cost_the_network_its_backend():
    graph = network(PADDABLE["lookup"])
    with shoal.compile(as_model(graph), ["CpuAcc", "CpuRef"]) as net:
        assert net.run(item(1, 0))["y"].shape == (1, 0, 4)
        assert {backend for _, backend in net.placement} == {"CpuAcc"}


def test_batches_times_lengths_do_not_compile_without_end():
    counted = Counted(network(PADDABLE["softmax"]))
    for batch in range(1, 17):
        for length in range(8, 65, 8):
            counted.program(*item(batch, length))
    assert len(counted) == KEPT_CAPACITIES


def test_a_shape_is_interpreted_until_it_has_earned_a_compile():
    graph, name = network(UNPADDABLE["convolution"]), uuid.uuid4().hex
    counted = Counted(graph, name)
    for length in range(3, 40):
        assert_like_reference(graph, item(1, length), counted.program(*item(1, length)))
    assert counted == [(1, 3, 4)]
    counted.program.batch([item(1, 20)] * 1000)
    assert counted == [(1, 3, 4), (1, 20, 4)]
    counted.program(*item(16, 60_000))
    assert counted[-1] == (16, 60_000, 4), "one call can cost more than a compile"

    later = Counted(graph, name)
    for length in 5, 6, 20:
        later.program(*item(1, length))
    assert later == [(1, 5, 4), (1, 20, 4)]


def test_a_capacity_that_cannot_be_compiled_leaves_the_exact_shape():
    class Choosy(Counted):
        def compile(self, graph):
            program = super().compile(graph)
            if any(isinstance(node.op, ops.Select) for node in graph.nodes):
                raise shoal.BackendError("no masks")
            return program

    graph = network(PADDABLE["softmax"])
    choosy = Choosy(graph)
    for length in 5, 5, 6:
        assert_like_reference(graph, item(1, length), choosy.program(*item(1, length)))
    assert choosy == [(1, 8, 4), (1, 5, 4)]


def test_a_plug_in_sees_exact_shapes_and_no_masks():
    seen = []

    class Plain(Backend):
        id = "Plain"

        def supports(self, node):
            return True

        def compile(self, graph):
            seen.append((graph.inputs[0].dims[1], [node.name for node in graph.nodes]))
            return CpuRef().compile(graph)

    graph = network(PADDABLE["attention"])
    with shoal.compile(as_model(graph), [Plain]) as net:
        for length in 5, 6, 5:
            net.run(item(1, length))
    assert seen == [(length, [node.name for node in graph.nodes]) for length in (5, 6)]


@pytest.mark.parametrize("names", np.array_split(list(PADDABLE), 5), ids=lambda names: names[0])
def test_cpu_acc_masks_as_the_reference_does(names, compiled):
    builder = Net()
    graph = builder.finish({str(name): PADDABLE[name](builder, builder.x) for name in names})
    items = [item(2, length) for length in (9, 16, 13)]
    with shoal.compile(as_model(graph), ["CpuAcc"], threads=2) as net:
        for arrays, outputs in zip(items, net.map(items), strict=True):
            assert_like_reference(graph, arrays, outputs.values())
    assert len(compiled) == 1


def test_inputs_that_do_not_fit_are_refused_by_their_own_shapes():
    with shoal.compile(as_model(network(PADDABLE["positions"])), ["CpuAcc"]) as net:
        assert net.run(item(1, POSITIONS))["y"].shape == (1, POSITIONS, 4)
        with pytest.raises(shoal.InputError, match=rf"\[1, {POSITIONS + 1}, 4\]"):
            net.run(item(1, POSITIONS + 1))


def test_integers_do_not_depend_on_the_path(compiled):
    builder, random = Builder(), np.random.default_rng(0)
    x = builder.input("x", (1, None, None, 4), np.int8, BYTES)
    weights = builder.constant(random.integers(-5, 5, (8, 3, 3, 4)), np.int8, BYTES)
    bias = builder.constant(random.integers(-99, 99, 8), np.int32)
    model = as_model(
        builder.finish({"y": builder.apply(ops.Conv(), x, weights, bias, quantization=BYTES)})
    )
    first, second = (random.integers(-128, 128, (1, side, 9, 4), np.int8) for side in (7, 8))
    with shoal.compile(model, ["CpuAcc"]) as net:
        net.run(first)
        interpreted = net.run(second)["y"]
        assert len(compiled) == 1
        while len(compiled) == 1:
            native = net.run(second)["y"]
    assert len(np.unique(native)) > 50
    np.testing.assert_array_equal(native, interpreted, strict=True)


def test_a_further_capacity_neither_hashes_nor_packs_the_weights_again(monkeypatch):
    builder = Net()
    x = builder.input("wide", (1, None, 256), np.float32)
    weights = builder.weights(256, 256)
    graph = builder.finish({"y": builder.apply(ops.Dense(), x, weights, builder.weights(256))})
    sizes, sha256, pack = [], hashlib.sha256, layer.pack

    class Counting:
        def __init__(self, data=b""):
            self.hash = sha256()
            self.hexdigest = self.hash.hexdigest
            self.update(data)

        def update(self, data):
            sizes.append(len(data))
            self.hash.update(data)

    with shoal.compile(as_model(graph), ["CpuAcc"], threads=1) as net:
        net.run([*item(1, 1), np.ones((1, 120, 256), np.float32)])
        monkeypatch.setattr(hashlib, "sha256", Counting)
        monkeypatch.setattr(layer, "pack", lambda *a: sizes.append(a[0].nbytes) or pack(*a))
        net.run([*item(1, 1), np.ones((1, 240, 256), np.float32)])
    assert 0 < max(sizes) < weights.nbytes


def test_a_fingerprint_follows_content_alone():
    def graph(value, op=ops.Add, dtype=np.int32, shape=(4,)):
        builder = Builder()
        constant = builder.constant(np.full(shape, value), dtype)
        return builder.finish(
            {"y": builder.apply(op(), builder.input("x", (None, 4), dtype), constant)}
        )

    graphs = [
        graph(0),
        graph(1),
        graph(0, ops.Sub),
        graph(0, dtype=np.uint32),
        graph(0, shape=(1, 4)),
    ]
    graphs += [bind(graph(0), [np.zeros((rows, 4))]) for rows in (1, 2)]
    assert len(set(map(fingerprint, graphs))) == len(graphs)
    assert [fingerprint(loads(dumps(g))) for g in graphs] == list(map(fingerprint, graphs))
    assert len({fingerprint(np.full(4, value)) for value in range(50)}) == 50  # at reused addresses


def test_photos_of_all_sizes_compile_once():
    counted = Counted(shoal.load(corpus("models", "yunet_n_dynamic.onnx")).graph)
    for height, width in (64, 64), (64, 96), (96, 64):
        counted.program(np.zeros((1, 3, height, width), np.float32))
    assert counted == [(1, 3, 64, 64)]
