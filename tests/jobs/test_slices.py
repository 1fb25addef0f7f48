"""A long job of array rows runs in slices, and gives the bytes that it would give row by row."""

import math
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import demo
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.quantization import Quantization
from shoal.jobs.slices import SliceHooks
from shoal.jobs.time_left import TimeLeft

from support.cluster import as_model, chain, plugin
from support.jobs import echo, held_out, rows

COUNT = 150


@pytest.fixture
def same_both_ways(monkeypatch):
    """Runs a job each way. It gives the sliced one's summary, and the rows made in slices."""
    made, after = [], SliceHooks.after

    def counting(hooks, outputs, ids):
        encoded = after(hooks, outputs, ids)
        made.extend(ids)
        return encoded

    def run(model, inputs, suffix=".jsonl", **options):
        monkeypatch.setattr(SliceHooks, "after", counting)
        for name, fewest in ("single", math.inf), ("sliced", 0):
            monkeypatch.setattr("shoal.jobs.run.FEWEST_ROWS", fewest)
            summary = shoal.run_job(model, inputs, name + suffix, in_process=True, **options)
        assert Path("sliced" + suffix).read_bytes() == Path("single" + suffix).read_bytes()
        return summary, made

    return run


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".jsonl", {}),
        (".jsonl", {"top_k": 3, "softmax": True}),
        (".jsonl", {"sigmoid": True, "min_score": 0.6}),
        (".csv", {"top_k": 20}),
        (".npz", {}),
        (".parquet", {"top_k": 2}),
    ],
)
def test_each_kind_of_result(same_both_ways, suffix, options):
    images, classes = held_out(COUNT)
    np.save("x.npy", images.reshape(-1, 8, 8, 1) / 255)
    Path("truth.txt").write_text("\n".join(map(str, classes)))
    summary, made = same_both_ways(demo.MODEL, "x.npy", suffix, truth="truth.txt", **options)
    assert sorted(made) == list(range(COUNT))
    assert summary.stats.items_by_backend == {"CpuAcc": COUNT}
    assert summary.accuracy.top_1 > 0.9


def test_several_files_blocks_and_a_limit(same_both_ways, monkeypatch):
    monkeypatch.setattr("shoal.jobs.sources.arrays.BLOCK_BYTES", 300)
    for name in "ab":
        np.savez_compressed(name, x=np.arange(COUNT * 2.0).reshape(-1, 2), y=np.ones((COUNT, 2)))
    model = echo((1, 2), inputs="xy")
    _, made = same_both_ways(model, ["a.npz", "b.npz"], limit=COUNT + 7)
    assert sorted(made) == sorted(row["id"] for row in rows("sliced.jsonl"))
    assert len(made) == COUNT + 7


def test_labels_and_odd_scores_are_written_as_json(same_both_ways):
    scores = np.random.default_rng(0).choice([0.0, -0.0, 1e-30, np.inf, -np.inf, 0.1], (COUNT, 3))
    for name in "ab":
        np.save(f'{name}"é.npy', scores)
    Path("labels.txt").write_text('say "a, b"\n魚\nback\\slash\n', "utf-8")
    inputs = ['a"é.npy', 'b"é.npy']
    _, made = same_both_ways(echo((1, 3)), inputs, top_k=5, labels="labels.txt")
    assert len(made) == 2 * COUNT


def test_scalar_rows(same_both_ways):
    np.save("x.npy", np.arange(COUNT, dtype=np.float64))
    assert len(same_both_ways(echo(()), "x.npy")[1]) == COUNT


def test_a_row_that_cannot_be_quantised_fails_alone(same_both_ways):
    values = np.linspace(-1, 1, COUNT * 3).reshape(-1, 3)
    values[30, 1] = np.nan
    np.save("x.npy", values)
    summary, made = same_both_ways(echo((1, 3), np.int8, Quantization.per_tensor(0.01)), "x.npy")
    assert [id for id, _ in summary.errors] == [30]
    assert 0 < len(made) < COUNT


def test_a_row_that_the_network_refuses_fails_alone(same_both_ways):
    builder = Builder()
    table = builder.constant(np.arange(10, dtype=np.float32))
    picked = builder.apply(ops.Gather(0), table, builder.input("at", (1, 2), np.int32))
    indices = np.ones((COUNT, 2), np.int32)
    indices[100] = 10
    np.save("x.npy", indices)
    summary, _ = same_both_ways(as_model(builder.finish({"y": picked})), "x.npy")
    assert [id for id, _ in summary.errors] == [100]


def test_only_what_is_left_runs_again(same_both_ways):
    values = np.ones((COUNT, 2), np.float32)
    values[[3, 4, 90]] = np.nan
    np.save("x.npy", values)
    same_both_ways(echo((1, 2)), "x.npy", limit=100)
    summary, _ = same_both_ways(echo((1, 2)), "x.npy", retry_failed=True)
    assert (summary.ran, summary.failed) == (COUNT - 100 + 3, 3)


@pytest.mark.usefixtures("embedded_ray")
@pytest.mark.parametrize("named", [None, ["Half", "CpuAcc"]])
def test_slices_pass_through_actors_stages_and_checks(tmp_path, monkeypatch, named):
    monkeypatch.setattr("shoal.jobs.run.SLOWEST_CALL", math.inf)
    (folder := tmp_path / "plugins").mkdir()
    plugin(folder, "Half", supports="node.name in ('n0', 'n1')" if named else "True")
    values = np.random.default_rng(0).random((3000, 1, 8), np.float32)
    np.save("x.npy", values)
    summary = shoal.run_job(chain(), "x.npy", "out.npz", backends=named, plugin_dirs=[folder])
    with np.load("out.npz") as found, shoal.compile(chain(), ["CpuRef"]) as net:
        ((name, _),) = net.run(values[0]).items()
        expected = [net.run(row)[name][0] for row in values]
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-6)
    assert summary.stats.items == 3000
    assert not named or summary.stats.items_by_backend["Half"] == 3000
    assert sum(backend.batches for backend in summary.stats.backends) < 300


def test_the_time_left_waits_for_a_steady_pace():
    clock, shown = TimeLeft(), {}
    for now in np.arange(0, 30, 0.25):  # the first row takes 10 s, and then each takes 0.01 s
        done = max(1 + 100 * (now - 10), 0) * (now >= 10)
        shown[now] = clock.estimate(now, 24_001 - done, done > 0)
    known = {now: left for now, left in shown.items() if left is not None}
    assert min(known) == 14
    assert all(now + left == pytest.approx(250) for now, left in known.items())
