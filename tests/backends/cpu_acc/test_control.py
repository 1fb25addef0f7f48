"""Branches, loops, recurrence and transforms on CpuAcc alone, against the file's own runtime."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import shoal
from shoal import InputError

from support.litert import assert_matches, random_inputs, reference
from support.needs import corpus
from support.onnx_models import assert_near, floats, parse, session
from support.tflite_models import Net

SCAN = """last, every = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = step
    (float[] h, float[] row) => (float[] next, float[] shown) {
        a = MatMul (h, w)  b = Add (a, row)  next = Tanh (b)  shown = Neg (next)
    }> (h0, x)"""
APPEND = """none = SequenceEmpty ()  sizes = Shape (x)  n = Gather (sizes, zero)
    last, items = Loop <body = step (int64 at, bool on, float[] h, seq(float[]) old)
    => (bool still, float[] next, seq(float[]) new) {
        row = Gather (x, at)  a = MatMul (h, w)  next = Add (a, row)
        new = SequenceInsert (old, next)  still = Identity (on)
    }> (n, yes, h0, none)
    every = ConcatFromSequence <axis = 1, new_axis = %d> (items)"""
UNTIL = """last = Loop <body = step (int64 at, bool on, float[] h) => (bool still, float[] next) {
        next = Mul (h, half)  top = ReduceMax <keepdims = 0> (next)  still = Greater (top, bound)
    }> (, yes, x)"""


def native(model):
    """It fails unless CpuAcc takes every node."""
    data = model if isinstance(model, bytes) else model.SerializeToString()
    return shoal.compile(data, ["CpuAcc"], threads=1)


def check(model, *items):
    oracle = session(model)
    with native(model) as net:
        for inputs in items:
            assert_near(list(net.run(inputs).values()), oracle.run(None, inputs), 1e-4)


@pytest.mark.parametrize("body", [SCAN, APPEND % 0, APPEND % 1], ids=["scan", "join", "stack"])
def test_loops_over_sequences_of_any_length(body):
    items = [{"x": floats(t, b, 5), "h0": floats(b, 5)} for t, b in ((4, 2), (9, 3), (1, 1))]
    constants = {"w": floats(5, 5) / 3, "zero": 0, "yes": True}
    model = parse(body, items[0], "last every", dynamic=(0,), **constants)
    for tensor, axis in zip(model.graph.input, (1, 0), strict=True):
        tensor.type.tensor_type.shape.dim[axis].dim_param = "batch"
    check(model, *items)


def test_a_loop_ends_when_its_data_says_so(monkeypatch):
    items = [{"x": floats(3, 4) * scale} for scale in (1, 1000)]
    model = parse(UNTIL, items[0], "last", half=0.5, bound=0.01, yes=True)
    check(model, *items)
    monkeypatch.setenv("SHOAL_MAX_ITERATIONS", "12")
    with native(model) as net:
        net.run(items[0])
        with pytest.raises(InputError, match=r"limit of 12 iterations.*SHOAL_MAX_ITERATIONS"):
            net.run(items[1])


def test_a_branch_that_the_shapes_rule_out_fails_only_when_it_is_taken():
    body = """y = If <
        then_branch = a () => (float[] p) { r = Reshape (x, six)  p = Softmax (r) },
        else_branch = b () => (float[] q) { s = ReduceSum (x)  q = Expand (s, six) }> (c)"""
    fits, misfits = ([{"x": floats(n), "c": np.array(c)} for c in (False, True)] for n in (6, 5))
    model = parse(body, fits[0], dynamic=(0,), six=[6])
    check(model, *fits, misfits[0])
    with native(model) as net, pytest.raises(InputError, match="Reshape"):
        net.run(misfits[1])


@pytest.mark.parametrize(
    "body",
    [
        """y = If <then_branch = a () => (float[] p) { p = Concat <axis = 0> (x, x) },
            else_branch = b () => (float[] q) { q = Neg (x) }> (c)""",
        """y = Loop <body = step (int64 at, bool on, float[] h) => (bool still, float[] next) {
            next = Concat <axis = 0> (h, x)  still = Identity (on) }> (three, c, x)""",
    ],
    ids=["branch", "loop"],
)
def test_sizes_that_depend_on_a_condition_are_left_to_the_next_backend(body):
    items = [{"x": floats(n), "c": np.array(c)} for n in (3, 4) for c in (False, True)]
    model = parse(f"{body}  z = Tanh (y)", items[0], "z", dynamic=(0,), three=3)
    with shoal.compile(model.SerializeToString(), ["CpuAcc", "CpuRef"], threads=1) as net:
        for inputs in items:
            assert_near([net.run(inputs)["z"]], session(model).run(None, inputs))


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_in_both_directions(kind, gates):
    def item(steps, *lengths):
        return {"x": floats(steps, len(lengths), 7), "n": np.array(lengths, np.int32)}

    items = item(5, 5, 2), item(9, 9, 1, 4), item(1, 1)
    shapes = {"w": (2, gates * 19, 7), "r": (2, gates * 19, 19), "b": (2, gates * 38)}
    body = f'y, h = {kind} <hidden_size = 19, direction = "bidirectional"> (x, w, r, b, n)'
    constants = {name: floats(*shape) / 4 for name, shape in shapes.items()}
    model = parse(body, items[0], "y h", dynamic=(0, 1), **constants)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "n1"
    check(model, *items)


def test_a_short_time_transform_of_any_length():
    items = [{"x": floats(1, samples, 1)} for samples in (1000, 400, 3777)]
    window = np.hanning(400).astype(np.float32)
    check(parse("y = STFT (x, hop, w)", items[0], dynamic=(1,), hop=160, w=window), *items)


def test_a_scatter_refuses_an_index_out_of_range():
    inputs = {"x": floats(4, 3), "at": np.array([[3], [-4]]), "new": floats(2, 3)}
    model = parse("y = ScatterND (x, at, new)", inputs)
    check(model, inputs)
    with native(model) as net, pytest.raises(InputError, match="out of range"):
        net.run(inputs | {"at": np.array([[0], [4]])})


def test_a_tensorflow_loop_that_fills_a_list_and_hands_its_weights_round():
    """As TensorFlow's converter writes a Keras recurrent layer."""
    net = Net()
    state = net.ints(0), net.constant(np.zeros((5, 3), np.float32)), net.input([5, 4], free=())
    state += (net.constant(net.values((3, 4))),)
    condition, body = net.subgraph(), net.subgraph()
    (count, *_), (at, items, rows, weights) = (
        [inner.given(np.zeros(t.shape, t.dtype)) for t in state] for inner in (condition, body)
    )
    condition.returns(condition.op("LESS", count, condition.ints(5), to=condition.output(bool)))

    def joined(*parts):
        return body.op("CONCATENATION", *parts, options=schema.ConcatenationOptionsT(0))

    def pair(index, other):
        return joined(body.op("RESHAPE", index, body.ints([1])), body.ints([other]))

    row = body.op("GATHER", rows, at, options=schema.GatherOptionsT())
    item = body.op("FULLY_CONNECTED", row, weights, None, options=schema.FullyConnectedOptionsT())
    following = body.op("ADD", at, body.ints(1))
    before = body.op("SLICE", items, body.ints([0, 0]), pair(at, -1))
    after = body.op("SLICE", items, pair(following, 0), body.ints([-1, -1]))
    body.returns([following, joined(before, item, after), rows, weights])
    options = schema.WhileOptionsT(condition.index, body.index)
    data = net.file(net.op("WHILE", *state, to=list(map(net.like, state)), options=options)[1:2])
    with native(data) as compiled:
        assert_matches(list(compiled.run(net.arrays).values()), reference(data, *net.arrays))


@pytest.mark.parametrize(
    "name",
    ["tflm_mnist_lstm_f32", "coral_keras_lstm_mnist_ptq", "arm_dscnn_small_int16x8", "tfs_yamnet"],
)
def test_published_models_run_whole(name):
    path = corpus("models", f"{name}.tflite")
    with native(path.read_bytes()) as net:
        arrays = random_inputs(net.inputs)
        assert_matches(list(net.run(arrays).values()), reference(path, *arrays))


def test_silero_runs_whole_at_both_rates():
    path = corpus("models", "silero_vad.onnx")
    oracle = session(str(path))
    with native(path.read_bytes()) as net:
        for rate, batch, samples in (16000, 1, 576), (8000, 1, 288), (16000, 3, 576):
            inputs = {"input": floats(batch, samples) / 9, "state": floats(2, batch, 128)}
            inputs["sr"] = np.array(rate)
            assert_near(list(net.run(inputs).values()), oracle.run(None, inputs), 1e-4)
