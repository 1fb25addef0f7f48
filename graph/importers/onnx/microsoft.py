"""Signatures of ONNX Runtime's own operators, for which the `onnx` package has no schemas."""

import sys
from collections.abc import Mapping
from typing import NamedTuple

from onnx import AttributeProto

from shoal.graph.importers.onnx.operation import MICROSOFT


class OperatorSignature(NamedTuple):
    inputs: int  # at most
    attributes: Mapping[str, int]  # the type of each


def _signature(inputs: int, **names: str) -> OperatorSignature:
    """Each keyword is a type, and lists the attributes that have it."""
    types = {kind: AttributeProto.AttributeType.Value(kind.upper()) for kind in names}
    return OperatorSignature(
        inputs, {name: types[kind] for kind in names for name in names[kind].split()}
    )


_ATTENTION = "num_heads unidirectional do_rotary past_present_share_buffer"
_SCORES = "scale mask_filter_value"

_MICROSOFT = {
    "Attention": _signature(
        7, int=f"{_ATTENTION} rotary_embedding_dim", float=_SCORES, ints="qkv_hidden_sizes"
    ),
    "BiasGelu": _signature(2),
    "DequantizeLinear": _signature(3, int="axis"),
    "DynamicQuantizeLSTM": _signature(
        12,
        int="hidden_size input_forget",
        float="clip",
        floats="activation_alpha activation_beta",
        string="direction",
        strings="activations",
    ),
    "DynamicQuantizeMatMul": _signature(5),
    "EmbedLayerNormalization": _signature(9, int="mask_index_type", float="epsilon"),
    "FastGelu": _signature(2),
    "FusedConv": _signature(
        4,
        int="group",
        ints="dilations kernel_shape pads strides",
        floats="activation_params",
        string="activation auto_pad",
    ),
    "FusedGemm": _signature(
        3,
        int="transA transB",
        float="alpha beta activation_alpha activation_beta activation_gamma",
        string="activation",
    ),
    "FusedMatMul": _signature(2, int="transA transB transBatchA transBatchB", float="alpha"),
    "GatherBlockQuantized": _signature(4, int="bits block_size gather_axis quantize_axis"),
    "Gelu": _signature(1),
    "GridSample": _signature(2, int="align_corners", string="mode padding_mode"),
    "GroupQueryAttention": _signature(
        16,
        int="num_heads kv_num_heads causal local_window_size do_rotary rotary_interleaved "
        "smooth_softmax qk_output",
        float="scale softcap qk_norm_epsilon",
    ),
    "MatMulIntegerToFloat": _signature(7),
    "MatMulNBits": _signature(6, int="K N accuracy_level bits block_size weight_prepacked"),
    "MultiHeadAttention": _signature(10, int="num_heads unidirectional", float=_SCORES),
    "QAttention": _signature(9, int=_ATTENTION, float=_SCORES),
    "QGemm": _signature(9, int="transA transB", float="alpha"),
    "QLinearAdd": _signature(8),
    "QLinearAveragePool": _signature(
        5,
        int="ceil_mode channels_last count_include_pad",
        ints="kernel_shape pads strides",
        string="auto_pad",
    ),
    "QLinearConcat": _signature(sys.maxsize, int="axis"),
    "QLinearGlobalAveragePool": _signature(5, int="channels_last"),
    "QLinearLeakyRelu": _signature(5, float="alpha"),
    "QLinearMul": _signature(8),
    "QLinearSigmoid": _signature(5),
    "QLinearSoftmax": _signature(5, int="axis opset"),
    "QLinearWhere": _signature(9),
    "QuantizeLinear": _signature(3, int="axis"),
    "QuickGelu": _signature(1, float="alpha"),
    "RotaryEmbedding": _signature(
        4, int="interleaved is_packed_batching num_heads rotary_embedding_dim", float="scale"
    ),
    "SkipLayerNormalization": _signature(5, float="epsilon"),
    "SkipSimplifiedLayerNormalization": _signature(4, float="epsilon"),
}

SIGNATURES = {(MICROSOFT, kind): signature for kind, signature in _MICROSOFT.items()} | {
    # ONNX Runtime puts these in the standard domain. The first joined the standard in opset 17.
    ("", "LayerNormalization"): _signature(3, int="axis stash_type", float="epsilon"),
    ("", "SimplifiedLayerNormalization"): _signature(2, int="axis stash_type", float="epsilon"),
}
