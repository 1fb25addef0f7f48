"""Sequences whose length is known at import. They are tuples here, and never reach the graph."""

from typing import Any

from shoal.graph import limits, ops
from shoal.graph.importers.onnx.operation import Operation, axis_of, converts, fixed
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Tensor

Items = tuple[Tensor, ...]


@converts("SequenceConstruct", "SequenceEmpty")
def construct(o: Operation, *items: Tensor, dtype: int = 1) -> Items:
    return items


@converts("SequenceLength")
def length(o: Operation, items: Items) -> Tensor:
    return o.tensor(len(items))


@converts("SequenceAt")
def item_at(o: Operation, items: Items, position: Tensor) -> Any:
    return items[fixed(position).item()]


@converts("SequenceInsert")
def insert(o: Operation, items: Items, item: Tensor, position: Tensor | None = None) -> Items:
    at = fixed(position or len(items)).item()
    return (*items[:at], item, *items[at:])


@converts("SequenceErase")
def erase(o: Operation, items: Items, position: Tensor | None = None) -> Items:
    at = axis_of(fixed(position or -1).item(), len(items))
    return items[:at] + items[at + 1 :]


@converts("ConcatFromSequence")
def concat(o: Operation, items: Items, axis: int, new_axis: int = 0) -> Tensor:
    axis = axis_of(axis, items[0].rank + bool(new_axis))
    return o.stack(items, axis) if new_axis else o.apply(ops.Concat(axis), *items)


@converts("SplitToSequence")
def split_up(
    o: Operation, x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> Items:
    axis = axis_of(axis, x.rank)
    if split and split.rank and split.is_static:
        return tuple(o.apply_many(ops.Split(axis), x, o.sizes(split)))
    size, step = x.shape[axis], fixed(split or 1).item()
    if size is None:
        raise NeedsSizes("the number of parts is not known before it runs")
    limits.NODES.check(size // step)
    if not split and not keepdims:
        return tuple(o.pick(x, axis, index) for index in range(size))
    return tuple(o.cut(x, axis, start, start + step) for start in range(0, size, step))
