"""Stateful models, whose clients must never share state."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import shoal
from shoal.serve import sequences
from shoal.serve.errors import Refused
from shoal.serve.messages import RequestParameters

from support.serving import infer
from support.stateful import alternating_sum, frames, in_litert

MODEL = alternating_sum()
(NAME,) = (tensor.name for tensor in shoal.load(MODEL).inputs)


@pytest.fixture
def send(server):
    def send(x, id=0, start=False, end=False, **options):
        flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
        (y,) = infer(client, "sum", {NAME: x}, **flags, **options).values()
        return y

    with server.client() as client:
        assert "sequence_batching" in client.get_model_config("sum")
        yield send


def test_sequences_that_take_turns_each_match_litert(send):
    items = {id: frames(6, 1, 3, seed=seed) for seed, id in enumerate([1, 2**64 - 1, "1"])}
    for _ in range(2):  # an id is free again after its end
        results = {id: [] for id in items}
        for at in range(6):
            for id in items:
                results[id].append(send(items[id][at], id, start=at == 0, end=at == 5))
        for id in items:
            np.testing.assert_array_equal(results[id], in_litert(MODEL, items[id]))


def test_what_would_share_or_lose_state_is_refused(server, send):
    items = frames(3, 1, 3)
    results = [send(items[0], "mine", start=True)]
    for cause, arguments in {
        "400.*needs the parameter sequence_id": (items[0],),
        "400.*'other' is not open": (items[0], "other"),
        "409.*'mine' is open": (items[0], "mine", True),
        "400.*must have shape": (items[0].T, "mine", False, True),
    }.items():
        with pytest.raises(InferenceServerException, match=cause):
            send(*arguments)
    results += [send(x, "mine") for x in items[1:]]
    np.testing.assert_array_equal(results, in_litert(MODEL, items))
    assert "keeps state" in server.ask("/v2/models/sum/run", b"file").json["error"]


def test_a_request_that_fails_ends_its_sequence(send):
    (x,) = frames(1, 1, 3)
    first = send(x, "late", start=True)
    with pytest.raises(InferenceServerException, match="504"):
        send(x, "late", timeout=1)
    with pytest.raises(InferenceServerException, match="is not open"):
        send(x, "late")
    np.testing.assert_array_equal(send(x, "late", start=True, end=True), first)


def test_idle_sequences_make_room(runtime, monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 2)
    open, inputs = sequences.Sequences(runtime.prepare(MODEL, "CpuRef")), {NAME: frames(1, 1, 3)[0]}
    for id in 1, 2:
        open.submit(inputs, RequestParameters(sequence_id=id, sequence_start=True)).result()
    third = RequestParameters(sequence_id=3, sequence_start=True)
    with pytest.raises(Refused, match="2 sequences are open"):
        open.submit(inputs, third)
    monkeypatch.setattr(sequences, "SEQUENCE_IDLE_SECONDS", -1)
    open.submit(inputs, third).result()
    with pytest.raises(shoal.InputError, match="1 is not open"):
        open.submit(inputs, RequestParameters(sequence_id=1))
