"""A damaged file either runs or raises a ShoalError."""

from itertools import product

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from shoal.graph.errors import InputError, ModelError, ShoalError
from shoal.graph.importers import load
from shoal.graph.importers.tflite.operation import CONVERTERS
from shoal.graph.interpreter import Interpreter
from shoal.graph.ops.custom import unknown_operators

from support.litert import random_inputs
from support.needs import corpus
from support.tflite_models import EFFORT, Net, units

AWKWARD = 0, 1, 2, 3, -1, -2, 127, 2**15, 2**24, 2**31 - 1, -(2**31), 0x7FC00000  # the last is NaN


@pytest.fixture(autouse=True)
def small_tensors(monkeypatch):
    """A valid model may take long over gigabytes."""
    monkeypatch.setenv("SHOAL_MAX_TENSOR_BYTES", str(1 << 20))
    monkeypatch.setenv("SHOAL_MAX_ITERATIONS", "20")


def runs(data):
    try:
        graph = load(data).graph
        if unknown_operators(graph):
            return False
        Interpreter(graph)(*random_inputs(graph.inputs))
    except ShoalError:
        return False
    return True


def mutants(data, count):
    """Weights take any value. A file's structure is in its small numbers and offsets."""
    random = np.random.default_rng(len(data))
    words = np.frombuffer(data[: len(data) // 4 * 4], np.int32)
    structure = np.flatnonzero((np.abs(words) < 2**21) & (words != 0))
    for _ in range(count):
        mutant = words.copy()
        for at in random.choice(structure, random.integers(1, 3)):
            mutant[at] = random.choice(
                [random.choice(AWKWARD), words[at] ^ 1 << random.integers(20)]
            )
        yield mutant.tobytes()


@pytest.mark.parametrize("name", ["coral_keras_lstm_mnist_ptq", "tiny_kws_dscnn_dynrange"])
def test_mutated_models(name):
    data = corpus("models", f"{name}.tflite").read_bytes()
    assert set(map(runs, mutants(data, 60 * EFFORT))) == {True, False}


def test_every_truncation_is_refused():
    net = Net("int8")
    data = net.file(net.op("ADD", net.input([3]), net.constant([1, 2, 3], "int8", units(0.1))))
    for length in range(0, len(data) - 3, 4):
        with pytest.raises(ModelError):
            load(data[:length])


def test_every_operator_on_operands_that_do_not_fit():
    outcomes = set()
    for seed, kind in enumerate(sorted(CONVERTERS) * 6 * EFFORT):
        net = Net(seed=seed, dynamic=seed % 3 == 0)
        operands = [any_tensor(net) for _ in range(net.choice(1, 1, 2, 2, 3, 3, 4, 5, 24))]
        first = net.like(operands[0] or net.output())
        results = [net.choice(first, first, net.output("int32")), *[net.output()] * (seed % 5 == 0)]
        outcomes.add(runs(net.file(net.op(kind, *operands, to=results))))
    assert outcomes == {True, False}


def test_every_operator_with_its_last_input_left_out():
    outcomes = set()
    for kind, count in product(sorted(CONVERTERS), (1, 2, 3)):
        net = Net()
        outcomes.add(runs(net.file(net.op(kind, *[net.input([2, 2])] * count, None))))
    assert outcomes == {True, False}


def any_tensor(net):
    if net.between(0, 20) == 0:
        return None
    dtype = net.choice("float32", "float32", "int32", "int32", "int8", "uint8", "int16", "bool")
    values = net.random.integers(-2, 4, net.shape(0, 4, least=net.choice(0, 1, 1), most=3))
    array, scaled = (
        values.astype(dtype),
        units(net.choice(0.1, 1e-30, 1e30)) if net.flag() else None,
    )
    return net.given(array, scaled, None) if net.flag() else net.constant(array, None, scaled)


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda graph: setattr(graph.tensors[1], "shape", [4]), "3 values for a shape"),
        (lambda graph: setattr(graph.tensors[0], "shape", [2**20] * 2), "its shape is"),
        (lambda graph: setattr(graph.tensors[0], "shape", [2**19, 3]), "SHOAL_MAX_TENSOR_BYTES"),
        (lambda graph: setattr(graph.tensors[0], "shape", [2**20] * 17), "SHOAL_MAX_RANK"),
        (lambda graph: setattr(graph.tensors[1], "buffer", 9), "no buffer 9"),
        (lambda graph: setattr(graph.tensors[1].quantization, "scale", [np.nan]), "not finite"),
        (lambda graph: setattr(graph.tensors[1].quantization, "zeroPoint", [200]), "zero point"),
        (lambda graph: setattr(graph.operators[0], "inputs", [0, 7]), "no tensor 7"),
        (lambda graph: setattr(graph.operators[0], "inputs", [0, 2]), "no operator has written"),
        (lambda graph: setattr(graph.operators[0], "inputs", [0]), "number of inputs"),
        (lambda graph: setattr(graph.operators[0], "outputs", [0]), "written twice"),
    ],
)
def test_the_message_names_the_damage(damage, message):
    net = Net("int8")
    y = net.op("ADD", net.input([3]), net.constant([1, 2, 3], "int8", units(0.1)))
    damage(net.graph)
    with pytest.raises(ModelError, match=message):
        load(net.file(y))


def test_a_size_that_arrives_as_data_is_checked_before_it_is_allocated():
    net = Net()
    sizes, options = net.given(np.int32([2**30, 2**30])), schema.ResizeBilinearOptionsT()
    with pytest.raises(InputError, match="SHOAL_MAX_TENSOR_BYTES"):
        net.run(net.op("RESIZE_BILINEAR", net.input([1, 2, 2, 1]), sizes, options=options))


def test_a_shape_is_no_longer_than_the_most_axes():
    net = Net("int32")
    with pytest.raises(ModelError, match="SHOAL_MAX_RANK"):
        load(net.file(net.op("BROADCAST_ARGS", net.input([2**15]), net.input([1]))))


def test_calls_that_multiply_are_stopped():
    """Each subgraph calls the next one twice."""
    levels = [net := Net(), *(net.subgraph() for _ in range(30))]
    for level in reversed(levels):
        x, options = level.input([1]), schema.StableHLOCompositeOptionsT("twice", level.index + 1)
        for _ in range(0 if level is levels[-1] else 2):
            x = level.op("STABLEHLO_COMPOSITE", x, options=options)
        level.returns(x)
    with pytest.raises(ModelError, match=r"^model: over the limit .* \(raise SHOAL_MAX_NODES"):
        load(net.file(x))
