"""Every kernel against CpuRef, on every x86 or Arm target that this machine has."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal import InputError, ops
from shoal.backends import CpuRef, Unavailable
from shoal.backends.conformance.case import FORMATS, Case, CaseBuilder
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.codegen.compiler import assembly
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.cpu_acc.kernels.dynamic_range import integer_layers
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.graph.builder import Builder
from shoal.graph.quantization import Quantization
from shoal.graph.rewrites import simplify
from shoal.testing import cases, check_backend

from support.accelerated import cases_for
from support.byte_cases import byte_cases
from support.dynamic_range import dynamic_range_cases
from support.needs import ROOT, corpus

NAMES = [target.name for target in host_targets()]
# VNNI is spelled out where the CPU lacks it, so that its layouts are tested all the same.
GUARDED = [
    *NAMES,
    *(f"{new}-vnni" for old, new in (("avx2", "avx"), ("avx512", "avx512")) if old in NAMES),
]


def slow_if_older(names):
    return [pytest.param(n, marks=() if n == NAMES[-1] else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("target", slow_if_older(NAMES))
def test_conformance(target):
    every = cases_for("CpuAcc")
    share = every if target == NAMES[-1] else every[NAMES.index(target) % 2 :: 2]
    report = check_backend(CpuAcc(threads=1, target=target), share)
    assert report
    assert not report.declined


@pytest.mark.parametrize("target", slow_if_older(sorted(set(GUARDED))))
def test_odd_shapes_touch_nothing_outside_their_buffers(target):
    run_guarded(target, 39 * sorted(TARGETS).index(target))


def test_halves_of_odd_shapes_touch_nothing_outside_their_buffers():
    if not (target := host_targets()[-1]).converts_halves or target.name == "neon":
        pytest.skip("this CPU has no halves")
    run_guarded(target.name, 0, "fp16")


@pytest.mark.parametrize("target", slow_if_older(NAMES))
@pytest.mark.parametrize(("kind", "count"), [("control", 22), ("int16", 7)])
def test_loops_and_int16_touch_nothing_outside_their_buffers(target, kind, count):
    run_guarded(target, count * NAMES.index(target), kind, count=count)


@pytest.mark.parametrize("target", slow_if_older(sorted(set(GUARDED))))
def test_random_graphs_at_random_sizes_touch_nothing_outside_their_buffers(target):
    run_guarded(target, 16 * sorted(set(GUARDED)).index(target), "dynamic", count=16)


@pytest.mark.parametrize(("kind", "count"), [("control", 11), ("int16", 7)])
def test_loops_and_int16_at_random_sizes_touch_nothing_outside_their_buffers(kind, count):
    run_guarded(NAMES[-1], 0, kind, "dynamic", count=count)


def run_guarded(target, first, *options, count=65):
    script = [
        sys.executable,
        "-P",
        ROOT / "tests/support/guarded.py",
        target,
        str(first),
        str(count),
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = subprocess.run([*script, *options], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("passed")) == (0, count), done.stdout + done.stderr


@pytest.mark.parametrize("target", ["avx-vnni", "avx512-vnni"])
@pytest.mark.parametrize("case", ["conv/3x3/int8", "depthwise/3x3/uint8"])
def test_vnni_targets_use_its_instruction(target, case):
    (step,) = lower(cases(case)[0].graph, Steps(TARGETS[target])).steps
    assert "vpdpbusd" in assembly(step.source, TARGETS[target])


@pytest.mark.parametrize("number_format", ["float32", "uint8"])
@pytest.mark.parametrize("weights", [(70, 1, 1, 6144), (40, 3, 3, 701), (64, 2, 3, 1024)])
def test_deep_layers_are_summed_in_slices(number_format, weights):
    def drawing(s):
        return s.layer(ops.Conv((2, 1), padding="same"), s.data((1, 9, 7, weights[-1])), weights)

    assert check_backend(CpuAcc(threads=1), [Case("deep", number_format, drawing)])


def test_an_absent_target_is_refused_with_those_present():
    with pytest.raises(Unavailable, match=NAMES[0]):
        CpuAcc(target="mmx")


def agree(graph, *arrays, target=None, tolerance=1e-4):
    backend = CpuAcc(threads=1, target=target)
    assert all(map(backend.supports, graph.nodes))
    assert_same(backend.compile(graph)(*arrays), CpuRef().compile(graph)(*arrays), tolerance)


def layer_of_ones(scales, bias, low):
    """A dense layer whose sums are its one input plus the bias."""
    b, count = Builder(), len(scales)
    x = b.input("x", (256, 1), np.int8, Quantization.per_tensor(1))
    units = Quantization(tuple(np.float32(scales).tolist()), (0,) * count, 0)
    inputs = b.constant(np.ones((count, 1)), np.int8, units), b.constant(bias, np.int32, units)
    y = b.apply(ops.Dense(clamp=(low, np.inf)), x, *inputs, quantization=Quantization.per_tensor(1))
    return b.finish({"y": y})


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("low", [0.0, -np.inf])
@pytest.mark.parametrize("shifts", [(1, 14), (15, 18), (-2, 31)])
def test_sums_round_exactly_at_every_step(target, low, shifts):
    """Each channel's 256 sums lie around one at which its result changes."""
    random = np.random.default_rng(0)
    scales = 2.0 ** -random.uniform(shifts[0], shifts[1] + 0.99, 2048)
    scales[::8] = 2.0 ** np.floor(np.log2(scales[::8]) + 1) * 0.75  # these make ties
    reach = np.minimum(127, (2**22 if shifts == (15, 18) else 2**30) * scales).astype(int)
    bias = ((random.integers(-reach, reach + 1) + 0.5) / scales).clip(-(2**30), 2**30)
    x = np.arange(-128, 128, dtype=np.int8)[:, None]
    agree(layer_of_ones(scales, bias, low), x, target=target)


