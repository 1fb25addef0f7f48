"""Matrix products whose right side may be computed, and so is packed as the network runs."""

import math
from dataclasses import replace

import numpy as np

from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.axes import Axis
from shoal.backends.cpu_acc.kernels.convolution import pointwise
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.gemm import Gemm
from shoal.backends.cpu_acc.kernels.layer import begin_epilogue, read_layer
from shoal.backends.cpu_acc.kernels.mapping import apply, fill
from shoal.backends.cpu_acc.kernels.tiling import RegisterTile
from shoal.graph.ir import Node
from shoal.graph.shapes.symbolic import is_symbolic, same


def has_weights(node: Node) -> bool:
    b = node.inputs[1]
    return b.value is not None and b.rank == 2


def matmul(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    (a, b), target = node.inputs, steps.target
    layer = read_layer(node, np.transpose) if has_weights(node) else None
    begin_epilogue(target, epilogue, node, layer)
    if layer:
        return pointwise(steps, steps.read(a), layer, epilogue)
    *outer, rows, _ = epilogue.shape
    if node.output.quantization:
        madd, zeros = multiply_add.for_words(target), [t.quantized.zero_point for t in (a, b)]
    else:
        madd, zeros = multiply_add.for_floats(target, steps.floats), [0, 0]
    x = steps.read(a).broadcast((*outer, *a.dims[-2:])).map(lambda array: array[..., None, :])
    epilogue = epilogue.map(lambda array: array[..., None, :])
    axes = Axis(rows, rows), Axis(1, 1)
    gemm = Gemm(target, madd, x, axes, epilogue, shift=-zeros[0], may_split=False)
    panels = _packed(steps, steps.read(b), zeros[1], gemm.tile)
    no_bias = np.zeros((1, gemm.tile.columns), madd.sums)
    bias = constant_view(no_bias).broadcast((panels.shape[-2], gemm.tile.columns))
    if not is_symbolic(columns := epilogue.shape[-1]):
        return gemm.generate(steps, panels, bias)
    # Whole panels need no code for each width that the last might have.
    sums = steps.temporary((*outer, rows, 1, panels.shape[-2] * gemm.tile.columns), madd.sums)
    replace(gemm, epilogue=Epilogue(sums), chosen=gemm.tile).generate(steps, panels, bias)
    return apply(steps, sums.map(lambda array: array[..., :columns]), epilogue)


def _packed(steps: Steps, b: TensorView, zero_point: int, tile: RegisterTile) -> TensorView:
    """`accumulation.pack` as steps: `[..., K, N]` becomes `[..., panels, values]`."""
    *outer, depth, columns = b.shape
    units_deep, panels = -(-depth // tile.unit), -(-columns // tile.columns)
    dtype = tile.madd.weights
    packed = steps.temporary((*outer, panels, units_deep, tile.columns, tile.unit), dtype)
    if not same(depth % tile.unit, 0) or (not is_symbolic(columns) and columns % tile.columns):
        fill(steps, 0, packed)
    elif not same(columns % tile.columns, 0):
        fill(steps, 0, packed[*[slice(None)] * len(outer), slice(panels - 1, None)])
    # A whole number of steps and of panels moves at once, and so does each remainder.
    for rows, down in _pieces(depth, tile.unit):
        for across, along in _pieces(columns, tile.columns):
            source = b[*[slice(None)] * len(outer), rows, across].reshape((*outer, *down, *along))
            source = source.map(lambda array: np.moveaxis(array, (-2, -4, -1, -3), range(-4, 0)))
            starts = across.start // tile.columns, rows.start // tile.unit, 0, 0
            centring = Epilogue(packed.box((*[0] * len(outer), *starts), source.shape))
            if dtype.kind != "f":
                centring.stages.append(lambda _, value: value - zero_point)
            apply(steps, source, centring)
    return packed.reshape((*outer, panels, -1))


def _pieces(total: int, size: int) -> list[tuple[slice, tuple[int, int]]]:
    """The whole pieces, and what is left over: each with their number and their length."""
    count, rest = divmod(total, size)
    pieces = (slice(0, total - rest), (count, size)), (slice(total - rest, total), (1, rest))
    return [(part, sizes) for part, sizes in pieces if not same(math.prod(sizes), 0)]
