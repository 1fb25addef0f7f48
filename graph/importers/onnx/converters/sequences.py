"""Sequences, which never reach the graph. One whose length is known at import is a tuple here."""

from dataclasses import dataclass
from typing import Any, NoReturn

from shoal.graph import limits, ops
from shoal.graph.errors import UnsupportedUse
from shoal.graph.importers.onnx.operation import Operation, axis_of, converts, fixed
from shoal.graph.importers.onnx.tensors import NeedsSizes
from shoal.graph.ir import Tensor

Items = tuple[Tensor, ...]


class _OfUnknownLength:
    def __len__(self) -> NoReturn:
        raise UnsupportedUse("a loop's sequence can only be appended to, and joined afterwards")

    def __getitem__(self, _: object) -> NoReturn:
        self.__len__()


@dataclass(frozen=True, eq=False)
class Growing(_OfUnknownLength):
    """Inside a loop: the sequence that this iteration got, which is `start`, and what it adds."""

    start: object
    added: Items = ()


@dataclass(frozen=True, eq=False)
class Stacked(_OfUnknownLength):
    """After the loop: the items, along the first axis."""

    tensor: Tensor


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
def insert(o: Operation, items: Any, item: Tensor, position: Tensor | None = None) -> Any:
    if isinstance(items, Growing) and not position:
        return Growing(items.start, (*items.added, item))
    at = fixed(position or len(items)).item()
    return (*items[:at], item, *items[at:])


@converts("SequenceErase")
def erase(o: Operation, items: Items, position: Tensor | None = None) -> Items:
    at = axis_of(fixed(position or -1).item(), len(items))
    return items[:at] + items[at + 1 :]


@converts("ConcatFromSequence")
def concat(o: Operation, items: Items | Stacked, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(items, Stacked):
        x = items.tensor
        axis = axis_of(axis, x.rank - 1 + bool(new_axis))
        x = o.move_axis(x, 0, axis)
        if new_axis:
            return x
        before, after = o.shape(x, range(axis)), o.shape(x, range(axis + 2, x.rank))
        return o.reshape(x, before, o.size(x, axis, axis + 1), after)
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
