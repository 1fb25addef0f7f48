"""Lowers attention: threads share its heads, and the queries of each."""

import math
from collections.abc import Iterator

from shoal.backends.cpu_acc.codegen.blocks import Position, address
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.attention import few_queries
from shoal.backends.cpu_acc.kernels.attention.head import Head, Matrix
from shoal.backends.cpu_acc.kernels.attention.many_queries import ManyQueries, register_tile
from shoal.backends.cpu_acc.kernels.mapping import contiguous, forward
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops.attention import Attention, group_size
from shoal.graph.shapes.symbolic import is_symbolic

WIDEST_HEAD = 1024  # the code for a row of queries, keys or values is unrolled


def attention(steps: Steps, node: Node) -> None:
    op, lanes = node.op, steps.target.lanes
    assert isinstance(op, Attention)
    q, k, v = (forward(steps, steps.read(x)) for x in node.inputs[:3])
    *outer, queries, width = node.output.dims
    keys, depth = k.shape[-2:]
    masks = [_mask(steps, x, (*outer, queries, keys)) for x in node.inputs[3:]]
    output = dense_output(steps, node.output)
    kernel = steps.kernel()

    def matrix(view: TensorView, position: Position) -> Matrix:
        heads = tuple(outer)
        if (group := group_size(q.shape, view.shape)) > 1:
            heads, position = (*outer[:-1], view.shape[-3]), (*position[:-1], position[-1] // group)
        view = view.broadcast((*heads, *view.shape[-2:]))
        start = address(kernel, view, (*position, 0, 0))
        return Matrix(start, view.strides[-2], view.strides[-1] != 0)

    for position in kernel.positions(outer, kernel.parts):
        a, b, c, y, *others = (matrix(view, position) for view in (q, k, v, output, *masks))
        head = Head(kernel, op, steps.floats, a, b, c, y, others, keys, depth, width)
        for is_few in _cases(kernel, queries, max(lanes // 2, 3)):
            if is_few:
                few_queries.attend(head, *kernel.rows)
            else:
                ManyQueries(head).attend(*kernel.rows)
    cycles = math.prod(outer) * queries * keys * ((depth + width + 16) / lanes / 2)
    panel = register_tile(steps.target, steps.floats).columns
    grain = panel if is_symbolic(queries) else min(queries, panel)
    steps.add(kernel, Extent(queries, cycles, grain, math.prod(outer)))


def dense_output(steps: Steps, tensor: Tensor) -> TensorView:
    """`steps.write`, for a kernel that stores whole rows."""
    view = steps.destination(tensor)
    view = view if view.has_dense_rows else steps.temporary(view.shape, view.dtype)
    steps.views[tensor.name] = view
    return view


def _cases(kernel: Kernel, queries: int, few: int) -> Iterator[bool]:
    """Whether the queries are few. If only a call will tell, both have their code."""
    if not is_symbolic(queries):
        yield queries <= few
        return
    with kernel.when(kernel.index(queries) <= few):
        yield True
    with kernel.when(kernel.index(queries) > few):
        yield False


def _mask(steps: Steps, tensor: Tensor, shape: tuple[int, ...]) -> TensorView:
    view = steps.read(tensor)
    is_strided = view.shape and view.strides[-1] not in (0, 1)
    return (contiguous(steps, view) if is_strided else view).broadcast(shape)
