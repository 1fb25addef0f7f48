"""NVIDIA's matrix instructions, and halves. Other devices run a stand-in for the instructions."""

import numpy as np

from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.check import assert_same
from shoal.backends.gpu_acc.kernels import tiling
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.builder import Builder
from shoal.testing import cases, check_backend

from support.opencl import assert_passes, gpu_acc, is_real, one_program, with_matrix_instructions

NVIDIA = GpuTarget("tiles", "ptx", 132, 1024, 49152, mma=True)


def use(way, monkeypatch):
    real = tiling.schedules

    def schedules(gemm, *others):
        return [way.schedule(gemm)] if way in tiling.MMA_TILES[gemm.parts] else real(gemm, *others)

    monkeypatch.setattr(tiling, "schedules", schedules)


def two_layers(s):
    """With `fp16`, the second and third have halves on both sides."""
    x = s.layer(ops.Dense(), s.data((1, 7, 5, 8)), (20, 8))
    x = s.layer(ops.Conv(padding="same"), x, (18, 3, 3, 20))
    return s.layer(ops.Dense(), x, (12, 18))


def projected_attention(s):
    q, k, v = (s.layer(ops.Dense(), s.data((2, n, 8)), (24, 8)) for n in (9, 40, 40))
    return s.apply(ops.Attention(scale=0.1), q, k, v)


def test_tilings_of_floats(monkeypatch):
    backend, ways = with_matrix_instructions(), tiling.MMA_TILES[3]
    chosen = cases("dense/odd/float32")
    if is_real(backend):
        chosen += cases("conv/wide/float32", "conv/7x7/float32", "matmul/broadcast/float32")
    for way in ways if is_real(backend) else ways[-2:-1]:
        use(way, monkeypatch)
        assert_passes(backend, chosen)


def test_tilings_of_halves(monkeypatch):
    backend, ways = with_matrix_instructions(fp16=True), tiling.MMA_TILES[1]
    chosen = [Case(f"halves/{d.__name__}", "float32", d) for d in (two_layers, projected_attention)]
    for way in ways if is_real(backend) else ways[-5:-4]:
        use(way, monkeypatch)
        with one_program(backend, [case.graph for case in chosen]):
            report = check_backend(backend, chosen, tolerance=5e-3)
        assert report and not report.declined


def test_attention():
    backend = with_matrix_instructions()
    few = ["attention/one-query/*", "attention/*-rows/*"]
    assert_passes(backend, cases(*["attention/*"] if is_real(backend) else few))


def test_floats_lose_nothing_in_three_parts(monkeypatch):
    """Each result is one product, so it is known to the last place."""
    use(tiling.MMA_TILES[3][-4], monkeypatch)
    random, builder = np.random.default_rng(0), Builder()
    values = random.normal(size=(16, 16)) * 2.0 ** random.integers(-60, 60, (16, 16))
    values = values.astype(np.float32)
    values[:4, 0] = np.inf, -np.inf, np.nan, np.finfo(np.float32).max
    values[:4, 1:] = 0
    factors = np.diag([1] * 8 + [*random.normal(size=8)]).astype(np.float32)
    a, b = (builder.input(name, (16, 16), np.float32) for name in "ab")
    graph = builder.finish({"y": builder.apply(ops.MatMul(), a, b)})
    backend = with_matrix_instructions()
    with one_program(backend, [graph]), np.errstate(invalid="ignore"):
        (actual,), exact = backend.compile(graph)(values, factors), values.astype(float) @ factors
    np.testing.assert_equal(actual[:, :8], exact[:, :8])
    np.testing.assert_allclose(actual, exact, rtol=2**-20)


def test_attention_is_one_kernel_that_reads_its_heads_in_place():
    (case,) = cases("attention/causal/*")
    kernels = GpuPlan(case.graph, NVIDIA).kernels
    assert [k.schedules(1)[0].templates[-1] for k in kernels] == ["attention", "elementwise"]


def test_fp16_does_not_round_what_comes_from_an_input():
    builder = Builder()
    x = builder.apply(ops.Neg(), builder.input("x", (2, 8), np.float32))
    constants = (builder.constant(np.full(shape, 1e-9), np.float32) for shape in ((4, 8), (4,)))
    graph = builder.finish({"y": builder.apply(ops.Dense(), x, *constants)})
    backend, large = gpu_acc(fp16=True), np.full((2, 8), 1e9, np.float32)
    with one_program(backend, [graph]):
        assert_same(backend.compile(graph)(large), CpuRef().compile(graph)(large))
