"""Writes small `.tflite` files from seeded random draws, and checks them against LiteRT."""

import math
import os
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from shoal.backends.cpu_ref import CpuRef
from shoal.graph.importers import load
from shoal.graph.shapes.binding import bind

from support.litert import assert_matches, random_array, reference

QUANTIZED = ("int8", "uint8", "int16")
REAL = ("float32", *QUANTIZED)
# Raise it to look harder than the suite has time for.
EFFORT = int(os.environ.get("SHOAL_TEST_EFFORT", "1"))


def nets(dtype="float32", count=6):
    """Empty models with consecutive seeds. Every other one declares its sizes dynamic."""
    return (Net(dtype, seed, dynamic=seed % 2 == 1) for seed in range(count * EFFORT))


@dataclass(frozen=True)
class Units:
    scales: tuple
    zero_points: tuple
    axis: int = 0

    @property
    def scale(self):
        return self.scales[0]


def units(scale, zero_point=0):
    return Units((float(np.float32(scale)),), (int(zero_point),))


@dataclass(frozen=True)
class Ref:
    """A tensor of the subgraph that is being written."""

    index: int
    shape: tuple
    dtype: np.dtype
    units: Units | None


class Net:
    """One subgraph. `dtype` is that of its activations: 8 and 16 bits are quantised."""

    def __init__(self, dtype="float32", seed=0, dynamic=False, model=None):
        self.dtype, self.seed, self.dynamic = np.dtype(dtype), seed, dynamic
        self.is_quantized = self.dtype.name in QUANTIZED
        self.random = np.random.default_rng(seed)
        self.arrays = []
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = model or schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def subgraph(self):
        return Net(self.dtype, self.seed + 1000, model=self.model)

    def between(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def flag(self):
        return bool(self.between(0, 1))

    def choice(self, *options):
        return options[self.between(0, len(options) - 1)]

    def shape(self, least_rank=1, most_rank=4, least=1, most=5):
        return [self.between(least, most) for _ in range(self.between(least_rank, most_rank))]

    def axis(self, rank):
        """Negative half of the time."""
        return self.between(-rank, rank - 1)

    def units(self, reach=4.0):
        """A quantisation for real numbers of about this size, or None if the net has none."""
        if not self.is_quantized:
            return None
        limits = np.iinfo(self.dtype)
        scale = 2 * reach * self.random.uniform(0.5, 1.5) / 2**limits.bits
        return units(scale, 0 if limits.bits == 16 else limits.min + self.between(40, 215))

    def values(self, shape):
        if self.is_quantized or self.dtype == bool:
            return random_array(self.random, shape, self.dtype)
        reach = 4 if self.dtype.kind == "f" else 20
        return np.asarray(self.random.uniform(-reach, reach, shape)).astype(self.dtype)

    def tensor(self, shape, dtype, units=None, data=None, **fields):
        dtype, index = np.dtype(dtype), len(self.graph.tensors)
        fields.setdefault("type", getattr(schema.TensorType, dtype.name.upper()))
        tensor = schema.TensorT(list(shape), name=fields.pop("name", f"t{index}"), **fields)
        if units:
            tensor.quantization = schema.QuantizationParametersT(
                scale=list(units.scales),
                zeroPoint=list(units.zero_points),
                quantizedDimension=units.axis,
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return Ref(index, tuple(shape), dtype, units)

    def input(self, shape, units=None, free=None):
        """Random activations. A dynamic net leaves the `free` axes open: by default, the first."""
        return self.given(self.values(shape), units or self.units(), free)

    def given(self, array, units=None, free=()):
        """An input that gets this array."""
        ref = self.tensor(array.shape, array.dtype, units)
        if self.dynamic:
            marks = [
                -1 if a in ((0,) if free is None else free) else n for a, n in enumerate(ref.shape)
            ]
            self.graph.tensors[ref.index].shapeSignature = marks
        self.graph.inputs.append(ref.index)
        self.arrays.append(array)
        return ref

    def constant(self, values, dtype=None, units=None):
        array = np.asarray(values, dtype)
        return self.tensor(array.shape, array.dtype, units, array)

    def ints(self, values):
        return self.constant(values, np.int32)

    def operand(self, values, dtype=np.int32):
        """A constant or, in a dynamic net, an input: its value is then known only at run time."""
        array = np.asarray(values, dtype)
        return self.given(array) if self.dynamic else self.constant(array)

    def output(self, dtype=None, units=None, shape=()):
        """Its shape is left to the runtime. With a type, it has only the units that are given."""
        if dtype is None:
            dtype, units = self.dtype, units or self.units()
        return self.tensor(shape, dtype, units)

    def like(self, other):
        return self.output(other.dtype, other.units)

    def op(self, kind, *inputs, to=None, options=None, custom=b"", intermediates=()):
        """Adds an operator, and returns `to`: by default, a tensor like the first input."""
        to = self.like(inputs[0]) if to is None else to
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        name = kind if code == schema.BuiltinOperator.CUSTOM else None
        operator = schema.OperatorT(
            len(self.model.operatorCodes),
            [ref.index if ref else -1 for ref in inputs],
            [ref.index for ref in _listed(to)],
            customOptions=list(custom) or None,
            intermediates=[ref.index for ref in intermediates],
        )
        if options:
            table = type(options).__name__.removesuffix("T")
            suffix = "" if hasattr(schema.BuiltinOptions, table) else "2"
            number = getattr(getattr(schema, f"BuiltinOptions{suffix}"), table)
            setattr(operator, f"builtinOptions{suffix}Type", number)
            setattr(operator, f"builtinOptions{suffix}", options)
        version = 2 if kind == "BROADCAST_TO" else 1  # the oldest that LiteRT runs
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), name, version, code))
        self.graph.operators.append(operator)
        return to

    def returns(self, outputs):
        """Ends the subgraph, and gives its index."""
        self.graph.outputs = [ref.index for ref in _listed(outputs)]
        return self.index

    def file(self, outputs):
        self.returns(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def run(self, outputs):
        """Shoal's results on CpuRef, which are the same when the input shapes are bound first."""
        graph, backend = load(self.file(outputs), stateful=False).graph, CpuRef()
        assert [answer for node in graph.nodes if not (answer := backend.supports(node))] == []
        results = backend.compile(graph)(*self.arrays)
        for tensor, result in zip(graph.outputs, results, strict=True):
            assert all(n in (None, m) for n, m in zip(tensor.shape, result.shape, strict=True))
        if self.dynamic:
            assert_matches(backend.compile(bind(graph, self.arrays))(*self.arrays), results)
        return results

    def check(self, outputs, oracle=reference, tolerance=1e-5):
        """Integers equal LiteRT's; floats are within `tolerance` of its largest value."""
        try:
            assert_matches(self.run(outputs), oracle(self.file(outputs), *self.arrays), tolerance)
        except Exception as error:
            error.add_note(f"seed {self.seed}")
            raise


def weights_for(net, shape, axis, hybrid=False, per_channel=True):
    """Weights that keep the sums near the size of the inputs."""
    reach = 2 / math.sqrt(math.prod(shape) / shape[axis])
    if not net.is_quantized and not hybrid:
        return net.constant(net.values(shape) * np.float32(reach / 4))
    if net.dtype == np.uint8:
        return net.constant(net.values(shape), None, net.units(reach))
    count = shape[axis] if per_channel else 1
    scales = (net.random.uniform(0.5, 1.5, count) * reach / 127).astype(np.float32).tolist()
    values = np.maximum(random_array(net.random, shape, np.int8), -127)
    return net.constant(values, None, Units(tuple(scales), (0,) * count, axis))


def packed(values, bits):
    """Integers of a few bits, the first in a byte's lowest."""
    fields = (values & (2**bits - 1)).reshape(-1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(1).astype(np.uint8)


def blockwise_weights(net, shape, bits, block):
    """With a float16 scale for each block of a row, in a tensor of their own."""
    values = net.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
    kind = getattr(schema.TensorType, f"INT{bits}")
    weights = net.tensor(shape, "int8", None, packed(values, bits), type=kind)
    scales = net.constant(net.random.uniform(0.01, 0.1, (shape[0], shape[1] // block)), "float16")
    net.graph.tensors[weights.index].quantization = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales.index, -1, block),
    )
    return weights


def bias_for(net, x, weights, channels, wide=None):
    """`wide` is its type if the net is int16: by default, either of the two."""
    real = net.random.uniform(-1, 1, channels)
    if not net.is_quantized:
        return net.constant(real, np.float32)
    scales = tuple(x.units.scale * scale for scale in weights.units.scales)
    dtype = (wide or net.choice(np.int64, np.int32)) if net.dtype == np.int16 else np.int32
    return net.constant(real / scales, dtype, Units(scales, (0,) * len(scales)))


def _listed(refs):
    return [refs] if isinstance(refs, Ref) else refs
