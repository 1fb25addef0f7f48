"""One direction of an LSTM, in whichever form its tensors call for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.graph import ops
from shoal.graph.errors import ModelError, UnsupportedUse
from shoal.graph.importers.tflite.converters.layers import dequantized
from shoal.graph.importers.tflite.flatbuffer import Table
from shoal.graph.importers.tflite.operation import Operation, expect_floats
from shoal.graph.ir import Tensor
from shoal.graph.quantization import Quantization

Slots = Sequence[Tensor | None]

# The file has its gates as input, forget, cell, output; the graph as input, output, forget, cell.
_GATE_ORDER = (0, 3, 1, 2)
WEIGHT_SLOTS = 17


class LstmLayer:
    """`weights` are the file's 17 slots, from the input's weights to the projection's bias."""

    def __init__(self, op: Operation, options: Table, weights: Slots, gains: Slots = ()) -> None:
        self._op, self._options, self._builder = op, options, op.builder
        self._inputs, self._states = weights[0:4], weights[4:8]
        self._peepholes = (*weights[8:10], None, weights[10])
        self._biases, self._gains = weights[11:15], gains or [None] * 4
        self._projection, self._projection_bias = weights[15:WEIGHT_SLOTS]
        required = [*self._inputs[1:], *self._states[1:], *self._biases[1:]]
        if len(present := [tensor for tensor in required if tensor]) < len(required):
            raise ModelError("a gate lacks its weights")
        self._is_quantized = present[0].quantization is not None
        (self._cells, self._depth), (_, self._outputs) = present[0].dims, present[3].dims

    def run(
        self, x: Tensor, hidden: Tensor, cell: Tensor, activation: ops.Unary, reverse: bool = False
    ) -> Tensor:
        """From `x [T, B, I]` to `[T, B, O]`. The two variable tensors take the last states."""
        b = self._builder
        states = b.reshape(hidden, -1, self._outputs), b.reshape(cell, -1, self._cells)
        form: dict[str, Any] = {
            "coupled": self._inputs[0] is None,
            "normalized": any(self._gains),
            "projected": self._projection is not None,
        }
        is_plain = not self._is_quantized and not any(form.values())
        form |= {"reverse": reverse, "cell_clip": _bound(self._options.cell_clip)}
        form |= {"projection_clip": _bound(self._options.proj_clip)}
        if x.quantization:
            history, *last = self._integer(x, states, form)
        elif is_plain:
            history, *last = self._plain(x, states, activation, reverse)
        else:
            history, *last = self._extended(x, states, activation, form)
        for variable, value in zip((hidden, cell), last, strict=True):
            self._op.context.update(variable, value)
        return history

    def _plain(
        self, x: Tensor, states: Sequence[Tensor], activation: ops.Unary, reverse: bool
    ) -> list[Tensor]:
        expect_floats(x)
        b = self._builder
        inputs, recalls, peepholes, _, biases, _, _ = self._parameters(real=True)
        sums = b.apply(ops.Dense(), x, b.reshape(inputs, -1, self._depth), b.reshape(biases, -1))
        activations, clip = (ops.Sigmoid(), activation, activation), self._options.cell_clip
        lstm = ops.Lstm(activations, reverse, cell_clip=_bound(clip))
        recalls, peepholes = b.reshape(recalls, -1, self._outputs), b.cut(peepholes, 0, 0, 3)
        return b.apply_many(lstm, sums, recalls, peepholes, b.size(x, 0), *states)

    def _extended(
        self, x: Tensor, states: Sequence[Tensor], activation: ops.Unary, form: dict[str, Any]
    ) -> list[Tensor]:
        expect_floats(x)
        if self._is_quantized:
            asymmetric = self._options.asymmetric_quantize_inputs
            form = form | {"rounded": "asymmetric" if asymmetric else "symmetric"}
        lstm = ops.ExtendedLstm(activation=activation, **form)
        return self._builder.apply_many(lstm, x, *states, *self._parameters(real=True))

    def _integer(self, x: Tensor, states: Sequence[Tensor], form: dict[str, Any]) -> list[Tensor]:
        hidden, cell = states
        inner = [tensor.parameters for tensor in self._op.stored.intermediates]
        if x.dtype != np.int8 or cell.dtype != np.int16 or len(inner) != 5 or not inner[4]:
            raise UnsupportedUse("in integers it needs int8 inputs and 16-bit gates")
        if form["normalized"]:
            scales = [units.scale if units else 1.0 for units in inner]
            form = form | {"gate_scales": tuple(scales[gate] for gate in _GATE_ORDER)}
        lstm = ops.IntegerLstm(
            result_scale=inner[4].scale, result_zero_point=inner[4].zero_point, **form
        )
        units = [self._op.output.quantization, hidden.quantization, cell.quantization]
        parameters = self._parameters(real=False)
        return self._builder.apply_many(lstm, x, *states, *parameters, quantizations=units)

    def _parameters(self, real: bool) -> list[Tensor]:
        """An `LstmVariant`'s, as floats or as they are stored. What is absent becomes zeros."""
        cells, outputs = self._cells, self._outputs

        def given(tensor: Tensor | None, dtype: type, *shape: int) -> Tensor:
            if tensor is None:
                return self._builder.full(0, np.float32 if real else dtype, *shape)
            return dequantized(self._op, tensor) if real else tensor

        def gates(slots: Slots, dtype: type, *shape: int) -> Tensor:
            parts = [given(slots[gate], dtype, *shape) for gate in _GATE_ORDER]
            scales = tuple(t.quantization.scale if t.quantization else 0.0 for t in parts)
            units = None if real else Quantization(scales, (0,) * 4, 0)
            slices = [self._builder.reshape(part, 1, *shape) for part in parts]
            return self._builder.apply(ops.Concat(0), *slices, quantization=units)

        return [
            gates(self._inputs, np.int8, cells, self._depth),
            gates(self._states, np.int8, cells, outputs),
            gates(self._peepholes, np.int16, cells),
            gates(self._gains, np.int16, cells),
            gates(self._biases, np.int32, cells),
            given(self._projection, np.int8, outputs, cells),
            given(self._projection_bias, np.int32, outputs),
        ]


def _bound(clip: float) -> float:
    return clip if clip > 0 else math.inf
