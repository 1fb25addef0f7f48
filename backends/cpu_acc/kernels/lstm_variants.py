"""TFLite's LSTMs, with projections and layer norms. Their input's products precede the loop."""

from collections.abc import Callable, Sequence

import numpy as np

from shoal.backends.cpu_acc.codegen import fixed_point
from shoal.backends.cpu_acc.codegen.inner_steps import Body
from shoal.backends.cpu_acc.codegen.instructions import rounding_shift, saturate
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, I8, I16, I32, I64, Value
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.cells import (
    Cells,
    Row,
    gates_of,
    initial_states,
    rows,
    time_steps,
    within,
)
from shoal.backends.cpu_acc.kernels.convolution import pointwise
from shoal.backends.cpu_acc.kernels.dynamic_range import rounded_product
from shoal.backends.cpu_acc.kernels.epilogue import activations
from shoal.backends.cpu_acc.kernels.epilogue.formulas import ON_FLOATS
from shoal.backends.cpu_acc.kernels.epilogue.rescaling import fixed_multiplier
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.layer import Layer, float_layer
from shoal.backends.cpu_acc.kernels.lines import total
from shoal.backends.cpu_acc.kernels.mapping import copy
from shoal.graph.ir import Array, DType, Node
from shoal.graph.ops import ExtendedLstm, IntegerLstm
from shoal.graph.ops.fixed_math import sigmoid16, tanh16
from shoal.graph.ops.lstm_variants import CELL, FORGET, INPUT, OUTPUT, LstmVariant, Parameters
from shoal.graph.quantization import fixed_points
from shoal.graph.shapes.symbolic import same

Term = Callable[[Cells], Value]


class _Arithmetic:
    """The parts of a step, in one kind of number."""

    sums: DType
    results: DType

    def __init__(self, node: Node) -> None:
        self.p = Parameters(*(tensor.constant for tensor in node.inputs[3:]))

    def drive(self, steps: Steps, x: TensorView, sums: Epilogue) -> None:
        raise NotImplementedError

    def recall(self, steps: Steps, hidden: TensorView, sums: Epilogue) -> None:
        raise NotImplementedError

    def project(self, steps: Steps, result: TensorView, hidden: Epilogue) -> None:
        raise NotImplementedError

    def gate(self, row: Row, index: int, sums: TensorView, cell: TensorView) -> Term:
        """What goes into the gate's activation."""
        raise NotImplementedError

    def next_cell(self, cells: Cells, gates: Sequence[Term], cell: Value) -> Value:
        """`gates` are the forget gate, the cell's, and the input gate unless it is coupled."""
        raise NotImplementedError

    def result(self, gate: Value, cell: Value) -> Value:
        raise NotImplementedError


def extended_lstm(steps: Steps, node: Node) -> None:
    _lstm(steps, node, _Floats(node))


def integer_lstm(steps: Steps, node: Node) -> None:
    _lstm(steps, node, _Integers(node))


def _lstm(steps: Steps, node: Node, how: _Arithmetic) -> None:
    op, x, history = node.op, steps.read(node.inputs[0]), steps.write(node.outputs[0])
    assert isinstance(op, LstmVariant)
    hidden, cell = initial_states(steps, node, 1)
    if same(history.shape[0], 0):
        return
    driven = steps.temporary((*x.shape[:2], 4 * cell.shape[1]), how.sums)
    how.drive(steps, x, Epilogue(driven))
    for body, time in time_steps(steps, x.shape[0], op.reverse):
        sums = _plus(Epilogue(body.temporary(driven.shape[1:], how.sums)), body.at(driven, time))
        how.recall(body, hidden, sums)
        result = body.temporary(cell.shape, how.results) if op.projected else hidden
        _update(body, op, how, gates_of(sums.output, 4), cell, result)
        if op.projected:
            how.project(body, result, Epilogue(hidden))
        copy(body, hidden, body.at(history, time))


