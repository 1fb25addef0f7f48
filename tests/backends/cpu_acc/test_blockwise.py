"""The kernels for packed weights against CpuRef."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.backends.host.device import Device
from shoal.graph.builder import Builder
from shoal.graph.rewriter import Rewriter
from shoal.testing import cases, check_backend

from support.dynamic_graphs import assert_like_reference
from support.guarded import Guarded
from support.transformer_cases import block_cases

NAMES = [target.name for target in host_targets()]


@pytest.mark.parametrize("target", NAMES)
def test_random_forms_touch_nothing_outside_their_buffers(target):
    report = check_backend(Guarded(target, False), block_cases(10, 10 * NAMES.index(target)))
    assert report and not report.declined, report


@pytest.mark.parametrize("seed", range(6))
def test_one_compile_serves_any_batch_and_length(seed):
    (case,) = block_cases(1, seed)
    inputs = [
        replace(x, shape=(None, None, x.shape[2])) if x.rank == 3 else x for x in case.graph.inputs
    ]
    graph = Rewriter(case.graph, ()).rebuild(inputs)
    backend = Guarded(NAMES[seed % len(NAMES)], False) if seed else CpuAcc(threads=3)
    backend.compile = Mock(wraps=backend.compile)
    device = Device(backend)
    device.is_built_in = True
    program, random = device.compile(graph).program, np.random.default_rng(seed)
    for sizes in (2, 3), (1, 1), (1, 2), (1, 9), (3, 1), (2, 130):
        shapes = ((*sizes, x.shape[2]) if x.rank == 3 else x.shape for x in inputs)
        arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
        assert_like_reference(graph, arrays, program(*arrays))
    assert backend.compile.call_count == 1


@pytest.mark.parametrize("case", cases("block_dense/*row*"), ids=lambda case: case.name)
def test_infinities_and_nans_reach_the_same_results(case):
    program, reference = CpuAcc(threads=1).compile(case.graph), CpuRef().compile(case.graph)
    for value in np.inf, -np.inf, np.nan:
        ((x,),) = case.items(1)
        x.flat[40] = value
        assert_same(program(x), reference(x))


@pytest.mark.parametrize("size", [0, 1e-25, 1, 1e25])
def test_three_bytes_are_as_near_as_floats(size):
    (case,) = cases("block_dense/row/*")
    (node,), ((x,),) = case.graph.nodes, case.items(1)
    x *= np.float32(size)
    weights = node.op.weights(*(t.value for t in node.inputs[1:])).astype(np.float64)
    (y,) = CpuAcc(threads=1).compile(case.graph)(x)
    assert (np.abs(y - x @ weights.T) <= 2e-7 * (np.abs(x) @ np.abs(weights.T))).all()


@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_products_do_not_overflow(target, bits):
    b = Builder()
    stored = np.full((3, 1, 32 * bits), 255, np.uint8), np.ones((3, 1), np.float32), np.uint8(0)
    op = ops.BlockDense(bits, 256, 256, rounds_input=True)
    y = b.apply(op, b.input("x", (2, 256), np.float32), *map(b.constant, stored))
    x = np.float32([[127], [-127]]).repeat(256, 1)
    (y,) = CpuAcc(threads=1, target=target).compile(b.finish({"y": y}))(x)
    np.testing.assert_array_equal(y, x[:, :3] * 256 * (2**bits - 1))
