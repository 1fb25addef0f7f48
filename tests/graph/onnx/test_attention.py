"""Every form of mask, causal or not, against ONNX Runtime."""

import numpy as np
import pytest

import shoal
from shoal import InputError, PlacementError

from support.onnx_models import call, check, floats, integers, parse

BATCH, QUERIES = 2, 3
WEIGHTS = {"w": floats(8, 24) / 3, "b": floats(24)}


def masks(keys):
    return {
        "ends": np.int32([keys, 2]),
        "ends and starts": np.int32([keys, 2, 2, 1]),
        "keys": integers(np.int32, BATCH, keys, reach=1),
        "queries and keys": integers(np.int32, BATCH, QUERIES, keys, reach=1),
        "one column": np.int32([[0], [1]]),
    }


@pytest.mark.parametrize("form", masks(1))
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("past", "dynamic"), [(0, ()), (2, (0, 1))])
def test_self_attention(form, causal, past, dynamic):
    """A mild filter value shows how the two masks combine."""
    attributes = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
    line = call("com.microsoft.Attention", "x, w, b, mask, past", "y, z", **attributes)
    inputs = {"x": floats(BATCH, QUERIES, 8), "mask": masks(QUERIES + past)[form]}
    model_inputs = {"past": floats(2, BATCH, 2, past, 4), **WEIGHTS}
    check(line, inputs, "y z", dynamic=dynamic, **model_inputs)


@pytest.mark.parametrize("form", [None, "ends", "keys", "queries and keys"])
@pytest.mark.parametrize("causal", [0, 1])
def test_more_keys_than_queries(form, causal):
    attributes = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
    given = "x, k, k, , mask" if form else "x, k, k"
    line = call("com.microsoft.MultiHeadAttention", given, **attributes)
    inputs = {"x": floats(BATCH, QUERIES, 8), "k": floats(BATCH, 5, 8)}
    check(line, inputs | ({"mask": masks(5)[form]} if form else {}))


@pytest.mark.parametrize(("dynamic", "error"), [((), PlacementError), ((0,), InputError)])
def test_a_mask_of_packed_lengths_is_refused(dynamic, error):
    inputs = {"x": floats(BATCH, QUERIES, 8), "mask": np.ones(3 * BATCH + 2, np.int32)}
    line = call("com.microsoft.Attention", "x, w, b, mask", num_heads=2)
    model = parse(line, inputs, dynamic=dynamic, **WEIGHTS)
    with pytest.raises(error):
        shoal.compile(model.SerializeToString(), ["CpuRef"]).run(inputs)


@pytest.mark.parametrize("shape", [(QUERIES, 5), (BATCH, 1, QUERIES, 5)])
@pytest.mark.parametrize("kind", ["bool", "added", "infinite"])
@pytest.mark.parametrize("causal", [0, 1])
def test_the_standard_operator(shape, kind, causal):
    added = floats(*shape)
    mask = {"bool": added > 0, "added": added, "infinite": np.where(added > 0, added, -np.inf)}
    inputs = {"x": floats(BATCH, 2, QUERIES, 4), "k": floats(BATCH, 1, 5, 4), "mask": mask[kind]}
    check(call("Attention", "x, k, k, mask", is_causal=causal), inputs, opset=23)