def _update(
    body: Body,
    op: LstmVariant,
    how: _Arithmetic,
    sums: Sequence[TensorView],
    cell: TensorView,
    result: TensorView,
) -> None:
    for row in rows(body, cell):
        wanted = (FORGET, CELL, INPUT)[: 3 - op.coupled]
        gates = [how.gate(row, index, sums[index], cell) for index in wanted]
        for cells in row.cells():
            cells[cell] = how.next_cell(cells, gates, cells[cell])
        emit = how.gate(row, OUTPUT, sums[OUTPUT], cell)
        for cells in row.cells():
            cells[result] = how.result(emit(cells), cells[cell])


def _plus(epilogue: Epilogue, view: TensorView) -> Epilogue:
    addend = epilogue.operand(view)
    epilogue.begin_with(lambda at, value: value + addend(at))
    return epilogue


class _Floats(_Arithmetic):
    sums = results = F32

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.op, ExtendedLstm)
        self._op = node.op

    def drive(self, steps: Steps, x: TensorView, sums: Epilogue) -> None:
        self._product(steps, x, self.p.input_weights, sums)

    def recall(self, steps: Steps, hidden: TensorView, sums: Epilogue) -> None:
        self._product(steps, hidden, self.p.state_weights, sums)

    def project(self, steps: Steps, result: TensorView, hidden: Epilogue) -> None:
        hidden.begin_with(lambda _, value: within(value, self._op.projection_clip))
        _plus(hidden, constant_view(self.p.projection_bias))
        self._product(steps, result, self.p.projection, hidden)

    def gate(self, row: Row, index: int, sums: TensorView, cell: TensorView) -> Term:
        p = self.p
        peephole, gain, bias = (constant_view(a[index]) for a in (p.peepholes, p.gains, p.biases))

        def term(cells: Cells) -> Value:
            is_used = p.peepholes[index].any()
            return cells[peephole].fma(cells[cell], cells[sums]) if is_used else cells[sums]

        if not self._op.normalized:
            return lambda cells: term(cells) + cells[bias]
        mean = row.total(total(F32), term) / cell.shape[1]
        squares = row.total(total(F32), lambda cells: (x := term(cells) - mean) * x)
        inverse = 1 / (squares / cell.shape[1] + 1e-8).intrinsic("sqrt")
        return lambda cells: ((term(cells) - mean) * inverse).fma(cells[gain], cells[bias])

    def next_cell(self, cells: Cells, gates: Sequence[Term], cell: Value) -> Value:
        forget, news, *own = (gate(cells) for gate in gates)
        keep = activations.sigmoid(forget)
        admit = activations.sigmoid(own[0]) if own else 1 - keep
        return within(keep.fma(cell, admit * self._activate(news)), self._op.cell_clip)

    def result(self, gate: Value, cell: Value) -> Value:
        return activations.sigmoid(gate, times=self._activate(cell))

    def _activate(self, x: Value) -> Value:
        return ON_FLOATS[type(self._op.activation)](self._op.activation, x)

    def _product(self, steps: Steps, x: TensorView, weights: Array, sums: Epilogue) -> None:
        if self._op.rounded:
            return rounded_product(steps, x, weights, self._op.rounded == "asymmetric", sums)
        return pointwise(steps, x, float_layer(weights), sums)


