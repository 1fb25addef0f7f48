"""Whatever a file says is heeded or refused."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers

import shoal
from shoal.graph.importers.tflite.opcodes import BUILTINS
from shoal.graph.importers.tflite.operation import CONVERTERS
from shoal.graph.importers.tflite.schema import SCHEMA

from support.litert import assert_matches, reference
from support.tflite_models import Net, units


def assert_refused(data, cause):
    with pytest.raises((shoal.ModelError, shoal.PlacementError), match=cause):
        shoal.compile(data, ["CpuRef"])


def numbers(enum):
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def test_enums_and_unions_are_those_of_litert():
    assert numbers(schema.BuiltinOperator) == BUILTINS
    for name, values in SCHEMA.enums.items():
        assert values == numbers(getattr(schema, name))
    for name, members in SCHEMA.unions.items():
        assert members.items() <= numbers(getattr(schema, name)).items()


class Recorder:
    """Stands for a builder, and keeps what the schema's code tells it of a field."""

    def __getattr__(self, method):
        return lambda slot, _, default: vars(self).update(seen=(method, slot, default))


@pytest.mark.parametrize("table", SCHEMA.tables)
def test_fields_are_those_of_litert(table):
    types = {"bool": "Bool", "byte": "Int8", "int": "Int32", "uint": "Uint32", "ulong": "Uint64"}
    types |= {"float": "Float32", **dict.fromkeys(SCHEMA.enums, "Int8")}
    for name, (slot, kind, default) in SCHEMA.tables[table].items():
        if name not in ("_tag", "_new_height", "_new_width"):  # deprecated, so with no accessor
            getattr(schema, f"{table}Add{name.title().replace('_', '')}")(field := Recorder(), 0)
            assert field.seen == (
                f"Prepend{types.get(kind, 'UOffsetTRelative')}Slot",
                slot,
                default,
            )


def test_versions_are_those_of_litert():
    def litert_has(kind, version):
        net = Net()
        y = net.op(kind, net.input([1]))
        net.model.operatorCodes[0].version = version
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            Interpreter(model_content=net.file(y), experimental_op_resolver_type=resolver)
        except (ValueError, RuntimeError) as error:
            return "Didn't find op" not in str(error)
        return True

    for kind in CONVERTERS.keys() & BUILTINS.values():
        assert not litert_has(kind, CONVERTERS[kind].version + 1), kind
        assert litert_has(kind, CONVERTERS[kind].version), kind


def sparse_layer():
    """A model that has every kind of table."""
    net, kind = Net("int8"), schema.SparseIndexVector.Int32Vector
    segments, columns = schema.Int32VectorT([0, 1, 2]), schema.Int32VectorT([0, 1])
    levels = [schema.DimensionMetadataT(0, 2)]
    levels.append(schema.DimensionMetadataT(1, 0, kind, segments, kind, columns))
    sparsity = schema.SparsityParametersT([0, 1], [], levels)
    stored = net.tensor([2, 2], "int8", units(0.1), np.int8([3, 4]), sparsity=sparsity)
    x, options = net.input([1, 2]), schema.FullyConnectedOptionsT()
    y = net.op("FULLY_CONNECTED", x, net.op("DENSIFY", stored), None, options=options)
    y = net.op("PAD", y, net.ints([[0, 0], [0, 1]]), options=schema.PadOptionsT())
    net.model.signatureDefs = [schema.SignatureDefT([schema.TensorMapT("x", x.index)], [], "main")]
    return net, y


@pytest.mark.parametrize(
    "table",
    [
        *("Model", "SubGraph", "Buffer", "SignatureDef", "TensorMap", "OperatorCode", "Operator"),
        *("Tensor", "QuantizationParameters", "SparsityParameters", "DimensionMetadata"),
        *("Int32Vector", "FullyConnectedOptions", "PadOptions"),
    ],
)
def test_a_field_of_a_later_schema_is_refused(table, monkeypatch):
    def start(builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, 1, 0)

    net, y = sparse_layer()
    net.run(y)
    monkeypatch.setattr(schema, f"{table}Start", start)
    assert_refused(net.file(y), "field 20 of .* is unknown")


def options_of(net):
    return net.graph.operators[1].builtinOptions


@pytest.mark.parametrize(
    "part, field, value, cause",
    [
        (options_of, "quantSpec", [1, 2], "quant_spec"),
        (options_of, "weightsFormat", 7, "value 7 of FullyConnectedOptions.weights_format"),
        (options_of, "fusedActivationFunction", 5, "SIGN_BIT"),
        (options_of, "quantizedBiasType", 99, "value 99"),
        (lambda net: net.model.operatorCodes[1], "version", 18, "version is 18"),
        (lambda net: net.graph.operators[1], "customOptions", [1], "custom options"),
        (lambda net: net.graph.operators[1], "customOptionsFormat", 1, "value 1"),
        (lambda net: net.graph.tensors[0], "externalBuffer", 1, "external file"),
        (lambda net: net.graph.tensors[0], "type", 99, "value 99 of Tensor.type"),
        (lambda net: net.graph.tensors[0], "type", schema.TensorType.FLOAT8_E5M2, "FLOAT8"),
        (lambda net: net.graph.tensors[0], "isVariable", True, "initial values"),
        (lambda net: net.graph.tensors[0].sparsity.dimMetadata[1], "format", 2, "value 2"),
        (lambda net: net.graph.tensors[0].quantization, "detailsType", 3, "MultiAxis"),
        (lambda net: net.graph.tensors[0].quantization, "detailsType", 9, "Details 9"),
        (lambda net: net.graph.tensors[3], "type", schema.TensorType.INT4, "only constants"),
    ],
)
def test_a_value_that_is_not_heeded_is_refused(part, field, value, cause):
    net, y = sparse_layer()
    setattr(part(net), field, value)
    assert_refused(net.file(y), cause)


