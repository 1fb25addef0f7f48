"""Convolutions in any number of spatial dimensions, channels last."""

import math
from functools import reduce
from operator import iadd

import numpy as np

from shoal.graph.ir import Array, Node, Shape, Spec, Tensor
from shoal.graph.limits import TENSOR_BYTES
from shoal.graph.ops.linear import Product, layer_type
from shoal.graph.ops.rules import products, same_batch
from shoal.graph.ops.shapes import common_dim, product
from shoal.graph.ops.window import Padding, Pads, Window, bordered
from shoal.graph.work import elements

__all__ = ["Conv", "ConvTranspose"]


class Conv(Product):
    """`x [N, *spatial, C]`, `weights [O, *kernel, C / groups]` and `bias [O]`.

    A depthwise convolution has one group for each input channel.
    """

    symbols = same_batch
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: Padding = "valid"
    groups: int = 1

    def window(self, weights: Shape) -> Window:
        return Window(_kernel(weights), self.strides, self.dilations, self.padding)

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor) -> Spec:
        spatial = self.window(weights.shape).output(x.shape[1:-1])
        return _result(x, weights, bias, spatial, self.groups)

    def operations(self, node: Node) -> int:
        return products(node.output, node.inputs[1])

    def contract(self, x: Array, weights: Array) -> Array:
        taps = self.window(weights.shape).taps(x, 0)
        by_position = np.moveaxis(weights, 0, -2)
        return np.asarray(
            reduce(iadd, (_mix(tap, by_position[at], self.groups) for at, tap in taps))
        )


class ConvTranspose(Product):
    """The gradient of `Conv`: `x [N, *spatial, C]`, `weights [O, *kernel, C / groups]`, `bias [O]`.

    Input pixel `i` adds kernel position `k` to output pixel `i * stride + k * dilation - before`.
    `padding` is cut from the full result; where it is negative, pixels of bias alone are added.
    "same" makes the output `stride` times as large as the input.
    """

    symbols = same_batch
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    padding: Padding = "valid"
    groups: int = 1

    def window(self, weights: Shape) -> Window:
        return Window(_kernel(weights), self.strides, self.dilations)

    def cuts(self, window: Window) -> Pads:
        """What is cut before and after each axis of the full result."""
        if not isinstance(self.padding, str):
            return self.padding
        if self.padding == "valid":
            return ((0, 0),) * len(window.kernel)
        excess = (span - stride for span, stride in zip(window.spans, window.strides, strict=True))
        cuts = [(max(n, 0) // 2, n - max(n, 0) // 2) for n in excess]
        return tuple(cut if self.padding == "same" or cut[1] < 0 else cut[::-1] for cut in cuts)

    def infer(self, x: Tensor, weights: Tensor, bias: Tensor) -> Spec:
        window = self.window(weights.shape)
        axes = zip(x.shape[1:-1], window.strides, window.spans, self.cuts(window), strict=True)
        spatial = tuple(
            None if n is None else (n - 1) * stride + span - sum(cut)
            for n, stride, span, cut in axes
        )
        if any(size is not None and size < 0 for size in spatial):
            raise ValueError("the padding is larger than the result")
        return _result(x, weights, bias, spatial, self.groups)

    def operations(self, node: Node) -> int:
        x, weights, _ = node.inputs
        return 2 * elements(x) // (x.shape[-1] or 1) * elements(weights)

    def contract(self, x: Array, weights: Array) -> Array:
        window = self.window(weights.shape)
        # One stride longer than the full result, so that no size is negative for an empty input.
        reaches = [n * step for n, step in zip(x.shape[1:-1], window.strides, strict=True)]
        sizes = [reach + span for reach, span in zip(reaches, window.spans, strict=True)]
        TENSOR_BYTES.check(len(x) * math.prod(sizes) * len(weights) * x.itemsize)
        full = np.zeros((len(x), *sizes, len(weights)), x.dtype)
        for position in np.ndindex(*window.kernel):
            axes = zip(position, window.dilations, reaches, window.strides, strict=True)
            reached = (slice(k * d, k * d + n, step) for k, d, n, step in axes)
            full[:, *reached] += _mix(x, weights[:, *position], self.groups)
        cuts = [(a, b + s) for (a, b), s in zip(self.cuts(window), window.strides, strict=True)]
        full = bordered(full, [(0, 0), *((max(-a, 0), max(-b, 0)) for a, b in cuts), (0, 0)])
        return full[:, *(slice(max(a, 0), -b if b > 0 else None) for a, b in cuts)]


def _kernel(weights: Shape) -> tuple[int, ...]:
    if None in weights[1:-1]:
        raise ValueError("the kernel's size must be fixed")
    return tuple(size or 0 for size in weights[1:-1])


def _result(x: Tensor, weights: Tensor, bias: Tensor, spatial: Shape, groups: int) -> Spec:
    common_dim(x.shape[-1], product((weights.shape[-1], groups)))
    channels = common_dim(weights.shape[0], *bias.shape)
    if groups < 1 or (channels or 0) % groups:
        raise ValueError(f"{channels} output channels do not form {groups} groups")
    return Spec((x.shape[0], *spatial, channels), layer_type(x, bias))


def _mix(pixels: Array, weights: Array, groups: int) -> Array:
    """One kernel position: `[..., C]` by `[O, C / groups]` gives `[..., O]`."""
    outputs, depth = weights.shape
    if depth == 1 and outputs == groups:
        return np.asarray(pixels * weights[:, 0].copy())
    rows = pixels.reshape(-1, groups, depth).swapaxes(0, 1)
    mixed = rows @ weights.reshape(groups, outputs // groups, depth).swapaxes(1, 2)
    return np.asarray(mixed.swapaxes(0, 1).reshape(*pixels.shape[:-1], outputs))
