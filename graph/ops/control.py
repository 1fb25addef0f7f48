"""Branches and loops. An inner graph sees nothing but its own inputs."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import EVERY_INPUT, Array, Graph, Known, Node, Op, Spec, Tensor
from shoal.graph.limits import ITERATIONS, TENSOR_BYTES
from shoal.graph.ops.layout import Identity
from shoal.graph.ops.rules import new_symbols, per_output
from shoal.graph.shapes.symbolic import larger
from shoal.graph.work import ASSUMED_SIZE

__all__ = ["Fail", "If", "Loop", "While"]


class Control(Op):
    foldable = False
    shape_operands = EVERY_INPUT
    symbols = new_symbols
    operations = per_output

    def binds(self, node: Node) -> bool:
        """Whether the shapes of the model's inputs are expected to decide those of its results."""
        return all(t.known <= Known.SHAPE for g in self.graphs.values() for t in g.outputs)


class If(Control):
    """After the condition come the inputs that both branches take."""

    then_branch: Graph
    else_branch: Graph

    def branch(self, condition: Array) -> Graph:
        return self.then_branch if condition.item() else self.else_branch

    def infer(self, condition: Tensor, *inputs: Tensor) -> list[Spec]:
        _check_one_element(condition)
        _check_arguments(self.then_branch, inputs)
        _check_arguments(self.else_branch, inputs)
        pairs = zip(self.then_branch.outputs, self.else_branch.outputs, strict=True)
        return [either(*pair) for pair in pairs]

    def binds(self, node: Node) -> bool:
        then, otherwise = ([t.shape for t in g.outputs] for g in self.graphs.values())
        return super().binds(node) and (then == otherwise or node.inputs[0].known is Known.VALUE)

    def inner_runs(self, node: Node) -> list[tuple[Graph, float]]:
        return [(self.then_branch, 0.5), (self.else_branch, 0.5)]

    def evaluate(self, node: Node, condition: Array, *arrays: Array) -> list[Array]:
        return Interpreter(self.branch(condition))(*arrays)


class Loop(Control):
    """Runs `body` at most `trips` times, while its condition holds.

    The body takes `(iteration, condition, *state, *fixed)` and gives `(condition, *state, *steps)`.
    The node takes `(trips, condition, *state, *fixed)` and gives `(*state, *stacked steps)`.
    It `is_counted` if its condition is known to hold throughout.
    """

    body: Graph
    states: int
    is_counted: bool = False

    def infer(self, *inputs: Tensor) -> list[Spec]:
        _check_arguments(self.body, inputs)
        _check_one_element(*inputs[:2])
        pairs = zip(inputs[2:], self.body.outputs[1 : 1 + self.states], strict=False)
        steps = self.body.outputs[1 + self.states :]
        (trips,) = inputs[0].entries if self.is_counted else (None,)
        count = larger(trips, 0) if trips is not None and trips <= ITERATIONS.value else None
        return [either(*pair) for pair in pairs] + [Spec((count, *t.shape), t.dtype) for t in steps]

    def binds(self, node: Node) -> bool:
        has_count = self.is_counted and node.inputs[0].known is Known.VALUE
        state = node.inputs[2 : 2 + self.states]
        is_stacked = len(node.outputs) > self.states
        return super().binds(node) and _keeps_shapes(state, node) and (has_count or not is_stacked)

    def inner_runs(self, node: Node) -> list[tuple[Graph, float]]:
        trips = node.inputs[0].value
        most = ASSUMED_SIZE if trips is None else max(trips.item(), 0)
        return [(self.body, most if self.keeps_its_condition else min(most, ASSUMED_SIZE))]

    def evaluate(self, node: Node, trips: Array, going: Array, *arrays: Array) -> list[Array]:
        body, state, fixed = Interpreter(self.body), arrays[: self.states], arrays[self.states :]
        history: list[Sequence[Array]] = []
        if going.item() and self.keeps_its_condition:
            ITERATIONS.check(trips.item())
        while len(history) < trips.item() and going.item():
            ITERATIONS.check(len(history) + 1)
            going, *results = body(np.array(len(history)), going.reshape(()), *state, *fixed)
            state = tuple(results[: self.states])
            history.append(results[self.states :])
            for step in history[-1]:
                TENSOR_BYTES.check(len(history) * step.nbytes)
        if not history:
            steps = node.outputs[self.states :]
            return [*state, *(np.empty([dim or 0 for dim in t.shape], t.dtype) for t in steps)]
        return [*state, *map(np.stack, zip(*history, strict=True))]

    @property
    def keeps_its_condition(self) -> bool:
        """Then nothing but `trips` ends it, and too many can be refused before the first."""
        return passes_on(self.body, self.body.inputs[1], self.body.outputs[0])


class While(Control):
    """Both graphs take the state. The body gives the next one."""

    condition: Graph
    body: Graph

    def infer(self, *state: Tensor) -> list[Spec]:
        _check_arguments(self.condition, state)
        _check_arguments(self.body, state)
        return [either(*pair) for pair in zip(state, self.body.outputs, strict=True)]

    def binds(self, node: Node) -> bool:
        return super().binds(node) and _keeps_shapes(node.inputs, node)

    def inner_runs(self, node: Node) -> list[tuple[Graph, float]]:
        return [(self.condition, ASSUMED_SIZE), (self.body, ASSUMED_SIZE)]

    def evaluate(self, node: Node, *state: Array) -> tuple[Array, ...]:
        condition, body, trips = Interpreter(self.condition), Interpreter(self.body), count(1)
        while condition(*state)[0].item():
            ITERATIONS.check(next(trips))
            state = tuple(body(*state))
        return state


class Fail(Op):
    """Stands for a branch that cannot run, and says why if it is taken."""

    foldable = False
    symbols = new_symbols
    operations = per_output
    reason: str
    outputs: tuple[Spec, ...]

    def infer(self) -> list[Spec]:
        return list(self.outputs)

    def evaluate(self, node: Node) -> Array:
        raise ValueError(self.reason)


def passes_on(graph: Graph, old: Tensor, new: Tensor) -> bool:
    """Whether the output `new` is nothing but the input `old`."""
    while (node := graph.producers.get(new.name)) and isinstance(node.op, Identity):
        new = node.inputs[0]
    return new.name == old.name


def either(a: Tensor, b: Tensor) -> Spec:
    """What is known of a value that may be one tensor or the other."""
    if a.rank != b.rank or a.dtype != b.dtype:
        raise ValueError(f"a result is either {a.dtype}{list(a.shape)} or {b.dtype}{list(b.shape)}")
    return Spec(
        tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)), a.dtype
    )


def _keeps_shapes(state: Sequence[Tensor], loop: Node) -> bool:
    return all(old.shape == new.shape for old, new in zip(state, loop.outputs, strict=False))


def _check_one_element(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.is_static and tensor.size != 1:
            raise ValueError(f"{tensor.name!r} must have one element, not {list(tensor.shape)}")


def _check_arguments(graph: Graph, arguments: Sequence[Tensor]) -> None:
    if len(arguments) != len(graph.inputs):
        raise ValueError(f"an inner graph takes {len(graph.inputs)} inputs, not {len(arguments)}")
