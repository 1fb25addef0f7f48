"""A cast to a narrow type rounds, wraps or overflows, in the middle of a graph too."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import shoal

from support.onnx_models import parse
from support.opencl import gpu_acc

REALS = np.float32([1e-9, 2049, 70000, 0.1, -65520, 6e-8, 1 + 2**-11, -300.7])
WHOLE = np.int32([2049, 70000, -129, 255, 256, -32769, 7, 8])


def assert_gives(expected, body, x, backend="CpuRef", **constants):
    model = parse(body, {"x": x}, **constants).SerializeToString()
    with shoal.compile(model, [gpu_acc() if backend == "GpuAcc" else backend], 1) as network:
        np.testing.assert_array_equal(network.run(x)["y"], expected, strict=True)


def through(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(dtype).astype(np.float32)


@pytest.mark.parametrize(
    ("x", "dtype", "backend"),
    [
        *((REALS, np.float16, backend) for backend in ("CpuRef", "CpuAcc", "GpuAcc")),
        *((WHOLE, dtype, "CpuAcc") for dtype in (np.float16, np.int8, np.uint8, np.int16, bool)),
        (REALS, np.int32, "CpuAcc"),
        (REALS, ml_dtypes.bfloat16, "CpuRef"),
        (REALS, ml_dtypes.float8_e5m2, "CpuRef"),
        (WHOLE, ml_dtypes.int4, "CpuRef"),
    ],
)
def test_there_and_back(x, dtype, backend):
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    body = f"a = Neg (x) b = Cast <to = {code}, saturate = 0> (a) c = Cast <to = 1> (b) y = Abs (c)"
    assert_gives(abs(through(-x, dtype)), body, x, backend)


@pytest.mark.parametrize(
    ("like", "dtype"),
    [
        ("like = Identity (half)", np.float16),
        ("h = Cast <to = 10> (x) n = Neg (h) like = Add (n, half)", np.float16),
        ("h = Cast <to = 10> (x) like = Cast <to = 1> (h)", np.float32),
        ("h = Cast <to = 10> (x) like = Pow (x, h)", np.float32),
    ],
)
def test_cast_like_follows_the_type_in_the_file(like, dtype):
    body = f"{like} c = CastLike (x, like) y = Cast <to = 1> (c)"
    assert_gives(through(REALS, dtype), body, REALS, half=np.float16(1))
