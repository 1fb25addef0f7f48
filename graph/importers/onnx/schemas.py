"""What the `onnx` package knows of each standard operator: its types, and perhaps a body."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from onnx import FunctionProto, NodeProto, TensorProto, TypeProto, defs, helper

from shoal.graph.importers.onnx.tensors import type_of
from shoal.graph.ir import DType, Tensor


@cache
def find_schema(domain: str, kind: str, opset: int) -> defs.OpSchema | None:
    is_text = isinstance(domain, str) and isinstance(kind, str)
    if not is_text or not 0 < opset < 2**31 or not defs.has(kind, opset, domain):
        return None
    return defs.get_schema(kind, opset, domain)


def check_types(schema: defs.OpSchema, inputs: Sequence[object]) -> None:
    """Raises ValueError unless the input tensors have types that go together."""
    formals, _ = _formals(schema.domain, schema.name, schema.since_version)
    bound: dict[str, DType] = {}
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, Tensor) and formals:
            variable, allowed = formals[min(position, len(formals) - 1)]
            if _type_name(tensor.dtype) not in allowed:
                raise ValueError(f"input {position} cannot be {tensor.dtype}")
            if variable and bound.setdefault(variable, tensor.dtype) != tensor.dtype:
                raise ValueError(f"it cannot mix {bound[variable]} and {tensor.dtype}")


def type_sources(schema: defs.OpSchema, output: int, inputs: int) -> list[int]:
    """The positions, among so many inputs, of those whose type this output has."""
    formals, results = _formals(schema.domain, schema.name, schema.since_version)
    variable = results[min(output, len(results) - 1)]
    return [
        at for at in range(inputs) if variable and formals[min(at, len(formals) - 1)][0] == variable
    ]


def output_types(schema: defs.OpSchema, output: int) -> list[DType]:
    allowed = schema.outputs[min(output, len(schema.outputs) - 1)].types
    dtypes = map(helper.tensor_dtype_to_np_dtype, helper.get_all_tensor_dtypes())
    return [dtype for dtype in dtypes if _type_name(dtype) in allowed]


def function_body(
    schema: Any, opset: int, node: NodeProto, inputs: Sequence[object]
) -> FunctionProto:
    """The operator in terms of others, as the standard defines it."""

    def nearest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    # The bodies are built by native code that trusts the node.
    given = {attribute.name for attribute in node.attribute}
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    least = schema.min_input
    if required - given or len(inputs) < least or None in inputs[:least] or not node.output:
        raise ValueError("it lacks an attribute, an input or an output")
    if versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(nearest(versions))
    else:
        versions = schema.context_dependent_function_opset_versions
        types = (type_of(x) if isinstance(x, Tensor) else TypeProto() for x in inputs)
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                nearest(versions), node.SerializeToString(), [t.SerializeToString() for t in types]
            )
        except RuntimeError as error:  # which is what any C++ exception becomes
            raise ValueError(f"it does not fit its definition: {error}") from error
    if not body:
        raise ValueError("its attributes or inputs do not fit its definition")
    function: FunctionProto = FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


@cache
def _formals(domain: str, kind: str, opset: int) -> tuple[list[tuple[str, set[str]]], list[str]]:
    """Each input's type variable and allowed types, and each output's type variable."""
    schema: Any = defs.get_schema(kind, opset, domain)
    inputs = [(x.type_str if x.is_homogeneous else "", x.types) for x in schema.inputs]
    return inputs, [y.type_str if y.is_homogeneous else "" for y in schema.outputs]


@cache
def _type_name(dtype: DType) -> str:
    return f"tensor({TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()})"
