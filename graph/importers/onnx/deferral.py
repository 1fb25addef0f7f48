"""Nodes whose ranks are not known at import, which become `Deferred`.

An input may declare no rank, and `Squeeze` without axes drops a dynamic axis only where it is 1.
Whatever reads such a tensor is deferred too, up to an operator whose result has a fixed rank.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, helper

from shoal.graph import ops
from shoal.graph.importers.onnx.operation import Operation
from shoal.graph.importers.onnx.schemas import output_types, type_sources
from shoal.graph.ir import Known, Spec, Tensor

_FIXING_RANK = {"Conv", "ConvTranspose", "Flatten", "GRU", "Gemm", "LSTM", "RNN", "Reshape"}
_GEMM_OF_ANY_RANK = 29  # an opset
_TRIED_RANKS = (2, 3, 4, 5, 1)


def is_unranked(value: object) -> bool:
    return isinstance(value, Tensor) and value.known is Known.NO_RANK


def fixes_rank(node: NodeProto, opset: int, inputs: Sequence[object]) -> bool:
    """Whether its results have one rank, whatever that of its first input."""
    if node.domain or (node.op_type == "Gemm" and opset >= _GEMM_OF_ANY_RANK):
        return False
    return node.op_type in _FIXING_RANK and not any(map(is_unranked, inputs[1:]))


def trial_inputs(inputs: Sequence[Any], keep_shapes: bool) -> Iterator[list[Any]]:
    """Ranked stand-ins for the inputs, to learn the results' types from. The likeliest first."""

    def stand_in(x: Tensor, rank: int | None) -> Tensor:
        return replace(x, shape=x.shape if rank is None else (None,) * rank, known=Known.SHAPE)

    for rank in (None, *_TRIED_RANKS) if keep_shapes else _TRIED_RANKS:
        yield [stand_in(x, rank) if is_unranked(x) else x for x in inputs]


def likely_result(schema: Any, output: int, inputs: Sequence[object]) -> Tensor:
    """For a node that fits no stand-ins. If the type is wrong, each item fails and says so."""
    dtype = np.dtype(np.float32)
    if schema:
        sources = (inputs[at] for at in type_sources(schema, output, len(inputs)))
        types = [x.dtype for x in sources if isinstance(x, Tensor)] or output_types(schema, output)
        dtype = dtype if dtype in types or not types else types[0]
    return Tensor("", (None,), dtype)


def deferred(
    o: Operation,
    model: bytes,
    inputs: Iterable[Tensor],
    likely: Sequence[Tensor],
    is_ranked: bool,
) -> list[Tensor]:
    """Adds the node, with results like these."""

    def spec(y: Tensor) -> Spec:
        # A 1 may be the product of no axes, and so depend on the stand-in's rank.
        shape = tuple(None if dim == 1 and is_ranked else dim for dim in y.shape)
        return Spec(shape, np.dtype(np.float32) if y.dtype == np.float16 else y.dtype)

    results = o.apply_many(ops.Deferred(model, tuple(map(spec, likely)), is_ranked), *inputs)
    pairs = zip(results, likely, strict=True)
    o.notes.halves.update([new.name for new, old in pairs if o.file_type(old) == np.float16])
    return results


def model_of(
    node: NodeProto,
    inputs: Iterable[str],
    opsets: Mapping[str, int],
    functions: Iterable[FunctionProto],
) -> bytes:
    """A model of this node alone. Its inputs and outputs have names, but no types."""
    sides = inputs, filter(None, node.output)
    given, made = ([helper.make_empty_tensor_value_info(name) for name in side] for side in sides)
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    graph = helper.make_graph([node], "deferred", given, made)
    needed = list(functions) if any(a.HasField("g") for a in node.attribute) else []
    model = helper.make_model(graph, opset_imports=imports, functions=needed)
    return bytes(model.SerializeToString())
