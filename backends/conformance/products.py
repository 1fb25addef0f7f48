"""Examples of convolutions and matrix products."""

from collections.abc import Callable, Iterator

import numpy as np

from shoal.backends.conformance.case import (
    COMMON,
    EVERY,
    FLOAT,
    PAIR,
    Case,
    CaseBuilder,
    Dims,
    Drawing,
    each,
    on_data,
)
from shoal.graph.ir import Tensor
from shoal.graph.ops import (
    Conv,
    ConvTranspose,
    Dense,
    Determinant,
    DynamicDense,
    DynamicQuantize,
    MatMul,
    Product,
)
from shoal.graph.quantization import Quantization

RELU6 = (0.0, 6.0)

# name: formats, operator, input, weights
LAYERS: dict[str, tuple[tuple[str, ...], Product, Dims, Dims]] = {
    "conv/3x3": (EVERY, Conv(padding="same", clamp=RELU6), (1, 9, 7, 16), (24, 3, 3, 16)),
    "conv/1x1": (COMMON, Conv(), (1, 6, 5, 32), (48, 1, 1, 32)),
    "conv/1x1_odd": (COMMON, Conv(), (2, 5, 3, 7), (13, 1, 1, 7)),
    "conv/1x1_strided": (PAIR, Conv(strides=(2, 2)), (1, 7, 8, 8), (16, 1, 1, 8)),
    "conv/1x1_padded": (PAIR, Conv(padding=((1, 0), (0, 2))), (1, 3, 4, 4), (5, 1, 1, 4)),
    "conv/wide": (PAIR, Conv(padding="same"), (1, 13, 11, 72), (136, 3, 3, 72)),
    "conv/stem": (COMMON, Conv((2, 2), padding="same"), (1, 16, 15, 3), (8, 3, 3, 3)),
    "conv/7x7": (FLOAT, Conv((2, 2), padding=((3, 3), (3, 3))), (1, 14, 14, 3), (16, 7, 7, 3)),
    "conv/one_channel": (PAIR, Conv((2, 1), padding="same"), (1, 12, 6, 1), (1, 4, 3, 1)),
    "conv/dilated": (COMMON, Conv((1, 2), (2, 3), "same_lower"), (1, 9, 10, 5), (6, 3, 2, 5)),
    "conv/kernel_over_input": (PAIR, Conv(padding="same"), (1, 2, 1, 8), (4, 5, 5, 8)),
    "conv/grouped": (COMMON, Conv(padding="same", groups=3), (1, 6, 5, 12), (15, 3, 3, 4)),
    "conv/1d": (PAIR, Conv((2,), padding=((2, 1),)), (2, 17, 6), (10, 5, 6)),
    "conv/3d": (PAIR, Conv((1, 2, 1), padding="same"), (1, 4, 5, 3, 2), (3, 2, 3, 3, 2)),
    "conv/3d_grouped": (
        FLOAT,
        Conv((2, 1, 1), (2, 1, 1), "same", 2),
        (2, 5, 3, 4, 4),
        (6, 3, 1, 2, 2),
    ),
    "depthwise/3x3": (
        EVERY,
        Conv(padding="same", groups=24, clamp=RELU6),
        (1, 9, 10, 24),
        (24, 3, 3, 1),
    ),
    "depthwise/strided": (COMMON, Conv((2, 2), (), "same", 16), (2, 10, 7, 16), (16, 3, 3, 1)),
    "depthwise/5x5_odd": (PAIR, Conv(groups=19), (1, 8, 9, 19), (19, 5, 5, 1)),
    "depthwise/dilated": (PAIR, Conv((), (2, 3), "same", 8), (1, 9, 9, 8), (8, 3, 3, 1)),
    "depthwise/multiplier": (COMMON, Conv((2, 1), (), "same", 3), (1, 7, 6, 3), (12, 3, 2, 1)),
    "depthwise/1d": (FLOAT, Conv(padding="same", groups=8), (1, 15, 8), (8, 4, 1)),
    "conv_transpose/2x2": (COMMON, ConvTranspose((2, 2)), (1, 4, 5, 8), (4, 2, 2, 8)),
    "conv_transpose/3x3": (PAIR, ConvTranspose((2, 2), (), "same"), (2, 4, 3, 5), (7, 3, 3, 5)),
    "conv_transpose/grouped_dilated": (
        PAIR,
        ConvTranspose((3, 1), (1, 2), ((1, -1), (0, 2)), groups=2),
        (1, 3, 5, 6),
        (4, 2, 3, 3),
    ),
    "conv_transpose/3d": (FLOAT, ConvTranspose((2, 1, 2)), (1, 3, 2, 3, 4), (5, 3, 2, 2, 4)),
    "dense/row": (EVERY, Dense(), (1, 64), (10, 64)),
    "dense/odd": (COMMON, Dense(clamp=(-1.0, 1.0)), (2, 3, 37), (21, 37)),
    "dense/deep": (PAIR, Dense(), (5, 1040), (68, 1040)),
}


def examples() -> Iterator[Case]:
    for name, (formats, op, x, weights) in LAYERS.items():
        yield from each(name, formats, _layer(CaseBuilder.layer, op, x, weights))
    for name in "conv/3x3", "depthwise/strided", "conv_transpose/2x2", "dense/odd":
        drawing = _layer(CaseBuilder.layer_to_floats, *LAYERS[name][1:])
        yield from each(f"{name}_to_floats", ("int8-float", "uint8-float"), drawing)
    for name in "conv/1x1_odd", "depthwise/strided", "dense/row":
        yield from each(f"{name}_masked", FLOAT, _layer(_masked_layer, *LAYERS[name][1:]))
    yield from each("dynamic_dense/rows", FLOAT, _dynamic_dense)
    yield from each("determinant/batched", FLOAT, on_data(Determinant(), (5, 3, 3)))
    yield from each("matmul/batched", EVERY, on_data(MatMul(), (2, 3, 9, 16), (2, 3, 16, 12)))
    yield from each("matmul/broadcast", PAIR, on_data(MatMul(), (2, 1, 5, 7), (3, 7, 3)))
    yield from each(
        "matmul/weights",
        COMMON,
        lambda s: s.op(MatMul(), s.data((2, 7, 20)), s.weights((20, 9), 1)),
    )
    yield from each(
        "matmul/constant_left", FLOAT, lambda s: s.op(MatMul(), s.fixed((6, 8)), s.data((2, 8, 5)))
    )


def _layer(add: Callable[..., Tensor], op: Product, x: Dims, weights: Dims) -> Drawing:
    return lambda builder: add(builder, op, builder.data(x), weights)


def _masked_layer(s: CaseBuilder, op: Product, x: Tensor, dims: Dims) -> Tensor:
    """An infinite bias rules a channel out."""
    bias = np.where(np.arange(dims[0]) % 3, s.random.uniform(-1, 1, dims[0]), -np.inf)
    return s.op(op, x, s.weights(dims), s.constant(bias, np.float32))


def _dynamic_dense(s: CaseBuilder) -> list[Tensor]:
    scales = s.random.uniform(0.01, 0.02, 21).astype(np.float32).tolist()
    units = Quantization(tuple(scales), (0,) * 21, 0)
    weights = s.constant(s.random.integers(-127, 128, (21, 37)), np.int8, units)
    stored = s.apply_many(DynamicQuantize(), s.data((2, 9, 37)))
    return [*stored, s.apply(DynamicDense(), *stored, weights, s.fixed((21,)))]
