"""Whatever happens to a job, running it again gives an undisturbed run's results."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from shoal import InputError, demo

from support.jobs import (
    HERE,
    SHOAL,
    digit_job,
    echo,
    ids,
    job,
    line_count,
    rows,
    save_digits,
    spawn,
    wait_until,
    write,
)
from support.needs import require, tool

NAMES = [f"in/{number:02}.png" for number in range(12)]


@pytest.fixture(autouse=True)
def classes(in_a_new_folder):
    return save_digits(*NAMES)


def content(name):
    return Path(name).read_bytes()


def assert_undisturbed(results="out.jsonl", **options):
    clean = f"clean{Path(results).suffix}"
    digit_job("in", clean, overwrite=True, **options)
    assert content(results) == content(clean)


@pytest.mark.parametrize(("results", "top_k"), [("o.jsonl", 1), ("o.csv", 1), ("o.npz", None)])
def test_the_same_call_continues(results, top_k):
    digit_job("in", results, top_k=top_k, limit=5)
    summary = digit_job("in", results, top_k=top_k)
    assert (summary.ran, summary.notices[-1]) == (7, "resuming: 5 done, 7 left")
    assert_undisturbed(results, top_k=top_k)


@pytest.mark.parametrize(("results", "top_k"), [("o.jsonl", 1), ("o.csv", 1), ("o.npz", None)])
def test_results_that_are_torn_anywhere_are_mended(results, top_k):
    digit_job("in", results, top_k=top_k)
    whole = content(results)
    for torn in (b"", whole[:1], whole[:50], whole[:-1], whole[:-20] + bytes(20)):
        write(results, torn)
        assert digit_job("in", results, top_k=top_k).ran == 0
        assert content(results) == whole


def test_new_changed_and_removed_files_are_picked_up():
    digit_job("in")
    shutil.copy("in/01.png", "in/00a.png")
    shutil.copy("in/02.png", "in/05.png")
    Path("in/07.png").unlink()
    summary = digit_job("in", prune=True)
    assert summary.ran == 2
    assert "dropped 1 earlier row whose input is gone or out of reach (07.png)" in summary.notices
    assert_undisturbed()


def test_failures_are_kept_until_they_are_retried():
    def flaky(outputs):
        return Path("wanted").read_text()

    options = {"top_k": None, "postprocess": flaky}
    assert digit_job("in", **options).failed == 12
    write("wanted", "here")
    again = digit_job("in", **options)
    assert (again.ran, again.failed) == (0, 12)
    retried = digit_job("in", retry_failed=True, **options)
    assert (retried.ran, retried.failed) == (12, 0)
    assert_undisturbed(**options)


def test_a_job_can_move_with_its_inputs():
    digit_job("in", limit=4)
    Path("moved").mkdir()
    for name in ("in", "out.jsonl", "out.jsonl.resume"):
        shutil.move(name, "moved")
    assert digit_job("moved/in", "moved/out.jsonl").ran == 8


def test_deleting_the_results_starts_over():
    digit_job("in")
    Path("out.jsonl").unlink()
    assert digit_job("in", top_k=2).ran == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": echo((1, 8, 8, 1), np.uint8), "top_k": None}, "the model was sha256 "),
        ({"top_k": 2}, "--top-k was 1, now 2"),
        ({"softmax": True}, "--softmax was off, now on"),
        ({"mean": 5}, "--mean was not set, now 5"),
        ({"resize": "stretch"}, "--resize was crop, now stretch"),
        ({"labels": "labels.txt"}, "--labels was not set"),
        ({"inputs": "copy"}, "INPUT was in, now copy"),
    ],
)
def test_another_job_on_the_same_results_is_refused(change, message):
    write("labels.txt", "\n".join(demo.NAMES))
    shutil.copytree("in", "copy")
    first = {"model": demo.MODEL, "inputs": "in", "top_k": 1}
    job(**first, limit=3)
    before = content("out.jsonl")
    with pytest.raises(InputError, match=message):
        job(**first | change)
    assert content("out.jsonl") == before
    assert job(**first | change, overwrite=True).ran == len(ids()) == 12


def test_an_edited_hook_is_another_job():
    write("hook.py", "def f(outputs): return 1")
    job(demo.MODEL, "in", postprocess="hook.py:f")
    write("hook.py", "def f(outputs): return 2")
    with pytest.raises(InputError, match=r"--postprocess was hook\.py:f"):
        job(demo.MODEL, "in", postprocess="hook.py:f")


@pytest.mark.parametrize("had_a_job", [False, True])
@pytest.mark.parametrize("results", ["o.jsonl", "o.csv", "o.npz"])
@pytest.mark.parametrize("text", [b"my thesis", b'{"id": 1}\n', b"id,name\n"])
def test_a_file_that_shoal_did_not_write_is_left_alone(text, results, had_a_job):
    if had_a_job:
        job(demo.MODEL, "in", results, limit=1)
    write(results, text)
    with pytest.raises(InputError, match="--overwrite"):
        job(demo.MODEL, "in", results)
    assert content(results) == text


def test_other_arrays_in_place_of_the_results_are_left_alone():
    job(demo.MODEL, "in", "out.npz")
    np.savez("out.npz", ids=np.arange(100))
    with pytest.raises(InputError, match="holds what Shoal did not write"):
        job(demo.MODEL, "in", "out.npz")


def test_a_damaged_record_is_refused_until_overwritten():
    digit_job("in")
    write("out.jsonl.resume", "damaged" * 100)
    with pytest.raises(InputError, match="is damaged or not a resume record"):
        digit_job("in")
    assert digit_job("in", overwrite=True).ran == 12


def test_the_record_is_as_documented_and_a_later_version_is_refused(classes):
    digit_job("in", limit=1)
    with closing(sqlite3.connect("out.jsonl.resume")) as record:
        assert record.execute("PRAGMA application_id").fetchone() == (0x53484F4C,)
        assert record.execute("PRAGMA user_version").fetchone() == (3,)
        assert dict(record.execute("SELECT name, value FROM settings"))["--top-k"] == "1"
        ((id, stamp, ranking, row),) = record.execute("SELECT id, stamp, ranking, row FROM rows")
        record.execute("PRAGMA user_version = 4")
    status = Path(NAMES[0]).stat()
    assert (id, stamp) == (b"00.png", f"{status.st_size}:{status.st_mtime_ns}")
    assert (int(ranking.split()[0]), row) == (classes[0], content("out.jsonl"))
    with pytest.raises(InputError, match="has format 4, and this Shoal reads 3"):
        digit_job("in")


def test_rows_are_saved_while_a_later_item_is_stuck():
    def second_waits_for_the_firsts_row(line):
        wait_until(lambda: line_count("out.jsonl") == int(line), seconds=20)
        return np.array([float(line)])

    summary = job(echo((1,)), write("in.txt", "0\n1"), preprocess=second_waits_for_the_firsts_row)
    assert (summary.ran, summary.failed) == (2, 0)


SLOW = """
import os, time

