"""What Shoal does not know is refused, and never ignored."""

import pytest
from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import shoal
from shoal import PlacementError
from shoal.graph.importers.onnx import screening
from shoal.graph.importers.onnx.microsoft import SIGNATURES
from shoal.graph.importers.onnx.operation import CONVERTERS, MICROSOFT

from support.onnx_models import floats, parse

X = {"x": floats(2, 2, 2, 2)}
FUNCTION = '<domain: "local", opset_import: ["": 21]> Own (a) => (b) { b = Neg (a) }'
NOISE_IN_A_LOOP = """y = Loop (two, , x) <body = b (int64 i, bool go, old) => (go, new) {
    new = RandomNormalLike (old) }>"""


def assert_refused(model, cause):
    with pytest.raises(PlacementError, match=cause):
        shoal.compile(model.SerializeToString(), ["CpuRef"])


@pytest.mark.parametrize(
    ("line", "opset", "cause"),
    [
        ("y = MaxPool <kernel_shape = [1, 1], p = 3> (x)", 21, "attribute p"),  # LpPool's
        ("y = Selu <surprise = 1.0> (x)", 21, "attribute surprise"),  # it has only a body
        ("y = ReduceSum <axes = [0]> (x)", 13, "attribute axes"),  # an input by then
        ("y = Softmax <AXIS = 0> (x)", 21, "attribute AXIS"),
        ("y = Conv (x, x, , x)", 21, "only 3 of its inputs"),  # FusedConv has a fourth
        ("y = Mish (x, x)", 21, "only 1 of its inputs"),
        ("y = ArgMax <keepdims = 2> (x)", 21, "keepdims = 2"),
        ("y = Attention <qk_matmul_output_mode = 4> (x, x, x)", 23, "qk_matmul_output_mode = 4"),
        ('y = SoftmaxCrossEntropyLoss <reduction = "max"> (x, two)', 21, "reduction = 'max'"),
        ('y = Cast <to = 1, round_mode = "odd"> (x)', 24, "'odd'"),
        ("y = Relu (x)", defs.onnx_opset_version() + 1, "is newer than"),
        ("y = HardSwish (x)", 13, "not in opset 13"),
        ("y = com.microsoft.FusedMatMul <beta = 2.0> (x, x)", 21, "attribute beta"),
        ("y = com.microsoft.Gelu (x, x)", 21, "only 1 of its inputs"),
        ("y = com.microsoft.MultiHeadAttention <num_heads = 1, new = 0> (x, x, x)", 21, "new"),
        ("y = local.Own <surprise = 1> (x)", 21, "attribute surprise"),
        (NOISE_IN_A_LOOP, 21, "same numbers"),
    ],
)
def test_unknown_uses(line, opset, cause):
    assert_refused(parse(line, X, opset=opset, functions=FUNCTION, two=2), cause)


def test_a_later_version_of_the_microsoft_domain():
    model = parse("y = com.microsoft.Gelu (x)", X)
    model.opset_import[1].version = 2
    assert_refused(model, "opset 2 is newer than 1")


def test_an_operator_that_a_later_onnx_has_changed(monkeypatch):
    monkeypatch.setattr(screening, "NEWEST_OPSET", 21)
    # Its cache holds answers for the real limit.
    monkeypatch.setattr(screening, "_known_signature", screening._known_signature.__wrapped__)
    assert_refused(parse("y = Mish (x) z = Sin (x)", X, "z", opset=22), "version 22")


def test_microsoft_signatures_are_onnx_runtimes():
    schemas = {(s.domain, s.name): s for s in get_all_operator_schema()}
    for key in (key for key in CONVERTERS if key[0] == MICROSOFT):
        ours, theirs = SIGNATURES[key], schemas[key]
        assert (
            ours.attributes.items()
            <= {n: int(a.type) for n, a in theirs.attributes.items()}.items()
        )
        assert min(ours.inputs, 99) <= theirs.max_input
