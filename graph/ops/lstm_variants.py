"""Recurrent layers that only TFLite has. A plain float LSTM is a `Dense` and an `Lstm`."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shoal.graph.ir import Array, KnownSymbols, Node, Op, Spec, Symbols, Tensor
from shoal.graph.ops.activation import Sigmoid, Tanh
from shoal.graph.ops.conversion import round_to_int8
from shoal.graph.ops.fixed_math import inverse_sqrt, shift_left, sigmoid16, tanh16
from shoal.graph.ops.numeric import Unary
from shoal.graph.ops.recurrent import Rnn
from shoal.graph.ops.shapes import common_dim
from shoal.graph.quantization import fixed_points, multiply_fixed, rescale, rounding_shift
from shoal.graph.work import elements

__all__ = ["ExtendedLstm", "HybridRnn", "IntegerLstm"]

INPUT, OUTPUT, FORGET, CELL = range(4)


class HybridRnn(Rnn):
    """For int8 weights: the state that they multiply is first rounded to int8."""

    asymmetric: bool = False

    def step(self, x: Array, weights: Array, extra: Array, *state: Array) -> Sequence[Array]:
        return super().step(x, weights, extra, round_to_int8(state[0], (1,), self.asymmetric))


class Parameters(NamedTuple):
    """For `H` cells, `I` inputs and `O` outputs. The first five hold the four gates in order."""

    input_weights: Array  # [4, H, I]
    state_weights: Array  # [4, H, O]
    peepholes: Array  # [4, H]
    gains: Array  # [4, H], of the layer norm
    biases: Array  # [4, H]
    projection: Array  # [O, H]
    projection_bias: Array  # [O]


class LstmVariant(Op):
    """Takes `x [T, B, I]`, the states `hidden [B, O]` and `cell [B, H]`, then the `Parameters`.

    Gives every hidden state `[T, B, O]`, and the last two states. `coupled` makes the input gate
    one less the forget gate. Gains count only if `normalized`, the projection only if `projected`.
    """

    coupled: bool = False
    normalized: bool = False
    projected: bool = False
    reverse: bool = False
    cell_clip: float = math.inf
    projection_clip: float = math.inf

    def step(self, node: Node, p: Parameters, *arrays: Array) -> tuple[Array, Array]:
        """The next two states, from one step's input and the last two."""
        raise NotImplementedError

    def infer(self, x: Tensor, hidden: Tensor, cell: Tensor, *parameters: Tensor) -> list[Spec]:
        (steps, batch, inputs), (_, outputs), (_, cells) = x.shape, hidden.shape, cell.shape
        gates = 4, cells
        shapes = (
            (*gates, inputs),
            (*gates, outputs),
            gates,
            gates,
            gates,
            (outputs, cells),
            (outputs,),
        )
        for tensor, shape in zip(parameters, shapes, strict=True):
            for pair in zip(tensor.shape, shape, strict=True):
                common_dim(*pair)
        common_dim(outputs, None if self.projected else cells)
        states = Spec((batch, outputs), hidden.dtype), Spec((batch, cells), cell.dtype)
        return [Spec((steps, batch, outputs), hidden.dtype), *states]

    def symbols(self, node: Node, known: KnownSymbols) -> Symbols:
        return known.of(node.inputs[0])[:2]

    def operations(self, node: Node) -> int:
        x, _, _, of_input, of_state, *_, projection, _ = node.inputs
        weights = (of_input, of_state, projection)[: 2 + self.projected]
        return 2 * elements(x) // (x.shape[-1] or 1) * sum(map(elements, weights))

    def evaluate(self, node: Node, x: Array, *arrays: Array) -> list[Array]:
        hidden, cell = (np.broadcast_to(s, (x.shape[1], s.shape[1])) for s in arrays[:2])
        parameters = Parameters(*arrays[2:])
        history = np.empty((len(x), *hidden.shape), hidden.dtype)
        for time in range(len(x))[:: -1 if self.reverse else 1]:
            hidden, cell = self.step(node, parameters, x[time], hidden, cell)
            history[time] = hidden
        return [history, hidden, cell]


class ExtendedLstm(LstmVariant):
    """On floats. `rounded` is for int8 weights: what they multiply is first rounded to int8."""

    activation: Unary = Tanh()
    rounded: Literal["symmetric", "asymmetric"] | None = None

    def step(self, node: Node, p: Parameters, *arrays: Array) -> tuple[Array, Array]:
        x, hidden, cell = arrays
        sums = self._product(x, p.input_weights) + self._product(hidden, p.state_weights)

        def gate(index: int, cell: Array, activation: Unary) -> Array:
            total = sums[index] + p.peepholes[index] * cell
            if self.normalized:
                total = total - total.mean(1, keepdims=True)
                total = total / np.sqrt(np.square(total).mean(1, keepdims=True) + 1e-8)
                total = total * p.gains[index]
            return activation.real(total + p.biases[index])

        keep = gate(FORGET, cell, Sigmoid())
        admit = 1 - keep if self.coupled else gate(INPUT, cell, Sigmoid())
        cell = keep * cell + admit * gate(CELL, cell, self.activation)
        cell = np.clip(cell, -self.cell_clip, self.cell_clip)
        hidden = gate(OUTPUT, cell, Sigmoid()) * self.activation.real(cell)
        if self.projected:
            hidden = self._product(hidden, p.projection) + p.projection_bias
            hidden = np.clip(hidden, -self.projection_clip, self.projection_clip)
        return hidden, cell

    def _product(self, x: Array, weights: Array) -> Any:
        if self.rounded:
            x = round_to_int8(x, (1,), self.rounded == "asymmetric")
        return x @ weights.mT


