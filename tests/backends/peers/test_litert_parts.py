"""What the LiteRT peer and the delegate must keep when they cut a file into parts."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

import shoal
from shoal.backends import ModelFile
from shoal.backends.peers.litert import LiteRt

from support.awkward_models import tflite_two_signatures
from support.litert import assert_matches, optimized, xnnpack
from support.tflite_models import Net, blockwise_weights


def run_split(data, arrays):
    with shoal.compile(data, ["CpuRef", "LiteRt"]) as network:
        return list(network.run(arrays).values()), {backend for _, backend in network.placement}


def blockwise_layer(net):
    """With stray custom options, which LiteRT ignores and Shoal refuses."""
    x = net.op("NEG", net.input([2, 64]), to=net.output(shape=[2, 64]))
    weights, options = blockwise_weights(net, [8, 64], 4, 32), schema.FullyConnectedOptionsT()
    y = net.output(shape=[2, 8])
    return net.op("FULLY_CONNECTED", x, weights, None, to=y, options=options, custom=b"?")


def test_a_part_keeps_the_scales_of_blockwise_weights():
    data = (net := Net()).file(blockwise_layer(net))
    results, backends = run_split(data, net.arrays)
    assert backends == {"CpuRef", "LiteRt"}
    assert_matches(results, xnnpack(data, *net.arrays))


def test_a_part_keeps_custom_options_that_lie_past_the_flatbuffer():
    net = Net()
    custom = flexbuffers.Dumps({"window_size": 8, "stride": 4, "magnitude_squared": True, "new": 1})
    x = net.op("NEG", net.input([16, 1]), to=net.output(shape=[16, 1]))
    y = net.op("AudioSpectrogram", x, to=net.output(shape=[1, 3, 5]))
    operator = net.graph.operators[1]
    operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 2048, len(custom)
    data = net.file(y).ljust(2048, b"\0") + custom
    results, backends = run_split(data, net.arrays)
    assert backends == {"CpuRef", "LiteRt"}
    assert_matches(results, xnnpack(data, *net.arrays))


@pytest.mark.parametrize("refused", [0, 1])
def test_operators_that_share_a_variable_are_not_split(refused):
    net, options = Net(), schema.RNNOptionsT(schema.ActivationFunctionType.TANH)
    weights = [net.constant(net.values(shape) / 4) for shape in ([3, 3], [3, 3], [3])]
    y, state = net.input([1, 3]), net.tensor([1, 3], "float32", isVariable=True)
    for _ in range(2):
        y = net.op("RNN", y, *weights, state, to=net.output(shape=[1, 3]), options=options)
    net.graph.operators[refused].customOptions = [1]
    results, backends = run_split(net.file(y), net.arrays)
    assert backends == {"LiteRt"}
    assert_matches(results, xnnpack(net.file(y), *net.arrays))


def compile_artifact(model, artifact, folder):
    (path := folder / "artifact.tflite").write_bytes(artifact)
    described = "model", "tflite", "", model.data, model.inputs, model.outputs
    return LiteRt().compile_model(ModelFile(*described, path, model.signature))


def test_an_artifact_may_order_its_tensors_otherwise(tmp_path):
    net = Net()
    a, b = net.input([3]), net.input([3])
    outputs = [net.op("SUB", a, b), net.op("NEG", a)]
    data = net.file(outputs)
    net.graph.inputs.reverse()
    program = compile_artifact(shoal.load(data), net.file(outputs[::-1]), tmp_path)
    assert_matches(program(*net.arrays), xnnpack(data, *net.arrays))


def test_an_artifact_that_lacks_the_signature_is_refused(tmp_path):
    model, net = shoal.load(tflite_two_signatures(), signature="square"), Net()
    with pytest.raises(shoal.BackendError, match="no signature 'square'"):
        compile_artifact(model, net.file(net.op("NEG", net.input([2]))), tmp_path)


@pytest.mark.parametrize("custom, claimed", [(None, [0, 1]), ([1], [0])])
def test_the_delegate_takes_blockwise_weights_and_leaves_what_it_does_not_know(custom, claimed):
    y = blockwise_layer(net := Net())
    net.graph.operators[1].customOptions = custom
    delegate = shoal.Delegate({"backends": "CpuRef"})
    interpreter = Interpreter(model_content=net.file(y), experimental_delegates=[delegate])
    interpreter.allocate_tensors()
    interpreter.set_tensor(net.graph.inputs[0], net.arrays[0])
    interpreter.invoke()
    assert delegate.delegated_operators == claimed
    oracle = xnnpack if custom else optimized
    assert_matches([interpreter.get_tensor(y.index)], oracle(net.file(y), *net.arrays))
