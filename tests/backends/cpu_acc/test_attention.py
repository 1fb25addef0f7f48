"""The attention kernel against CpuRef."""

import numpy as np
import pytest

from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.graph.builder import Builder
from shoal.testing import check_backend

from support.guarded import Guarded
from support.onnx_models import floats
from support.transformer_cases import attention_cases

NAMES = [target.name for target in host_targets() if "vnni" not in target.name]


def graph_of(op, *arrays):
    b = Builder()
    inputs = [b.input(f"x{at}", x.shape, x.dtype) for at, x in enumerate(arrays)]
    return b.finish({"y": b.apply(op, *inputs)})


@pytest.mark.parametrize("target", NAMES)
def test_random_forms_touch_nothing_outside_their_buffers(target):
    report = check_backend(Guarded(target, False), attention_cases(12, 12 * NAMES.index(target)))
    assert report and not report.declined, report


def test_random_forms_in_halves():
    if not (target := host_targets()[-1]).converts_halves or target.name == "neon":
        pytest.skip("this CPU has no halves")
    report = check_backend(Guarded(target.name, True), attention_cases(8, 100), tolerance=0.02)
    assert report and not report.declined, report


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("zero_rows", ["none", "masked", "nan"])
def test_infinities_and_nans_reach_the_same_results(queries, zero_rows):
    clean = [floats(2, n, 8, seed=at) for at, n in enumerate((queries, 150, 150))]
    clean.append(np.zeros((2, queries, 150), np.float32))
    graph = graph_of(ops.Attention(zero_rows=zero_rows), *clean)
    program, reference = CpuAcc(threads=1).compile(graph), CpuRef().compile(graph)
    places = [(at, (0, -1, 3)) for at in range(4)] + [(1, (0, 0, 3)), (2, (0, 0, 3))]
    places += [(3, (0, 1)), (3, (0, 1, slice(100))), (3, (0, 1, slice(70, None)))]
    for value in np.inf, -np.inf, np.nan, np.finfo(np.float32).min:
        for at, place in places[6 if np.isfinite(value) else 0 :]:
            arrays = [array.copy() for array in clean]
            arrays[at][place] = value
            assert_same(program(*arrays), reference(*arrays))


def test_no_keys_give_zeros():
    arrays = floats(2, 20, 8), floats(2, 0, 8), floats(2, 0, 8)
    (y,) = CpuAcc(threads=1).compile(graph_of(ops.Attention(), *arrays))(*arrays)
    assert y.shape == (2, 20, 8) and not y.any()


def test_scores_take_no_memory_and_threads_change_no_bit():
    arrays = [floats(1, 1500, 32, seed=seed) for seed in range(3)]
    graph = graph_of(ops.Attention(scale=0.2), *arrays)
    schedule = CpuAcc(threads=1).build(graph, winograd=False)
    assert schedule.arena_bytes + schedule.scratch_bytes < 1500 * 1500 * 4 / 20
    alone, shared = (CpuAcc(threads=n).compile(graph)(*arrays) for n in (1, 3))
    np.testing.assert_array_equal(alone, shared)
    assert_same(alone, CpuRef().compile(graph)(*arrays))
