"""Writes updates at indices, one after another, so that of two at one place the later stays."""

import math
from collections.abc import Callable

from shoal.backends.cpu_acc.codegen.blocks import (
    Block,
    Position,
    cover,
    load,
    load_stored,
    store,
    store_moved,
)
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.epilogue.formulas import ON_FLOATS
from shoal.backends.cpu_acc.kernels.gather import checked_index
from shoal.backends.cpu_acc.kernels.mapping import copy
from shoal.graph import ops
from shoal.graph.ir import Node
from shoal.graph.ops.indexing import Scatter
from shoal.graph.shapes.symbolic import same

_REDUCTIONS = {"add": ops.Add(), "mul": ops.Mul(), "max": ops.Maximum(), "min": ops.Minimum()}


def scatter_nd(steps: Steps, node: Node) -> None:
    x, indices, _ = node.inputs
    *points, depth = indices.dims
    view = steps.read(indices)

    def place(kernel: Kernel, point: Position) -> Position:
        sizes = enumerate(x.dims[:depth])
        return tuple(checked_index(kernel, view, (*point, at), size) for at, size in sizes)

    _scatter(steps, node, tuple(points), x.dims[depth:], place)


def scatter_elements(steps: Steps, node: Node) -> None:
    op, (x, indices, _) = node.op, node.inputs
    assert isinstance(op, ops.ScatterElements)

    def place(kernel: Kernel, point: Position) -> Position:
        index = checked_index(kernel, steps.read(indices), point, x.dims[op.axis])
        return (*point[: op.axis], index, *point[op.axis + 1 :])

    _scatter(steps, node, indices.dims, (), place)


def _scatter(
    steps: Steps,
    node: Node,
    points: tuple[int, ...],
    slice_shape: tuple[int, ...],
    place: Callable[[Kernel, Position], Position],
) -> None:
    """Each of the `points` has a slice of updates, which goes to its `place` in the output."""
    op, (x, _, updates) = node.op, map(steps.read, node.inputs)
    assert isinstance(op, Scatter)
    output, updates = steps.write(node.output), updates.broadcast((*points, *slice_shape))
    copy(steps, x, output)
    if same(updates.array.size, 0):
        return
    if not slice_shape:
        output, updates = (view.map(lambda array: array[..., None]) for view in (output, updates))
    *outer, run = slice_shape or (1,)
    kernel, lanes = steps.kernel(), steps.target.lanes
    for point in kernel.positions(points):
        start = place(kernel, point)
        for line in kernel.positions(outer):
            for first, width in kernel.spans(run, lanes):
                (source,) = cover((*point, *line, first), [width], lanes)
                target = source._replace(origin=(*start, *line, first))
                _update(kernel, op, updates, source, output, target)
    steps.add(kernel, Extent(1, math.prod(points) * (6 + math.prod(slice_shape) / lanes * 2)))


def _update(
    kernel: Kernel, op: Scatter, updates: TensorView, source: Block, output: TensorView, to: Block
) -> None:
    if op.reduction == "none":
        store_moved(kernel, updates, load_stored(kernel, updates, source), output, to)
        return
    combine = _REDUCTIONS[op.reduction]
    old, new = load(kernel, output, to), load(kernel, updates, source)
    result = ON_FLOATS[type(combine)](combine, old, new)
    store(kernel, output, [to], [result.to(output.dtype).to(result.dtype)])  # integers wrap
