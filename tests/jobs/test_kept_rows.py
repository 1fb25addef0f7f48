"""A finished row stays until another replaces it, or until it is pruned."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from shoal import InputError, demo

from support.jobs import HERE, command, digit_job, echo, ids, job, rows, save_digits, write

NAMES = ["in/a.png", "in/drive/b.png", "in/drive/c.png", "in/e.png"]
FORMATS = pytest.mark.parametrize(
    ("results", "top_k"), [("o.jsonl", 1), ("o.csv", 1), ("o.npz", None)]
)


@pytest.fixture(autouse=True)
def photos(in_a_new_folder):
    save_digits(*NAMES)
    write("list.txt", "\n".join(NAMES))


def content(name):
    return Path(name).read_bytes()


def undisturbed(inputs, results, **options):
    digit_job(inputs, f"clean-{results}", overwrite=True, **options)
    return content(f"clean-{results}")


def said(summary, start):
    return [line for line in summary.notices if line.startswith(start)]


@FORMATS
@pytest.mark.parametrize("inputs", ["in", "in/**/*.png", "list.txt"])
def test_rows_outlast_an_absent_drive_until_they_are_pruned(inputs, results, top_k):
    digit_job(inputs, results, top_k=top_k)
    whole = content(results)
    Path("in/drive").rename("unmounted")
    Path("in/drive").mkdir()
    away = digit_job(inputs, results, top_k=top_k, retry_failed=True)
    assert (away.ran, away.failed, content(results)) == (0, 0, whole)
    assert "--prune" in said(away, "kept 2 earlier rows whose input is gone")[0]
    Path("unmounted").rename("in/drive")
    assert (digit_job(inputs, results, top_k=top_k).ran, content(results)) == (0, whole)
    shutil.rmtree("in/drive")
    assert said(digit_job(inputs, results, top_k=top_k, prune=True), "dropped 2 earlier rows")
    assert not said(digit_job(inputs, results, top_k=top_k), "kept")
    assert content(results) == undisturbed(inputs, results, top_k=top_k)


def test_new_rows_go_among_those_that_are_kept():
    digit_job("in")
    Path("in/e.png").rename("in/0.png")
    assert digit_job("in").ran == 1
    assert ids() == ["0.png", "a.png", "drive/b.png", "drive/c.png", "e.png"]


def test_an_empty_mount_point_is_refused_even_with_prune():
    digit_job("in")
    shutil.rmtree("in")
    Path("in").mkdir()
    with pytest.raises(InputError, match="no photos"):
        digit_job("in", prune=True)
    assert len(rows()) == 4


@FORMATS
def test_a_drive_that_goes_during_a_job_costs_no_row(results, top_k):
    digit_job("in", results, top_k=top_k, limit=2)
    before = content(results)
    os.utime("in/drive/b.png", (0, 0))

    def unmount(line):
        if line.startswith("resuming"):
            Path("in/drive").rename("unmounted")

    during = digit_job("in", results, top_k=top_k, limit=2, notify=unmount)
    assert (during.ran, during.failed, content(results)) == (0, 0, before)
    assert said(during, "kept 1 earlier row whose input is gone")
    Path("unmounted").rename("in/drive")
    assert digit_job("in", results, top_k=top_k, notify=unmount).failed == 1
    Path("unmounted").rename("in/drive")
    assert digit_job("in", results, top_k=top_k).ran == 2
    assert content(results) == undisturbed("in", results, top_k=top_k)


def test_a_folder_that_could_not_be_read_leaves_no_trace(monkeypatch):
    digit_job("in")
    whole, scandir = content("out.jsonl"), os.scandir

    def denied(folder):
        if str(folder).endswith("drive"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", denied)
        digit_job("in")
    assert sum("top" in row for row in rows()) == 4
    assert (digit_job("in").ran, content("out.jsonl")) == (0, whole)


@FORMATS
def test_rows_beyond_the_limit_stay_whatever_became_of_their_inputs(results, top_k):
    write("in/z.png", "not a photo")
    digit_job("in", results, top_k=top_k)
    whole = content(results)
    shutil.copy("in/a.png", "in/e.png")
    summary = digit_job("in", results, top_k=top_k, limit=1, retry_failed=True, prune=True)
    assert "kept 4 earlier rows beyond --limit (1 changed since)" in summary.notices
    assert content(results) == whole
    assert digit_job("in", results, top_k=top_k).ran == 1
    assert content(results) == undisturbed("in", results, top_k=top_k)


@FORMATS
@pytest.mark.parametrize("others", [[], ["more"]])
def test_an_input_under_another_name_keeps_its_rows_when_asked(others, results, top_k):
    save_digits("more/a.png")
    write("in/z.png", "not a photo")
    digit_job(["in", *others], results, top_k=top_k)
    Path("in").rename("=mounted")
    inputs = ["=mounted", *others]
    with pytest.raises(InputError, match=r"INPUT was in.*--keep-rows"):
        digit_job(inputs, results, top_k=top_k)
    assert digit_job(inputs, results, top_k=top_k, keep_rows=True).ran == 1  # the error row
    assert digit_job(inputs, results, top_k=top_k).ran == 0
    assert content(results) == undisturbed(inputs, results, top_k=top_k)


@FORMATS
def test_rows_follow_their_inputs_when_ids_change(results, top_k):
    np.save("x.npy", np.zeros((2, 8, 8, 1), np.int8))
    np.save("y.npy", np.ones((3, 8, 8, 1), np.int8))
    for inputs, new in [("x.npy", 2), (["x.npy", "y.npy"], 3), (["y.npy", "./x.npy"], 0)]:
        assert digit_job(inputs, results, top_k=top_k).ran == new
        assert content(results) == undisturbed(inputs, results, top_k=top_k)


def test_keep_rows_does_not_mix_options():
    digit_job("in")
    with pytest.raises(InputError, match="--top-k was 1, now 2; use --overwrite"):
        digit_job("in", top_k=2, keep_rows=True)


def test_the_command_has_both_flags(capsys):
    digit_job("in")
    Path("in").rename("moved")
    Path("moved/a.png").unlink()
    run = ("run", demo.MODEL, "moved", "-o", "out.jsonl", "--top-k", 1, *HERE)
    assert command(capsys, *run, "--keep-rows", "--prune").status == 0
    assert ids() == ["drive/b.png", "drive/c.png", "e.png"]


def test_an_array_that_was_cut_short_keeps_its_last_rows():
    np.save("x.npy", np.arange(4.0).reshape(4, 1))
    job(echo((1,)), "x.npy")
    np.save("x.npy", np.arange(2.0).reshape(2, 1))
    assert job(echo((1,)), "x.npy").ran == 2
    assert ids() == [0, 1, 2, 3]
