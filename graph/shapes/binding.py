"""Specialises a dynamic graph to the arrays of one call."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from shoal.graph.errors import InputError, ModelError
from shoal.graph.ir import Array, Graph, Known
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.rewriter import Rewriter


def binding_key(graph: Graph, arrays: Sequence[Array]) -> Hashable:
    """Equal for all calls that can share one bound graph."""
    return tuple(
        (array.shape, array.tobytes()) if tensor.known is Known.VALUE else array.shape
        for tensor, array in zip(graph.inputs, arrays, strict=True)
    )


def bind(graph: Graph, arrays: Sequence[Array]) -> Graph:
    """The graph for these arrays' shapes, with its shape arithmetic folded away.

    It takes the same inputs. Those that carry sizes from an earlier subgraph are left unread.
    No rule is applied: that would be slow, and could bring operators that a backend never accepted.
    """
    given = list(zip(graph.inputs, arrays, strict=True))
    inputs = [replace(t, shape=a.shape, known=Known.SHAPE, partial=None) for t, a in given]
    folded = [
        replace(new, value=array.copy()) if old.known is Known.VALUE else new
        for new, (old, array) in zip(inputs, given, strict=True)
    ]
    try:
        bound = Rewriter(graph, ()).rebuild(folded)
        TENSOR_BYTES.check(max((t.least_bytes for n in bound.nodes for t in n.outputs), default=0))
        return replace(bound, inputs=tuple(inputs))
    except ModelError as error:
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        raise InputError(f"the model cannot take inputs of shape {shapes}: {error}") from error
