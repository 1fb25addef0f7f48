"""Operators on each element, against LiteRT's reference kernels."""

import math

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from pytest import mark

from support.tflite_models import QUANTIZED, REAL, Net, Units, nets, units

FLOAT, SIGNED = ("float32",), ("float32", "int8", "int16")
FUNCTIONS = {
    "ABS": (*SIGNED, "int32"),
    "CEIL": FLOAT,
    "COS": FLOAT,
    "ELU": ("float32", "int8"),
    "EXP": SIGNED,
    "FLOOR": FLOAT,
    "HARD_SWISH": ("float32", "int8", "uint8"),
    "LOGICAL_NOT": ("bool",),
    "NEG": ("float32", "int32", "int64"),
    "RELU": REAL,
    "RELU6": REAL,
    "RELU_0_TO_1": ("float32", "int8", "uint8"),
    "RELU_N1_TO_1": ("float32", "int8", "uint8"),
    "ROUND": FLOAT,
    "SIGN": ("float32", "int32"),
    "SIN": FLOAT,
    "SQUARE": FLOAT,
}
ARITHMETIC = {
    "ADD": (*REAL, "int32", "int64"),
    "SUB": (*REAL, "int32", "int64"),
    "MUL": (*REAL, "int32", "int64"),
    "DIV": (*REAL, "int32"),
}
PAIRS = {
    "FLOOR_DIV": ("float32", "int32", "int8"),
    "FLOOR_MOD": ("float32", "int32", "int64", "int8"),
    "LOGICAL_AND": ("bool",),
    "LOGICAL_OR": ("bool",),
    "MAXIMUM": (*REAL, "int32", "int64"),
    "MINIMUM": (*REAL, "int32", "int64"),
    "SQUARED_DIFFERENCE": ("float32", "int32", "int8"),
}


def uses(table):
    return mark.parametrize("kind, dtype", [(k, d) for k, dtypes in table.items() for d in dtypes])


def operands(net, nonzero=False):
    """Two inputs that broadcast."""
    shape = net.shape(0, 5, most=4)
    shapes = [[net.choice(n, n, 1) for n in shape[net.choice(0, 0, 1) :]] for _ in "ab"]
    values, divisor = net.values(shapes[1]), net.units()
    if nonzero:
        zeros = (values == 0) | (values == (divisor.zero_points[0] if divisor else 0))
        values = np.where(zeros, 7, values).astype(net.dtype)
    dividends, source = net.values(shapes[0]), net.units()
    if nonzero and source:  # where the quotient is tiny, LiteRT shifts by over 31 bits
        is_small = (
            np.abs(dividends.astype(int) - source.zero_points[0]) < np.iinfo(net.dtype).max / 8
        )
        dividends = np.where(is_small, np.iinfo(net.dtype).max, dividends).astype(net.dtype)
    return net.given(dividends, source), net.given(values, divisor)


@uses(FUNCTIONS)
def test_functions(kind, dtype):
    for net in nets(dtype, 3):
        net.check(net.op(kind, net.input([net.between(1, 4), 500]), to=net.output()))


@uses({"LOG": SIGNED, "SQRT": SIGNED, "RSQRT": SIGNED})
def test_functions_of_positive_numbers(kind, dtype):
    for net in nets(dtype, 4):
        source, values = net.units(), net.values([1000])
        positive = np.maximum(values, source.zero_points[0]) if source else np.abs(values)
        net.check(net.op(kind, net.given(positive, source), to=net.output()))


@uses({"LOGISTIC": REAL, "TANH": REAL})
def test_sigmoids(kind, dtype):
    for net in nets(dtype):
        source = target = None
        if net.is_quantized:
            limits = np.iinfo(dtype)
            if kind == "TANH" or dtype == "int16":
                target = units(2 / 2**limits.bits, 128 * (dtype == "uint8"))
            else:
                target = units(1 / 256, limits.min)
            source = net.units(net.choice(2, 8, 20))
            if dtype == "int16":
                source = net.choice(source, units(2**-12), units(2**-11))
        net.check(net.op(kind, net.input([2, 1000], source), to=net.output(units=target)))


@mark.parametrize("dtype", REAL)
def test_leaky_relu(dtype):
    for net in nets(dtype, 4):
        options = schema.LeakyReluOptionsT(net.random.uniform(0, 1.5))
        net.check(net.op("LEAKY_RELU", net.input([1000]), to=net.output(), options=options))


@mark.parametrize("dtype", REAL)
def test_gelu(dtype):
    for net in nets(dtype, 4):
        options = schema.GeluOptionsT(net.flag())
        net.check(net.op("GELU", net.input([1000]), to=net.output(), options=options))


def test_flex_erf():
    net = Net()
    (result,) = net.run(net.op("FlexErf", net.input([20])))
    np.testing.assert_allclose(result, list(map(math.erf, net.arrays[0])), rtol=1e-6)


@uses(ARITHMETIC)
def test_arithmetic(kind, dtype):
    for net in nets(dtype):
        options = getattr(schema, f"{kind.title()}OptionsT")(net.choice(0, 0, 1, 2, 3))
        net.check(net.op(kind, *operands(net, kind == "DIV"), to=net.output(), options=options))


@mark.parametrize("kind", ["ADD", "SUB", "MUL"])
def test_scales_to_the_last_bit(kind):
    """A scale that is rounded to float32 changes about one int16 result in 3,000."""
    for net in nets("int16", 2):
        net.check(net.op(kind, net.input([30_000]), net.input([30_000]), to=net.output()))


