import csv
import json
import runpy
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import shoal
from shoal import demo

from support.jobs import HERE, command
from support.needs import ROOT

BRIEF = ("--in-process", "--warmup", 0, "--iterations", 4)


def bench(capsys, *arguments, model=demo.MODEL):
    backends = () if "backends=" in str(arguments) else ("--backends", "CpuRef")
    return command(capsys, "bench", model, *BRIEF, *backends, *arguments)


def read(path):
    return json.loads(Path(path).read_text())


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def svg_text(path):
    return "\n".join(ElementTree.parse(path).getroot().itertext())


def test_the_table_json_and_csv_tell_the_same(capsys):
    model = shutil.copy(demo.MODEL, "=$x$ [red].tflite")
    files = "--json", "a.json", "--csv", "a.csv", "--plot", "a.svg"
    status, out, _ = bench(capsys, *files, "--profile", model=model)
    document, (row,) = read("a.json"), table("a.csv")
    assert status == 0
    for word in (model, "items/s", "p99", "compile", "peak memory", "bottleneck", "GFLOP/s"):
        assert word in out
    assert float(row["items_per_second"]) == document["items_per_second"] > 0
    for name in ("p50", "p90", "p99"):
        assert float(row[f"latency_ms.{name}"]) == document["latency_ms"][name] > 0
    assert row["versions.shoal"] == document["versions"]["shoal"] == shoal.__version__
    assert row["hardware.cpu"] == document["hardware"]["cpu"] != ""
    assert (document["model"], row["model"]) == (model, f"'{model}")
    assert model in svg_text("a.svg")


def test_json_with_no_file_is_all_that_is_printed(capsys):
    assert json.loads(bench(capsys, "--json").out)["items"] == 4


def test_a_sweep_is_a_table_a_plot_and_a_baseline(capsys):
    sweep = "--sweep", "backends=CpuRef,LiteRt+CpuRef", "--sweep", "batch-size=1,2"
    status, out, _ = bench(capsys, *sweep, "--json", "a.json", "--csv", "a.csv", "--plot", "a.svg")
    runs = read("a.json")["sweep"]
    ran = [(run["devices"][0]["backend"], run["devices"][0]["batch_size"]) for run in runs]
    assert (status, ran) == (0, [("CpuRef", 1), ("CpuRef", 2), ("LiteRt", 1), ("LiteRt", 2)])
    assert read("a.json")["items_per_second"] == max(run["items_per_second"] for run in runs)
    assert len(table("a.csv")) == 4
    assert "LiteRt+CpuRef" in out and "LiteRt+CpuRef" in svg_text("a.svg")

    for run in runs:
        run["items_per_second"] *= 1e6 if run is runs[1] else 1e-6
    Path("b.json").write_text(json.dumps(read("a.json") | {"sweep": runs}))
    status, _, err = bench(capsys, *sweep, "--baseline", "b.json")
    assert (status, err.count("regression")) == (1, 1)
    assert "regression: backends CpuRef, batch size 2:" in err


def test_a_bound_that_cannot_be_met_fails(capsys):
    status, out, err = bench(capsys, "--scenario", "server", "--max-p99", 1e-6)
    assert status == 1 and "arrivals/s" in out and "p99 was over" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--time 0", "--time must be"),
        ("--time nan", "--time must be"),
        ("--time inf", "--time must be"),
        ("--warmup -1", "--warmup must be"),
        ("--iterations 0", "--iterations must be"),
        ("--time 1 --iterations 5", "exclude each other"),
        ("--threads 0", "--threads must be"),
        ("--batch-size -2", "--batch-size must be"),
        ("--seed -1", "--seed must be"),
        ("--tolerance -1", "--tolerance must be"),
        ("--in-process --address pi:6379", "exclude each other"),
        ("--scenario server", "needs --max-p99"),
        ("--rate 5", "only to --scenario server"),
        ("--scenario single-stream --concurrency 2", "only to --scenario offline"),
        ("--shape 1,9,9,1", "does not fit"),
        ("--shape nope=1", "no input 'nope'"),
        ("--shape 1,a", "is not like"),
        ("--shape 1 --shape 2", "more than one shape"),
        ("--mean 3", "only to the photos"),
        ("--inputs missing", "missing"),
        ("--inputs broken.png", "the input broken.png"),
        ("--json missing/a.json", "cannot write"),
        ("--csv .", "cannot write"),
        ("--trace missing/a.json", "cannot write"),
        ("--json a --trace a", "something else too"),
        ("--json model.tflite", "it would replace the input"),
        ("--json --csv", "only one"),
        ("--plot a.gif", "a plot is one of"),
        ("--sweep threads=1,0", "--threads must be"),
        ("--sweep threads", "is not like"),
        ("--sweep colour=1", "a sweep varies"),
        ("--sweep threads=1,2 --threads 1", "both given and swept"),
        ("--sweep threads=1,2 --trace a.json", "one run"),
        ("--baseline missing.json", "cannot read"),
        ("--baseline broken.png", "is not what"),
    ],
)
def test_bad_options_are_refused_before_any_work(capsys, monkeypatch, arguments, cause):
    for name in ("Runtime", "compile"):
        monkeypatch.setattr(shoal, name, lambda *_, **__: pytest.fail("work began"), raising=False)
    shutil.copy(demo.MODEL, "model.tflite")
    Path("broken.png").write_text("[1]")
    status, out, err = command(capsys, "bench", "model.tflite", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert sorted(path.name for path in Path().iterdir()) == ["broken.png", "model.tflite"]


def test_a_late_backend_of_a_sweep_is_refused_before_its_first_run(capsys):
    status, _, err = bench(capsys, "--sweep", "backends=CpuRef,CpuRev")
    assert (status, err.count("\n")) == (2, 1)
    assert "did you mean CpuRef" in err


def test_run_refuses_a_trace_that_cannot_be_written(capsys):
    arguments = demo.MODEL, "x.npy", "-o", "out.jsonl", *HERE
    status, _, err = command(capsys, "run", *arguments, "--trace", "missing/a.json")
    assert status == 2 and "cannot write" in err


def test_the_chart_of_peers_has_each_model_s_ratio(monkeypatch):
    models = [
        {"name": "first", "shoal_ms": 2.0, "peer": "LiteRT", "peer_ms": 3.0},
        {"name": "second", "shoal_ms": 4.0, "peer": "OpenVINO", "peer_ms": 2.0},
    ]
    Path("times.json").write_text(json.dumps(times := {"cpu": "a CPU", "models": models}))
    script = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    assert [bar.get_width() for bar in script["chart"](times).axes[0].patches] == [0.5, 1.5]
    monkeypatch.setattr(sys, "argv", ["chart.py", "times.json", "peers.svg"])
    script["main"]()
    assert "geometric mean 0.87" in Path("peers.svg").read_text()
