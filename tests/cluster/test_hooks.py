"""Hooks that hang or do not load, in process and on actors."""

import time

import numpy as np
import pytest

import shoal

from support.cluster import assert_same, chain, eventually, numbered


@pytest.fixture(params=["in process", "on actors"])
def net(request):
    if request.param == "in process":
        network = shoal.compile(chain(), ["CpuRef"])
    else:
        network = request.getfixturevalue("runtime").prepare(chain(), ["CpuRef"])
    with network:
        yield network


@pytest.mark.parametrize("hook", ["preprocess", "postprocess"])
@pytest.mark.parametrize("how", ["sleeps", "spins"])
def test_a_hook_that_hangs_fails_its_item_alone(net, hook, how):
    def hang(stage, number):
        while (stage, number) == (hook, 5):
            time.sleep(30 if how == "sleeps" else 0)

    def preprocess(number):
        hang("preprocess", number)
        return shoal.Prepared(np.full((1, 8), number, np.float32), number)

    def postprocess(outputs, number):
        hang("postprocess", number)
        return outputs

    hooks = {"preprocess": preprocess, "postprocess": postprocess}
    results = list(net.map(range(40), "return", **hooks, hook_timeout=2))
    failed, expected = results.pop(5), list(net.map(numbered(40)))
    assert (failed.index, f"{hook} timed out after 2 s" in str(failed)) == (5, True)
    assert_same(results, expected[:5] + expected[6:])


def test_large_items_among_small_ones_reach_the_hook_as_they_were(net):
    def preprocess(item):
        assert type(item) is bytes
        return np.full((1, 8), len(item) + item[-1], np.float32)

    items = [bytes(size) + b"\7" for size in (5, 1 << 20, 9, 3 << 20)]
    assert_same(list(net.map(items, preprocess=preprocess)), list(net.map(map(preprocess, items))))


def test_the_hooks_of_a_map_that_was_left_stop_and_hold_up_no_other(net, tmp_path):
    def preprocess(item):
        for _ in range(0 if item.any() else 200):  # or its result may come before more are read
            time.sleep(0.01 * (not (tmp_path / "began").exists()))
        try:
            while item.any():
                (tmp_path / "began").touch()
                time.sleep(0.01)
        finally:
            (tmp_path / f"ended {item.any()}").touch()
        return item

    stream = net.map(numbered(50), preprocess=preprocess)
    next(stream)
    eventually((tmp_path / "began").exists)
    stream.close()
    eventually((tmp_path / "ended True").exists, 20)
    assert_same(list(net.map(numbered(9), preprocess=np.copy)), list(net.map(numbered(9))))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), None, "5"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(shoal.InputError, match="hook_timeout must be"):
        shoal.compile(chain(), ["CpuRef"]).map(numbered(1), hook_timeout=timeout)


def test_hooks_that_load_on_no_board_fail_the_map_and_not_its_items(runtime):
    class Absent:
        def __call__(self, item):
            return item

        def __reduce__(self):
            return __import__, ("a_library_that_no_board_has",)

    with runtime.prepare(chain(), ["CpuRef"]) as net:
        with pytest.raises(shoal.ClusterError, match=r"cannot load the hooks.*no_board_has"):
            list(net.map(numbered(5), "return", preprocess=Absent()))
        assert len(list(net.map(numbered(5), preprocess=np.copy))) == 5
