"""Operators that only rearrange elements. Most are views, and cost nothing."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels import tables
from shoal.backends.cpu_acc.kernels.gather import take, take_computed
from shoal.backends.cpu_acc.kernels.mapping import copy, reshaped
from shoal.graph import ops
from shoal.graph.ir import Node, Tensor
from shoal.graph.shapes.symbolic import is_symbolic, same


def view(steps: Steps, node: Node) -> None:
    op, x = node.op, steps.read(node.inputs[0])
    match op:
        case ops.Transpose():
            views = [x.map(lambda array: array.transpose(op.permutation))]
        case ops.Slice():
            views = [x[op.cuts(node)]]
        case ops.Split():
            views = list(_parts(x, op.axis, node.outputs))
        case ops.BroadcastTo():
            views = [x.broadcast(node.output.dims)]
        case _:
            views = [reshaped(steps, x, node.output.dims)]
    steps.views.update(zip((tensor.name for tensor in node.outputs), views, strict=True))


def concat(steps: Steps, node: Node) -> None:
    assert isinstance(node.op, ops.Concat)
    parts = _parts(steps.write(node.output), node.op.axis, node.inputs)
    for tensor, part in zip(node.inputs, parts, strict=True):
        copy(steps, steps.read(tensor), part)


def pad(steps: Steps, node: Node) -> None:
    op, (x, pads, fill) = node.op, node.inputs
    assert isinstance(op, ops.Pad)
    source = _trimmed(
        steps.read(x), [(_positive(a) - a, _positive(b) - b) for a, b in _sides(pads)]
    )
    output, sides = (
        steps.write(node.output),
        [(_positive(a), _positive(b)) for a, b in _sides(pads)],
    )
    padded = [axis for axis, pair in enumerate(sides) if not same(sum(pair), 0)]
    if op.mode != "constant" and padded:
        for axis in padded:
            sizes = source.shape[axis], *sides[axis]
            shape = (*source.shape[:axis], sum(sizes), *source.shape[axis + 1 :])
            grown = output if axis == padded[-1] else steps.temporary(shape, x.dtype)
            if is_symbolic(*sizes) and sizes[0] > 0:
                indices = steps.table(tables.padded_positions, node, sizes, [sum(sizes)])
                take_computed(steps, source, axis, indices, grown)
            else:
                take(steps, source, axis, tables.padded_positions(node, *sizes), grown)
            source = grown
        return
    copy(steps, source, _trimmed(output, sides))
    for axis in padded:
        before, middle, after = _cut(
            output, axis, [sides[axis][0], source.shape[axis], sides[axis][1]]
        )
        for border in before, after:
            copy(steps, steps.read(fill).reshape(()), border)
        output = middle


def tile(steps: Steps, node: Node) -> None:
    x, repeats = steps.read(node.inputs[0]), _numbers(node.inputs[1])
    pairs = [n for pair in zip(repeats, x.shape, strict=True) for n in pair]
    spaced = x.map(lambda array: np.expand_dims(array, tuple(range(0, len(pairs), 2))))
    copy(steps, spaced, steps.write(node.output).reshape(pairs))


def depth_to_space(steps: Steps, node: Node) -> None:
    op = node.op
    assert isinstance(op, ops.DepthToSpace)
    x, square = steps.read(node.inputs[0]), (op.block, op.block)
    parts = (-1, *square) if op.channel_major else (*square, -1)
    moved = x.reshape((*x.shape[:3], *parts)).map(lambda array: array.transpose(op.order))
    copy(steps, moved, steps.write(node.output).reshape(moved.shape))


def space_to_depth(steps: Steps, node: Node) -> None:
    op, (batch, rows, columns, _) = node.op, node.output.dims
    assert isinstance(op, ops.SpaceToDepth)
    x = steps.read(node.inputs[0]).reshape((batch, rows, op.block, columns, op.block, -1))
    moved = x.map(lambda array: array.transpose(op.order))
    copy(steps, moved, steps.write(node.output).reshape(moved.shape))


def input_destinations(steps: Steps, node: Node) -> Iterator[tuple[Tensor, TensorView]]:
    """Where the node's inputs would have to be written for it to need no copy."""
    op, x, output = node.op, node.inputs[0], node.outputs[0]
    if isinstance(op, ops.Concat):
        yield from zip(
            node.inputs, _parts(steps.destination(output), op.axis, node.inputs), strict=True
        )
    elif (
        isinstance(op, ops.Pad)
        and op.mode == "constant"
        and all(n >= 0 for n in _numbers(node.inputs[1]))
    ):
        yield x, _trimmed(steps.destination(output), _sides(node.inputs[1]))
    elif isinstance(op, ops.Transpose) and op.permutation[-1] == x.rank - 1:
        yield (
            x,
            steps.destination(output).map(
                lambda array: array.transpose(np.argsort(op.permutation))
            ),
        )
    elif isinstance(op, ops.View) and output.name in steps.destinations:
        try:
            yield x, steps.destinations[output.name].reshape(x.dims)
        except ValueError:
            return


def _parts(whole: TensorView, axis: int, tensors: tuple[Tensor, ...]) -> Iterator[TensorView]:
    return _cut(whole, axis, [tensor.dims[axis] for tensor in tensors])


def _cut(whole: TensorView, axis: int, sizes: list[int]) -> Iterator[TensorView]:
    for start, end in pairwise(accumulate(sizes, initial=0)):
        yield whole[(*[slice(None)] * axis, slice(start, end))]


def _numbers(sizes: Tensor) -> list[int]:
    return [entry for entry in sizes.entries if entry is not None]


def _sides(pads: Tensor) -> list[tuple[int, int]]:
    numbers = _numbers(pads)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _positive(side: int) -> int:
    return 0 if side < 0 else side


def _trimmed(whole: TensorView, sides: Sequence[tuple[int, int]]) -> TensorView:
    pairs = zip(sides, whole.shape, strict=True)
    return whole[tuple(slice(before, size - after) for (before, after), size in pairs)]
