import numpy as np
import pytest

from shoal import ops
from shoal.backends import CpuRef
from shoal.backends.cpu_acc import CpuAcc
from shoal.graph.builder import Builder

FLOATS = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42, 1, -1, 2.5])


def few_values(dtype):
    if dtype == np.float32:
        return FLOATS
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, 0, 1, 5, limits.max], dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8, np.int32])
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis", "count"), [((3, 70), 1, 70), ((2, 33, 3), 1, 16), ((500,), 0, 1)]
)
def test_ties_and_extremes_rank_as_on_the_reference(dtype, largest, shape, axis, count):
    x, b = np.random.default_rng(0).choice(few_values(dtype), shape), Builder()
    op = ops.TopK(axis, largest, np.dtype(np.int32 if largest else np.int64))
    values, indices = b.apply_many(op, b.input("x", shape, dtype), b.constant(np.int64(count)))
    graph, backend = b.finish({"values": values, "indices": indices}), CpuAcc()
    assert all(backend.supports(node) is True for node in graph.nodes)
    for ours, exact in zip(backend.compile(graph)(x), CpuRef().compile(graph)(x), strict=True):
        np.testing.assert_array_equal(ours, exact, strict=True)
