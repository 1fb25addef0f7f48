"""`run` takes a shorter way for an item like the one before it."""

import numpy as np
import pytest

import shoal
from shoal import ops
from shoal.backends.host.symbolic import Symbolic
from shoal.graph.builder import Builder

from support.cluster import as_model


def negating(shape):
    builder = Builder()
    y = builder.apply(ops.Neg(), builder.input("x", shape, np.float32))
    return shoal.compile(as_model(builder.finish({"y": y})), ["CpuAcc"])


@pytest.mark.parametrize("shape", [(1, 4), (None, 4)])
def test_every_check_holds_after_an_item_that_fitted(shape):
    x = np.arange(4, dtype=np.float32)[None]
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    refused = {
        "must be an array of float32": x.view(np.int32),
        "must have shape": x.reshape(2, 2),
        "the model has 1 input": [x, x],
    }
    with negating(shape) as net:
        for item in x, [x], strided, x.astype(">f4"), x.astype(float), x[0], {"x": x}:
            for given in x, x, item:
                assert np.array_equal(net.run(given)["y"], -x)
        for message, item in refused.items():
            net.run(x)
            with pytest.raises(shoal.InputError, match=message):
                net.run(item)
        assert net.stats().items == 7 * 3 + 3
    with pytest.raises(shoal.InputError, match="closed"):
        net.run(x)


def test_a_repeated_shape_is_not_looked_up_again(monkeypatch):
    one, two = np.ones((1, 4), np.float32), np.ones((2, 4), np.float32)
    with negating((None, 4)) as net:
        for x in one, two, two, one:
            assert np.array_equal(net.run(x)["y"], -x)
        monkeypatch.delattr(Symbolic, "_program")
        assert np.array_equal(net.run([one])["y"], -one)
