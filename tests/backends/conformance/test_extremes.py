"""Every backend at the ends of float32's range and on long sums, against float64."""

import numpy as np
import pytest

from shoal import BackendError, ops
from shoal.backends import CpuRef
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.cpu_features import host_targets
from shoal.graph.builder import Builder
from shoal.graph.quantization import Quantization

from support.opencl import gpu_acc, unoptimised

FLOAT = np.finfo(np.float32)
SIZES = np.r_[0, 1e-45, 1e-40, np.geomspace(FLOAT.tiny, FLOAT.max, 400), 0:110:0.125, 88.72, np.inf]
FUNCTIONS = [
    *(ops.Clip(0.0), ops.Clip(0.0, 6.0), ops.Clip(float(FLOAT.min), float(FLOAT.max))),
    *(ops.LeakyRelu(), ops.Elu(), ops.Sigmoid(), ops.Tanh(), ops.Silu(), ops.Softplus()),
    *(ops.Abs(), ops.Neg(), ops.Sign(), ops.Square(), ops.Exp(), ops.Erf(), ops.Log()),
    *(ops.Floor(), ops.Ceil(), ops.Round(), ops.Sqrt(), ops.Rsqrt(), ops.Reciprocal()),
]
# Near their zeros these cancel, which leaves an absolute error.
CANCELLING = [ops.HardSigmoid(), ops.HardSwish(), ops.Gelu(), ops.Gelu(True), ops.Sin(), ops.Cos()]
OF_PAIRS = [
    *(ops.Add(), ops.Sub(), ops.Mul(), ops.Div(), ops.Pow(), ops.Maximum(), ops.Minimum()),
    *(ops.PRelu(), ops.SquaredDifference(), ops.Less(), ops.GreaterEqual(), ops.NotEqual()),
]


@pytest.fixture(params=["CpuRef", "CpuAcc", "GpuAcc"])
def backend(request):
    if request.param == "GpuAcc":
        with unoptimised(gpu := gpu_acc()):
            yield gpu
    else:
        yield CpuRef() if request.param == "CpuRef" else CpuAcc(1)


def run(backend, draw, *arrays):
    b = Builder()
    outputs = draw(b, *(b.input(f"x{at}", x.shape, x.dtype) for at, x in enumerate(arrays)))
    graph = b.finish({f"y{at}": y for at, y in enumerate(outputs)})
    assert all(map(backend.supports, graph.nodes))
    return backend.compile(graph)(*arrays)


def assert_as_in_float64(backend, operators, *arrays, atol=1e-36):
    results = run(backend, lambda b, *inputs: [b.apply(op, *inputs) for op in operators], *arrays)
    for op, result in zip(operators, results, strict=True):
        with np.errstate(all="ignore"):
            exact = op.real(*(x.astype(np.float64) for x in arrays)).astype(result.dtype)
        allowed = 2e-6 if op in CANCELLING else atol
        np.testing.assert_allclose(result, exact, 2e-5, allowed, err_msg=str(op))


def test_functions_of_one_element(backend):
    assert_as_in_float64(backend, FUNCTIONS + CANCELLING, np.float32([*SIZES, *-SIZES, np.nan]))


@pytest.mark.parametrize("target", [target.name for target in host_targets()[:-1]])
def test_functions_on_older_instruction_sets(target):
    test_functions_of_one_element(CpuAcc(1, target))


def test_functions_of_two_elements(backend):
    sizes = np.float32([0, 1e-30, 0.5, 1, 2, 3, 1e30, FLOAT.max, np.inf, np.nan])
    assert_as_in_float64(backend, OF_PAIRS, *np.meshgrid(*[np.r_[sizes, -sizes]] * 2))


def test_a_subnormal_epsilon_is_kept(backend):
    def draw(b, x):
        return [b.apply(ops.Log(), b.apply(ops.Add(), x, b.constant(1e-40, np.float32)))]

    (y,) = run(backend, draw, np.float32([0, 1]))
    np.testing.assert_allclose(y, np.log([1e-40, 1]), 1e-6)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, FLOAT.min])
def test_pools_and_reductions_keep_odd_values(backend, odd):
    x = np.random.default_rng(0).uniform(1, 2, (1, 9, 9, 5)).astype(np.float32)
    x[0, 0, 0, 0] = x[0, 4, 5, 1] = x[0, 8, 8, 4] = odd
    operators = [
        *(ops.MaxPool(size, padding="same") for size in ((3, 3), (7, 7))),
        *(ops.MaxPool((9, 9)), ops.AveragePool((2, 2)), ops.Softmax(3), ops.LogSoftmax(1)),
        *(ops.ReduceMax((3,)), ops.ReduceMin((1, 2)), ops.Mean((1, 2))),
    ]
    assert_as_in_float64(backend, operators, x)


