"""What recurrent layers share: the loop over time, and passes over the cells of each row."""

from collections.abc import Callable, Iterator

from shoal.backends.cpu_acc.codegen.blocks import Block, cover, load, store
from shoal.backends.cpu_acc.codegen.inner_steps import Body, one_step
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.lines import Fold, Lines
from shoal.backends.cpu_acc.kernels.mapping import copy
from shoal.graph.ir import Node

_CYCLES = 60  # for a register of cells


class Cells:
    """One register of a row's cells. Views are `[B, H]`, or broadcast to that."""

    def __init__(self, body: Body, block: Block, shape: tuple[int, ...]) -> None:
        self._kernel, self._block, self._shape = body.code, block, shape

    def __getitem__(self, view: TensorView) -> Value:
        return load(self._kernel, view.broadcast(self._shape), self._block)

    def __setitem__(self, view: TensorView, value: Value) -> None:
        store(self._kernel, view, [self._block], [value])


class Row:
    """One item of the batch."""

    def __init__(self, body: Body, like: TensorView, number: Index) -> None:
        self._body, self._like, self._number = body, like, number

    def cells(self) -> Iterator[Cells]:
        """Loops over them. None comes twice, so a state can be changed in place."""
        body, shape, lanes = self._body, self._like.shape, self._body.target.lanes
        body.cycles += _CYCLES * self._like.array.size / lanes
        for first, width in body.code.spans(shape[1], lanes):
            yield Cells(body, cover((self._number, first), [width], lanes)[0], shape)

    def total(self, fold: Fold, term: Callable[[Cells], Value]) -> Value:
        """Of all the row's cells, in every lane."""
        body, like = self._body, self._like
        line = Lines(body.code, like, Epilogue(like), (self._number,), like.shape[1:], 0)
        return line.fold(fold, lambda block: term(Cells(body, block, like.shape)))


def rows(body: Body, like: TensorView) -> Iterator[Row]:
    return (Row(body, like, number) for number in body.code.range(0, like.shape[0]))


def every_cell(body: Body, like: TensorView) -> Iterator[Cells]:
    return (cells for row in rows(body, like) for cells in row.cells())


def time_steps(steps: Steps, length: int, reverse: bool) -> Iterator[tuple[Body, Index]]:
    with one_step(steps, length) as body:
        for done in body.code.range(0, length):
            yield body, length - 1 - done if reverse else done


def initial_states(steps: Steps, node: Node, first: int) -> list[TensorView]:
    """The outputs after the history, set to the inputs from `first` on. Each step changes them."""
    states = [steps.write(tensor) for tensor in node.outputs[1:]]
    for tensor, state in zip(node.inputs[first:], states, strict=False):
        copy(steps, steps.read(tensor), state)
    return states


def gates_of(sums: TensorView, count: int) -> list[TensorView]:
    """From `[..., count * H]`."""
    size = sums.shape[-1] // count
    leading = [slice(None)] * (len(sums.shape) - 1)
    return [sums[*leading, slice(at * size, (at + 1) * size)] for at in range(count)]


def within(x: Value, bound: float) -> Value:
    return x if bound == float("inf") else x.at_least(-bound).at_most(bound)
