"""A long job runs in slices, and gives the bytes that it would give input by input."""

import math
import os
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shoal
from shoal import demo
from shoal.backends.host import hook_process
from shoal.backends.host.hook_process import HookProcess
from shoal.graph import ops
from shoal.graph.builder import Builder
from shoal.graph.quantization import Quantization
from shoal.jobs.slices.slicer import Slicer
from shoal.jobs.time_left import TimeLeft
from shoal.scheduler.plan import Lane, Plan, Stage
from shoal.scheduler.stats import BackendStats

from support.cluster import as_model, chain, plugin
from support.finders import finder, save_scenes
from support.jobs import echo, encoded, held_out, rows, save_digits, write

COUNT = 150


def use_hook_processes(monkeypatch):
    """From each thread's second call on. The list grows with the calls that they answer."""
    start, ask, asked = HookProcess._start, HookProcess._ask, []
    monkeypatch.setattr(hook_process, "FEWEST_THREADS", 1)
    monkeypatch.setattr(hook_process, "START_AFTER_SECONDS", 0)
    monkeypatch.setattr(HookProcess, "_start", lambda it, f: start(it, f) or it._pipe.poll(60))
    monkeypatch.setattr(HookProcess, "_ask", lambda *given: (ask(*given), asked.append(1))[0])
    return asked


@pytest.fixture(params=["in threads", "in processes"])
def same_both_ways(request, monkeypatch):
    """Runs a job each way. It gives the sliced one's summary, and the rows made in slices."""
    asked = use_hook_processes(monkeypatch) if request.param == "in processes" else [True]
    made, encoded = [], Slicer.encoded

    def counting(slicer, outputs, ids, *contexts):
        found = encoded(slicer, outputs, ids, *contexts)
        made.extend(ids)
        return found

    def run(model, inputs, suffix=".jsonl", **options):
        monkeypatch.setattr(Slicer, "encoded", counting)
        for name, fewest in ("single", math.inf), ("sliced", 0):
            monkeypatch.setattr("shoal.jobs.slices.rows.FEWEST_ROWS", fewest)
            monkeypatch.setattr("shoal.jobs.steps.FEWEST_PHOTOS", fewest)
            summary = shoal.run_job(model, inputs, name + suffix, in_process=True, **options)
        assert Path("sliced" + suffix).read_bytes() == Path("single" + suffix).read_bytes()
        assert asked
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
    monkeypatch.setattr("shoal.jobs.slices.rows.SLOWEST_CALL", math.inf)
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


def save_photos(number=40):
    """Of many sizes and kinds."""
    random = np.random.default_rng(0)
    for at in range(number):
        pixels = random.integers(0, 256, (*random.integers(8, 40, 2), 3), np.uint8)
        write(f"in/{at:03}.jpg", encoded(pixels, "JPEG" if at % 3 else "PNG"))


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_bad_photos_fail_alone(same_both_ways, monkeypatch, is_local, suffix):
    monkeypatch.setattr("shoal.jobs.job.is_local", lambda where: is_local)
    save_digits(*(f"in/{at:03}.png" for at in range(COUNT)))
    bad = [0, 2, 3, 30, *range(85, COUNT)]  # the last slice has no good one
    for at in bad:
        write(path := f"in/{at:03}.png", Path(path).read_bytes()[: at // 2])
    summary, made = same_both_ways(demo.MODEL, "in", suffix, top_k=2)
    assert (summary.failed, len(made)) == (len(bad), COUNT - len(bad))
    assert (summary.stats.failed, summary.stats.items) == (len(bad), len(made))
    assert [id for id, _ in summary.errors] == ["000.png", "002.png", "003.png"]


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 3, 9, 12), np.float32, {"mean": (1, 2, 3), "std": (4, 5, 6), "bgr": True}),
        ((9, 12, 3), np.float16, {"mean": 0, "std": 255, "resize": "letterbox"}),
        ((None, 3, 9, 12), np.int8, {"mean": (120, 128, 130), "std": 2}),
        ((1, 9, 12), np.uint8, {}),
        ((1, None, None, 3), np.uint8, {}),
    ],
)
def test_each_layout_of_pixels(same_both_ways, shape, dtype, options):
    save_photos()
    summary, made = same_both_ways(echo(shape, dtype), "in", task="raw", **options)
    assert (summary.failed, len(made)) == (0, 40)


