import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import shoal
from shoal import demo
from shoal.bench.figures import Latency
from shoal.bench.plot import plot

from support.jobs import command, write
from support.needs import ROOT

ONNX = ROOT / "tests/stored/samples/1/net.onnx"
BRIEF = ("--in-process", "--warmup", 0, "--iterations", 2)


def bench(capsys, *arguments):
    return command(capsys, "bench", *arguments, *BRIEF)


def test_each_peer_runs_the_models_of_its_format(capsys):
    words = demo.MODEL, ONNX, "--sweep", "backends=CpuRef,LiteRt,OnnxRuntime"
    status, out, _ = bench(capsys, *words, "--json", "a.json", "--plot", "a.svg")
    wanted = [
        ["digits.tflite", "CpuRef"],
        ["digits.tflite", "LiteRt"],
        ["net.onnx", "CpuRef"],
        ["net.onnx", "OnnxRuntime"],
    ]
    runs = json.loads(Path("a.json").read_text())["sweep"]
    assert status == 0
    assert [line.split()[:2] for line in out.splitlines()[3:7]] == wanted
    assert [[run["model"], run["devices"][0]["backend"]] for run in runs] == wanted
    assert all(f">{name}<" in Path("a.svg").read_text() for pair in wanted for name in pair)
    status, out, _ = bench(capsys, *words, "--baseline", "a.json", "--tolerance", 1e9)
    assert (status, out.count("against the baseline")) == (0, 4)


def test_files_of_one_name_go_by_their_paths(capsys):
    paths = [str(write(f"{kind}/$m$.tflite", demo.MODEL.read_bytes())) for kind in ("f32", "int8")]
    assert bench(capsys, *paths, "--csv", "a.csv")[0] == 0
    assert [row["model"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == paths


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.onnx"], "absent.onnx"),
        ([demo.MODEL], "is given twice"),
        (["b.onnx", "--backends", "LiteRt"], "LiteRt"),
        (["b.onnx", "--json", "b.onnx"], "b.onnx"),
        (["b.onnx", "--trace", "t.json"], "--trace records one run"),
        (["b.onnx", "--inputs", "digits"], "b.onnx: "),
    ],
)
def test_a_later_model_is_refused_before_the_first_run(capsys, tmp_path, words, cause):
    demo.lay_out(tmp_path)
    shutil.copy(ONNX, "b.onnx")
    status, out, err = bench(capsys, demo.MODEL, *words)
    assert (status, out) == (2, "")
    assert cause in err
    assert "items/s" not in err


def test_python_sweeps_models_on_one_ray(embedded_ray):
    models = [demo.MODEL, shoal.load(ONNX)]
    results = shoal.bench.sweep(models, {}, backends="CpuRef", warmup=0, iterations=2)
    assert [run.point for run in results] == [{"model": "digits.tflite"}, {"model": "net.onnx"}]


def test_the_plot_prints_the_median_at_its_own_height(monkeypatch):
    result = shoal.benchmark(ONNX, in_process=True, warmup=0, iterations=2)
    result = replace(result, latency_ms=Latency(1, 3, 2, 5, 40, 50), point={"threads": 1})
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, _: drawn.append(figure))
    plot([result], Path("a.png"))
    latency = drawn[0].axes[1]
    assert [(float(label.get_text()), label.xy[1]) for label in latency.texts] == [(2, 2)]
    assert sorted(bar.get_height() for bar in latency.patches) == [2, 40]
