"""Damaged and oversized models give a ShoalError, and nothing else."""

import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal import InputError, ModelError, ShoalError
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.interpreter import Interpreter
from shoal.graph.ops.custom import unknown_operators
from shoal.graph.quantization import Quantization
from shoal.graph.serialization import dumps, loads
from shoal.graph.shapes.binding import bind
from shoal.graph.validation import validate

from support.memory import peak_bytes
from support.onnx_models import floats, graph_of, integers, parse

X = {"x": floats(1, 2, 4, 4)}
MUTANTS = 200

VISION = parse(
    """p = Pad (x, pads)
    c = Conv <strides = [1, 1], pads = [0, 0, 1, 1], group = 1> (p, w, v)
    n = BatchNormalization (c, v, v, v, v)
    q = QuantizeLinear (n, s, z)
    k = QLinearConv (q, s, z, wq, s, z, s, z)
    d = DequantizeLinear (k, s, z)
    r = Resize <mode = "linear"> (d, , scales)
    m = MaxPool <kernel_shape = [2, 2]> (r)
    a, b = Split <axis = 1, num_outputs = 2> (m)
    j = Concat <axis = -1> (a, b)
    f = Reshape (j, flat)
    y = Softmax (f)""",
    X,
    dynamic=(0,),
    pads=[0, 0, 1, 1] * 2,
    w=floats(2, 2, 2, 2),
    v=[1.0, 2.0],
    flat=[0, -1],
    s=0.1,
    z=np.uint8(9),
    wq=integers(np.uint8, 2, 2, 1, 1),
    scales=[1.0, 1, 2, 2],
)
CONTROL = parse(
    """s = Squeeze (x, first)
    h = LSTM <hidden_size = 1> (s, w, r)
    g = local.Twice (h)
    y, z = Loop (trips, , g) <body = b (int64 i, bool go, float[] old) => (go, new, step) {
        new = If (go) <then_branch = t () => (a) { a = Selu (old) },
                       else_branch = f () => (e) { e = Neg (g) }>
        step = Gather <axis = 1> (s, i)
    }>""",
    X,
    "y z",
    functions='<domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add (a, a) }',
    first=[0],
    w=floats(1, 4, 4),
    r=floats(1, 4, 1),
    trips=2,
)


def mutants(data):
    generator = random.Random(len(data))
    for _ in range(MUTANTS):
        mutant, at = bytearray(data), generator.randrange(len(data))
        match generator.randrange(10):
            case 0:
                del mutant[at : at + generator.choice([1, 8, len(data)])]
            case 1 | 2 | 3:
                mutant[at] = generator.choice([0, 1, 2, 3, 127, 128, 255])
            case _:
                mutant[at] ^= 1 << generator.randrange(8)
        yield bytes(mutant)


@pytest.mark.parametrize("model", [VISION, CONTROL], ids=["vision", "control"])
@pytest.mark.parametrize("form", ["onnx", "msgpack"])
def test_a_mutant_runs_or_is_refused(model, form, monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_TENSOR_BYTES", "1000000")  # so that those which run are quick
    data = model.SerializeToString() if form == "onnx" else dumps(graph_of(model))
    ran = 0
    for mutant in mutants(data):
        with suppress(ShoalError):
            graph = shoal.load(mutant).graph if form == "onnx" else loads(mutant)
            if not unknown_operators(graph):
                arrays = [
                    np.ones([1 if n is None else n for n in t.shape], t.dtype) for t in graph.inputs
                ]
                Interpreter(loads(dumps(bind(graph, arrays))))(*arrays)
                ran += 1
    assert 0 < ran < MUTANTS


def refusal(body, **options):
    with pytest.raises(ModelError) as caught:
        graph_of(parse(body, X, **options))
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Neg (y) y = Neg (a)", "cycle"),
        ("y = Neg (nothing)", "nothing makes it"),
        ("y = Neg (x) y = Exp (x)", "made twice"),
        ("y = Add (x, huge)", "cannot mix"),
        ("y = Softmax <axis = 9> (x)", "no axis 9"),
        ("y = Reshape (x, huge)", "cannot take"),
        ("y = Reshape (x, x)", "cannot be float32"),
        ("y = ConstantOfShape (huge)", "SHOAL_MAX_TENSOR_BYTES"),
        ("y = Unsqueeze (x, many)", "SHOAL_MAX_RANK"),
        ("y = Reshape (x, many)", "SHOAL_MAX_RANK"),
    ],
)
def test_the_cause_is_named(body, cause):
    assert cause in refusal(body, huge=[2**40, 2**40], many=list(range(20)))


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (a) => (b) {{ {body} }}'


def test_a_function_that_calls_itself_is_refused():
    assert "SHOAL_MAX_NESTING" in refusal(
        "y = local.F (x)", functions=function("F", "b = local.F (a)")
    )


def test_functions_that_multiply_nodes_are_refused():
    doubling = [
        function(f"F{n}", f"t = local.F{n + 1} (a) b = local.F{n + 1} (t)") for n in range(30)
    ]
    functions = "\n".join([*doubling, function("F30", "b = Neg (a)")])
    assert "SHOAL_MAX_NODES" in refusal("y = local.F0 (x)", functions=functions)


