"""Recurrent layers. Their states are variable tensors, which start from zero."""

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.converters.layers import dequantized, is_hybrid, rounded_rows
from shoal.graph.importers.tflite.converters.lstm import WEIGHT_SLOTS, LstmLayer, Slots
from shoal.graph.importers.tflite.flatbuffer import Table
from shoal.graph.importers.tflite.operation import (
    Operation,
    clamp_of,
    converts,
    expect_floats,
    expect_rank,
)
from shoal.graph.ir import Tensor


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def sequence_lstm(op: Operation, x: Tensor, *slots: Tensor | None) -> Tensor:
    options = op.options("UnidirectionalSequenceLSTMOptions")
    if options.diagonal_recurrent_tensors:
        raise UnsupportedUse("its recurrent weights are diagonal")
    return _time_first(op, options, _lstm(op, options, _time_first(op, options, x), slots))


@converts("LSTM")
def lstm(op: Operation, x: Tensor, *slots: Tensor | None) -> Tensor | list[Tensor]:
    options = op.options("LSTMOptions")
    if options.kernel_type == "BASIC":
        return _basic_lstm(op, x, *_required(slots))
    if x.rank == 3:
        return _lstm(op, options, x, slots)
    return op.apply(ops.Squeeze((0,)), _lstm(op, options, op.builder.with_rank(x, 3), slots))


def _lstm(op: Operation, options: Table, x: Tensor, slots: Slots) -> Tensor:
    """After the weights come the two states, then the gains of any layer norm."""
    hidden, cell = _required(slots[WEIGHT_SLOTS : WEIGHT_SLOTS + 2])
    layer = LstmLayer(op, options, slots[:WEIGHT_SLOTS], slots[WEIGHT_SLOTS + 2 :])
    return layer.run(x, hidden, cell, activation_of(options))


def _basic_lstm(op: Operation, x: Tensor, *operands: Tensor) -> list[Tensor]:
    """One step, with one matrix for all gates. Its two scratch tensors are outputs too."""
    hidden, weights, bias, cell = operands
    expect_floats(x, *operands)
    b, last = op.builder, x.rank - 1
    joined = b.apply(ops.Concat(last), x, hidden)
    sums = b.apply(ops.Dense(), joined, weights, bias)
    admit, news, keep, emit = b.apply_many(ops.Split(last), sums, b.sizes(*[bias.size // 4] * 4))

    def gated(gate: Tensor, value: Tensor) -> Tensor:
        return b.apply(ops.Mul(), b.apply(ops.Sigmoid(), gate), value)

    cell = b.apply(ops.Add(), gated(admit, b.apply(ops.Tanh(), news)), gated(keep, cell))
    return [gated(emit, b.apply(ops.Tanh(), cell)), cell, joined, sums]


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: Operation, x: Tensor, *slots: Tensor | None) -> list[Tensor]:
    options = op.options("BidirectionalSequenceLSTMOptions")
    weights = slots[:WEIGHT_SLOTS], slots[WEIGHT_SLOTS : 2 * WEIGHT_SLOTS]
    rest = slots[2 * WEIGHT_SLOTS :]
    states, inputs = _required(rest[:4]), _two_inputs(op, options, x, rest[4:])
    histories = [
        LstmLayer(op, options, weights[side]).run(
            inputs[side], states[2 * side], states[2 * side + 1], activation_of(options), bool(side)
        )
        for side in (0, 1)
    ]
    return _both_directions(op, options, histories)


@converts("RNN")
def rnn(op: Operation, x: Tensor, *operands: Tensor | None) -> Tensor:
    expect_rank(2, x)
    history = _rnn(op, op.options("RNNOptions"), op.builder.with_rank(x, 3), operands)
    return op.apply(ops.Squeeze((0,)), history)


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(op: Operation, x: Tensor, *operands: Tensor | None) -> Tensor:
    options = op.options("SequenceRNNOptions")
    return _time_first(op, options, _rnn(op, options, _time_first(op, options, x), operands))


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(op: Operation, x: Tensor, *slots: Tensor | None) -> list[Tensor]:
    options = op.options("BidirectionalSequenceRNNOptions")
    forward, backward = _two_inputs(op, options, x, slots[8:])
    histories = [
        _rnn(op, options, forward, slots[:4]),
        _rnn(op, options, backward, slots[4:8], True),
    ]
    return _both_directions(op, options, histories)


def _rnn(op: Operation, options: Table, x: Tensor, slots: Slots, reverse: bool = False) -> Tensor:
    b, (weights, recalls, bias, hidden) = op.builder, _required(slots)
    expect_floats(x, bias, hidden)
    rows = rounded_rows(op, options, x, weights)
    sums = b.apply(ops.Dense(), rows, dequantized(op, weights), bias)
    layer = ops.Rnn((activation_of(options),), reverse)
    if is_hybrid(x, recalls):
        asymmetric = options.asymmetric_quantize_inputs
        layer = ops.HybridRnn(layer.activations, reverse, asymmetric=asymmetric)
    history, last = b.apply_many(layer, sums, dequantized(op, recalls), bias, b.size(x, 0), hidden)
    op.context.update(hidden, last)
    return history


def _two_inputs(op: Operation, options: Table, x: Tensor, auxiliary: Slots) -> list[Tensor]:
    """What each direction reads. A second input is the backward one's own."""
    second, *weights = auxiliary or [None]
    if any(tensor and tensor.size for tensor in weights):
        raise UnsupportedUse("it has weights for an auxiliary input")
    return [_time_first(op, options, tensor) for tensor in (x, second or x)]


def _both_directions(op: Operation, options: Table, histories: list[Tensor]) -> list[Tensor]:
    if options.merge_outputs:
        histories = [op.apply(ops.Concat(2), *histories)]
    return [_time_first(op, options, history) for history in histories]


def _time_first(op: Operation, options: Table, x: Tensor) -> Tensor:
    """Between the file's layout and `[T, B, ...]`, in either direction."""
    expect_rank(3, x)
    return x if options.time_major else op.builder.transpose(x, (1, 0, 2))


def activation_of(options: Table) -> ops.Unary:
    activation = options.fused_activation_function
    is_tanh = activation == "TANH"
    return ops.Tanh() if is_tanh else ops.Clip(*clamp_of(activation))


def _required(slots: Slots) -> list[Tensor]:
    if not all(slots):
        raise ModelError("it lacks weights or a state")
    return list(filter(None, slots))
