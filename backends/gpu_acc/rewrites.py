"""Brings a subgraph to the form that has the fewest kernels on a device."""

from shoal.backends.gpu_acc.kernels import attention
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph import ops
from shoal.graph.decomposition import decompose
from shoal.graph.ir import Graph, Node
from shoal.graph.rewriter import Replacement, Rewriter, rule


def prepare(graph: Graph, target: GpuTarget) -> Graph:
    unfused = [
        node
        for node in graph.nodes
        if isinstance(node.op, ops.Attention) and not attention.is_fused(node, target)
    ]
    graph = decompose(graph, unfused)
    return Rewriter(graph, [_reshape_before_dense]).rebuild(graph.inputs)


@rule(ops.Reshape)
def _reshape_before_dense(r: Rewriter, node: Node, op: ops.Reshape) -> Replacement:
    """Then what follows, such as a residual add, can be the layer's epilogue."""
    dense, y = r.solely_from(node.inputs[0], ops.Dense), node.output
    if not dense or y.dims[-1:] != dense.output.dims[-1:] or y.quantization:
        return None
    x, *constants = dense.inputs
    return r.revise(dense, dense.op, r.reshape(x, *y.dims[:-1], x.dims[-1]), *constants)
