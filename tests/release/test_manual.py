"""The manual's examples run, and its commands and links are real."""

import doctest
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import click
import pytest

import shoal
from shoal import cli, demo

from support.jobs import echo, job, rows, write
from support.manual import PAGES, blocks, commands
from support.needs import ROOT, corpus, require, tool
from support.opencl import gpu_acc

# What a page's examples take from the corpus.
MODELS = {
    "models.md": {
        "mobilenet.tflite": "models/coral_mobilenet_v1_0.25_128_quant.tflite",
        "lstm.tflite": "models/coral_keras_lstm_mnist_ptq.tflite",
    },
    "streams.md": {
        "wake_word.tflite": "recent/microwakeword_okay_nabu.tflite",
        "features.npy": "recent/okay_nabu_features.npy",
        "silero_vad.onnx": "models/silero_vad.onnx",
    },
}
# Added to a command that has the word. No verdict may depend on this machine's speed.
HURRY = {
    "bench": "--time 0.05 --warmup 0",
    "--max-p99": "--max-p99 1e6 --rate 100",
    "--baseline": "--tolerance 1e9",
}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The one that `shoal demo --keep` leaves."""
    monkeypatch.chdir(tmp_path)
    demo.lay_out(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_print_what_they_say(page, folder, embedded_ray, capsys):
    """A comment at the start of a line is output, in which `...` stands for anything."""
    for name in "net.tflite", "net_edgetpu.tflite":
        shutil.copy(demo.MODEL, name)
    for name, model in MODELS.get(page, {}).items():
        shutil.copy(corpus(model), name)
    if page == "gpu.md":
        gpu_acc().close()
    code = "\n".join(blocks(page, "python"))
    exec(code, {"__name__": "example"})
    wanted, printed = "".join(re.findall(r"^# (.*\n)", code, re.M)), capsys.readouterr().out
    assert wanted
    assert doctest.OutputChecker().check_output(wanted, printed, doctest.ELLIPSIS), printed


@pytest.mark.parametrize("page", ["jobs.md", "benchmarking.md"])
def test_commands_on_the_demos_files_succeed(page, folder, embedded_ray):
    tool("dot")
    chosen = [words for words in commands(page) if demo.MODEL.name in words]
    assert chosen
    for words in chosen:
        added = " ".join(flags for word, flags in HURRY.items() if word in words)
        assert cli.invoke([*words, *added.split()]) == 0, words


def test_the_page_on_boards_compares_with_both_peers(folder):
    shutil.copy(demo.MODEL, "net.tflite")
    shutil.copy(ROOT / "tests/stored/samples/1/net.onnx", "net.onnx")
    (words,) = (words for words in commands("boards.md") if "--sweep" in words)
    assert cli.invoke([*words, *HURRY["bench"].split()]) == 0
    runs = json.loads(Path("report.json").read_text())["sweep"]
    backends = [run["devices"][0]["backend"] for run in runs]
    assert backends == ["CpuAcc", "LiteRt", "CpuAcc", "OnnxRuntime"]


def test_the_readme_draws_what_is_in_a_photo(tmp_path, monkeypatch, embedded_ray):
    monkeypatch.chdir(tmp_path)
    write("photos/cat.bmp", corpus("inputs", "samples", "cat.bmp").read_bytes())
    model = corpus("recent", "ultralytics_yolo26n_dynrange.tflite")
    ours = {"~/Pictures": "photos", "yolo26n.onnx": str(model)}
    (words,) = (words for words in commands("README.md") if words[0] == "run")
    assert cli.invoke([ours.get(word, word) for word in words]) == 0
    assert Path("boxes.csv").read_text().splitlines()[1].startswith("cat.bmp,15,cat,0.")
    assert Path("seen/cat.bmp.jpg").is_file()


def test_the_page_on_jobs_names_what_is_in_a_photo(tmp_path, monkeypatch, embedded_ray):
    monkeypatch.chdir(tmp_path)
    write("photos/fish.jpg", corpus("inputs", "imagenet200", "0000_n01440764.jpg").read_bytes())
    script, *arguments = re.search(r"^python (.*)", PAGES["jobs.md"].read_text(), re.M)[1].split()
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    try:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    except OSError as error:
        require(False, f"cannot download the weights: {error}")
    (words,) = (words for words in commands("jobs.md") if "resnet50.onnx" in words)
    assert cli.invoke([word.replace("~/Pictures", "photos") for word in words]) == 0
    assert Path("top5.csv").read_text().splitlines()[1].startswith("fish.jpg,0,tench,0.")


def test_the_hooks_of_the_page_on_jobs_run(folder):
    write("hooks.py", blocks("jobs.md", "python")[1])
    write("in/a.raw", b"banana")
    job(echo((256,)), "in", preprocess="hooks.py:prepare", postprocess="hooks.py:describe")
    assert rows() == [{"id": "a.raw", "best": ord("a"), "bytes": 6}]


def test_the_edge_tpu_plug_in_loads_and_looks_for_its_library(folder):
    write("plugins/tpu.py", blocks("peers.md", "python")[2].replace("libedgetpu", "libabsent"))
    with pytest.raises(shoal.BackendError, match=r"cannot load the delegate libabsent\.so\.1"):
        shoal.compile(demo.MODEL, "EdgeTpu", plugin_dirs=["plugins"])


def test_every_command_that_is_named_takes_its_flags():
    """Those that need a second board are only read. So are those in running text."""
    for page, path in PAGES.items():
        inline = re.findall(r"`shoal ([^`&]*)", path.read_text())
        for words in commands(page) + [text.split() for text in inline]:
            command = cli.shoal
            while isinstance(command, click.Group) and words and not words[0].startswith("-"):
                command = command.get_command(click.Context(command), words.pop(0))
                assert command, f"{page} names an unknown command"
            flags = {"--help", *(f for p in command.params for f in p.opts + p.secondary_opts)}
            named = {word.split()[0] for word in words if word.startswith("--")}
            assert named <= flags, (page, command.name)


def test_examples_import_only_public_names():
    listed = PAGES["interface.md"].read_text()
    sources = [path.read_text() for path in (*PAGES.values(), *ROOT.glob("examples/*.py"))]
    for module, names in re.findall(r"^from (shoal\S*) import (.*)", "\n".join(sources), re.M):
        for name in names.split(", "):
            assert re.search(rf"{module}\.{name}\b", listed)


def test_every_link_leads_somewhere():
    broken = []
    for page, path in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text()))
    assert PAGES.keys() - linked == {"README.md"}
