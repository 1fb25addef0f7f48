"""Examples of pooling, resizing and sampling."""

from collections.abc import Iterator

from shoal.backends.conformance.case import (
    COMMON,
    FLOAT,
    PAIR,
    Case,
    CaseBuilder,
    Dims,
    Drawing,
    each,
    on_data,
)
from shoal.graph import ops
from shoal.graph.ir import Tensor
from shoal.graph.ops import AveragePool, MaxPool, Pool, Resize

IMAGE = (1, 9, 8, 12)
ODD = (2, 6, 7, 5)
BORDER = ((1, 1), (1, 1))
WITH_ONNX = (*COMMON, "uint8-float")

POOLS: dict[str, tuple[tuple[str, ...], Pool, Dims]] = {
    "max_pool/3x3": (WITH_ONNX, MaxPool((3, 3), (2, 2), padding="same"), IMAGE),
    "max_pool/2x2_odd": (PAIR, MaxPool((2, 2), (2, 2), clamp=(0.0, 2.0)), ODD),
    "max_pool/dilated_ceil": (FLOAT, MaxPool((2, 3), (2, 2), (2, 1), ceil_mode=True), IMAGE),
    "max_pool/1d": (FLOAT, MaxPool((3,), (2,), padding="same"), (1, 11, 4)),
    "average_pool/3x3": (WITH_ONNX, AveragePool((3, 3), (2, 2), padding="same"), IMAGE),
    "average_pool/global": (COMMON, AveragePool((6, 7)), ODD),
    "lp_pool/2x3": (FLOAT, ops.LpPool((2, 3), p=3.0), IMAGE),
    "place_of_max/2x2": (FLOAT, ops.PlaceOfMax((2, 2), (2, 2)), IMAGE),
    "average_pool/count_padding": (
        FLOAT,
        AveragePool((3, 3), (2, 2), padding=BORDER, ceil_mode=True, count_padding=True),
        IMAGE,
    ),
}
RESIZES: dict[str, tuple[tuple[str, ...], Resize, Dims, Dims]] = {
    "resize/nearest": (COMMON, Resize((1, 2), coordinates="asymmetric"), IMAGE, (18, 16)),
    "resize/nearest_down": (FLOAT, Resize((1, 2), nearest="round_prefer_ceil"), ODD, (4, 3)),
    "resize/linear": (COMMON, Resize((1, 2), "linear"), IMAGE, (18, 16)),
    "resize/linear_corners": (PAIR, Resize((1, 2), "linear", "align_corners"), ODD, (11, 5)),
    "resize/linear_asymmetric": (PAIR, Resize((1, 2), "linear", "asymmetric"), ODD, (9, 15)),
    "resize/cubic_last_axes": (FLOAT, Resize((2, 3), "cubic"), ODD, (10, 9)),
}


def examples() -> Iterator[Case]:
    for name, (formats, pool, dims) in POOLS.items():
        yield from each(name, formats, _keeping_scale(pool, dims))
    for name, (formats, resize, dims, sizes) in RESIZES.items():
        yield from each(name, formats, _keeping_scale(resize, dims, sizes))
    yield from each("arg_max_pool/3x3", FLOAT, on_data(ops.ArgMaxPool(MaxPool((3, 3))), ODD))
    yield from each("grid_sample/every_mode", FLOAT, _grid_sample)
    yield from each("roi_align/boxes", FLOAT, _roi_align)
    crop = ops.CropAroundLandmarks((0, 2, 3, 5), (1, 4), 0.3, (1.5, 1.2), (16.0, 12.0))
    yield from each("crop_around_landmarks/turned", FLOAT, on_data(crop, (6, 3)))


def _keeping_scale(op: Pool | Resize, dims: Dims, *sizes: Dims) -> Drawing:
    def draw(s: CaseBuilder) -> Tensor:
        x = s.data(dims)
        return s.op(op, x, *(s.sizes(*entries) for entries in sizes), quantization=x.quantization)

    return draw


def _grid_sample(s: CaseBuilder) -> list[Tensor]:
    x, grid = s.data(ODD), s.data((2, 4, 3, 2), -1.4, 1.4)
    samplers = (
        ops.GridSample(),
        ops.GridSample("nearest", "border"),
        ops.GridSample("cubic", "reflection", align_corners=True),
    )
    return [s.op(op, x, grid) for op in samplers]


def _roi_align(s: CaseBuilder) -> Tensor:
    boxes = s.constant([(0.5, 1, 5, 4.2), (2, 0, 6.5, 5.5), (3, 3, 3.4, 4)], s.dtype)
    return s.op(ops.RoiAlign((2, 3)), s.data(ODD), boxes, s.integers((3,), 0, 2))