@pytest.mark.parametrize("target", NAMES)
def test_tables_and_results_far_outside_their_type(target):
    report = check_backend(CpuAcc(target=target), byte_cases())
    assert report
    assert not report.declined


def test_a_dead_channel_keeps_its_constant_result():
    x = np.arange(-128, 128, dtype=np.int8)[:, None]
    agree(layer_of_ones([1e-8, 0.01, 1e-12], [2 * 10**9, 5, -(10**9)], -np.inf), x)


@pytest.mark.parametrize("number_format", ["int8", "uint8", "uint8-float"])
@pytest.mark.parametrize("op", [ops.Add(), ops.Sub(clamp=(0.0, 6.0)), ops.Mul(), ops.Maximum()])
@pytest.mark.parametrize("equal_scales", [False, True])
def test_every_pair_of_bytes(number_format, op, equal_scales):
    s = CaseBuilder(FORMATS[number_format], seed=1)
    a = s.data((256, 1))
    b = s.data_like(a, (1, 256)) if equal_scales else s.data((1, 256))
    doubled = replace(a.quantization, scales=(2 * a.quantization.scale,))  # half are ties
    graph = s.finish({"y": s.op(op, a, b, quantization=doubled if equal_scales else None)})
    values = np.arange(256).astype(s.dtype)
    agree(graph, values[:, None], values[None])


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("largest", [64, 65])
def test_small_weights_never_saturate(target, largest):
    b, units = Builder(), Quantization.per_tensor(1)
    x = b.input("x", (5, 16), np.uint8, units)
    weights = b.constant(np.outer([1, -1], np.full(16, largest)), np.int8, units)
    bias = b.constant([-255 * 16 * largest + 9, 255 * 16 * largest + 7], np.int32, units)
    graph = b.finish({"y": b.apply(ops.Dense(), x, weights, bias, quantization=units)})
    (y,) = CpuAcc(target=target).compile(graph)(np.full((5, 16), 255, np.uint8))
    assert y.tolist() == [[9, 7]] * 5


@pytest.mark.parametrize("op", [ops.Div(), ops.FloorDiv(), ops.Mod(), ops.Mod(truncated=True)])
def test_integer_division_never_traps(op):
    values = np.int32([-(2**31), -7, -1, 0, 1, 2, 7])
    b = Builder()
    inputs = b.input("a", (7, 1), np.int32), b.input("b", (7,), np.int32)
    agree(b.finish({"y": b.apply(op, *inputs)}), values[:, None], values)


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_input_error(index):
    b = Builder()
    x, at = b.input("x", (5, 3), np.float32), b.input("at", (2,), np.int64)
    program = CpuAcc().compile(b.finish({"y": b.apply(ops.Gather(), x, at)}))
    with pytest.raises(InputError, match="out of range"):
        program(np.ones((5, 3), np.float32), np.array([0, index]))
    assert program(np.ones((5, 3), np.float32), np.array([4, -5]))[0].sum() == 6


