"""`shoal run` and `shoal demo` as a user meets them."""

import os
import pty
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from shoal import demo

from support.jobs import HERE, command, rows, save_digits, spawn, write
from support.litert import reference

RUN = ("run", demo.MODEL, "in", "-o", "out.jsonl")


@pytest.fixture(autouse=True)
def classes(in_a_new_folder):
    return save_digits("in/a.png", "in/b.png")


def test_a_job_says_what_it_uses_and_who_did_the_work(capsys, classes):
    truth = write("truth.csv", f"a.png,{classes[0]}")
    status, out, err = command(capsys, *RUN, "--top-k", 2, "--truth", truth, *HERE)
    assert status == 0
    assert [line.split(":")[0] for line in err.splitlines()[:4]] == [
        "photos",
        "pixels",
        "task",
        "labels",
    ]
    assert re.search(r"^\d of 2, [\d.,]+ items/s$", err, re.MULTILINE)  # too soon for the time left
    assert re.match(r"2 items in [\d.]+ s: [\d.,]+ items/s\nboard +backend +items", out)
    assert re.search(r"CpuRef +2 .* 2 Conv", out)
    assert "top-1 100.0%, top-5 100.0% of 1 scored; 0 failed, 1 unmatched" in out
    assert "\x1b" not in out + err


def test_an_unreadable_photo_costs_one_row_and_status_3(capsys):
    write("in/[red]\x1b.png", "not a photo")
    for _ in range(2):
        status, out, _ = command(capsys, *RUN, *HERE)
        assert status == 3
        assert "out.jsonl: 3 rows, 1 failed" in out
    assert ["error" in row for row in rows()] == [True, False, False]
    assert (
        r"failed: [red]\x1b.png: not a JPEG" in command(capsys, *RUN, *HERE, "--retry-failed").out
    )


@pytest.mark.parametrize(
    ("model", "given", "flags", "cause"),
    [
        ("absent.tflite", "in", (), "absent.tflite"),
        ("cut.tflite", "in", (), "cut.tflite"),
        ("in/a.png", "in", (), "a.png"),
        ("in", "in", (), "holds no .onnx or .tflite file"),
        (demo.MODEL, "in", ("--backends", "CpuAc", "--in-process"), "CpuAcc"),
        (demo.MODEL, "wide.npy", (), "must have shape [1, 8, 8, 1], not [9, 9, 1]"),
        (demo.MODEL, "in", ("--labels", "absent.txt"), "absent.txt"),
        (demo.MODEL, "in", ("--mean", "grey"), "'grey' is not a number"),
        (demo.MODEL, "in", ("--topk", "1"), "--top-k"),
        (demo.MODEL, "in", ("--in-process", "--address", "127.0.0.1:1"), "exclude each other"),
        (demo.MODEL, "in", ("--address", ""), "address is HOST:PORT"),
        (demo.MODEL, "in", ("--address", "pi:x"), "address is HOST:PORT"),
        (demo.MODEL, "in", ("--trace", "out.jsonl.resume"), "given for something else"),
    ],
)
def test_a_mistake_gives_one_line_status_2_and_no_files(capsys, model, given, flags, cause):
    write("cut.tflite", demo.MODEL.read_bytes()[:4000])
    np.save("wide.npy", np.zeros((2, 9, 9, 1), np.int8))
    status, out, err = command(capsys, "run", model, given, "-o", "out.jsonl", *flags)
    assert (status, out) == (2, "")
    assert err.startswith("shoal: ") and err.count("\n") == 1 and cause in err
    assert not list(Path().glob("out*"))


def test_help_lists_the_commands(capsys):
    status, out, _ = command(capsys, "--help")
    assert status == 0 and re.search(r"\n  demo .*\n  run ", out, re.DOTALL)


def test_a_terminal_gets_one_line_that_is_redrawn_in_any_locale():
    write("in/猫.png", "")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "ascii"}
    with spawn(*RUN, *HERE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other side has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
        out, _ = process.communicate()
    os.close(screen)
    assert process.returncode == 3 and r"failed: \u732b.png" in out
    assert re.search(rb"\r\x1b\[2K[^\n]*3 of 3, 1 failed, [\d.,]+ items/s", shown)


def test_the_demo_runs_on_actors_and_agrees_with_litert(capsys, embedded_ray):
    status, out, err = command(capsys, "demo", "--keep", "kept")
    assert status == 0, err
    assert re.search(r"CpuAcc +359 .* 2 Conv", out)
    with np.load(demo.HERE / "digits.npz") as data:
        images, labels = (data["images"] - 128).view(np.int8), data["labels"]
    best = [reference(demo.MODEL, image.reshape(1, 8, 8, 1))[0].argmax() for image in images]
    assert [row["top"][0]["index"] for row in rows("kept/top3.jsonl")] == best
    assert f"top-1 {np.mean(best == labels):.1%}" in out and np.mean(best == labels) > 0.97
    assert command(capsys, "demo", "--keep", "kept").status == 2
