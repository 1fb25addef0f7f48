"""Refuses a node with a version, input, attribute or attribute value that Shoal does not know.

A node is held to its operator's signature in the model's opset before it is converted or expanded.
An integer attribute is a flag unless it is listed here, so a new one is refused and not misread.
"""

from collections.abc import Container
from functools import cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, defs

from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.microsoft import SIGNATURES, OperatorSignature
from shoal.graph.importers.onnx.operation import CONVERTERS, MICROSOFT
from shoal.graph.importers.onnx.schemas import find_schema

NEWEST_OPSET = 29  # that the converters were written for

_ANY = range(-(2**63), 2**63)
_NUMBERS = """axis batch_axis batch_dims dtype end ignore_index k output_datatype output_dtype
    output_type sampling_ratio seed start time_axis to transA transB value_int gather_axis
    quantize_axis smooth_softmax"""
_COUNTS = """K N bits block_size blocksize chunk_size dilation group group_size hidden_size
    kv_num_heads num_groups num_heads num_outputs num_scan_inputs offset_group opset output_height
    output_width p q_num_heads radix rotary_embedding_dim size v_num_heads"""
_FLOAT_TYPES = (0, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)

_INTEGERS: dict[str, Container[int]] = {
    **dict.fromkeys(_NUMBERS.split(), _ANY),
    **dict.fromkeys(_COUNTS.split(), range(2**63)),
    **dict.fromkeys(("precision", "softmax_precision", "stash_type"), _FLOAT_TYPES),
    **dict.fromkeys(
        ("left_window_size", "right_window_size", "local_window_size"), range(-1, 2**63)
    ),
    "accuracy_level": range(5),
    "mask_index_type": range(3),
    "qk_matmul_output_mode": range(4),
}
# Converters check their own text. Function bodies take what they do not know for a default.
_WORDS_OF_BODIES = {
    "activation": (b"none", b"silu", b"swish"),
    "approximate": (b"none", b"tanh"),
    "reduction": (b"none", b"sum", b"mean"),
    "update_rule": (b"linear", b"gated", b"delta", b"gated_delta"),
}


def screen(node: NodeProto, domain: str, opset: int) -> None:
    """Raises UnsupportedUse for what is unknown, and ValueError for what is malformed."""
    signature = _known_signature(domain, node.op_type, opset)
    _check_names(node, signature.inputs, signature.attributes)
    has_converter = (domain, node.op_type) in CONVERTERS
    for attribute in node.attribute:
        name = attribute.name
        if attribute.type != signature.attributes[name]:
            raise ValueError(f"attribute {name} has the wrong type")
        if attribute.type == AttributeProto.INT and attribute.i not in _INTEGERS.get(name, (0, 1)):
            raise UnsupportedUse(f"{name} = {attribute.i} is not supported")
        is_unchecked_text = attribute.type == AttributeProto.STRING and not has_converter
        if is_unchecked_text and attribute.s not in _WORDS_OF_BODIES.get(name, ()):
            raise UnsupportedUse(f"{name} = {attribute.s.decode()!r} is not supported")


def screen_call(node: NodeProto, function: FunctionProto) -> None:
    """`screen`, for a call of one of the model's own functions."""
    names = {*function.attribute, *(default.name for default in function.attribute_proto)}
    _check_names(node, len(function.input), names)


def _check_names(node: NodeProto, inputs: int, attributes: Container[str]) -> None:
    if any(node.input[inputs:]):
        raise UnsupportedUse(f"only {inputs} of its inputs are supported")
    names = [attribute.name for attribute in node.attribute]
    if unknown := [name for name in names if name not in attributes]:
        raise UnsupportedUse(f"attribute {unknown[0]} is not supported")
    if len(set(names)) < len(names):
        raise ValueError("an attribute is given twice")


@cache
def _known_signature(domain: str, kind: str, opset: int) -> OperatorSignature:
    schema: Any = find_schema(domain, kind, opset)
    has_converter = (domain, kind) in CONVERTERS
    has_body = schema and (schema.has_function or schema.has_context_dependent_function)
    if not has_converter and not has_body:
        raise UnsupportedUse("")
    newest = 1 if domain == MICROSOFT else defs.C.schema_version_map()[domain][1]
    if opset > newest:
        raise UnsupportedUse(f"opset {opset} is newer than {newest}, the last that is known")
    if not schema:
        if (domain, kind) not in SIGNATURES or opset < 1:
            raise UnsupportedUse(f"it is not in opset {opset}")
        return SIGNATURES[domain, kind]
    if has_converter and schema.since_version > NEWEST_OPSET:
        raise UnsupportedUse(f"its version {schema.since_version} is not supported")
    types = {name: attribute.type.value for name, attribute in schema.attributes.items()}
    return OperatorSignature(schema.max_input, types)