@pytest.mark.parametrize(("suffix", "format"), [(".jsonl", None), (".json", "coco")])
def test_boxes_are_on_their_own_photos(same_both_ways, suffix, format):
    save_photos(12)
    save_scenes("in/005.png", "in/009.png")
    summary, made = same_both_ways(finder(), "in", suffix, format=format)
    assert (summary.failed, len(made)) == (0, 14)


def test_a_photo_that_cannot_be_read_keeps_its_row(same_both_ways):
    save_digits(*(names := [f"in/{at:03}.png" for at in range(30)]))
    write("list.txt", "\n".join(names))
    same_both_ways(demo.MODEL, "list.txt", top_k=1)
    whole = Path("sliced.jsonl").read_bytes()
    for name in names:
        os.utime(name, (0, 0))

    def unmount(line):
        if line.startswith("resuming") and Path(names[9]).exists():
            Path(names[9]).rename("away.png")

    options = {"in_process": True, "top_k": 1, "notify": unmount}
    summary = shoal.run_job(demo.MODEL, "list.txt", "sliced.jsonl", **options)
    assert (summary.ran, summary.failed, Path("sliced.jsonl").read_bytes()) == (29, 0, whole)


@pytest.mark.usefixtures("embedded_ray")
def test_actors_read_photos_from_the_driver_s_folder_and_descriptors():
    classes = save_digits(*(names := [f"in/{at:03}.png" for at in range(COUNT)]))
    with Path(names[50]).open("rb") as file:
        names[50] = f"/dev/fd/{file.fileno()}"
        summary = shoal.run_job(demo.MODEL, names, "out.jsonl", top_k=1, backends=["CpuAcc"])
    assert summary.failed == 0
    assert np.mean([row["top"][0]["index"] for row in rows()] == np.array(classes)) > 0.9
    assert rows()[50]["top"][0]["index"] == classes[50]
    assert summary.stats.items_by_backend == {"CpuAcc": COUNT}


def sizes_of_slices(monkeypatch, backend):
    """Of a lane that finishes one batch for each slice."""
    lane, stats = Lane((Stage("a", (), backend, "a"),), "a", 1e-3), BackendStats("a", backend)
    network = SimpleNamespace(plan=Plan((lane,)), stats=lambda: SimpleNamespace(backends=[stats]))
    monkeypatch.setattr(Slicer, "longest", lambda *_: 20)
    monkeypatch.setattr("shoal.jobs.slices.slicer.monotonic", count(step=0.06).__next__)
    sizes = Slicer(None, None, None, False)._sizes(network)
    first = list(islice(sizes, 10))
    return first, [setattr(stats, "batches", at) or next(sizes) for at in range(20)]


def test_slices_grow_at_once_for_a_built_in_backend(monkeypatch):
    assert sizes_of_slices(monkeypatch, "CpuAcc")[0] == [1, 4, 16, *[20] * 7]


def test_a_plug_in_is_timed_on_single_inputs_and_then_slices_grow_with_its_batches(monkeypatch):
    assert sizes_of_slices(monkeypatch, "Npu") == (
        [1] * 10,
        [1] * 5 + [4] * 5 + [16] * 5 + [20] * 5,
    )


def test_the_time_left_waits_for_a_steady_pace():
    clock, shown = TimeLeft(), {}
    for now in np.arange(0, 30, 0.25):  # the first row takes 10 s, and then each takes 0.01 s
        done = max(1 + 100 * (now - 10), 0) * (now >= 10)
        shown[now] = clock.estimate(now, 24_001 - done, done > 0)
    known = {now: left for now, left in shown.items() if left is not None}
    assert min(known) == 14
    assert all(now + left == pytest.approx(250) for now, left in known.items())
