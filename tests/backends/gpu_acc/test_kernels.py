"""What the conformance suite's random data and default schedules do not reach."""

import re

import numpy as np
import pytest

from shoal import InputError, ops
from shoal.backends import CpuRef
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.check import assert_same
from shoal.backends.gpu_acc.gpu import Gpu
from shoal.backends.gpu_acc.kernels import tiling
from shoal.backends.gpu_acc.kernels.kernel import Launch, program_source
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.builder import Builder
from shoal.graph.quantization import Quantization, rescale
from shoal.testing import cases

from support.opencl import aim, assert_passes, gpu_acc, is_real, one_program

IMAGE = (1, 4, 6, 8)


def assert_like_reference(graph, *arrays):
    backend = gpu_acc()
    with one_program(backend, [graph]):
        assert_same(backend.compile(graph)(*arrays), CpuRef().compile(graph)(*arrays))


def source_of(graph, target):
    launches = [Launch(kernel, kernel.schedules(1)[0]) for kernel in GpuPlan(graph, target).kernels]
    return program_source(launches, target)


@pytest.mark.parametrize(
    ("family", "some", "all_ways"),
    [("tiles", tiling.TILES[::4], tiling.TILES), ("blocks", tiling.BLOCKS[4:5], tiling.BLOCKS[:7])],
)
def test_schedules_that_small_layers_do_not_choose(monkeypatch, family, some, all_ways):
    """The wide layer is larger than most tiles in each direction, and a multiple of none."""
    backend, ways, chosen = gpu_acc(tiling=family), some, cases("conv/wide/float32")
    if is_real(backend):
        ways = all_ways
        chosen += cases("conv/grouped/uint8", "matmul/batched/int8", "dense/odd/float32")
    for way in ways:
        monkeypatch.setattr(tiling, "schedules", lambda p, *_, way=way: [way.schedule(p)])
        assert_passes(backend, chosen)


def test_large_depthwise_blocks(monkeypatch):
    monkeypatch.setattr(GpuTarget, "max_launch_work", 10**10)
    backend = aim(gpu_acc(tiling="tiles"), units=0)  # so that there is always enough work
    assert_passes(backend, cases("depthwise/strided/int8", "depthwise/5x5_odd/float32"))


def _mixed_bytes(s):
    """As ONNX has it: uint8 values, and int8 weights with a zero point for each channel."""
    units = Quantization((0.002,) * 4, (3, -5, 0, 9), 0)
    weights = s.constant(s.random.integers(-128, 128, (4, 3, 3, 8)), np.int8, units)
    bias = s.constant(np.arange(4), np.int32)
    return s.op(ops.Conv(padding="same"), s.data(IMAGE), weights, bias)


def _rescaling(op, *sizes):
    return lambda s: s.op(op, s.data(IMAGE), *(s.sizes(*entries) for entries in sizes))


def test_more_operators():
    drawings = {
        "float32": [
            lambda s: s.op(ops.GatherNd(), s.data(IMAGE), s.sizes((0, 3, 1), (0, 0, 5))),
            lambda s: s.op(ops.Gather(1), s.data((2, 9)), s.sizes((8, 0, 3), (1, 1, 7))),
            lambda s: s.op(ops.Pad(), s.data((2,)), s.sizes((3, -2)), s.constant(1, np.float32)),
            lambda s: s.op(ops.Neg(), s.op(ops.Cast(np.dtype(np.float16)), s.data(IMAGE))),
        ],
        "uint8-float": [
            _mixed_bytes,
            _rescaling(ops.Resize((1, 2), "linear"), (7, 9)),
            _rescaling(ops.Resize((1, 2)), (8, 12)),
            _rescaling(ops.MaxPool((2, 2))),
            _rescaling(ops.AveragePool((4, 6))),
        ],
    }
    chosen = [
        Case(f"more/{number}", number_format, drawing)
        for number_format, group in drawings.items()
        for number, drawing in enumerate(group)
    ]
    assert_passes(gpu_acc(), chosen)