def test_a_limit_can_be_raised(monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_RANK", "24")
    assert graph_of(parse("y = Unsqueeze (x, many)", X, many=list(range(20)))).outputs[0].rank == 24


@pytest.mark.parametrize("how", ["run", "map"])
def test_an_endless_loop_runs_to_the_limit_once(how, monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_ITERATIONS", "100")
    body = """y = Loop ("", yes, x) <body = b (int64 i, bool go, float[] old) => (on, new) {
        new = Neg (old) on = Equal (i, i) }>"""
    with shoal.compile(parse(body, X, yes=True).SerializeToString(), backends=["CpuRef"]) as net:
        calls, call = [], Interpreter.__call__
        monkeypatch.setattr(Interpreter, "__call__", lambda *args: calls.append(1) or call(*args))
        with pytest.raises(ShoalError, match="SHOAL_MAX_ITERATIONS"):
            net.run(X) if how == "run" else list(net.map([X]))
        assert len(calls) == 1 + 100
        assert net.stats().failed == 1


def test_a_count_past_the_limit_is_refused_before_the_first_iteration():
    body = """y = Loop (trips, , x) <body = b (int64 i, bool go, float[] old) => (go, new) {
        far = Add (i, trips) missing = Gather (x, far) new = Add (old, missing) }>"""
    with pytest.raises(ShoalError, match="SHOAL_MAX_ITERATIONS"):
        Interpreter(graph_of(parse(body, X, trips=10**6)))(X["x"])


def test_nested_loops_that_multiply_the_work_of_importing_are_refused():
    inner = "Neg (x)"
    for n in range(20):
        signature = f"(int64 i{n}, bool go{n}, float[] old{n}) => (go{n}, new{n})"
        body = f"more{n} = {inner} new{n} = Concat <axis = 0> (old{n}, more{n})"
        inner = f"Loop (trips, , x) <body = b{n} {signature} {{ {body} }}>"
    assert "SHOAL_MAX_NODES" in refusal(f"y = {inner}", trips=2)


def peak_before_refusal(refused):
    def refuse():
        with pytest.raises(ShoalError, match="SHOAL_MAX_TENSOR_BYTES"):
            refused()

    return peak_bytes(refuse)


def test_constants_that_double_are_not_folded_far(monkeypatch):
    monkeypatch.setattr("shoal.graph.shapes.inference.FOLD_GROWTH_LIMIT", 1 << 10)
    monkeypatch.setenv("SHOAL_MAX_TENSOR_BYTES", str(16 << 20))
    doubling = " ".join(f"t{n + 1} = Concat <axis = 0> (t{n}, t{n})" for n in range(24))
    model = parse(f"{doubling} y = Neg (t24)", X, t0=floats(1))
    assert peak_before_refusal(lambda: graph_of(model)) < 16 << 20


def test_a_dynamic_tensor_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_TENSOR_BYTES", str(16 << 20))
    model = parse("t = Transpose (x) y = Add (x, t)", {"x": floats(2, 1)}, dynamic=(0,))
    run = Interpreter(graph_of(model))
    assert peak_before_refusal(lambda: run(floats(4096, 1))) < 16 << 20


@pytest.mark.parametrize(
    "body",
    [
        "y = ConvTranspose <strides = [30000000]> (x, w)",
        "y = ConvTranspose <pads = [30000000, 0], output_padding = [30000000]> (x, w)",
        "y = Pad (x, p)",
        """y = AveragePool <
            kernel_shape = [1], strides = [90000000], pads = [0, 30000000], count_include_pad = 1
        > (x)""",
    ],
)
def test_a_small_result_of_a_huge_array_is_refused_before_it_is_made(body, monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_TENSOR_BYTES", str(16 << 20))
    x, pads = floats(1, 1, 1), np.array([0, 0, 30000000, 0, 0, -30000000])
    run = Interpreter(graph_of(parse(body, {"x": x}, w=floats(1, 1, 2), p=pads)))
    assert peak_before_refusal(lambda: run(x)) < 16 << 20


def test_binding_refuses_shapes_that_do_not_fit_or_are_too_large():
    graph = graph_of(
        parse("t = Transpose (x) y = MatMul (x, t)", {"x": floats(2, 1)}, dynamic=(0,))
    )
    with pytest.raises(InputError, match="SHOAL_MAX_TENSOR_BYTES"):
        bind(graph, [floats(10**5, 1)])
    with pytest.raises(InputError, match="cannot take"):
        bind(graph_of(parse("y = Add (x, c)", X, dynamic=(3,), c=floats(4))), [floats(1, 2, 4, 5)])


@pytest.mark.parametrize(
    "quantization",
    [
        Quantization((-1.0,), (0,)),
        Quantization((1.0,), (300,)),
        Quantization((1.0, 1.0), (0, 0), axis=0),
        Quantization((1.0,) * 3, (0,) * 3, axis=1),
    ],
)
def test_validation_checks_quantisation(quantization):
    builder = Builder()
    with pytest.raises(ModelError, match="tensor 'x'"):
        validate(builder.finish({"x": builder.input("x", [3], np.int8, quantization)}))


@pytest.mark.parametrize("size", [-1, True, 2.0])
def test_validation_checks_sizes(size):
    builder = Builder()
    with pytest.raises(ModelError, match="is no shape"):
        validate(builder.finish({"x": builder.input("x", [size], np.int8)}))


def test_validation_checks_order_shapes_and_types():
    builder = Builder()
    x, n = builder.input("x", [3], np.float32), builder.input("n", [3], np.int8)
    graph = builder.finish({"y": builder.apply(ops.Neg(), builder.apply(ops.Exp(), x))})
    first, last = graph.nodes
    faults = {
        "before it is made": (last, first),
        "does not give": (first, replace(last, outputs=(replace(last.output, shape=(4,)),))),
        "not integers": (first, replace(last, op=ops.Gather(), inputs=(x, x))),
    }
    for cause, nodes in faults.items():
        with pytest.raises(ModelError, match=cause):
            validate(replace(graph, nodes=nodes))
    with pytest.raises(ModelError, match="differ in type"):
        validate(builder.finish({"y": builder.apply(ops.Concat(0), x, n)}))