def test_descriptions_are_harmless():
    net, y = sparse_layer()
    expected = net.run(y)
    net.model.description, net.model.metadataBuffer, net.graph.name = "converted", [0], "main"
    net.graph.debugMetadataIndex = net.graph.operators[1].debugMetadataIndex = 3
    net.graph.operators[1].mutatingVariableInputs = [False] * 3
    options_of(net).quantSpec, options_of(net).asymmetricQuantizeInputs = [], True
    for tensor in net.graph.tensors:
        tensor.hasRank, tensor.quantization = (
            True,
            tensor.quantization or (schema.QuantizationParametersT()),
        )
        tensor.quantization.min, tensor.quantization.max = [-1.0], [1.0]
    assert_matches(net.run(y), expected)


@pytest.mark.parametrize("unused", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_opcode(unused):
    net = Net()
    y = net.op("MUL", net.input([3]), net.input([3]))
    setattr(net.model.operatorCodes[0], unused, 0)
    net.check(y)


def test_options_of_another_operator_are_refused():
    net = Net()
    y = net.op("ADD", net.input([3]), net.input([3]), options=schema.MulOptionsT(1))
    assert_refused(net.file(y), "MulOptions, not AddOptions")


def test_a_custom_operator_is_not_the_builtin_of_its_name():
    net = Net()
    y = net.op("Mine", net.input([3]))
    net.model.operatorCodes[0].customCode = "NEG"
    assert_refused(net.file(y), "custom operator")


def test_custom_options_are_known_or_refused():
    def file(version=1, **extra):
        net = Net()
        options = {"window_size": 8, "stride": 4, "magnitude_squared": True, **extra}
        y = net.op("AudioSpectrogram", net.input([16, 1]), custom=flexbuffers.Dumps(options))
        net.model.operatorCodes[0].version = version
        return net.file(y), net.arrays[0]

    data, x = file(_output_quantized=True, T=1)
    assert_matches(list(shoal.compile(data, ["CpuRef"]).run(x).values()), reference(data, x))
    assert_refused(file(window="hamming")[0], "option window is unknown")
    assert_refused(file(version=2)[0], "version is 2")


@pytest.mark.parametrize("fields", [(3, 1, 1), (1, 1, 1, 1)])
def test_an_unknown_part_of_a_c_struct_is_refused(fields):
    net = Net()
    inputs = net.input([1, 2, 2, 1]), net.input([1, 1, 1, 1]), net.input([1])
    custom = struct.pack(f"<{len(fields)}i", *fields)
    assert_refused(
        net.file(net.op("Convolution2DTransposeBias", *inputs, custom=custom)), "unknown"
    )


def test_a_narrow_range_is_refused():
    net, options = Net(), schema.FakeQuantOptionsT(-1.0, 1.0, 8, True)
    assert_refused(net.file(net.op("FAKE_QUANT", net.input([3]), options=options)), "narrow")


def test_a_refused_assignment_is_not_dropped():
    net, options = Net(), schema.VarHandleOptionsT("", "total")
    handle = net.tensor([], "uint8", type=schema.TensorType.RESOURCE)
    net.op("VAR_HANDLE", to=handle, options=options)
    for value in net.constant([0], "f4"), net.input([1]):
        net.op("ASSIGN_VARIABLE", handle, value, to=[])
    net.model.operatorCodes[-1].version = 2
    assert_refused(net.file(net.op("READ_VARIABLE", handle, to=net.output())), "version is 2")


def test_an_output_that_cannot_be_read_is_not_zeros():
    net = Net()
    outputs = [net.op("NEG", net.input([3])), net.tensor([3], "float32", externalBuffer=1)]
    assert_refused(net.file(outputs), "external file")


def test_an_unknown_operator_may_change_a_variable():
    net, options = Net(), schema.VarHandleOptionsT("", "total")
    handle = net.tensor([], "uint8", type=schema.TensorType.RESOURCE)
    net.op("VAR_HANDLE", to=handle, options=options)
    net.op("ASSIGN_VARIABLE", handle, net.constant([0], "f4"), to=[])
    net.op("AddToVariable", handle, net.input([1]), to=[])
    assert_refused(net.file(net.op("READ_VARIABLE", handle, to=net.output())), "may have changed")


def test_an_assignment_in_a_composite_in_a_branch_is_not_dropped():
    net = Net()
    branch, composite = net.subgraph(), net.subgraph()
    handle = composite.tensor([], "uint8", type=schema.TensorType.RESOURCE)
    composite.op("VAR_HANDLE", to=handle, options=schema.VarHandleOptionsT("", "total"))
    composite.op("ASSIGN_VARIABLE", handle, value := composite.input([1]), to=[])
    call = schema.StableHLOCompositeOptionsT("assign", composite.returns(value))
    branch.returns(branch.op("STABLEHLO_COMPOSITE", branch.input([1]), options=call))
    inputs = net.given(np.array([True])), net.input([1])
    y = net.op("IF", *inputs, to=net.output(), options=schema.IfOptionsT(*[branch.index] * 2))
    assert_refused(net.file(y), "variables inside a branch")