def test_infinities_and_nans_go_where_numpy_sends_them():
    builder = Builder()
    x = builder.input("x", (1, 2, 2, 4), np.float32)
    units = Quantization.per_tensor(0.1, 3)
    results = [
        builder.apply(ops.Clip(0.0, 6.0), x),
        builder.apply(ops.MaxPool((2, 1)), x),
        builder.apply(ops.ArgMax(3), x),
        builder.apply(ops.Quantize(np.dtype(np.int8)), x, quantization=units),
    ]
    values = np.array([np.nan, 1, np.inf, -np.inf, 3e38, -3e38, 0, np.nan, *range(8)], np.float32)
    graph = builder.finish({f"y{n}": result for n, result in enumerate(results)})
    assert_like_reference(graph, values.reshape(x.shape))


def test_no_integer_division_traps():
    builder = Builder()
    a, b = builder.input("a", (7, 1), np.int64), builder.input("b", (7,), np.int64)
    kinds = (ops.FloorDiv(), ops.Mod(), ops.Mod(truncated=True), ops.Mul(clamp=(-9.0, 40.0)))
    graph = builder.finish({f"y{n}": builder.apply(op, a, b) for n, op in enumerate(kinds)})
    values = np.array([-(2**63), -7, -1, 0, 2, 7, 2**63 - 1])
    assert_like_reference(graph, values[:, None], values)


@pytest.fixture(params=[1 - 2**-22, 1 + 2**-22])
def inexact(request, monkeypatch):
    """As on a Mali: `/` and `sqrt` are some last places off, and a large `tanh` is NaN."""
    real = Gpu.compile

    def compile_it(gpu, source):
        source = re.sub(r" / (?=y|\(2 \* rough|v\d|scale)", f" * {request.param}f / ", source)
        source = source.replace("sqrt(x)", f"sqrt(x) * {request.param}f")
        source = source.replace("tanh(", "TANH(")
        return real(gpu, f"#define TANH(x) (expm1(2 * (x)) / (exp(2 * (x)) + 1))\n{source}")

    monkeypatch.setattr(Gpu, "compile", compile_it)


@pytest.mark.usefixtures("inexact")
def test_quotients_and_roots_are_rounded_as_numpy_rounds_them():
    builder, random = Builder(), np.random.default_rng(0)
    a, b = (builder.input(name, (2, 4096), np.float32) for name in "ab")
    results = [
        builder.apply(ops.Div(), a, b),
        builder.apply(ops.Reciprocal(), b),
        builder.apply(ops.Sqrt(), builder.apply(ops.Abs(), a)),
        builder.apply(ops.Mean((1,)), builder.apply(ops.Sign(), builder.apply(ops.Abs(), b))),
        builder.apply(ops.Round(), builder.apply(ops.Tanh(), a)),
    ]
    graph = builder.finish({f"y{n}": result for n, result in enumerate(results)})
    whole = np.arange(1, 4097, dtype=np.float32)
    dividends = np.stack([whole * whole, random.normal(0, 99, 4096)], dtype=np.float32)
    divisors = np.stack([whole, random.normal(0, 9, 4096)], dtype=np.float32)
    dividends[1, :3], divisors[1, 2:4] = (0, np.inf, -np.inf), (0, np.inf)
    backend = gpu_acc()
    with one_program(backend, [graph]):
        actual = backend.compile(graph)(dividends, divisors)
    np.testing.assert_equal(actual, CpuRef().compile(graph)(dividends, divisors))


@pytest.mark.parametrize("depth", [4096, 4097])
def test_the_largest_sums_of_bytes_are_exact_in_floats(depth):
    """The bias takes away all but the last digits of a sum that one float cannot hold."""
    builder, units = Builder(), Quantization.per_tensor(1)
    x, weights = np.full((1, depth), 255), np.full((4, depth), 255)
    weights[:, 0] = range(4)
    operands = (
        builder.input("x", x.shape, np.uint8, units),
        builder.constant(weights, np.uint8, units),
        builder.constant([99 - x[0] @ weights[0] - 254 * n for n in range(4)], np.int32),
    )
    graph = builder.finish({"y": builder.apply(ops.Dense(), *operands, quantization=units)})
    backend = aim(gpu_acc(tiling="blocks"), dot="none")
    with one_program(backend, [graph]):
        assert backend.compile(graph)(x.astype(np.uint8))[0].tolist() == [[99, 100, 101, 102]]