def best(outputs):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return int(outputs["scores"].argmax())
"""


def test_a_job_survives_kill_and_ctrl_c_and_admits_no_second_job():
    write("slow.py", SLOW)
    np.save("x.npy", np.random.default_rng(0).integers(-128, 128, (300, 8, 8, 1), np.int8))
    arguments = ("run", demo.MODEL, "x.npy", "-o", "out.jsonl", "--postprocess", "slow.py:best")
    for ending, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        before = line_count("out.jsonl")
        with spawn(*arguments, *HERE, env=os.environ | {"PAUSE": "0.3"}) as process:
            wait_until(lambda before=before: line_count("out.jsonl") > before)
            with pytest.raises(InputError, match="another job is writing these results"):
                job(demo.MODEL, "x.npy", overwrite=True)
            process.send_signal(ending)
            _, said = process.communicate()
        assert process.returncode == status
    assert said.endswith("left: run it again to continue\n\nshoal: interrupted\n")
    saved = len(rows())
    assert job(demo.MODEL, "x.npy", postprocess="slow.py:best").ran == 300 - saved
    job(demo.MODEL, "x.npy", "clean.jsonl", postprocess="slow.py:best")
    assert content("out.jsonl") == content("clean.jsonl")


@pytest.mark.parametrize("kilobytes", [8, 150])
def test_a_full_disk_stops_the_job_and_loses_nothing(kilobytes):
    require(os.geteuid() == 0, "mounting a small disk needs root")
    write("wide.py", "def row(outputs): return [outputs['scores']] * 100")
    save_digits(*(f"in/{number:02}.png" for number in range(40)))
    Path("disk").mkdir()
    # The small disk exists only in this shell's namespace. Its files are then moved to a larger.
    script = f"""mount -t tmpfs -o size={kilobytes}k none disk; "$@"; status=$?
        cp -r disk kept; umount disk; mv -T kept disk; exit $status"""
    run = ("run", demo.MODEL, "in", "-o", "disk/out.jsonl", "--postprocess", "wide.py:row", *HERE)
    full = subprocess.run(
        [tool("unshare"), "-m", "sh", "-c", script, "sh", *SHOAL, *run],
        capture_output=True,
        text=True,
    )
    assert full.returncode == 1
    assert full.stderr.splitlines()[-1].startswith("shoal: cannot write ")
    options = {"top_k": None, "postprocess": "wide.py:row"}
    saved = line_count("disk/out.jsonl")
    assert digit_job("in", "disk/out.jsonl", **options).ran <= 40 - saved
    assert_undisturbed("disk/out.jsonl", **options)
