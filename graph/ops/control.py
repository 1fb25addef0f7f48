"""Branches and loops. An inner graph sees nothing but its own inputs."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from shoal.graph.interpreter import Interpreter
from shoal.graph.ir import EVERY_INPUT, Array, Graph, Node, Op, Spec, Tensor
from shoal.graph.limits import ITERATIONS, TENSOR_BYTES
from shoal.graph.ops.layout import Identity
from shoal.graph.ops.rules import new_symbols, per_output
from shoal.graph.work import ASSUMED_SIZE

__all__ = ["Fail", "If", "Loop", "While"]


class Control(Op):
    foldable = False
    shape_operands = EVERY_INPUT
    symbols = new_symbols
    operations = per_output


class If(Control):
    """After the condition come the inputs that both branches take."""

    then_branch: Graph
    else_branch: Graph

    def branch(self, condition: Array) -> Graph:
        return self.then_branch if condition.item() else self.else_branch

    def infer(self, condition: Tensor, *inputs: Tensor) -> list[Spec]:
        _check_arguments(self.then_branch, inputs)
        _check_arguments(self.else_branch, inputs)
        pairs = zip(self.then_branch.outputs, self.else_branch.outputs, strict=True)
        return [either(*pair) for pair in pairs]

    def inner_runs(self, node: Node) -> list[tuple[Graph, float]]:
        return [(self.then_branch, 0.5), (self.else_branch, 0.5)]

    def evaluate(self, node: Node, condition: Array, *arrays: Array) -> list[Array]:
        return Interpreter(self.branch(condition))(*arrays)


class Loop(Control):
    """Runs `body` at most `trips` times, while its condition holds.

    The body takes `(iteration, condition, *state, *fixed)` and gives `(condition, *state, *steps)`.
    The node takes `(trips, condition, *state, *fixed)` and gives `(*state, *stacked steps)`.
    """

    body: Graph
    states: int

    def infer(self, *inputs: Tensor) -> list[Spec]:
        _check_arguments(self.body, inputs)
        pairs = zip(inputs[2:], self.body.outputs[1 : 1 + self.states], strict=False)
        steps = self.body.outputs[1 + self.states :]
        return [either(*pair) for pair in pairs] + [Spec((None, *t.shape), t.dtype) for t in steps]

    def inner_runs(self, node: Node) -> list[tuple[Graph, float]]:
        trips = node.inputs[0].value
        most = ASSUMED_SIZE if trips is None else max(trips.item(), 0)
        return [(self.body, most if self._keeps_its_condition() else min(most, ASSUMED_SIZE))]

    def evaluate(self, node: Node, trips: Array, going: Array, *arrays: Array) -> list[Array]:
        body, state, fixed = Interpreter(self.body), arrays[: self.states], arrays[self.states :]
        history: list[Sequence[Array]] = []
        if going.item() and self._keeps_its_condition():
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

    def _keeps_its_condition(self) -> bool:
        """Then nothing but `trips` ends it, and too many can be refused before the first."""
        onward = self.body.outputs[0]
        while (node := self.body.producers.get(onward.name)) and isinstance(node.op, Identity):
            onward = node.inputs[0]
        return onward.name == self.body.inputs[1].name


class While(Control):
    """Both graphs take the state. The body gives the next one."""

    condition: Graph
    body: Graph

    def infer(self, *state: Tensor) -> list[Spec]:
        _check_arguments(self.condition, state)
        _check_arguments(self.body, state)
        return [either(*pair) for pair in zip(state, self.body.outputs, strict=True)]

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


def either(a: Tensor, b: Tensor) -> Spec:
    """What is known of a value that may be one tensor or the other."""
    if a.rank != b.rank or a.dtype != b.dtype:
        raise ValueError(f"a result is either {a.dtype}{list(a.shape)} or {b.dtype}{list(b.shape)}")
    return Spec(
        tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)), a.dtype
    )


def _check_arguments(graph: Graph, arguments: Sequence[Tensor]) -> None:
    if len(arguments) != len(graph.inputs):
        raise ValueError(f"an inner graph takes {len(graph.inputs)} inputs, not {len(arguments)}")
