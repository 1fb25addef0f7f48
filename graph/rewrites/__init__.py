"""Runs after an import.

Rewrites that keep a graph's meaning, and bring it to the few forms that backends make fast.
"""

from dataclasses import replace

from shoal.graph import ops
from shoal.graph.ir import Graph, Node, Op, Tensor
from shoal.graph.ops.blockwise import DequantizeBlocks
from shoal.graph.ops.control import Control
from shoal.graph.rewriter import Rewriter, rewrite, rule
from shoal.graph.rewrites import (
    activations,
    attention,
    blockwise,
    cleanup,
    control,
    dynamic,
    layers,
    layout,
    normalization,
    quantized,
    reshapes,
    spectra,
    upsampling,
)

# Each stage runs until it settles. Rules that would undo each other are in different stages.
_TIDYING = (*cleanup.RULES, *reshapes.RULES, quantized.move_weights)
_FUSIONS = (*activations.RULES, *normalization.RULES, *spectra.RULES, *attention.RULES)
_PATTERNS = (*_TIDYING, *_FUSIONS, dynamic.fuse_dynamic_dense)
_LAYOUT = (*_PATTERNS, *layout.RULES, *layers.RULES, dynamic.float_product)
_QUANTIZATION = (*_TIDYING, *quantized.RULES)
_FINISH = (
    *_TIDYING,
    layout.reshape_for_transpose,
    normalization.spell_out_layer_norm,
    upsampling.convolve_before_upsampling,
)


def simplify(graph: Graph) -> Graph:
    """Constants are folded and dead nodes dropped along the way, as in any rebuilding."""
    if has_inner_graphs := any(node.op.graphs for node in graph.nodes):
        graph = Rewriter(graph, control.RULES).rebuild(graph.inputs)  # for their results' shapes
    graph = rewrite(rewrite(_without_loose_blocks(graph), _PATTERNS), _LAYOUT)
    if any(_is_onnx_quantization(node.op) for node in graph.nodes):
        graph = rewrite(rewrite(graph, _QUANTIZATION), (quantized.multiply_integers,))
        graph = _without_loose_blocks(
            Rewriter(graph, [blockwise.pack_weights]).rebuild(graph.inputs)
        )
        graph = rewrite(graph, (quantized.fold_weights, *_LAYOUT))
    graph = rewrite(graph, _FINISH)
    if has_inner_graphs:
        graph = Rewriter(graph, control.RULES).rebuild(graph.inputs)
        graph = Rewriter(graph, [_simplify_inner_graphs]).rebuild(graph.inputs)
    return graph


def _without_loose_blocks(graph: Graph) -> Graph:
    if not any(isinstance(node.op, DequantizeBlocks) for node in graph.nodes):
        return graph
    graph = rewrite(graph, (*_TIDYING, layout.merge_transposes, *blockwise.RULES))
    return rewrite(graph, [blockwise.fold_blocks])


def _is_onnx_quantization(op: Op) -> bool:
    return isinstance(op, ops.Quantize | ops.Dequantize) and op.rounding == "float"


@rule(Control)
def _simplify_inner_graphs(r: Rewriter, node: Node, op: Control) -> list[Tensor]:
    inner = {name: simplify(graph) for name, graph in op.graphs.items()}
    return r.redo(node, replace(op, **inner), *node.inputs)
