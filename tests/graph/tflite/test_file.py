"""What a file holds besides its operators: names, signatures, buffers and metadata."""

import io
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import shoal
from shoal.graph.importers import load

from support.needs import corpus
from support.tflite_models import Net, units


def signature(key, net, argument, result):
    pairs = ([schema.TensorMapT(name, ref.index)] for name, ref in (argument, result))
    return schema.SignatureDefT(*pairs, key, net.index)


@pytest.fixture
def two_signatures():
    net = Net()
    other = net.subgraph()
    x, y = net.input([3]), other.input([2])
    negated, squared = net.op("NEG", x), other.op("SQUARE", y)
    other.returns(squared)
    net.model.signatureDefs = [
        signature("square", other, ("side", y), ("area", squared)),
        signature("negate", net, ("x", x), ("minus_x", negated)),
    ]
    return net.file(negated)


def test_the_first_subgraph_is_the_default_signature(two_signatures):
    model = shoal.load(two_signatures)
    assert model.signature == "negate"
    assert list(model.signatures) == ["square", "negate"]
    assert model.signatures["negate"].inputs == {"x": model.inputs[0].name}
    assert model.signatures["negate"].outputs == {"minus_x": model.outputs[0].name}


def test_another_signature_runs_as_in_litert(two_signatures):
    model, side = shoal.load(two_signatures, signature="square"), np.float32([2, 3])
    expected = Interpreter(model_content=two_signatures).get_signature_runner("square")(side=side)
    outputs = shoal.compile(model, backends=["CpuRef"]).run(side)
    np.testing.assert_array_equal(
        outputs[model.signatures["square"].outputs["area"]], expected["area"]
    )


def test_an_unknown_signature_is_refused_with_the_choices(two_signatures):
    with pytest.raises(shoal.ModelError, match=r"no signature 'cube', only \['square', 'negate'\]"):
        shoal.load(two_signatures, signature="cube")


def test_inputs_and_outputs_describe_themselves():
    net = Net("int8", dynamic=True)
    x = net.input([1, 4, 3], units(0.5, -3), free=(0, 1))
    model = load(net.file(net.op("RELU", x, to=net.output(units=units(0.25, 7)))))
    described = [
        (t.name, t.shape, t.dtype, t.quantization.scale, t.quantization.zero_point)
        for t in model.inputs + model.outputs
    ]
    assert described == [
        ("t0", (None, None, 3), "int8", 0.5, -3),
        ("t1", (None, None, 3), "int8", 0.25, 7),
    ]


@pytest.mark.parametrize("name", ["", "same"])
def test_names_may_be_missing_or_repeated(name):
    net = Net()
    x, bias = net.input([3]), net.constant([1, 2, 3], "f4")
    total = net.op("ADD", net.op("NEG", x), bias)
    for tensor in net.graph.tensors:
        tensor.name = name
    net.check([total, x, bias, total])


def test_data_past_the_flatbuffer():
    net, values = Net(), np.float32([1, 2, 3, 4])
    y = net.op("ADD", net.input([4]), net.constant(values))
    net.model.buffers[-1] = schema.BufferT(offset=1024, size=values.nbytes)
    data = net.file(y).ljust(1024, b"\0") + values.tobytes()
    (result,) = shoal.compile(load(data), backends=["CpuRef"]).run(net.arrays[0]).values()
    np.testing.assert_array_equal(result, net.arrays[0] + values)
    with pytest.raises(shoal.ModelError, match="truncated"):
        load(data[:-1])


def test_one_message_lists_every_unsupported_operator():
    net = Net()
    x = net.op("FlexFirst", net.input([2, 3]), to=net.output(shape=[2, 3]))
    x = net.op("TRANSPOSE", net.op("RELU", x), net.given(np.int32([1, 0])))
    text = net.op("Second", x, to=net.tensor([1], "uint8", type=schema.TensorType.STRING))
    model = load(net.file(net.op("RESHAPE", text, net.ints([1]))))
    with pytest.raises(shoal.PlacementError) as refusal:
        shoal.compile(model, backends=["CpuRef"])
    for cause in "FlexFirst", "Second", "permutation must be constant", "type STRING":
        assert cause in str(refusal.value)


def test_a_classifiers_metadata():
    model = load(corpus("models", "coral_mobilenet_v1_0.25_128_quant.tflite"))
    metadata, output = model.metadata, model.outputs[0].name
    assert (metadata.mean, metadata.std) == ((127.5,), (127.5,))
    assert metadata.output_names == {output: "probability"}
    labels = metadata.labels[output]
    assert (len(labels), labels[0], labels[1]) == (1001, "background", "tench, Tinca tinca")


def test_a_detectors_labels_belong_to_its_classes():
    metadata = load(corpus("models", "tfs_ssd_mobilenet_v1_coco_uint8.tflite")).metadata
    ((output, labels),) = metadata.labels.items()
    assert (metadata.output_names[output], labels[0]) == ("classes", "person")


@pytest.fixture
def without_its_files():
    data = corpus("models", "coral_mobilenet_v1_0.25_128_quant.tflite").read_bytes()
    return data[: zipfile.ZipFile(io.BytesIO(data)).infolist()[0].header_offset]


def test_a_model_whose_label_file_was_stripped_loads_without_labels(without_its_files):
    metadata = load(without_its_files).metadata
    assert (metadata.mean, metadata.labels) == ((127.5,), {})


def test_labels_saved_on_windows(without_its_files):
    packed = io.BytesIO(without_its_files)
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr("imagenet_labels.txt", "\ufeffcafé\r\ntea\r\n")
    assert list(load(packed.getvalue()).metadata.labels.values()) == [("café", "tea")]
    with pytest.raises(shoal.ModelError, match=r"label file .* is damaged"):
        load(packed.getvalue().replace(b"tea\r\n", b"sea\r\n"))
