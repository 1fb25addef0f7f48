"""Seeded layers of odd shapes. A GPU, which compiles quickly, gets many more than a CPU."""

import numpy as np
import pytest

from shoal import ops
from shoal.backends.conformance.case import FORMATS, Case

from support.opencl import assert_passes, gpu_acc, is_real


def numbers(s, count, low, high):
    return tuple(s.random.integers(low, high + 1, count).tolist())


def pick(s, *choices):
    return choices[s.random.integers(len(choices))]


def window(s):
    """A kernel, an input's spatial sizes that it fits, and strides, dilations and padding."""
    rank = pick(s, 1, 2, 2, 2, 3)
    kernel, dilations = numbers(s, rank, 1, 3), numbers(s, rank, 1, pick(s, 1, 2))
    pads = tuple(numbers(s, 2, 0, size - 1) for size in kernel)
    placing = (numbers(s, rank, 1, 3), dilations, pick(s, "valid", "same", "same_lower", pads))
    return kernel, numbers(s, rank, 5, 11), placing


def convolution(s):
    kernel, sizes, placing = window(s)
    groups = pick(s, 1, 1, 2, 3, 8)
    depth, columns = pick(s, (1, 1), (1, 1), (4, 4), (16, 6), numbers(s, 2, 1, 20))
    op = pick(s, ops.Conv, ops.Conv, ops.ConvTranspose)(*placing, groups)
    x = s.data((pick(s, 1, 2), *sizes, groups * depth))
    y = s.layer(op, x, (groups * columns, *kernel, depth))
    return s.op(ops.Add(), y, s.data([pick(s, 1, dim) for dim in y.dims]))


def pool(s):
    kernel, sizes, placing = window(s)
    x = s.data((pick(s, 1, 2), *sizes, pick(s, 1, 3, 4, 8)))
    op = pick(s, ops.MaxPool, ops.AveragePool)(kernel, *placing)
    return s.op(op, x, quantization=x.quantization)


def matmul(s):
    rows, depth, columns = (size * pick(s, 1, 4) for size in numbers(s, 3, 1, 19))
    a, b = ([pick(s, 1, dim) for dim in (2, 3)][pick(s, 0, 1, 2) :] for _ in range(2))
    return s.op(ops.MatMul(), s.data((*a, rows, depth)), s.data((*b, depth, columns)))


def rearrangement(s):
    x = s.data([size * pick(s, 1, 4) for size in numbers(s, 3, 2, 5)])
    x = s.op(ops.Transpose(tuple(s.random.permutation(3).tolist())), x)
    pads = s.sizes(*((pick(s, 0, 1, 4), pick(s, -1, 0, 4)) for _ in range(3)))
    x = s.op(ops.Pad(pick(s, "constant", "edge", "wrap")), x, pads, s.constant(1, s.dtype))
    x = s.op(ops.Concat(pick(s, 0, 1, 2)), x, x)
    axes = pick(s, (0,), (1,), (2,), (0, 2), (1, 2))
    return [x, s.op(pick(s, ops.Mean, ops.ReduceMin)(axes, pick(s, False, True)), x)]


def attention(s):
    """Its operands are slices of one projection, in the order in which models have them."""
    heads, length, depth = pick(s, 1, 2, 6), numbers(s, 1, 1, 150)[0], pick(s, 4, 10, 24, 64, 128)
    x = s.data((pick(s, 1, 2), length, 3, heads, depth))
    q, k, v = (
        s.apply(ops.Transpose((0, 2, 1, 3)), s.apply(ops.Gather(2), x, s.constant(n, np.int64)))
        for n in range(3)
    )
    masks = pick(s, [], [s.data((heads, 1, length))], [s.constant(np.tri(length, dtype=bool))])
    return s.apply(ops.Attention(scale=depth**-0.5), q, k, v, *masks)


@pytest.mark.parametrize("drawing", [convolution, matmul, attention])
def test_random_layers_of_floats_with_the_default_tiling(drawing):
    backend = gpu_acc()
    count = 30 if is_real(backend) else 1
    assert_passes(backend, [Case(f"floats/{n}", "float32", drawing) for n in range(count)])


@pytest.mark.parametrize("tiling", ["blocks", "tiles"])
@pytest.mark.parametrize("drawing", [convolution, pool, matmul, rearrangement])
def test_random_layers(drawing, tiling):
    backend, formats = gpu_acc(tiling=tiling), [name for name in FORMATS if name != "int16"]
    count = 42 if is_real(backend) else 1
    assert_passes(
        backend, [Case(f"{tiling}/{n}", formats[n % len(formats)], drawing) for n in range(count)]
    )
