"""Stateful models and streams, in process and on actors."""

import threading

import numpy as np
import onnxruntime
import pytest

import shoal

from support.cluster import plugin
from support.needs import corpus
from support.stateful import (
    alternating_sum,
    decoded,
    decoder,
    firsts,
    frames,
    in_litert,
    open_decoder,
)

SUM, ITEMS = alternating_sum(), frames(60, 1, 3)
EXPECTED = in_litert(SUM, ITEMS)


@pytest.fixture(params=["in process", "on actors"])
def opened(request):
    def open_network(model, backends=None, plugins=()):
        if request.param == "in process":
            return shoal.compile(model, backends, plugins=plugins)
        runtime = request.getfixturevalue("runtime")
        for path in plugins:
            runtime.plug(path)
        return runtime.prepare(model, backends)

    return open_network


def test_the_wake_word_scores_as_in_litert_frame_by_frame(opened):
    path = corpus("recent", "microwakeword_okay_nabu.tflite")
    items = np.load(corpus("recent", "okay_nabu_features.npy"))
    with opened(path, ["CpuAcc"]) as net:
        scores = firsts(net.map(items))
        np.testing.assert_equal(scores, in_litert(path, items))
        np.testing.assert_equal(firsts(map(net.stream().run, items)), scores)
        assert np.max(scores) > 250
        assert net.stats().items_by_backend == {"CpuAcc": 2 * len(items)}


def test_run_submit_and_map_share_one_order(opened):
    with opened(SUM) as net:
        requests = [net.submit(item) for item in ITEMS[:20]]
        later = [net.run(ITEMS[20]), *net.map(ITEMS[21:40])]
        later += net.map(ITEMS[40:].tolist(), preprocess=np.float32, postprocess=lambda y, _: y)
        np.testing.assert_equal(firsts([r.result() for r in requests] + later), EXPECTED)


def test_streams_on_many_threads_keep_apart(opened):
    found = {}

    def feed(seed):
        with net.stream() as stream:
            found[seed] = firsts(map(stream.run, frames(15, 1, 3, seed=seed)))

    with opened(SUM) as net:
        threads = [threading.Thread(target=feed, args=[seed]) for seed in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        np.testing.assert_equal(firsts(net.map(ITEMS)), EXPECTED)
    np.testing.assert_equal(found, {s: in_litert(SUM, frames(15, 1, 3, seed=s)) for s in range(4)})


def test_a_stream_goes_on_from_a_saved_state(opened):
    with opened(SUM) as net:
        first = net.stream()
        requests = [first.submit(item) for item in ITEMS[:25]]
        second = net.stream(state=(state := first.state))
        state["variable/total"][:] = 0
        first.close()
        results = [request.result() for request in requests] + list(second.map(ITEMS[25:]))
        np.testing.assert_equal(firsts(results), EXPECTED)
        with pytest.raises(shoal.InputError, match="the stream is closed"):
            first.run(ITEMS[0])


def test_an_item_that_fails_leaves_the_state_unless_it_was_computed(opened):
    def after(outputs, context):
        return 1 / 0 if context else outputs

    with opened(SUM) as net:
        items = [(ITEMS[0], 0), (np.zeros(5), 0), None, (ITEMS[1], 1), (ITEMS[2], 0)]
        results = list(
            net.map(items, "return", preprocess=lambda i: shoal.Prepared(*i), postprocess=after)
        )
        assert [error.index for error in results[1:4]] == [1, 2, 3]
        np.testing.assert_equal(firsts(results[::4]), EXPECTED[0:3:2])
        assert net.stats().failed == 3


@pytest.mark.parametrize("width", [8, 20_000])
def test_a_decoders_cache_grows_beside_the_backend(opened, width):
    items = frames(12, 1, width)
    with opened(decoder(width)) as net, open_decoder(net) as stream:
        assert [t.name for t in stream.inputs + stream.outputs] == ["x", "y"]
        np.testing.assert_equal(firsts(map(stream.run, items)), decoded(items))
        np.testing.assert_equal(stream.state, {"past": items[:, 0], "gain": 2})


def test_the_caller_owns_an_output_that_is_fed_back_too(opened):
    items, state = frames(3, 1, 8), {"past": np.zeros((0, 8), np.float32), "gain": 1.0}
    with opened(decoder()) as net:
        stream = net.stream({"present": "past"}, state=state, outputs="present")
        for count, item in enumerate(items, 1):
            np.testing.assert_equal(outputs := stream.run(item), {"present": items[:count, 0]})
            outputs["present"][:] = 9


def test_silero_hears_what_it_does_in_onnx_runtime(opened):
    path, items = corpus("models", "silero_vad.onnx"), frames(8, 1, 576) / 20
    session, expected = onnxruntime.InferenceSession(path), []
    first = state = np.zeros((2, 1, 128), np.float32)
    for item in items:
        score, state = session.run(None, {"input": item, "state": state, "sr": np.array(16000)})
        expected.append(score)
    with opened(path) as net:
        stream = net.stream({"stateN": "state"}, state={"state": first, "sr": 16000})
        np.testing.assert_allclose(firsts(stream.map(items)), expected, atol=1e-5)


def test_a_plugin_that_goes_wrong_in_mid_stream_spoils_nothing(tmp_path):
    wrong = "if number == 99: return [array + 1 for array in reference(*arrays)]"
    items = ITEMS.copy()
    items[30] = 99
    with shoal.compile(SUM, plugins=[plugin(tmp_path, "Npu", running=wrong)]) as net:
        np.testing.assert_equal(firsts(net.map(items)), in_litert(SUM, items))
        assert list(net.rejected) == ["Npu"] and net.stats().items_by_backend["Npu"] == 30


def test_a_whole_model_backend_that_cannot_carry_state_is_passed_over():
    class Whole(shoal.backends.Backend):
        id = "Whole"

        def compile_model(self, model):
            return lambda x: [x]

    with shoal.compile(SUM, [Whole, "CpuRef"]) as net:
        np.testing.assert_equal(firsts(net.map(ITEMS)), EXPECTED)
        assert "cannot carry the model's state" in net.fallbacks[0].reason


@pytest.mark.parametrize("stateful", [None, False])
def test_a_prepared_model_is_as_stateful_as_it_was(runtime, stateful):
    with runtime.prepare(SUM, stateful=stateful, cache_token=f"sum {stateful}") as net:
        expected = firsts(net.map(ITEMS))
    with runtime.prepare_from_cache(f"sum {stateful}") as net:
        np.testing.assert_equal(firsts(net.map(ITEMS)), expected)
    assert np.array_equal(expected, EXPECTED) == (stateful is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feedback": {"past": "present"}}, r"\{output: input\}: 'past' is not among"),
        ({"feedback": ["present"]}, "must be a dict"),
        ({"feedback": {"y": "gain"}}, r"'y' is float32\[8\], and cannot feed"),
        ({"state": {"cache": 0}}, "'cache' is not among the model's inputs"),
        ({"state": {"past": np.zeros((1, 3))}}, "must have shape"),
        ({"outputs": "z"}, "'z' is not among the model's outputs"),
    ],
)
def test_a_stream_that_does_not_fit_the_model_is_refused(options, message):
    with pytest.raises(shoal.InputError, match=message):
        shoal.compile(decoder(), ["CpuRef"]).stream(**options)
