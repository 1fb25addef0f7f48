"""Raises old opsets to the oldest that the converters read, with onnx's version converter.

It refuses the old way of broadcasting along an axis, or any with a dynamic size, and misreads a
`PRelu` with a slope for each channel. So operators that broadcast are kept from it and raised here.
"""

from collections.abc import Container

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, version_converter

from shoal.graph.errors import ModelError
from shoal.graph.limits import RANK

OLDEST_OPSET = 7

_BROADCASTING = "Add And Div Equal Gemm Greater Less Mul Or PRelu Pow Sub Xor"
_HIDDEN = "shoal.hidden"  # a domain
_FAILURES = (
    RuntimeError,
    version_converter.ConvertError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def upgraded(model: ModelProto) -> ModelProto:
    if not model.opset_import and 0 < model.ir_version < 3:  # which had only opset 1
        model.opset_import.append(helper.make_opsetid("", 1))
        model.ir_version = 3
    standard = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    opset = min(standard, default=OLDEST_OPSET)
    if opset >= OLDEST_OPSET:
        return model
    try:
        onnx.checker.check_model(model)  # the converter is native code that trusts its input
        for node in model.graph.node:
            if not node.domain and node.op_type in _BROADCASTING.split():
                node.domain = _HIDDEN
        model.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
        model = version_converter.convert_version(model, OLDEST_OPSET)
    except _FAILURES as error:
        raise ModelError(f"opset {opset} cannot be raised to {OLDEST_OPSET}: {error}") from error
    lists = _lists(model.graph)
    nodes = [new for node in model.graph.node for new in _raised(node, lists)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def _raised(node: NodeProto, lists: Container[str]) -> list[NodeProto]:
    if node.domain != _HIDDEN:
        return [node]
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    attributes.pop("consumed_inputs", None)
    broadcasts, axis = attributes.pop("broadcast", 0), attributes.pop("axis", None)
    if node.op_type == "PRelu" and node.input[1] in lists:
        broadcasts, axis = 1, 1
    if not broadcasts or axis is None:
        return [helper.make_node(node.op_type, node.input, node.output, node.name, **attributes)]
    if not 0 <= axis < RANK.value:
        raise ModelError(f"node {node.name!r} ({node.op_type}) cannot broadcast from axis {axis}")
    # With all axes reversed, broadcasting aligns the first ones. Rewrites cancel the transposes.
    (a, b), (y,) = node.input, node.output
    first, padded, second, result = (f"{y}/{_HIDDEN}/{n}" for n in range(4))
    pads = [helper.make_node("Unsqueeze", [b], [padded], axes=range(axis))] if axis else []
    return [
        *pads,
        helper.make_node("Transpose", [a], [first]),
        helper.make_node("Transpose", [padded if pads else b], [second]),
        helper.make_node(node.op_type, [first, second], [result], node.name),
        helper.make_node("Transpose", [result], [y]),
    ]


def _lists(graph: GraphProto) -> set[str]:
    """The tensors that are known to have one axis, and more than one element."""
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info)
    } | {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    return {name for name, shape in shapes.items() if len(shape) == 1 and shape != [1]}
