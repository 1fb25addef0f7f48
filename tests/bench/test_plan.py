import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from pytest import approx

import shoal
from shoal import demo
from shoal.api.opening import NetworkOptions
from shoal.bench.options import InputOptions
from shoal.diagnosis.outline import outline
from shoal.diagnosis.picture import BUILT_IN_COLOURS, draw
from shoal.graph.builder import Builder
from shoal.graph.ops import Add, Gather

from support.cluster import as_model, chain, fork, plugin
from support.jobs import HERE, command
from support.needs import tool

AWKWARD = r'<b>"\N]&amp;[red]'


def plan(capsys, monkeypatch, model, *arguments):
    monkeypatch.setattr("shoal.api.arguments.load", lambda path, **_: model)
    return command(capsys, "plan", "made.tflite", *arguments)


def svg_lines(path):
    return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]


@pytest.mark.parametrize("where", [["--in-process"], []], ids=["in process", "on actors"])
def test_a_split_plan_has_its_subgraphs_cuts_rate_and_reasons(
    capsys, monkeypatch, request, tmp_path, where
):
    if not where:
        request.getfixturevalue("embedded_ray")
    plugin(tmp_path, "Npu", supports="node.name != 'join'", running="time.sleep(0.005)")
    options = "--backends", "Npu,CpuRef", "--plugin-dir", ".", "--json", "plan.json"
    status, out, _ = plan(capsys, monkeypatch, fork(), *options, *where)
    document = json.loads(Path("plan.json").read_text())
    (lane,) = document["lanes"]
    assert status == 0
    assert [(part["backend"], part["nodes"]) for part in lane["subgraphs"]] == [
        ("Npu", ["left", "right"]),
        ("CpuRef", ["join"]),
    ]
    cuts = {(cut["source"], cut["target"]): cut["bytes"] for cut in lane["cuts"]}
    assert cuts == {(None, 1): 32, (1, 2): 64, (1, None): 32, (2, None): 32}
    assert lane["subgraphs"][0]["ms"] >= 5
    assert 0 < document["items_per_second"] == lane["items_per_second"] <= 200
    reason = "not its kind of node"
    refusal = {"refused_by": "Npu", "operator": "Add", "reason": reason, "nodes": ["join"]}
    assert document["fallbacks"] == [refusal]
    assert reason in out and "1 -> 2" in out and "items/s predicted" in out


def test_names_stay_text_in_every_format(capsys, monkeypatch):
    tool("dot")
    builder = Builder()
    x = builder.input(AWKWARD, (1, 4), np.float32)
    graph = builder.finish({"y\x1b[2J\n\\": builder.apply(Add(), x, x)})
    model = replace(as_model(graph), name=AWKWARD)
    files = "--json", "plan.json", "--picture", "plan.svg"
    _, out, _ = plan(capsys, monkeypatch, model, *HERE, *files)
    assert AWKWARD in out and "\x1b" not in out
    assert json.loads(Path("plan.json").read_text())["inputs"][0]["name"] == AWKWARD
    lines = svg_lines("plan.svg")
    assert AWKWARD in lines and "y\\x1b[2J\\n\\" in lines
    assert lines[0].startswith(f"{AWKWARD}: ")
    assert BUILT_IN_COLOURS["CpuRef"] in Path("plan.svg").read_text()


def test_boards_that_do_the_same_are_drawn_once():
    tool("dot")
    found = outline(chain(), NetworkOptions(["CpuRef"], in_process=True), InputOptions())
    (lane,) = found.lanes
    lanes = [
        replace(lane, subgraphs=[replace(lane.subgraphs[0], board=board, backend=backend)])
        for board, backend in (("pi1", "CpuAcc"), ("pi2", "CpuAcc"), ("rock", "Rknn"))
    ]
    draw(replace(found, lanes=lanes), Path("plan.svg"))
    lines = svg_lines("plan.svg")
    assert (lines.count("CpuAcc"), lines.count("Rknn")) == (1, 1)
    assert any(line.startswith("2 lanes") and line.endswith("on pi1, pi2") for line in lines)


def test_cuts_are_sized_for_the_shape_given():
    found = outline(
        chain(rows=None), NetworkOptions(["CpuRef"], in_process=True), InputOptions(shape=(5, 8))
    )
    (lane,) = found.lanes
    assert [cut.bytes for cut in lane.cuts] == [160, 160]
    assert found.items_per_second == approx(1000 / lane.subgraphs[0].ms)


def test_a_model_that_random_items_do_not_suit_still_has_a_plan(capsys, monkeypatch):
    builder = Builder()
    index = builder.input("index", (8,), np.uint8)
    picked = builder.apply(Gather(0), builder.constant([1, 2], np.float32), index)
    status, out, _ = plan(capsys, monkeypatch, as_model(builder.finish({"y": picked})), *HERE)
    assert status == 0 and "1 Gather" in out and "only estimates" in out


@pytest.mark.parametrize(
    "arguments", ["--picture a.gif", "--picture no/a.dot", "--json no/a.json", "--shape 1,2,3"]
)
def test_bad_options_are_refused_before_ray_starts(capsys, monkeypatch, arguments):
    monkeypatch.setattr(shoal, "Runtime", lambda *_, **__: pytest.fail("it began"), raising=False)
    assert command(capsys, "plan", demo.MODEL, *arguments.split()).status == 2


def test_without_graphviz_there_is_still_the_source(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    status, _, err = command(capsys, "plan", demo.MODEL, *HERE, "--picture", "plan.png")
    assert status == 2 and "needs Graphviz" in err
    assert command(capsys, "plan", demo.MODEL, *HERE, "--picture", "plan.dot").status == 0
    assert Path("plan.dot").read_text().startswith("digraph")
