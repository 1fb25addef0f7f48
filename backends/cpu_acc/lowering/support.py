"""The one table of what CpuAcc runs: how each operator is lowered, and when it cannot be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.backends.compiler.operands import BYTES, are_quantized_bytes
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import BOOL, F16, F32, I8, I16, I32, I64, U8
from shoal.backends.cpu_acc.kernels import (
    control,
    convolution,
    detection,
    dynamic,
    dynamic_range,
    fourier,
    gather,
    lstm_variants,
    matmul,
    movement,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    scatter,
    size_lists,
    top_k,
    words,
)
from shoal.backends.cpu_acc.kernels.attention.cache import update_cache
from shoal.backends.cpu_acc.kernels.attention.kernel import WIDEST_HEAD, attention
from shoal.backends.cpu_acc.kernels.blockwise.kernel import BLOCKS, block_dense
from shoal.backends.cpu_acc.kernels.epilogue import elementwise
from shoal.backends.cpu_acc.kernels.epilogue.formulas import ON_FLOATS
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.targets import Target
from shoal.graph import ops
from shoal.graph.ir import Known, Node, Op, Tensor
from shoal.graph.ops.linear import DEEPEST_SUM
from shoal.graph.ops.pooling import LONGEST_ORDERED_SUM
from shoal.graph.ops.recurrent import Recurrent
from shoal.graph.ops.reduction import longest_sum
from shoal.graph.shapes.sizes import is_shape_arithmetic
from shoal.graph.shapes.symbolic import same

SupportCheck = Callable[[Node, Any], str | None]  # from a node and its operator: why not, or None


class Computes(NamedTuple):
    """A kernel that hands its results to an epilogue."""

    lower: Callable[[Steps, Node, Epilogue], None]
    check: SupportCheck


class Moves(NamedTuple):
    """One that writes its outputs itself, or only views them."""

    lower: Callable[[Steps, Node], None]
    check: SupportCheck = lambda *_: None


class Nests(NamedTuple):
    """One with inner graphs. It is handed the function that lowers a graph."""

    lower: Callable[[Steps, Node, control.LowerGraph], None]
    check: SupportCheck


def refusal(node: Node, target: Target) -> str | None:
    rule, op = RULES.get(type(node.op)), node.op
    types = {tensor.dtype for tensor in node.inputs + node.outputs}
    if odd := types - {BOOL, I8, U8, I16, I32, I64, F32, *[F16] * target.converts_halves}:
        return f"no kernel takes {odd.pop()}"
    if rule is None:
        return None if elementwise.is_supported(node) else f"no kernel for {op.kind}{_types(node)}"
    for inner in (inner for graph in op.graphs.values() for inner in graph.nodes):
        if not is_shape_arithmetic(inner) and (reason := refusal(inner, target)):
            return f"in its inner graph, {reason}"
    return rule.check(node, op)


def _types(node: Node) -> str:
    names = (f"{'quantised ' * bool(t.quantization)}{t.dtype}" for t in node.inputs)
    return f" on {' and '.join(dict.fromkeys(names))}"


def _is_real(*tensors: Tensor) -> bool:
    return all(tensor.dtype.kind == "f" for tensor in tensors)


def _are_words(*tensors: Tensor) -> bool:
    return all(t.dtype == I16 and t.quantization and len(t.quantized.scales) == 1 for t in tensors)


def _keeps_units(node: Node) -> bool:
    x, output = node.inputs[0], node.output
    return (x.dtype, x.quantization) == (output.dtype, output.quantization)


def _unless(holds: object, node: Node) -> str | None:
    return None if holds else f"no kernel for this {node.op.kind}{_types(node)}"


def _floats(node: Node, _: Op) -> str | None:
    return _unless(_is_real(*node.inputs, *node.outputs), node)


def _layer(node: Node, op: ops.Product) -> str | None:
    x, weights, *bias = node.inputs
    if any(tensor.value is None for tensor in (weights, *bias)):
        return "its weights are not constant"
    if isinstance(op, ops.Conv | ops.ConvTranspose) and x.rank not in (3, 4, 5):
        return "only convolutions over one to three axes have a kernel"
    if isinstance(op, ops.ConvTranspose) and math.prod(op.strides) > convolution.MOST_PHASES:
        return f"its strides multiply to more than {convolution.MOST_PHASES}"
    if _is_real(x, node.output):
        return None
    if _are_words(x, node.output):
        return _word_product(node, op)
    is_8_bit = are_quantized_bytes(x) and weights.dtype in BYTES and weights.quantization
    has_result = node.output.dtype == F32 or (
        are_quantized_bytes(node.output) and all(b.dtype == I32 for b in bias)
    )
    return _unless(is_8_bit and has_result and op.rounding != "wide", node)


def _word_product(node: Node, op: ops.Product) -> str | None:
    weights = node.inputs[1]
    if op.depth(tuple(dim or 1 for dim in weights.shape)) > DEEPEST_SUM:
        return reductions.TOO_LONG
    is_by_channel = weights.value is not None and (weights.rank == 2 or len(node.inputs) == 3)
    is_whole = are_quantized_bytes(weights) or _are_words(weights)
    return _unless(
        is_whole or (is_by_channel and weights.quantization and weights.dtype in (*BYTES, I16)),
        node,
    )


def _matmul(node: Node, op: ops.MatMul) -> str | None:
    if matmul.has_weights(node):
        return _layer(node, op)
    if _are_words(node.inputs[0], node.output):
        return _word_product(node, op)
    tensors = (*node.inputs, node.output)
    is_8_bit = are_quantized_bytes(*tensors) and op.rounding != "wide"
    return _unless(_is_real(*tensors) or is_8_bit, node)


def _attention(node: Node, _: Op) -> str | None:
    widths = (x.shape[-1] for x in node.inputs[:3])
    if not all(width is None or 0 < width <= WIDEST_HEAD for width in widths):
        return f"its heads are empty, or wider than {WIDEST_HEAD}"
    return _unless(all(x.dtype in (F32, BOOL) for x in node.inputs), node)


def _block_dense(node: Node, op: ops.BlockDense) -> str | None:
    if op.block not in BLOCKS:
        return f"no kernel takes blocks of {op.block}"
    return _unless(node.output.dtype == F32, node)


def _pool(node: Node, op: ops.Pool) -> str | None:
    x = node.inputs[0]
    if x.rank not in (3, 4):
        return "only 1-D and 2-D pooling has a kernel"
    if isinstance(op, ops.AveragePool) and x.quantization and op.rounding == "float":
        is_short = math.prod(op.kernel) <= LONGEST_ORDERED_SUM
        return _unless(is_short and are_quantized_bytes(x, node.output), node)
    if x.quantization and math.prod(op.kernel) > longest_sum(x):
        return reductions.TOO_LONG
    if max(op.kernel) > pooling.LONGEST_WINDOW and not pooling.covers_all(op, x):
        return f"its window is longer than {pooling.LONGEST_WINDOW}"
    is_8_bit = are_quantized_bytes(x) or (x.dtype in BYTES and isinstance(op, ops.MaxPool))
    return _unless((_is_real(x) or is_8_bit or _are_words(x)) and _keeps_units(node), node)


def _total(node: Node, op: ops.Total) -> str | None:
    (x,), output = node.inputs, node.output
    if op.is_long(x):
        return reductions.TOO_LONG
    adds_integers = isinstance(op, ops.Sum) and x.dtype in (I32, I64) and not x.quantization
    is_quantized = are_quantized_bytes(x, output) or _are_words(x, output)
    return _unless(_is_real(x, output) or is_quantized or adds_integers, node)


def _running(node: Node, _: Op) -> str | None:
    (x,) = node.inputs
    return _unless(x.dtype in (F32, I32, I64) and not x.quantization, node)


def _extreme(node: Node, _: Op) -> str | None:
    return _unless(node.inputs[0].dtype != BOOL and _keeps_units(node), node)


def _softmax(node: Node, op: ops.Softmax) -> str | None:
    (x,), length = node.inputs, node.inputs[0].shape[op.axis]
    if _is_real(x, node.output):
        return None
    # Past this length, the sum of the exponentials overflows 32 bits.
    is_short = (length or 4096) < 4096
    is_8_bit = are_quantized_bytes(x, node.output) and op.rounding != "float" and is_short
    is_16_bit = _are_words(x, node.output) and op.rounding != "float" and (length or 2**16) < 2**16
    return _unless(is_8_bit or is_16_bit, node)


def _layer_norm(node: Node, op: Op) -> str | None:
    return _floats(node, op) or _unless(node.inputs[0].shape == node.output.shape, node)


def _resize(node: Node, op: ops.Resize) -> str | None:
    x, axes = node.inputs[0], sorted(op.axes)
    if not axes or axes != list(range(axes[0], axes[0] + 2))[: len(axes)]:
        return "only one axis, or two neighbours, can be resized"
    if op.antialias:
        return "antialiasing has no kernel"
    is_bilinear = (
        op.mode == "linear" and op.axes == (axes[0], axes[0] + 1) and op.rounding != "float"
    )
    is_quantized = are_quantized_bytes(x) or _are_words(x)
    is_known = _is_real(x) or op.mode == "nearest" or (is_quantized and is_bilinear)
    return _unless(is_known and _keeps_units(node), node)


def _has_floats(node: Node, _: Op) -> str | None:
    return _unless(node.inputs[0].dtype == F32 and 0 not in node.inputs[0].shape, node)


def _dynamic_dense(node: Node, _: Op) -> str | None:
    x, *_others, weights, _bias = node.inputs
    return _unless(x.dtype in BYTES and weights.dtype in BYTES and weights.value is not None, node)


def _detection(node: Node, _: Op) -> str | None:
    is_plain = all(_is_real(tensor) or are_quantized_bytes(tensor) for tensor in node.inputs)
    return _unless(is_plain and all(0 not in t.shape for t in node.inputs + node.outputs), node)


def _indexes(node: Node, _: Op) -> str | None:
    has_data = not any(same(size, 0) for tensor in node.inputs[:2] for size in tensor.shape)
    return _unless(node.inputs[1].dtype.kind in "iu" and has_data, node)


def _scatters(node: Node, op: ops.ScatterNd | ops.ScatterElements) -> str | None:
    x, indices, updates = node.inputs
    is_known = op.reduction == "none" or x.dtype != BOOL
    return _unless(indices.dtype.kind in "iu" and x.dtype == updates.dtype and is_known, node)


def _transform(node: Node, _: Op) -> str | None:
    x, (length,) = node.inputs[0], node.inputs[1].entries
    if length is not None and not 0 < length <= fourier.LONGEST:
        return f"its length is not from 1 to {fourier.LONGEST}"
    if max(fourier.factors(length or 1), default=1) > fourier.LARGEST_FACTOR:
        return f"its length has a prime factor above {fourier.LARGEST_FACTOR}"
    return _unless(_is_real(x) and x.shape[-1] in (1, 2), node)


def _control(node: Node, _: Op) -> str | None:
    if any(isinstance(inner.op, ops.DetectionPostProcess) for inner in node.walk()):
        return "DetectionPostProcess cannot stand in an inner graph"
    if any(t.known >= Known.NOTHING for inner in node.walk() for t in inner.outputs):
        return "its shapes depend on the data"
    return None


def _recurrent(node: Node, op: Recurrent) -> str | None:
    x, weights, _, _, *states = node.inputs
    if weights.value is None:
        return "its weights are not constant"
    has_formulas = all(type(activation) in ON_FLOATS for activation in op.activations)
    return _unless(has_formulas and {t.dtype for t in (x, *states)} == {F32}, node)


def _lstm_variant(node: Node, op: ops.ExtendedLstm | ops.IntegerLstm) -> str | None:
    if any(tensor.value is None for tensor in node.inputs[3:]):
        return "its weights are not constant"
    if isinstance(op, ops.IntegerLstm):
        return _unless(are_quantized_bytes(*node.inputs[:2]), node)
    return _unless(type(op.activation) in ON_FLOATS and node.inputs[0].dtype == F32, node)


_VIEWS = ops.Identity, ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.BroadcastTo

RULES: dict[type[Op], Computes | Moves | Nests] = {
    ops.Conv: Computes(words.or_in_bytes(convolution.conv), _layer),
    ops.ConvTranspose: Computes(words.or_in_bytes(convolution.conv_transpose), _layer),
    ops.Dense: Computes(words.or_in_bytes(convolution.dense), _layer),
    ops.MatMul: Computes(words.or_in_bytes(matmul.matmul), _matmul),
    ops.Attention: Moves(attention, _attention),
    ops.UpdateCache: Moves(update_cache, lambda n, _: _unless(n.output.dtype == F32, n)),
    ops.BlockDense: Computes(block_dense, _block_dense),
    ops.MaxPool: Computes(pooling.max_pool, _pool),
    ops.AveragePool: Computes(pooling.average_pool, _pool),
    ops.Sum: Computes(reductions.sum_or_mean, _total),
    ops.Mean: Computes(reductions.sum_or_mean, _total),
    ops.ReduceMax: Computes(reductions.extreme, _extreme),
    ops.ReduceMin: Computes(reductions.extreme, _extreme),
    **dict.fromkeys(
        (ops.ArgMax, ops.ArgMin),
        Computes(
            reductions.position_of_extreme, lambda n, _: _unless(n.inputs[0].dtype != BOOL, n)
        ),
    ),
    ops.TopK: Moves(top_k.top_k, lambda n, _: _unless(n.inputs[0].dtype not in (BOOL, I64), n)),
    ops.CumSum: Computes(reductions.cumulative_sum, _running),
    ops.Softmax: Computes(normalization.softmax, _softmax),
    ops.LogSoftmax: Computes(normalization.softmax, _floats),
    ops.LayerNorm: Computes(normalization.layer_norm, _layer_norm),
    ops.L2Norm: Computes(normalization.l2_norm, _floats),
    ops.RoundToInt8: Computes(dynamic_range.round_to_int8, _floats),
    ops.DynamicQuantize: Moves(dynamic.dynamic_quantize, _has_floats),
    ops.DynamicDense: Computes(dynamic.dynamic_dense, _dynamic_dense),
    ops.DetectionPostProcess: Moves(detection.post_process, _detection),
    ops.Resize: Computes(resize.resize, _resize),
    **dict.fromkeys((*_VIEWS, ops.Slice, ops.Split), Moves(movement.view)),
    ops.Concat: Moves(movement.concat),
    ops.Pad: Moves(movement.pad),
    ops.Tile: Moves(movement.tile),
    ops.DepthToSpace: Moves(movement.depth_to_space),
    ops.SpaceToDepth: Moves(movement.space_to_depth),
    ops.Gather: Moves(gather.gather, _indexes),
    ops.GatherNd: Moves(gather.gather_nd, _indexes),
    ops.GatherElements: Moves(gather.gather_elements, _indexes),
    ops.ScatterNd: Moves(scatter.scatter_nd, _scatters),
    ops.ScatterElements: Moves(scatter.scatter_elements, _scatters),
    ops.Range: Moves(
        size_lists.count_up, lambda n, _: _unless(n.output.dtype in (I32, I64, F32), n)
    ),
    ops.Dft: Moves(fourier.dft, _transform),
    ops.If: Nests(control.branches, _control),
    ops.Loop: Nests(control.loop, _control),
    ops.While: Nests(control.while_loop, _control),
    ops.Fail: Nests(control.fail, _control),
    **dict.fromkeys((ops.Rnn, ops.HybridRnn), Moves(recurrent.rnn, _recurrent)),
    **dict.fromkeys((ops.Lstm, ops.DynamicLstm), Moves(recurrent.lstm, _recurrent)),
    ops.Gru: Moves(recurrent.gru, _recurrent),
    ops.ExtendedLstm: Moves(lstm_variants.extended_lstm, _lstm_variant),
    ops.IntegerLstm: Moves(lstm_variants.integer_lstm, _lstm_variant),
}
