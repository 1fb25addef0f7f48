"""Which nodes can work in half precision, and which tensors between them are stored so."""

import math
from collections.abc import Collection

import numpy as np

from shoal.backends.cpu_acc.codegen.values import F16, F32
from shoal.backends.cpu_acc.kernels.epilogue.formulas import ON_FLOATS
from shoal.backends.cpu_acc.lowering.support import RULES, Moves
from shoal.graph import ops
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.ops import Product
from shoal.graph.ops.numeric import real_values

# Besides these and the elementwise operators, all read and write float32.
_KINDS = (
    *(Product, ops.MaxPool, ops.AveragePool, ops.Mean, ops.Resize, ops.Softmax, ops.LayerNorm),
    *(ops.View, ops.Transpose, ops.Slice, ops.Split, ops.Concat, ops.Attention),
)
_LARGEST = float(np.finfo(F16).max)


def candidates(graph: Graph) -> list[Node]:
    """In running order. There are none without a product, as nothing else gains enough."""
    nodes = [node for node in graph.nodes if _is_on_floats(node) and _has_numbers_in_range(node)]
    return nodes if any(isinstance(node.op, Product | ops.Attention) for node in nodes) else []


def halved_tensors(graph: Graph, halves: Collection[Node]) -> set[str]:
    """Those that only these nodes write and read. The graph's own inputs and outputs never are."""
    results = {tensor.name for tensor in graph.outputs}
    halved: set[str] = set()
    readers: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in halves:
            names = {tensor.name for tensor in node.outputs}
            halved |= {n for n in names - results if readers.issuperset(graph.consumers.get(n, ()))}
            # A node that moves data may leave it where it is, for those that read its output.
            if names <= halved or not isinstance(RULES.get(type(node.op)), Moves):
                readers.add(node)
    return halved


def _operands(node: Node) -> tuple[Tensor, ...]:
    """Attention applies its masks in float32."""
    return node.inputs[:3] if isinstance(node.op, ops.Attention) else node.inputs


def _is_on_floats(node: Node) -> bool:
    is_known = isinstance(node.op, _KINDS) or type(node.op) in ON_FLOATS
    computed = (t for t in _operands(node) if t.value is None and t.partial is None)
    data = node.inputs[0], *node.outputs, *computed
    return is_known and all(tensor.dtype == F32 and tensor.size for tensor in data)


def _has_numbers_in_range(node: Node) -> bool:
    """These are rounded while compiling, where the CPU's flag would not tell of an overflow."""
    constants = [
        real_values(t, t.value)
        for t in _operands(node)
        if t.value is not None and (t.dtype.kind == "f" or t.quantization)
    ]
    settings = [
        number
        for name, setting in vars(node.op).items()
        if name != "fill"
        for number in (setting if isinstance(setting, tuple) else [setting])
        if isinstance(number, float)
    ]
    sizes = (np.abs(numbers) for numbers in (*constants, np.array(settings)))
    return all(size.max(initial=0, where=size < math.inf) <= _LARGEST for size in sizes)
