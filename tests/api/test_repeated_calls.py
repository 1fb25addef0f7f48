"""After one call, `run` has native code check the next item. That must never show."""

import sys
import threading

import numpy as np
import pytest

import shoal
from shoal.graph import ops
from shoal.graph.builder import Builder

from support.cluster import as_model

TABLE = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
INDEX = np.array([1, 0], np.int32)
EXPECTED = {"rows": TABLE[:, ::-1], "twice": 2 * TABLE}


@pytest.fixture
def net():
    builder = Builder()
    table, index = builder.input("table", TABLE.shape, "f4"), builder.input("index", (2,), "i4")
    rows, twice = builder.apply(ops.Gather(1), table, index), builder.apply(ops.Add(), table, table)
    model = as_model(builder.finish({"rows": rows, "twice": twice}))
    with shoal.compile(model, ["CpuAcc"]) as net:
        net.run([TABLE, INDEX])
        yield net


def python_calls(function, *arguments):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    function(*arguments)
    sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize(
    "item", [[TABLE, INDEX], {"index": INDEX, "table": TABLE}, [TABLE[0], INDEX]]
)
def test_an_item_like_the_last_enters_three_python_functions(net, item):
    assert python_calls(net.run, item) == 3
    np.testing.assert_equal(net.run(item), EXPECTED)
    assert net.stats().items_by_backend == {"CpuAcc": 3}


def test_so_does_a_batch_of_one_where_the_batch_is_dynamic():
    builder = Builder()
    x = builder.input("x", (None, 2, 3), "f4")
    model = as_model(builder.finish({"twice": builder.apply(ops.Add(), x, x)}))
    with shoal.compile(model, ["CpuAcc"]) as net:
        for item in TABLE, TABLE + 1, TABLE.repeat(3, 0), TABLE[:0], TABLE:
            np.testing.assert_equal(net.run(item), {"twice": 2 * item})
        assert python_calls(net.run, TABLE) == 2


@pytest.mark.parametrize(
    "table",
    [np.asfortranarray(TABLE), TABLE.astype(">f4"), TABLE.astype("f8"), np.ma.array(TABLE)],
    ids=["strided", "big-endian", "float64", "a subclass"],
)
def test_other_arrays_are_converted(net, table):
    np.testing.assert_equal(net.run([table, INDEX]), EXPECTED)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([TABLE.reshape(1, 3, 2), INDEX], "must have shape"),
        ([TABLE[None], INDEX], "must have shape"),
        ([TABLE, INDEX[0, ...]], "must have shape"),
        ([TABLE.view(np.int32), INDEX], "must be an array of float32"),
        ([TABLE, None], "must be an array of int32"),
        (TABLE, "has 2 input"),
        ({"table": TABLE, "indices": INDEX}, "the model's inputs are"),
        ([TABLE, INDEX + 5], "out of range"),
    ],
)
def test_an_item_of_as_many_bytes_is_still_refused(net, item, message):
    with pytest.raises(shoal.InputError, match=message):
        net.run(item)
    np.testing.assert_equal(net.run([TABLE, INDEX]), EXPECTED)


def test_no_reference_is_lost_or_left(net):
    def counts():
        return [sys.getrefcount(each) for each in (table, bad, table.dtype)]

    def work():
        for _ in range(200):
            net.run([table, INDEX])
            assert net._calls.repeat([table, bad]) is None

    table, bad = TABLE.copy(), INDEX + 5
    before, threads = counts(), [threading.Thread(target=work) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert counts()[:2] == before[:2] and net.stats().items == 601
    assert abs(counts()[2] - before[2]) < 300  # the whole process shares this type
    outputs = net.run([table, INDEX])
    count = sys.getrefcount(outputs["rows"])
    assert count == 2 and outputs["rows"].flags.owndata
