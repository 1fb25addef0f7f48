"""A model that keeps state is one stream for each file."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import shoal
from shoal.jobs.media import sound_cutting
from shoal.jobs.sinks.saver import Saver

from support.jobs import job, rows, write
from support.media import chirp, save_sound, whole_sound
from support.needs import corpus
from support.stateful import alternating_sum, frames, in_litert


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(sound_cutting, "PIECE_SECONDS", 1)


def outputs(id=None):
    found = (row for row in rows() if id is None or str(row["id"]).startswith(id))
    return np.array([value for row in found for value in row["outputs"].values()])


def expected(items):
    return np.array([np.ravel(result) for result in in_litert(alternating_sum(), items)])


def silero_in_a_loop(samples):
    session = onnxruntime.InferenceSession(corpus("models", "silero_vad.onnx"))
    state, rate, scores = np.zeros((2, 1, 128), np.float32), np.array(16000), []
    padded = np.pad(samples, (64, -len(samples) % 512))
    for start in range(0, len(samples), 512):
        window = padded[np.newaxis, start : start + 576]
        score, state = session.run(None, {"input": window, "state": state, "sr": rate})
        scores.append(score.item())
    return scores


@pytest.mark.parametrize("in_process", [True, False])
def test_silero_equals_a_loop_of_onnx_runtime(in_process, request):
    if not in_process:
        request.getfixturevalue("embedded_ray")
    files = [corpus("recent", name) for name in ("sentences_16k.wav", "speech.mp3")]
    for file in files:
        write(f"in/{file.name}", file.read_bytes())
    summary = shoal.run_job(
        corpus("models", "silero_vad.onnx"), "in", "out.jsonl",
        sample_rate=16000, backends=["CpuAcc"], in_process=in_process,
    )  # fmt: skip
    assert {device.backend for device in summary.stats.backends} == {"CpuAcc"}
    assert [row["id"] for row in rows()] == sorted(row["id"] for row in rows())
    for file in files:
        wanted = silero_in_a_loop(whole_sound(file, 16000))
        assert min(wanted) < 0.1 < 0.9 < max(wanted)
        np.testing.assert_allclose(outputs(file.name).ravel(), wanted, atol=1e-4)


def test_each_recording_starts_afresh_and_resumes_from_its_state(monkeypatch):
    model, options = write("sum.tflite", alternating_sum()), {"sample_rate": 60}
    for name, seconds in (("a", 5), ("b", 3)):
        save_sound(f"in/{name}.wav", chirp(seconds, 8000, 1)[:, : 60 * seconds], 60)
    write("in/c.wav", b"not a recording")
    assert job(model, "in", "clean.jsonl", **options).failed == 1

    def stop(self, entries, nbytes):
        ((position, entry),) = entries
        if position == 0 and entry.piece.number == 2:
            raise KeyboardInterrupt
        add(self, entries, nbytes)

    add = Saver.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Saver, "add", stop)
        job(model, "in", **options)
    saved = len(rows())
    assert len(outputs("a.wav")) == 40
    assert job(model, "in", **options).rows_made == 161 - saved
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()
    for name in "a.wav", "b.wav":
        windows = whole_sound(f"in/{name}", 60).reshape(-1, 1, 3)
        np.testing.assert_allclose(outputs(name).reshape(-1, 3), expected(windows), atol=1e-5)


def test_the_rows_of_an_array_file_are_one_stream():
    model = write("sum.tflite", alternating_sum())
    arrays = {name: np.array(frames(300, 1, 3, seed=at)) for at, name in enumerate("ab")}
    for name, array in arrays.items():
        np.save(name, array)
    job(model, ["a.npy", "b.npy"], limit=310)
    assert job(model, ["a.npy", "b.npy"]).ran == 290
    for name, array in arrays.items():
        np.testing.assert_allclose(outputs(name).reshape(-1, 3), expected(array), atol=1e-5)


def test_what_a_hook_yields_from_a_file_is_one_stream(capsys):
    def triples(data):
        yield from np.frombuffer(data, np.uint8).reshape(-1, 1, 3).astype(np.float32)

    model, data = write("sum.tflite", alternating_sum()), bytes(range(12))
    write("in/a.bin", data), write("in/b.bin", data)
    job(model, "in", "-", preprocess=triples)
    write("out.jsonl", capsys.readouterr().out)
    assert [row["part"] for row in rows()] == [0, 1, 2, 3] * 2
    assert outputs().reshape(-1, 3).tolist() == 2 * expected(list(triples(data))).tolist()
