"""The suite that CpuAcc passes, in both families of tiling."""

import pytest

from shoal.testing import cases, check_backend

from support.accelerated import cases_for
from support.opencl import assert_passes, gpu_acc, is_real, one_program

PRODUCTS = ["conv/*", "conv_transpose/*", "dense/*", "matmul/*"]
GROUPS = {
    "convolutions": PRODUCTS[:1],
    "other products": [*PRODUCTS[1:], "depthwise/*"],
    "chains": ["chain/*"],
    "windows": ["*_pool/*", "resize/*"],
    "rows": ["mean/*", "sum/*", "prod/*", "reduce_*", "arg/*", "*softmax/*", "layer_norm/*"],
    "arithmetic": ["add/*", "sub/*", "mul/*", "prelu/*", "binary/*", "logic/*"],
    "functions": ["activation/*", "function/*", "*quantize/*", "cast/*"],
}
# Each way in which `tiles.cl` is given its operands, for a device that compiles slowly.
TILED = [
    *("conv/3x3/uint8", "conv/1x1_odd/int8", "conv/wide/float32", "conv/7x7/*"),
    *("conv/grouped/uint8", "conv_transpose/grouped_dilated/float32", "dense/deep/int8"),
    *("matmul/batched/int8", "matmul/broadcast/float32", "chain/residual/float32"),
]


@pytest.mark.parametrize("group", GROUPS)
def test_cases_pass(group):
    assert_passes(gpu_acc(tiling="blocks"), cases_for("GpuAcc", *GROUPS[group]))


def test_all_other_cases_pass():
    done = {case.name for patterns in GROUPS.values() for case in cases(*patterns)}
    others = [case for case in cases_for("GpuAcc") if case.name not in done]
    assert_passes(gpu_acc(tiling="blocks"), others)


def test_products_pass_through_local_memory():
    backend = gpu_acc(tiling="tiles")
    assert_passes(backend, cases_for("GpuAcc") if is_real(backend) else cases(*TILED))


@pytest.mark.parametrize("tiling", ["blocks", "tiles"])
def test_fp16_stays_near_float32(tiling):
    chosen = cases("chain/inverted_residual/float32", "chain/attention/float32")
    backend = gpu_acc(tiling=tiling, fp16=True)
    with one_program(backend, [case.graph for case in chosen]):
        assert check_backend(backend, chosen, tolerance=5e-3)
        assert not check_backend(backend, chosen, tolerance=1e-5).passed
