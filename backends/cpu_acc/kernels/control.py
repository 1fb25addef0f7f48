"""Branches and loops, whose inner graphs are lowered as any other graph is."""

from collections.abc import Callable, Sequence

from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.inner_steps import Body, Branch, InnerSteps, is_true, one_step
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import BOOL, I64, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.mapping import copy
from shoal.backends.cpu_acc.kernels.size_lists import view_of, without_lists
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.limits import ITERATIONS
from shoal.graph.ops import Fail, If, Loop, While
from shoal.graph.ops.control import passes_on
from shoal.graph.ops.indexing import Scatter
from shoal.graph.shapes.symbolic import is_symbolic

# Adds a graph's steps, given the views of its inputs and of its outputs.
LowerGraph = Callable[[Steps, Graph, Sequence[TensorView], Sequence[TensorView]], None]


def branches(steps: Steps, node: Node, lower: LowerGraph) -> None:
    op, (condition, *arguments) = node.op, node.inputs
    assert isinstance(op, If)
    inputs, outputs = [view_of(steps, t) for t in arguments], list(map(steps.write, node.outputs))
    if condition.value is not None:
        _inner(lower, InnerSteps(steps), op.branch(condition.value), inputs, outputs)
        return
    for graph, wanted in (op.then_branch, True), (op.else_branch, False):
        _inner(lower, Branch(steps, view_of(steps, condition), wanted), graph, inputs, outputs)


def fail(steps: Steps, node: Node, _: LowerGraph) -> None:
    assert isinstance(node.op, Fail)
    for tensor in node.outputs:
        steps.write(tensor)
    kernel = steps.kernel()
    kernel.fail(f"node {node.name!r} (Fail): {node.op.reason}")
    steps.add(kernel, Extent(1, 1))


def loop(steps: Steps, node: Node, lower: LowerGraph) -> None:
    op, (trips, going, *arguments) = node.op, node.inputs
    assert isinstance(op, Loop)
    graph, count = op.body, 1 + op.states
    state = _State(steps, graph, [going, *arguments[: op.states]], graph.inputs[1:])
    stacks = [steps.write(tensor) for tensor in node.outputs[op.states :]]
    limit, *fixed = (view_of(steps, tensor) for tensor in (trips, *arguments[op.states :]))
    counter = steps.temporary(graph.inputs[0].dims, graph.inputs[0].dtype)
    (known,) = trips.entries if op.is_counted else (None,)
    if known is None or is_symbolic(known) or known > 0:
        with one_step(steps, op.inner_runs(node)[0][1] if known is None else known) as body:
            code = body.code
            most = code.pointer(limit).load().to(I64)
            done = Variable(code.number(0))
            if op.keeps_its_condition:
                with code.when(is_true(code, state.views[0])):
                    _check_count(code, node, most)

            def goes_on() -> Value:
                return (done.value < most) & is_true(code, state.views[0])

            with code.when(goes_on()), code.repeat() as again:
                number = done.value
                _check_count(code, node, number + 1)
                code.pointer(counter).store(number.to(counter.dtype))
                slices = [body.at(stack, number) for stack in stacks]
                state.advance(body, lower, [counter, *state.views, *fixed], slices)
                done.value = number + 1
                again.value = goes_on()
    steps.views |= {t.name: v for t, v in zip(node.outputs, state.views[1:count], strict=False)}


def while_loop(steps: Steps, node: Node, lower: LowerGraph) -> None:
    op = node.op
    assert isinstance(op, While)
    state = _State(steps, op.body, node.inputs, op.body.inputs)
    holds = steps.temporary(op.condition.outputs[0].dims, BOOL)
    with one_step(steps, op.inner_runs(node)[0][1]) as body:
        code = body.code
        done = Variable(code.number(0))
        with code.repeat() as again:
            _inner(lower, InnerSteps(body), op.condition, state.views, [holds])
            again.value = is_true(code, holds)
            with code.when(again.value):
                done.value += 1
                _check_count(code, node, done.value)
                state.advance(body, lower, state.views, [])
    steps.views |= {t.name: view for t, view in zip(node.outputs, state.views, strict=True)}


class _State:
    """What a loop's `graph` takes as `current`, and gives anew as its first outputs."""

    def __init__(
        self, steps: Steps, graph: Graph, initial: Sequence[Tensor], current: Sequence[Tensor]
    ) -> None:
        self._graph = graph
        self.views: list[TensorView] = []
        self._following: list[TensorView] = []
        for start, old, new in zip(initial, current, graph.outputs, strict=False):
            view = view_of(steps, start).reshape(old.dims)
            if not passes_on(graph, old, new):
                source, view = view, steps.temporary(old.dims, old.dtype)
                copy(steps, source, view)
            is_in_place = passes_on(graph, old, new) or _is_updated_in_place(graph, old, new)
            self.views.append(view)
            self._following.append(view if is_in_place else steps.temporary(new.dims, new.dtype))

    def advance(
        self,
        body: Body,
        lower: LowerGraph,
        inputs: Sequence[TensorView],
        more_outputs: Sequence[TensorView],
    ) -> None:
        _inner(lower, InnerSteps(body), self._graph, inputs, [*self._following, *more_outputs])
        for new, old in zip(self._following, self.views, strict=True):
            copy(body, new.reshape(old.shape), old)


def _inner(
    lower: LowerGraph,
    steps: Steps,
    graph: Graph,
    inputs: Sequence[TensorView],
    outputs: Sequence[TensorView],
) -> None:
    lower(steps, *without_lists(steps, graph, inputs), outputs)


def _is_updated_in_place(graph: Graph, old: Tensor, new: Tensor) -> bool:
    """Copying a whole sequence to set one element would take time by the square of its length."""
    node = graph.producers.get(new.name)
    return bool(
        node
        and isinstance(node.op, Scatter)
        and node.inputs[0].name == old.name
        and graph.consumers[old.name] == [node]
    )


def _check_count(code: Kernel, node: Node, count: Value) -> None:
    with code.when(count > ITERATIONS.value):
        code.fail(f"node {node.name!r} ({node.op.kind}): {ITERATIONS.refusal(ITERATIONS.value)}")
