"""The forms that ONNX Runtime's tools write for language models, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal.backends.cpu_acc import CpuAcc

from support.onnx_models import assert_near, call, floats, graph_of, integers, kinds, parse, session

ANGLES = np.arange(40)[:, None] * np.geomspace(1, 0.01, 8)
TABLES = {"cos": np.cos(ANGLES).astype(np.float32), "sin": np.sin(ANGLES).astype(np.float32)}


def check(line, inputs, outputs="y", tolerance=1e-5, **options):
    """On CpuRef and on CpuAcc alone. Returns the graph."""
    model = parse(line, inputs, outputs, **options)
    expected = session(model).run(None, inputs)
    for backend in "CpuRef", "CpuAcc":
        with shoal.compile(model.SerializeToString(), [backend], threads=1) as net:
            assert_near(net.run(inputs).values(), expected, tolerance)
    return graph_of(model)


def microsoft(kind, *arguments, **attributes):
    return call(f"com.microsoft.{kind}", *arguments, **attributes)


def decoder_inputs(tokens, past, ends):
    shapes = {"q": (tokens, 96), "k": (tokens, 32), "v": (tokens, 32), "qkv": (tokens, 160)}
    shapes |= {"pk": (2, past, 16), "pv": (2, past, 16)}
    inputs = {n: floats(len(ends), *shape, seed=ord(n[-1])) for n, shape in shapes.items()}
    return inputs | {"last": np.int32(ends) - 1}


@pytest.mark.parametrize(
    ("tokens", "past", "ends"),
    [(5, 0, [5, 5]), (1, 6, [7, 7]), (1, 6, [7, 3]), (12, 4, [16]), (1, 20, [9, 2]), (3, 20, [3])],
)
@pytest.mark.parametrize(
    ("operands", "settings"),
    [
        ("q, k, v, pk, pv, last, total", {"softcap": 2.0, "local_window_size": 3}),
        ("qkv, , , pk, pv, last, total, cos, sin", {"do_rotary": 1, "scale": 0.3}),
    ],
)
def test_group_query_attention(tokens, past, ends, operands, settings):
    line = microsoft(
        "GroupQueryAttention", operands, "y, z, w", num_heads=6, kv_num_heads=2, **settings
    )
    inputs = decoder_inputs(tokens, past, ends)
    found = kinds(check(line, inputs, "y z w", total=np.int32(max(ends)), **TABLES))
    assert (found["Attention"], found["UpdateCache"]) == (1, 2)


@pytest.mark.parametrize(
    ("operands", "settings"),
    [
        ("q, k, v, , , last, total", {}),
        ("q, k, v, , , last, total", {"causal": 0}),
        ("q, k, v, pk, pv, last, total, cos, sin", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("q, k, v, pk, pv, last, total, cos, sin, places, bias", {"do_rotary": 1}),
    ],
)
def test_other_forms_of_group_query_attention(operands, settings):
    line = microsoft(
        "GroupQueryAttention", operands, "y, z, w", num_heads=6, kv_num_heads=2, **settings
    )
    total = 7 if "pk" in operands else 4
    given = {"places": np.int64([[9, 3, 4, 20]]), "bias": floats(1, 6, 4, total)}
    check(line, decoder_inputs(4, 3, [total]) | given, "y z w", total=np.int32(total), **TABLES)


def test_one_compile_serves_a_prompt_and_the_tokens_after_it(monkeypatch):
    compiled, compile_it = [], CpuAcc.compile
    monkeypatch.setattr(CpuAcc, "compile", lambda *a: compiled.append(a) or compile_it(*a))
    operands = "qkv, , , pk, pv, last, total, cos, sin"
    settings = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1}
    line = microsoft("GroupQueryAttention", operands, "y, z, w", **settings)
    body = f"n = Shape <start = 1, end = 2> (mask) total = Cast <to = 6> (n) {line}"

    def inputs_of(tokens, past):
        given = decoder_inputs(tokens, past, [tokens + past])
        return {name: given[name] for name in ("qkv", "pk", "pv", "last")} | {
            "mask": np.ones((1, tokens + past), np.int64)
        }

    model = parse(body, inputs_of(5, 0), "y z w", **TABLES)
    for tensor, axis in zip(model.graph.input, (1, 2, 2, None, 1), strict=True):
        if axis:
            tensor.type.tensor_type.shape.dim[axis].dim_param = f"{tensor.name[0]}_length"
    with shoal.compile(model.SerializeToString(), ["CpuAcc"], threads=1) as net:
        for sizes in (5, 0), (1, 5), (1, 6), (20, 7), (1, 27), (1, 0):
            inputs = inputs_of(*sizes)
            assert_near(net.run(inputs).values(), session(model).run(None, inputs), 1e-5)
    assert len(compiled) == 1


def test_a_place_outside_the_cache_is_refused():
    operands = "q, k, v, pk, pv, last, total"
    line = microsoft("GroupQueryAttention", operands, num_heads=6, kv_num_heads=2)
    inputs = decoder_inputs(1, 6, [9])
    for backend in "CpuRef", "CpuAcc":
        net = shoal.compile(parse(line, inputs, total=np.int32(9)).SerializeToString(), [backend])
        with net, pytest.raises(shoal.InputError, match="out of range"):
            net.run(inputs)


@pytest.mark.parametrize(
    ("shape", "places", "settings"),
    [
        ((2, 3, 48), [[4, 0, 7], [1, 2, 3]], {}),
        ((2, 3, 48), [5], {"interleaved": 1}),
        ((2, 3, 48), [5], {"num_heads": 2, "rotary_embedding_dim": 16}),
        ((1, 2, 3, 16), [[4, 0, 7]], {}),
    ],
)
def test_rotary_embedding(shape, places, settings):
    line = microsoft("RotaryEmbedding", "x, places, cos, sin", **settings)
    check(line, {"x": floats(*shape), "places": np.int64(places)}, **TABLES)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("operands", ["x, w, s", "x, w, s, z, , b"])
@pytest.mark.parametrize("rows", [1, 20])
def test_mat_mul_n_bits(bits, operands, rows):
    stored = {"w": integers(np.uint8, 40, 3, 4 * bits), "s": floats(40, 3), "b": floats(40)}
    stored["z"] = integers(np.uint8, 40, -(-3 * bits // 8))
    line = microsoft("MatMulNBits", operands, K=90, N=40, bits=bits, block_size=32)
    graph = check(line, {"x": floats(rows, 90)}, **stored)
    assert kinds(graph)["BlockDense"] == 1 and graph.weight_bytes < 40 * (12 * bits + 20)


def test_the_lowest_accuracy_rounds_the_input_as_onnx_runtime_does():
    line = microsoft("MatMulNBits", "x, w, s", K=96, N=40, block_size=32, accuracy_level=4)
    check(line, {"x": floats(3, 96)}, w=integers(np.uint8, 40, 3, 16), s=floats(40, 3))


def narrow(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(0).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("settings", "scales", "reader", "is_packed"),
    [
        ("axis = 0, block_size = 32", (5, 144), "MatMul(x, m)", True),
        ("axis = 1, block_size = 48", (144, 3), "Gemm <transB = 1> (x, m)", True),
        ("axis = 1", (144,), "MatMul(x, m)", True),
        ("axis = 1, block_size = 48", (144, 3), "MatMul(x, m)", False),
        ("axis = 0, block_size = 8", (18, 144), "MatMul(x, m)", False),
    ],
)
def test_dequantised_weights(dtype, settings, scales, reader, is_packed):
    stored = {"w": narrow(dtype, 144, 144), "s": floats(*scales) ** 2, "z": narrow(dtype, *scales)}
    body = f"m = DequantizeLinear <{settings}> (w, s, z) y = {reader}"
    graph = check(body, {"x": floats(2, 144)}, **stored)
    assert list(kinds(graph)) == ["BlockDense" if is_packed else "Dense"]


@pytest.mark.parametrize("operands", ["w, x, s", "w, x, s, z"])
@pytest.mark.parametrize(
    ("dtype", "bits", "width", "zeros"),
    [(np.uint8, 4, 48, 2), (np.uint8, 8, 90, 3), (np.uint8, 2, 24, 1), (ml_dtypes.int4, 4, 80, 3)],
)
def test_gather_block_quantized(operands, dtype, bits, width, zeros):
    stored = {"w": narrow(dtype, 200, width), "s": floats(200, 3), "z": narrow(dtype, 200, zeros)}
    line = microsoft("GatherBlockQuantized", operands, bits=bits, block_size=32)
    graph = check(line, {"x": np.int64([[3, 199, -2]])}, **stored)
    assert graph.weight_bytes < 200 * 140