class _Integers(_Arithmetic):
    """`IntegerLstm.step`, bit for bit."""

    sums, results = I16, I8

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        assert isinstance(node.op, IntegerLstm)
        self._op, self._scales = node.op, node.op.scales(node)
        self._source, self._state, self._memory = node.inputs[:3]
        every = np.arange(-(2**15), 2**15)
        tables = sigmoid16(every), tanh16(every, 3), tanh16(every, 15 + self._scales.exponent)
        self._sigmoid, self._tanh, self._cell_tanh = (constant_view(t, I16) for t in tables)

    def drive(self, steps: Steps, x: TensorView, sums: Epilogue) -> None:
        bias = self.p.biases * (not self._op.normalized)
        zero = self._source.quantized.zero_point
        _rescaled_product(steps, x, zero, self.p.input_weights, bias, self._scales.inputs, sums)

    def recall(self, steps: Steps, hidden: TensorView, sums: Epilogue) -> None:
        zero = self._state.quantized.zero_point
        _rescaled_product(steps, hidden, zero, self.p.state_weights, 0, self._scales.states, sums)

    def project(self, steps: Steps, result: TensorView, hidden: Epilogue) -> None:
        op, p, zero = self._op, self.p, self._state.quantized.zero_point
        bound = op.stored_bound(op.projection_clip, self._state)
        hidden.begin_with(lambda _, value: within(value + zero, bound))
        scale = self._scales.projection
        _rescaled_product(
            steps, result, -op.result_zero_point, p.projection, p.projection_bias, scale, hidden
        )

    def gate(self, row: Row, index: int, sums: TensorView, cell: TensorView) -> Term:
        p, scales = self.p, self._scales
        peephole, gain, bias = (constant_view(a[index]) for a in (p.peepholes, p.gains, p.biases))

        def term(cells: Cells) -> Value:
            if not p.peepholes[index].any():
                return cells[sums]
            seen = fixed_point.rescale(
                cells[peephole] * cells[cell], scales.peepholes[index].item()
            )
            return saturate(cells[sums] + seen, I16)

        if not self._op.normalized:
            return term
        count, gain_scale = cell.shape[1], scales.gains[index].item()
        mean = row.total(total(I64), lambda cells: term(cells).to(I64)) * 1024 / count
        squares = row.total(total(I64), lambda cells: ((x := term(cells)) * x).to(I64))
        variance = (squares * (2**20 // count) - mean * mean) / 2**20
        least = variance.like(max(int(10000 * gain_scale), 1))
        inverse = fixed_point.inverse_sqrt((variance < 1).select(least, variance).to(I32))

        def normalized(cells: Cells) -> Value:
            normal = fixed_point.multiply(term(cells) * 1024 - mean.to(I32), *inverse)
            wide = normal.to(I64) * cells[gain].to(I64) + cells[bias].to(I64)
            scaled = ((wide + (wide >> 63) + 512) >> 10).to(I32)
            return saturate(fixed_point.rescale(scaled, gain_scale, 12), I16)

        return normalized

    def next_cell(self, cells: Cells, gates: Sequence[Term], cell: Value) -> Value:
        forget, news, *own = (gate(cells) for gate in gates)
        keep = fixed_point.lookup(self._sigmoid, forget)
        admit = fixed_point.lookup(self._sigmoid, own[0]) if own else 2**15 - 1 - keep
        news = admit * fixed_point.lookup(self._tanh, news)
        news = rounding_shift(news, news.like(30 + self._scales.exponent))
        bound = self._op.stored_bound(self._op.cell_clip, self._memory)
        return within(rounding_shift(keep * cell, cell.like(15)) + news, bound)

    def result(self, gate: Value, cell: Value) -> Value:
        product = fixed_point.lookup(self._sigmoid, gate) * fixed_point.lookup(
            self._cell_tanh, cell
        )
        zero = self._op.result_zero_point
        # For a projection, TFLite stores it with its zero point subtracted.
        return fixed_point.rescale(product, self._scales.result) + (
            -zero if self._op.projected else zero
        )


def _rescaled_product(
    steps: Steps,
    x: TensorView,
    zero_point: int,
    weights: Array,
    bias: Array | int,
    scales: Array | float,
    epilogue: Epilogue,
) -> None:
    """`weights` are `[..., I]`, and the scales broadcast to those."""
    outputs = weights.shape[:-1]
    each = np.broadcast_to(scales, (*outputs, 1)).ravel()
    epilogue.begin_with(fixed_multiplier(steps.target, epilogue, *fixed_points(each)))
    biases = np.broadcast_to(bias, outputs).ravel().astype(np.int64)
    layer = Layer(weights.astype(I16).reshape(len(each), -1), biases, zero_point)
    pointwise(steps, x, layer, epilogue)
