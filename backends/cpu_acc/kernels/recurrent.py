"""RNN, GRU and LSTM. Each step of time is a dense layer on the state, and a pass over the cells."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.cpu_acc.codegen.inner_steps import Body
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I32, I64, U8, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.cells import (
    Cells,
    every_cell,
    gates_of,
    initial_states,
    time_steps,
    within,
)
from shoal.backends.cpu_acc.kernels.convolution import pointwise
from shoal.backends.cpu_acc.kernels.dynamic import dequantize_sums, to_bytes
from shoal.backends.cpu_acc.kernels.dynamic_range import as_bytes, rounded_product
from shoal.backends.cpu_acc.kernels.epilogue.formulas import ON_FLOATS
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.layer import Layer, float_layer
from shoal.graph.ir import Array, Node
from shoal.graph.ops import DynamicLstm, Gru, HybridRnn, Lstm
from shoal.graph.ops.numeric import real_values
from shoal.graph.ops.recurrent import Recurrent


class _Step:
    """One step of time. `driven` are the products with its input, one for each gate."""

    def __init__(
        self, steps: Steps, node: Node, states: list[TensorView], body: Body, time: Index
    ) -> None:
        op, (x, weights, extra, lengths, *_) = node.op, node.inputs
        assert isinstance(op, Recurrent)
        self.body, self.states, self._op, self._time = body, states, op, time
        self.driven = gates_of(body.at(steps.read(x), time), op.gates)
        self.weights, self.extra = real_values(weights, weights.constant), steps.read(extra)
        self._history = body.at(steps.write(node.outputs[0]), time)
        known = [None] if lengths.is_symbolic else lengths.entries
        is_whole = all(length is not None and length >= x.dims[0] for length in known)
        self._lengths = None if is_whole else steps.read(lengths).reshape((-1, 1))

    def product(self, x: TensorView, weights: Array) -> TensorView:
        body, op = self.body, self._op
        sums = Epilogue(body.temporary((x.shape[0], len(weights)), F32))
        if isinstance(op, HybridRnn):
            rounded_product(body, x, weights, op.asymmetric, sums)
        elif isinstance(op, DynamicLstm):
            _dynamic_product(body, x, weights, sums)
        else:
            pointwise(body, x, float_layer(weights), sums)
        return sums.output

    def cells(self) -> Iterator[Cells]:
        return every_cell(self.body, self.states[0])

    def activate(self, which: int, x: Value, clips: bool = True) -> Value:
        activation = self._op.activations[which]
        return ON_FLOATS[type(activation)](activation, within(x, self._op.clip) if clips else x)

    def finish(self, cells: Cells, *values: Value) -> None:
        """Past the end of its sequence, a row keeps its states and gives zeros."""
        shown = values[0]
        if self._lengths:
            running = cells[self._lengths].to(I64) > self._time
            pairs = zip(values, self.states, strict=True)
            values = tuple(running.select(value, cells[state]) for value, state in pairs)
            shown = running.select(shown, 0)
        for view, value in zip((self._history, *self.states), (shown, *values), strict=True):
            cells[view] = value


def _steps(steps: Steps, node: Node) -> Iterator[_Step]:
    assert isinstance(node.op, Recurrent)
    history, states = steps.write(node.outputs[0]), initial_states(steps, node, 4)
    for body, time in time_steps(steps, history.shape[0], node.op.reverse):
        yield _Step(steps, node, states, body, time)


def rnn(steps: Steps, node: Node) -> None:
    for step in _steps(steps, node):
        recalled = step.product(step.states[0], step.weights)
        for cells in step.cells():
            step.finish(cells, step.activate(0, cells[step.driven[0]] + cells[recalled]))


def gru(steps: Steps, node: Node) -> None:
    op = node.op
    assert isinstance(op, Gru)
    for step in _steps(steps, node):
        (hidden,), weights = step.states, step.weights
        cut = 2 * hidden.shape[1]
        if op.reset_after:
            recalled = gates_of(step.product(hidden, weights), 3)
        else:
            recalled = gates_of(step.product(hidden, weights[:cut]), 2)
            kept = step.body.temporary(hidden.shape, F32)
            for cells in step.cells():
                reset = step.activate(0, cells[step.driven[1]] + cells[recalled[1]])
                cells[kept] = reset * cells[hidden]
            recalled.append(step.product(kept, weights[cut:]))
        for cells in step.cells():
            own = cells[recalled[2]] + cells[step.extra]
            if op.reset_after:
                own *= step.activate(0, cells[step.driven[1]] + cells[recalled[1]])
            update = step.activate(0, cells[step.driven[0]] + cells[recalled[0]])
            candidate = step.activate(1, cells[step.driven[2]] + own)
            step.finish(cells, (1 - update) * candidate + update * cells[hidden])


def lstm(steps: Steps, node: Node) -> None:
    op, peepholes = node.op, node.inputs[2].value
    assert isinstance(op, Lstm)

    def gate(step: _Step, cells: Cells, index: int, sums: Value, cell: Value) -> Value:
        if peepholes is None or peepholes.any():
            sums = cells[step.extra[slice(index, index + 1),]].fma(cell, sums)
        return step.activate(0, sums)

    for step in _steps(steps, node):
        recalled = gates_of(step.product(step.states[0], step.weights), 4)
        for cells in step.cells():
            sums = [cells[a] + cells[b] for a, b in zip(step.driven, recalled, strict=True)]
            cell = cells[step.states[1]]
            admit = gate(step, cells, 0, sums[0], cell)
            keep = 1 - admit if op.coupled else gate(step, cells, 2, sums[2], cell)
            cell = within(keep.fma(cell, admit * step.activate(1, sums[3])), op.cell_clip)
            emit = gate(step, cells, 1, sums[1], cell)
            step.finish(cells, emit * step.activate(2, cell, clips=False), cell)


def _dynamic_product(body: Body, x: TensorView, weights: Array, sums: Epilogue) -> None:
    stored, scale, zero = body.temporary(x.shape, U8), *(body.temporary((), t) for t in (F32, U8))
    to_bytes(body, x, stored, scale, zero)
    if found := as_bytes(weights):
        integers, scales = found
        dequantize_sums(body, sums, (scale, zero), integers, scales, constant_view(0, F32))
        return pointwise(body, stored, Layer(integers, np.zeros(len(integers), I32)), sums)
    rounded = body.temporary(x.shape, F32)
    for cells in every_cell(body, rounded):
        cells[rounded] = (cells[stored] - cells[zero]).to(F32) * cells[scale]
    return pointwise(body, rounded, float_layer(weights), sums)