@pytest.mark.parametrize("odd", [np.nan, np.inf, FLOAT.min, 1e12])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_an_odd_pixel_reaches_only_the_windows_that_hold_it(odd, padding):
    """Winograd's method would spread it over a square of outputs."""
    random, op = np.random.default_rng(0), ops.Conv(padding=padding)
    weights, bias = np.float32(random.uniform(0, 0.01, (32, 3, 3, 20))), np.zeros(32, np.float32)
    b = Builder()
    y = b.apply(op, b.input("x", (1, 26, 26, 20), np.float32), *map(b.constant, (weights, bias)))
    program = CpuAcc(2).compile(b.finish({"y": y}))
    assert program._linked.schedule.may_overflow
    images = np.float32(random.uniform(1, 2, (7, 1, 26, 26, 20)))
    for image, at in zip(images, [0, 9, 10, 11, 12, 25], strict=False):  # the last stays plain
        image[0, at, 25 - at, at % 20] = odd
    for image, (batched,) in zip(images, program.batch([[x] for x in images]), strict=True):
        np.testing.assert_allclose(batched, op.real(np.float64(image), weights, bias), 1e-4)
        np.testing.assert_array_equal(batched, program(image)[0])


def test_an_infinite_weight_gives_infinities(backend):
    weights, bias = np.ones((32, 3, 3, 16), np.float32), np.zeros(32, np.float32)
    weights[5, 1, 1, 3] = -np.inf

    def draw(b, x):
        return [b.apply(ops.Conv(), x, b.constant(weights), b.constant(bias))]

    (y,) = run(backend, draw, np.ones((1, 26, 26, 16), np.float32))
    np.testing.assert_allclose(y[0], np.tile(weights.sum((1, 2, 3)), (24, 24, 1)), 1e-5)


def test_pixels_that_a_transposed_convolution_skips_hold_its_bias(backend):
    def draw(b, x):
        weights, bias = b.constant(np.ones((3, 1, 1, 2), np.float32)), b.constant([7] * 3, x.dtype)
        return [b.apply(ops.ConvTranspose((2, 2)), x, weights, bias)]

    (y,) = run(backend, draw, np.full((1, 2, 2, 2), np.inf, np.float32))
    assert y[0, ..., 0].tolist() == [[np.inf, 7, np.inf], [7, 7, 7], [np.inf, 7, np.inf]]


def test_sums_over_a_large_image_do_not_drift(backend):
    """Equal values round the same way at every step, as in a photo of the sky."""
    x = np.full((1, 720, 1280, 3), [0.1, 201.3, 0.7], np.float32)
    x[0, :8] *= 2

    def draw(b, x):
        one, zero = b.constant([1] * 3, np.float32), b.constant([0] * 3, np.float32)
        rows = b.apply(ops.Reshape(), x, b.constant([-1, 3]))
        return [
            *(b.apply(op, x) for op in (ops.Mean((1, 2)), ops.Sum((1, 2, 3)))),
            *(b.apply(ops.AveragePool(size, size), x) for size in ((720, 1280), (240, 256))),
            b.apply(ops.LayerNorm((1, 2), 0.0), x, one, zero),
            b.apply(ops.Softmax(0, 0.01), rows),
        ]

    exact = x.astype(np.float64)
    powers = np.exp(0.01 * exact.reshape(-1, 3))
    expected = [
        exact.mean((1, 2)),
        exact.sum((1, 2, 3)),
        exact.mean((1, 2), keepdims=True),
        exact.reshape(1, 3, 240, 5, 256, 3).mean((2, 4)),
        (exact - exact.mean((1, 2))) / exact.std((1, 2)),
        powers / powers.sum(0),
    ]
    for at, (result, wanted) in enumerate(zip(run(backend, draw, x), expected, strict=True)):
        error = np.abs(result - wanted).max() / np.abs(wanted).max()
        assert error < 2e-5, at


def assert_gram_matrix_is_exact(backend, pixels):
    x = np.full((5, pixels), 0.7, np.float32) + np.arange(5, dtype=np.float32)[:, None]
    (y,) = run(backend, lambda b, x, turned: [b.apply(ops.MatMul(), x, turned)], x, x.T)
    np.testing.assert_allclose(y, np.float64(x) @ x.T, 1e-4)


@pytest.mark.parametrize("pixels", [512 * 512, 100_003])  # CpuAcc cannot slice the second
def test_a_product_over_all_pixels_does_not_drift(backend, pixels):
    assert_gram_matrix_is_exact(backend, pixels)


def test_a_product_through_local_memory_does_not_drift():
    with unoptimised(backend := gpu_acc(tiling="tiles")):
        assert_gram_matrix_is_exact(backend, 512 * 512)


@pytest.mark.parametrize("rounding", ["double", "float"])
def test_a_quantised_mean_never_wraps(backend, rounding):
    b, units = Builder(), Quantization.per_tensor(1)
    x = b.input("x", (3000, 3000), np.uint8, units)
    graph = b.finish({"y": b.apply(ops.Mean((0, 1), rounding=rounding), x, quantization=units)})
    if backend.id == "CpuRef":
        assert backend.compile(graph)(np.full(x.dims, 250, np.uint8)) == [250]
        return
    assert "32 bits" in backend.supports(graph.nodes[0]).reason
    with pytest.raises(BackendError, match="32 bits"):
        backend.compile(graph)