@mark.parametrize("kind", ["ADD", "SUB"])
def test_int16_sums_with_scales_that_are_powers_of_two(kind):
    for net in nets("int16"):
        coarse, fine = units(2**-10), units(2.0 ** -net.between(10, 13))
        a, b = (net.input([500], each) for each in net.choice((coarse, fine), (fine, coarse)))
        options = getattr(schema, f"{kind.title()}OptionsT")(net.choice(0, 1), net.flag())
        net.check(net.op(kind, a, b, to=net.output(units=coarse), options=options))


@uses(PAIRS)
def test_pairs(kind, dtype):
    for net in nets(dtype, 4):
        net.check(net.op(kind, *operands(net, "FLOOR" in kind), to=net.output()))


@mark.parametrize("kind", ["ATAN2", "STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM"])
def test_pairs_of_one_shape(kind):
    net = Net()
    net.check(net.op(kind, net.input([3, 4]), net.input([3, 4])))


@mark.parametrize("dtype", ["float32", "int32"])
def test_pow(dtype):
    for net in nets(dtype, 3):
        base, exponent = np.abs(net.values([4, 5])), np.abs(net.values([5])) % 5
        net.check(net.op("POW", net.given(base), net.given(exponent)))


@mark.parametrize("dtype", REAL)
def test_prelu(dtype):
    for net in nets(dtype, 4):
        weights = Net("int8", net.seed) if dtype == "int16" else net
        shape = net.choice([6], [1, 1, 6], [4, 5, 6])
        slopes = net.constant(weights.values(shape), None, weights.units(1))
        net.check(net.op("PRELU", net.input([2, 4, 5, 6]), slopes, to=net.output()))


@mark.parametrize("dtype", ["float32", "int32"])
def test_add_n(dtype):
    for net in nets(dtype, 3):
        shape = net.shape()
        net.check(net.op("ADD_N", *(net.input(shape) for _ in range(net.between(2, 5)))))


@mark.parametrize("kind", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
@mark.parametrize("dtype", ["float32", "int32", "int8", "uint8"])
def test_comparisons(kind, dtype):
    for net in nets(dtype, 2):
        a, b = (net.input(shape, net.units(net.choice(0.2, 4))) for shape in ([100, 1], [100]))
        net.check(net.op(kind, a, b, to=net.output(bool)))


@mark.parametrize("dtype", ["float32", "int8", "int64", "bool"])
def test_select(dtype):
    for net in nets(dtype, 4):
        shape, shared = net.shape(least=2), net.units()
        a, b = net.input(shape, shared), net.input(shape, shared)
        rows = net.given(net.random.random(net.choice(shape, shape[:1], [])) < 0.5)
        columns = net.given(net.random.random(shape[-1:]) < 0.5)
        scalar = net.input([], shared)
        first = net.op("SELECT", rows, a, b, to=net.like(a))
        net.check([first, net.op("SELECT_V2", columns, a, scalar, to=net.like(a))])


@mark.parametrize("source", ["float32", "float16", "int32", "int64", "uint8", "bool", "complex64"])
def test_cast(source):
    net = Net()
    x = net.given(net.random.uniform(0, 100, 50).astype(source))
    targets = "float32", "int32", "int64", "uint8", "int16", "bool"
    net.check([net.op("CAST", x, to=net.output(target)) for target in targets])


def test_bits():
    net = Net("int32")
    a, b = net.input([50]), net.given(np.arange(-10, 40, dtype=np.int32))
    floats = net.op(
        "BITCAST", net.given(np.arange(2**30, 2**30 + 9, dtype=np.int32)), to=net.output("f4")
    )
    net.check([net.op("BITWISE_XOR", a, b), net.op("RIGHT_SHIFT", a, b), floats], tolerance=0)


@mark.parametrize("source", REAL)
@mark.parametrize("target", QUANTIZED)
def test_quantize(source, target):
    if (source, target) == ("int16", "uint8"):
        target = "int32"  # LiteRT has this one instead
    for net in nets(source, 3):
        wanted = Net(target, net.seed + 50).units() or units(1e-4)
        net.check(net.op("QUANTIZE", net.input([1000]), to=net.output(target, wanted)))


@mark.parametrize("dtype", [*QUANTIZED, "float16"])
def test_dequantize(dtype):
    for net in nets(dtype, 2):
        net.check(net.op("DEQUANTIZE", net.input([500]), to=net.output("float32")), tolerance=0)


def test_quantisation_per_channel():
    net = Net()
    channels = Units((0.02, 0.05, 0.03), (0, 3, -7), 1)
    stored = net.op("QUANTIZE", net.input([4, 3, 5]), to=net.output("int8", channels, [4, 3, 5]))
    net.check([stored, net.op("DEQUANTIZE", stored, to=net.output("float32"))])


def test_fake_quant():
    for net in nets():
        low, high = net.random.uniform(-3, 0.5), net.random.uniform(1, 3)
        options = schema.FakeQuantOptionsT(low, high, net.choice(4, 8, 16))
        net.check(net.op("FAKE_QUANT", net.input([200]), options=options))


@mark.parametrize("dtype", ["float32", "int32"])
def test_bucketize(dtype):
    net = Net(dtype)
    options = schema.BucketizeOptionsT([-3.0, 0.0, 1.5, 2.0])
    net.check(net.op("BUCKETIZE", net.input([6, 9]), to=net.output("int32"), options=options))
