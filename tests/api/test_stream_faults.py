"""Streams on the real dispatch thread and actors, while boards die and calls end in any order."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shoal
from shoal.backends.host.plugins import Plugin
from shoal.cluster.driver import stream_state

from support.cluster import PLUGIN
from support.fake_ray import FakeCluster
from support.needs import corpus
from support.stateful import decoded, decoder, firsts, frames, in_litert, open_decoder


def npu(supports="True", running=""):
    source = PLUGIN.format(
        id="Npu", supports=supports, attributes="", compiling="", running=" " * 12 + running
    )
    return Plugin("npu.py", source.encode())


def fake_cluster(sources=("CpuRef",), boards="ab"):
    return FakeCluster(boards, sources, lane_timeout=1e9)


def prepared(cluster, model, backends=("CpuRef",)):
    net = cluster.prepare(model, backends and list(backends))
    cluster.run_until_idle()
    return net


def kill(cluster, board):
    for (its, source), handle in list(cluster.handles.items()):
        if its == board:
            handle.is_dead = True
            cluster.start(board, source)


def step(cluster, index=0):
    cluster.loop.run_until_idle()
    if cluster.calls:
        cluster.run_call(index)


def finish(cluster, requests):
    for _ in range(200):
        cluster.run_until_idle()
        cluster.loop.time += 0.1
    return firsts(request.result(0) for request in requests)


def kept(cluster):
    return {board: len(h.real._states) for (board, _), h in cluster.handles.items()}


@pytest.fixture
def resident(monkeypatch):
    """Every state counts as large, and no checkpoint is ever due."""
    monkeypatch.setattr(stream_state, "SMALL_STATE", 0)
    monkeypatch.setattr(stream_state, "SECONDS_PER_BYTE", 1e9)


LANES = {
    "one stage": None,
    "a pipeline": npu("node.name == 'grow'"),
    "a refused shape": npu("(node.inputs[0].shape or [0])[0] not in (3, 4)"),
}
events = st.tuples(st.sampled_from(["submit"] * 3 + ["call"] * 5 + ["kill"]), st.integers(0, 99))


@pytest.mark.parametrize("lanes", LANES)
@settings(max_examples=15)
@given(st.lists(events, min_size=30, max_size=80), st.sampled_from([0, 100, 1 << 20]))
def test_streams_give_the_same_whatever_dies(lanes, events, small):
    sources = [*filter(None, [LANES[lanes]]), "CpuRef"]
    with pytest.MonkeyPatch.context() as patch, fake_cluster(sources) as cluster:
        patch.setattr(stream_state, "SMALL_STATE", small)
        patch.setattr(stream_state, "SECONDS_PER_BYTE", 1e9)
        net = prepared(cluster, decoder(), ["Npu", "CpuRef"][-len(sources) :])
        streams = [(open_decoder(net), frames(99, 1, 8, seed=seed), []) for seed in range(3)]
        kills = 0
        for event, number in events:
            stream, items, requests = streams[number % 3]
            if event == "submit":
                priority = ("low", "medium", "high")[number // 3 % 3]
                for _ in range(1 + number % 2):
                    requests.append(stream.submit(items[len(requests)], priority))
            elif event == "call":
                step(cluster, number)
            elif kills < 3:  # an item that two actors die on fails, so each kill is sat out
                kills += 1
                kill(cluster, "ab"[number % 2])
                finish(cluster, [])
        for stream, items, requests in streams:
            np.testing.assert_equal(finish(cluster, requests), decoded(items)[: len(requests)])
            stream.close()
        finish(cluster, [])
        assert net.stats().items == sum(len(requests) for *_, requests in streams)
        assert not any(kept(cluster).values())


def test_the_wake_word_survives_its_boards_death():
    path = corpus("recent", "microwakeword_okay_nabu.tflite")
    items = np.load(corpus("recent", "okay_nabu_features.npy"))
    with fake_cluster(["CpuAcc"]) as cluster:
        net = prepared(cluster, shoal.load(path), ["CpuAcc"])
        requests = [net.submit(item) for item in items]
        step(cluster)
        cluster.loop.run_until_idle()
        (batch,) = cluster.dispatch.dispatcher.in_flight
        kill(cluster, batch.lane.planned.stages[0].board)
        np.testing.assert_equal(finish(cluster, requests), in_litert(path, items))
        assert net.stats().reissued


def test_large_states_spread_over_the_lanes_and_stay_there(resident):
    with fake_cluster() as cluster:
        net, items, sent = prepared(cluster, decoder()), frames(5, 1, 8), []
        streams = [open_decoder(net) for _ in range(4)]
        for item in items:
            for stream in streams:
                request = stream.submit(item)
                cluster.loop.run_until_idle()
                ((_, ((task, _),), (answer,)),) = cluster.calls
                cluster.run_until_idle()
                sent.append(task.stream.state is not None or bool(answer.result().state))
        np.testing.assert_equal(request.result(0)["y"], decoded(items)[-1])
        assert sent == [True] * 4 + [False] * 16
        assert all(kept(cluster).values())


def test_an_actor_that_has_lost_a_state_is_given_it_again(resident):
    with fake_cluster(boards="a") as cluster:
        stream, items = open_decoder(prepared(cluster, decoder())), frames(6, 1, 8)
        results = finish(cluster, [stream.submit(item) for item in items[:3]])
        cluster.handles["a", "CpuRef"].real._states.clear()
        results += finish(cluster, [stream.submit(item) for item in items[3:]])
        np.testing.assert_equal(results, decoded(items))


@pytest.mark.parametrize("supports", ["True", "node.name != 'grow'"])
def test_an_item_that_a_backend_fails_on_is_left_out_of_the_state(resident, supports):
    failing = npu(supports, "assert 99 not in arrays[0][-1:] and 99 not in arrays[-1]")
    with fake_cluster([failing, "CpuRef"]) as cluster:
        stream = open_decoder(prepared(cluster, decoder(), ["Npu", "CpuRef"]))
        items = frames(9, 1, 8)
        requests = [stream.submit(item) for item in np.insert(items, 5, 99, axis=0)]
        bad = requests.pop(5)
        np.testing.assert_equal(finish(cluster, requests), decoded(items))
        assert isinstance(bad.exception(0), shoal.BackendError)


def test_a_request_that_waits_for_a_buffer_keeps_its_turn():
    with fake_cluster() as cluster:
        net, items = prepared(cluster, decoder()), frames(3, 1, 8)
        stream, buffer = open_decoder(net), shoal.Buffer((None, 8), np.float32)
        net.submit([items[1], np.zeros((0, 8)), 1.0], "low", into={"present": buffer})
        requests = [stream.submit(item, "high") for item in (items[0], buffer, items[2])]
        np.testing.assert_equal(finish(cluster, requests), decoded(items))
