"""Examples of recurrent layers."""

from collections.abc import Iterator

import numpy as np

from shoal.backends.conformance.case import FLOAT, Case, CaseBuilder, Drawing, each
from shoal.graph import ops
from shoal.graph.ir import Tensor
from shoal.graph.ops.recurrent import Recurrent
from shoal.graph.quantization import Quantization

STEPS, BATCH, INPUTS, CELLS, OUTPUTS = 5, 2, 7, 6, 4

LAYERS: dict[str, Recurrent] = {
    "rnn/reverse": ops.Rnn(reverse=True),
    "hybrid_rnn/asymmetric": ops.HybridRnn(asymmetric=True),
    "gru/reset_before": ops.Gru(),
    "gru/reset_after": ops.Gru(reset_after=True),
    "lstm/peepholes": ops.Lstm(clip=2.0),
    "dynamic_lstm/peepholes": ops.DynamicLstm(),
}
# Those of `lstm_variants.Parameters`.
PARAMETERS = (
    *((4, CELLS, INPUTS), (4, CELLS, OUTPUTS), (4, CELLS), (4, CELLS), (4, CELLS)),
    *((OUTPUTS, CELLS), (OUTPUTS,)),
)


def examples() -> Iterator[Case]:
    for name, op in LAYERS.items():
        yield from each(name, FLOAT, _layer(op))
    yield from each("extended_lstm/normalized", FLOAT, _extended_lstm)
    yield from each("integer_lstm/projected", ("int8",), _integer_lstm)


def _layer(op: Recurrent) -> Drawing:
    def draw(s: CaseBuilder) -> list[Tensor]:
        is_lstm, width = isinstance(op, ops.Lstm), op.gates * CELLS
        x, weights = s.data((STEPS, BATCH, width)), s.weights((width, CELLS))
        extra = s.fixed((3, CELLS) if is_lstm else (CELLS,), -1, 1)
        states = (s.data((BATCH, CELLS), -1, 1) for _ in range(1 + is_lstm))
        return s.apply_many(op, x, weights, extra, s.sizes(STEPS, STEPS - 2), *states)

    return draw


def _extended_lstm(s: CaseBuilder) -> list[Tensor]:
    inputs = map(s.data, ((STEPS, BATCH, INPUTS), (BATCH, OUTPUTS), (BATCH, CELLS)))
    parameters = (s.fixed(dims, -1, 1) for dims in PARAMETERS)
    return s.apply_many(ops.ExtendedLstm(normalized=True, projected=True), *inputs, *parameters)


def _integer_lstm(s: CaseBuilder) -> list[Tensor]:
    by_gate, whole = Quantization((2**-8,) * 4, (0,) * 4, 0), Quantization.per_tensor(2**-7)
    types = np.int8, np.int8, np.int16, np.int16, np.int32, np.int8, np.int32
    parameters = (
        s.constant(s.random.integers(-127, 128, dims), dtype, units)
        for dims, dtype, units in zip(PARAMETERS, types, [by_gate] * 5 + [whole] * 2, strict=True)
    )
    x, hidden = s.data((STEPS, BATCH, INPUTS)), s.data((BATCH, OUTPUTS), -2, 2)
    cell = s.constant(np.zeros((BATCH, CELLS)), np.int16, Quantization.per_tensor(2**-11))
    results = [tensor.quantization for tensor in (hidden, hidden, cell)]
    op = ops.IntegerLstm(projected=True)
    return s.apply_many(op, x, hidden, cell, *parameters, quantizations=results)