def test_quantising_divides_exactly_beside_every_tie():
    builder, scales = Builder(), (0.1, 0.0235294122248888, 3e-5)
    xs = [builder.input(f"x{n}", (3, 256), np.float32) for n in range(len(scales))]
    op = ops.Quantize(np.dtype(np.int8), rounding="float")
    graph = builder.finish(
        {
            f"y{x.name}": builder.apply(op, x, quantization=Quantization.per_tensor(scale))
            for x, scale in zip(xs, scales, strict=True)
        }
    )
    ties = [(np.arange(-128, 128, dtype=np.float32) + 0.5) * np.float32(scale) for scale in scales]
    assert_like_reference(
        graph, *(np.stack([np.nextafter(t, -np.inf), t, np.nextafter(t, np.inf)]) for t in ties)
    )


@pytest.mark.parametrize("rounding", ["single", "double", "float"])
def test_requantising_beside_ties_and_at_extreme_scales(rounding):
    """With weights of zero, the bias is the sum. Each scale puts it on or beside a tie."""
    random = np.random.default_rng(0)
    sums = random.integers(1, 2 ** random.integers(1, 31, 4000)) * random.choice([-1, 1], 4000)
    scales = (random.integers(0, 140, 4000) + 0.5) / np.abs(sums)
    scales *= 1 + random.integers(-2, 3, 4000) * 2.0**-53
    scales[:6], sums[:6] = [1e-30, 1e-17, 300, 1e9, 1e9, 0.5], [2**30, -(2**30), 1, 0, 1, -1]
    assert len(np.unique(np.clip(rescale(sums, scales, rounding), -128, 127))) > 200  # few saturate

    builder, one = Builder(), Quantization.per_tensor(1)
    units = Quantization(tuple(scales), (0,) * 4000, 0)
    operands = (
        builder.input("x", (1, 4), np.int8, one),
        builder.constant(np.zeros((4000, 4)), np.int8, units),
        builder.constant(sums, np.int32),
    )
    y = builder.apply(ops.Dense(rounding=rounding), *operands, quantization=one)
    assert_like_reference(builder.finish({"y": y}), np.ones((1, 4), np.int8))


@pytest.mark.parametrize("name", ["gather/embedding/float32", "gather_nd/points/float32"])
def test_an_index_out_of_range_fails_its_call_and_no_later_one(name):
    (case,), backend = cases(name), gpu_acc()
    (good,) = case.items(1)
    with one_program(backend, [case.graph]):
        program = backend.compile(case.graph)
    for index in (30, -31, np.iinfo(good[-1].dtype).max, np.iinfo(good[-1].dtype).min):
        indices = good[-1].copy()
        indices.flat[-1] = index
        with pytest.raises(InputError, match="out of range"):
            program.batch([good, [*good[:-1], indices]])
        assert_same(program(*good), CpuRef().compile(case.graph)(*good))


def test_names_never_reach_the_source():
    def graph(name):
        builder = Builder()
        with builder.scope(name, ()):
            y = builder.apply(ops.Neg(), builder.input(f"{name} x", (4,), np.float32))
        return builder.finish({f"{name} y": y})

    target = GpuTarget("blocks")
    assert source_of(graph("*/ #error\n"), target) == source_of(graph("plain"), target)


def test_an_epilogue_costs_no_launch_and_tensors_share_buffers():
    (block,), (attention,) = cases("chain/inverted_residual/int8"), cases("chain/attention/*")
    assert len(GpuPlan(block.graph, GpuTarget("blocks")).kernels) == 3
    shares = GpuPlan(attention.graph, GpuTarget("blocks")).buffer_groups
    assert len(shares) <= sum(map(len, shares)) / 2


def test_only_tiles_use_local_memory():
    (case,) = cases("conv/3x3/float32")
    assert "barrier(" in source_of(case.graph, GpuTarget("tiles"))
    assert "barrier(" not in source_of(case.graph, GpuTarget("blocks"))


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "reason"),
    [
        (ops.Neg(), (4,), np.float64, "no float64"),
        (ops.Neg(), (0, 4), np.float32, "empty"),
        (ops.Neg(), (2**16, 2**15), np.float32, "elements"),
        (ops.Sqrt(), (4,), np.int32, "no Sqrt of int32"),
        (ops.L2Norm(0), (4,), np.float32, "no kernel for L2Norm"),
        (ops.Sum((0,)), (4,), np.int32, "for float32"),
    ],
)
def test_a_refusal_says_why(op, shape, dtype, reason):
    builder = Builder()
    (node,) = builder.finish({"y": builder.apply(op, builder.input("x", shape, dtype))}).nodes
    assert reason in gpu_acc().supports(node).reason