class Scales(NamedTuple):
    """Between the units of an integer LSTM's parts. Arrays are `[4, 1, 1]`, by gate."""

    inputs: Array  # from the input's products to a gate's sums, as are the next two
    states: Array
    peepholes: Array
    gains: Array
    exponent: int  # of the cell's scale
    result: float
    projection: float


class IntegerLstm(LstmVariant):
    """With int8 inputs, weights and hidden state, and an int16 cell whose scale is a power of two.

    `gate_scales` are those of the gates' int16 sums. The cells' int8 result, before any
    projection, has `result_scale` and `result_zero_point`.
    """

    gate_scales: tuple[float, ...] = (2**-12,) * 4
    result_scale: float = 2**-7
    result_zero_point: int = 0

    def scales(self, node: Node) -> Scales:
        source, state, memory, *weights = node.inputs
        inputs, states, peepholes, gains = map(_gate_scales, weights[:4])
        units = np.array(self.gate_scales, np.float32).reshape(4, 1, 1)
        exponent = round(math.log2(memory.quantized.scale))
        projection = _scale(weights[-2]) if self.projected else 0
        return Scales(
            inputs * _scale(source) / units,
            states * _scale(state) / units,
            np.ldexp(peepholes, exponent) / units,
            gains,
            exponent,
            float(np.float32(2**-30 / self.result_scale)),
            float(projection * np.float32(self.result_scale) / _scale(state)),
        )

    def stored_bound(self, bound: float, tensor: Tensor) -> float:
        """A clip in the tensor's units. One of less than a step is none."""
        steps = min(float(np.float32(bound) / _scale(tensor)), np.iinfo(tensor.dtype).max)
        return int(steps) if steps >= 1 and bound < math.inf else math.inf

    def step(self, node: Node, p: Parameters, *arrays: Array) -> tuple[Array, Array]:
        (x, hidden, cell), (source, state, memory) = arrays, node.inputs[:3]
        scales = self.scales(node)

        sums = _product(source, x, p.input_weights) + (not self.normalized) * p.biases[:, None]
        sums = _int16(rescale(sums, scales.inputs, "double"))
        recalled = _product(state, hidden, p.state_weights)
        sums = _int16(sums + rescale(recalled, scales.states, "double"))

        def gate(index: int, cell: Array) -> Array:
            total: Array = sums[index]
            if p.peepholes[index].any():
                seen = rescale(p.peepholes[index] * cell, scales.peepholes[index], "double")
                total = _int16(total + seen)
            if self.normalized:
                return _normalize(total, p.gains[index], p.biases[index], scales.gains[index])
            return total

        cell = cell.astype(np.int64)
        keep = sigmoid16(gate(FORGET, cell))
        admit = 2**15 - 1 - keep if self.coupled else sigmoid16(gate(INPUT, cell))
        news = rounding_shift(admit * tanh16(gate(CELL, cell), 3), 30 + scales.exponent)
        cell = _int16(rounding_shift(keep * cell, 15) + news)
        cell = _clip(cell, self.stored_bound(self.cell_clip, memory))
        result = sigmoid16(gate(OUTPUT, cell)) * tanh16(cell, 15 + scales.exponent)
        result = rescale(result, scales.result, "double")
        if not self.projected:
            return shift_left(result + self.result_zero_point, 0, 8), cell
        # On the way here TFLite stores it with its zero point subtracted, and so clamps it there.
        result = shift_left(result - self.result_zero_point, 0, 8) + self.result_zero_point
        sums = rescale(result @ p.projection.T + p.projection_bias, scales.projection, "double")
        hidden = shift_left(sums + state.quantized.zero_point, 0, 8)
        return _clip(hidden, self.stored_bound(self.projection_clip, state)), cell


def _scale(tensor: Tensor) -> np.float32:
    return np.float32(tensor.quantized.scale)


def _gate_scales(stacked: Tensor) -> Array:
    return np.array(stacked.quantized.scales, np.float32).reshape(4, 1, 1)


def _int16(values: Array) -> Array:
    return shift_left(values, 0, 16)


def _product(tensor: Tensor, x: Array, weights: Array) -> Array:
    return np.asarray(tensor.quantized.centre(x).astype(np.float64) @ weights.mT, np.int64)


def _clip(stored: Array, bound: float) -> Array:
    return stored if bound == math.inf else np.asarray(np.clip(stored, -bound, bound))


def _normalize(x: Array, gains: Array, biases: Array, gain_scale: Array) -> Array:
    """A layer norm with ten more fraction bits inside, and a result in Q3."""
    count = x.shape[1]
    mean = _quotient(x.sum(1, keepdims=True) * 1024, count)
    variance = _quotient(np.square(x).sum(1, keepdims=True) * (2**20 // count) - mean**2, 2**20)
    least = max(int(10000 * gain_scale.item()), 1)
    normal = multiply_fixed(1024 * x - mean, *inverse_sqrt(np.where(variance < 1, least, variance)))
    multiplier, exponent = fixed_points(gain_scale)
    scaled = rounding_shift(normal * gains + biases, 10)
    return _int16(multiply_fixed(scaled, multiplier, exponent + 12))


def _quotient(a: Array, b: int) -> Array:
    """Rounded toward zero."""
    return np.asarray(np.sign(a) * (np.abs(a) // b))
