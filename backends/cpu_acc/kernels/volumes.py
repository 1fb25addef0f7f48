"""Takes the first axis out of a 3-D convolution's window, by making channels of its taps."""

import numpy as np

from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.axes import Axis
from shoal.backends.cpu_acc.kernels.layer import Layer
from shoal.backends.cpu_acc.kernels.mapping import copy, fill
from shoal.backends.cpu_acc.lowering.steps import Steps


def stack_depths(
    schedule: Steps, x: TensorView, depth: Axis, layer: Layer
) -> tuple[TensorView, Layer]:
    """`x [N, D, H, W, C]` becomes `[N, D', H, W, taps * C]`, where groups stay together."""
    (batch, _, *plane, channels), run = x.shape, layer.weights.shape[-1]
    outer = batch, depth.outputs, *plane
    stacked = schedule.temporary((*outer, channels // run, depth.taps, run), x.dtype)
    grouped, every = x.reshape((*x.shape[:-1], -1, 1, run)), slice(None)
    for tap in range(depth.taps):
        inside = [at for at in range(depth.outputs) if 0 <= depth.input(at, tap) < depth.inputs]
        first, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
        part = stacked[*[every] * 5, slice(tap, tap + 1)]
        met = grouped[every, slice(depth.input(first, tap), None, depth.stride)]
        copy(schedule, met[every, slice(end - first)], part[every, slice(first, end)])
        for border in slice(first), slice(end, None):
            fill(schedule, layer.zero_point, part[every, border])
    weights = np.moveaxis(layer.weights, 1, -2)
    weights = weights.reshape(*weights.shape[:3], -1)
    return stacked.reshape((*outer, -1)), Layer(weights, layer.bias, layer.zero_point)