@pytest.mark.parametrize("target", [target.name for target in host_targets()])
def test_dynamic_range_convolutions_multiply_bytes(target):
    backend, layers = CpuAcc(target=target), dynamic_range_cases()
    assert integer_layers(layers[0].graph, backend.target)
    report = check_backend(backend, layers)
    assert str(report).startswith(f"{len(layers)} passed"), report


@pytest.mark.parametrize("name", ["yolov8n", "yolo26n"])
def test_a_dynamic_range_file_gets_integer_convolutions(name):
    graph = shoal.load(corpus("recent", f"ultralytics_{name}_dynrange.tflite")).graph
    rounded = [
        user
        for node in graph.nodes
        if isinstance(node.op, ops.RoundToInt8)
        for user in graph.consumers[node.output.name]
        if user.op.groups == 1
    ]
    assert len(integer_layers(graph, TARGETS["neon-dot"])) >= 0.9 * len(rounded) > 50


def rounded_convs(fill):
    """Each rounds the same image: one after padding it, and two by the same node."""
    b, random = Builder(), np.random.default_rng(0)
    x, rounding = b.input("x", (2, 6, 7, 8), np.float32), ops.RoundToInt8((1, 2, 3), True)
    sides = b.constant(np.int64([[0, 0], [1, 1], [2, 0], [0, 0]]))
    padded = b.apply(rounding, b.apply(ops.Pad(), x, sides, b.constant(fill)))
    shared, bias = b.apply(rounding, x), b.constant(np.ones(8, np.float32))
    weights = np.float32(random.choice([-127, -3, 50, 127], (8, 3, 3, 8)) / 128)
    layers = {
        "padded": (ops.Conv((2, 2)), padded, b.constant(weights)),
        "full": (ops.Conv((2, 1)), shared, b.constant(weights)),
        "depthwise": (ops.Conv(groups=8), shared, b.constant(weights[..., :1])),
    }
    return b.finish({name: b.apply(*layer, bias) for name, layer in layers.items()})


@pytest.mark.parametrize("fill", [0, 9])
def test_a_rounding_serves_convolutions_in_bytes_and_in_floats(fill):
    graph = rounded_convs(np.float32(fill))
    simple, x = simplify(graph), np.random.default_rng(1).random((2, 6, 7, 8), np.float32) + 1
    assert sum(isinstance(node.op, ops.Pad) for node in simple.nodes) == bool(fill)
    assert len(integer_layers(simple, CpuAcc().target)) == 2
    assert_same(CpuAcc().compile(simple)(x), CpuRef().compile(graph)(x), 1e-4)


@pytest.mark.parametrize("target", [target.name for target in host_targets()])
@pytest.mark.parametrize("op", [ops.Sigmoid(), ops.Silu(), ops.Gelu()])
def test_activations_are_close_over_all_floats(target, op):
    sizes = np.concatenate([np.linspace(0, 20, 20_000), np.geomspace(1e-30, 3e38, 999), [np.inf]])
    x, b = np.float32([*sizes, *-sizes, np.nan]), Builder()
    graph = b.finish({"y": b.apply(op, b.input("x", x.shape, np.float32))})
    (ours,), (exact,) = (backend.compile(graph)(x) for backend in (CpuAcc(1, target), CpuRef()))
    np.testing.assert_allclose(ours, exact, rtol=1e-6, atol=2e-7)


@pytest.mark.parametrize("number_format", ["float32", "uint8"])
@pytest.mark.parametrize(("channels", "taps"), [(1, (2, 2)), (5, (3, 2)), (16, (2, 3))])
def test_side_by_side_taps_of_a_transposed_convolution_share_a_step(number_format, channels, taps):
    def draw(s):
        x = s.data((2, 5, 7, 6))
        return s.layer(ops.ConvTranspose(taps), x, (channels, *taps, 6))

    case, backend = Case("transposed", number_format, draw), CpuAcc()
    assert len(lower(case.graph, Steps(backend.target)).steps) == taps[0]
    assert str(check_backend(backend, [case])).startswith("1 passed")
