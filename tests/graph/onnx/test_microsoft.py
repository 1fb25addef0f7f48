"""The operators that ONNX Runtime's optimiser and quantiser write."""

import numpy as np
import pytest

from support.onnx_models import call, check, floats, integers

TOKENS = {"x": floats(2, 3, 8)}
CONSTANTS = {
    "v": floats(8),
    "u": floats(8, seed=1),
    "m": floats(8, 8),
    "other": floats(2, 3, 8, seed=1),
    "qkv": floats(8, 24),
    "qkv_bias": floats(24),
    "score_bias": floats(2, 2, 3, 3),
    "ends": np.array([3, 2], np.int32),
    "mask": np.array([[1, 1, 0], [1, 0, 1]], np.int32),
    "past": floats(2, 2, 2, 5, 4),
    "old": floats(2, 2, 5, 4),
    "kernel": floats(3, 3, 1),
    "mq": integers(np.uint8, 8, 8),
    "ms": floats(8) ** 2,
    "mz": integers(np.uint8, 8),
    "nibbles": integers(np.uint8, 8, 1, 8),
    "nibble_zeros": integers(np.uint8, 8),
}


def microsoft(kind, inputs, outputs="y", **attributes):
    return call(f"com.microsoft.{kind}", inputs, outputs, **attributes)


@pytest.mark.parametrize(
    "line",
    [
        microsoft("Gelu", "x"),
        microsoft("BiasGelu", "x, v"),
        microsoft("FastGelu", "x, v"),
        microsoft("QuickGelu", "x", alpha=1.5),
        microsoft("FusedMatMul", "x, other", alpha=0.5, transB=1),
        microsoft("FusedMatMul", "x, other", transA=1, transBatchA=1, transBatchB=1),
        microsoft(
            "FusedConv", "x, kernel, , other", activation="Clip", activation_params=[0.0, 1.0]
        ),
        microsoft("FusedGemm", "m, m, v", activation="LeakyRelu", activation_alpha=0.3),
        microsoft("SkipLayerNormalization", "x, other, v, u, v", "y, , , z"),
        microsoft("SkipSimplifiedLayerNormalization", "x, other, v, u"),
        call("SimplifiedLayerNormalization", "x, v"),
        microsoft("Attention", "x, qkv, qkv_bias, ends", num_heads=2),
        microsoft("Attention", "x, qkv, qkv_bias, mask, , score_bias", num_heads=2, scale=0.3),
        microsoft("Attention", "x, qkv, qkv_bias, , past", "y, z", num_heads=2, unidirectional=1),
        microsoft("MultiHeadAttention", "x, other, x, qkv_bias, mask", num_heads=2),
        microsoft("MultiHeadAttention", "x, old, old", num_heads=2),
        microsoft("MultiHeadAttention", "x, x, other, , , , old, old", "y, z, k", num_heads=2),
        microsoft("DynamicQuantizeMatMul", "x, mq, ms, mz, v"),
        microsoft("MatMulNBits", "x, nibbles, ms", K=8, N=8, bits=4, block_size=16),
        microsoft("MatMulNBits", "x, nibbles, ms, nibble_zeros, , v", K=8, N=8, block_size=16),
    ],
)
def test_float_operators(line):
    check(line, TOKENS, "y z" if "z" in line.split("=")[0] else "y", dynamic=(0,), **CONSTANTS)


def test_embeddings():
    line = microsoft("EmbedLayerNormalization", "x, kinds, m, m, m, v, u, mask", "y, z")
    inputs = {"x": np.array([[7, 1, 2], [3, 3, 0]], np.int32), "kinds": CONSTANTS["mask"]}
    check(line, inputs, "y z", dynamic=(0, 1), **CONSTANTS)


def test_quantised_attention():
    line = microsoft("QAttention", "x, w, qkv_bias, s, ws, ends, z, wz", num_heads=2)
    weights = {
        "w": integers(np.uint8, 8, 24),
        "ws": floats(24) ** 2 / 99,
        "wz": integers(np.uint8, 24),
    }
    check(line, {"x": integers(np.uint8, 2, 3, 8)}, s=0.01, z=np.uint8(99), **CONSTANTS, **weights)


def test_a_quantised_lstm():
    line = microsoft("DynamicQuantizeLSTM", "x, w, r, , , , , , s, z, s, z", hidden_size=2)
    weights = {"w": integers(np.uint8, 1, 8, 8), "r": integers(np.uint8, 1, 2, 8)}
    check(line, TOKENS, s=[0.003], z=np.array([128], np.uint8), **weights)


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("Add", microsoft("QLinearAdd", "x, s, z, row, t, u, t, z")),
        ("Mul", microsoft("QLinearMul", "x, s, z, row, s, none, t, z")),
        ("Sigmoid", microsoft("QLinearSigmoid", "x, s, z, unit, none")),
        ("LeakyRelu", microsoft("QLinearLeakyRelu", "x, s, z, t, u", alpha=0.2)),
        ("Softmax", microsoft("QLinearSoftmax", "x, s, z, unit, none", opset=13, axis=1)),
        ("Mean", microsoft("QLinearGlobalAveragePool", "x, s, z, t, u", channels_last=1)),
        ("AveragePool", microsoft("QLinearAveragePool", "x, s, z, t, u", kernel_shape=[2, 3])),
        ("Quantize", microsoft("QLinearConcat", "t, u, x, s, z, x, t, u", axis=1)),
        ("Dense", microsoft("QGemm", "f, s, z, w, unit, z, b, t, u", transB=1)),
    ],
)
def test_quantised_operators_stay_on_integers(kind, line):
    numbers = {"s": 0.02, "t": 0.05, "unit": 1 / 256, "z": np.uint8(120), "u": np.uint8(99)}
    numbers |= {"none": np.uint8(0), "row": integers(np.uint8, 5), "b": integers(np.int32, 3)}
    inputs = {"x": integers(np.uint8, 2, 3, 4, 5), "f": integers(np.uint8, 2, 5)}
    graph = check(line, inputs, steps=1, w=integers(np.uint8, 3, 5), **numbers)
    assert [node.op.kind for node in graph.nodes if not node.op.moves_data] == [kind]
