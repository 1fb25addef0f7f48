"""Examples of branches, loops and deferred nodes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, each
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.ir import Graph, Spec, Tensor

ODD = (3, 7)


def examples() -> Iterator[Case]:
    yield from each("if/either_branch", FLOAT, _either_branch)
    yield from each("if/failing_branch_not_taken", FLOAT, _failing_branch)
    yield from each("loop/counted", FLOAT, _counted_loop)
    yield from each("loop/stacked_steps", FLOAT, _loop)
    yield from each("while/countdown", FLOAT, _countdown)
    yield from each("deferred/flatten", FLOAT, _deferred)


def _graph(like: Sequence[Tensor], draw: Callable[..., Sequence[Tensor]]) -> Graph:
    """`draw` takes a builder, and then inputs like these tensors."""
    b = Builder()
    outputs = draw(b, *(b.input(f"x{at}", t.shape, t.dtype) for at, t in enumerate(like)))
    return b.finish({f"y{at}": y for at, y in enumerate(outputs)})


def _either_branch(s: CaseBuilder) -> list[Tensor]:
    x, condition = s.data(ODD), s.integers((), 0, 2, bool)
    op = ops.If(
        _graph([x], lambda b, x: [b.apply(ops.Neg(), x)]),
        _graph([x], lambda b, x: [b.apply(ops.Square(), x)]),
    )
    return [s.op(op, which, x) for which in (condition, s.op(ops.Not(), condition))]


def _failing_branch(s: CaseBuilder) -> Tensor:
    x = s.data(ODD)
    failure = ops.Fail("this branch is never taken", (Spec(x.shape, x.dtype),))
    op = ops.If(
        _graph([x], lambda b, x: [b.apply(ops.Neg(), x)]),
        _graph([x], lambda b, _: [b.apply(failure)]),
    )
    return s.op(op, s.integers((), 1, 2, bool), x)


def _loop(s: CaseBuilder) -> list[Tensor]:
    def body(b: Builder, _: Tensor, going: Tensor, total: Tensor, step: Tensor) -> list[Tensor]:
        return [going, b.apply(ops.Add(), total, step), b.apply(ops.Abs(), total)]

    inputs = s.integers((), 1, 6, np.int64), s.constant(True), s.data(ODD), s.data(ODD)
    return s.apply_many(ops.Loop(_graph(inputs, body), states=1), *inputs)


def _counted_loop(s: CaseBuilder) -> list[Tensor]:
    def body(b: Builder, at: Tensor, going: Tensor, total: Tensor, rows: Tensor) -> list[Tensor]:
        total = b.apply(ops.Tanh(), b.apply(ops.Add(), total, b.apply(ops.Gather(), rows, at)))
        return [going, total, b.apply(ops.Neg(), total)]

    inputs = s.constant(4, np.int64), s.constant(True), s.data(ODD), s.data((4, *ODD))
    return s.apply_many(ops.Loop(_graph(inputs, body), states=1, is_counted=True), *inputs)


def _deferred(s: CaseBuilder) -> Tensor:
    from onnx import parser  # which is slow to import

    model = parser.parse_model('<opset_import: ["": 21]> g (x) => (y) { y = Flatten (x) }')
    x = s.data(ODD)
    return s.op(ops.Deferred(model.SerializeToString(), (Spec(ODD, x.dtype),), is_ranked=True), x)


def _countdown(s: CaseBuilder) -> list[Tensor]:
    def condition(b: Builder, left: Tensor, _: Tensor) -> list[Tensor]:
        return [b.apply(ops.Greater(), left, b.constant(0, np.int32))]

    def body(b: Builder, left: Tensor, x: Tensor) -> list[Tensor]:
        return [b.apply(ops.Sub(), left, b.constant(1, np.int32)), b.apply(ops.Tanh(), x)]

    state = s.integers((), 0, 5), s.data(ODD)
    return s.apply_many(ops.While(_graph(state, condition), _graph(state, body)), *state)
