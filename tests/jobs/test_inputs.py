"""Which files become items, under which ids."""

import glob
import os
import subprocess
import sys
from pathlib import Path

import pytest

from shoal import InputError, demo

from support.jobs import HERE, command, digit_job, ids, rows, save_digits, write
from support.media import moving, save_video


def test_a_folder_is_read_recursively_and_the_rest_is_counted():
    photos = ["A.JPG", "b.Jpeg", "c.png", "d/e.BMP", "d/f/g.webp", "h.TIF", "i.tiff"]
    others = [".hidden.png", "notes.txt", ".git/a.png", "d/._e.BMP"]
    classes = save_digits(*(f"in/{name}" for name in photos + others))
    summary = digit_job("in")
    assert [(row["id"], row["top"][0]["index"]) for row in rows()] == list(
        zip(photos, classes, strict=False)
    )
    assert summary.skipped == {"hidden": 3, ".txt": 1}


def test_a_phones_folder_gets_its_rows_and_a_count_of_the_rest(capsys):
    photos = ["a.HEIC", "b.avif", "c.gif", "d.MPO", "e.heif"]
    save_digits(*(f"in/{name}" for name in [*photos, "a.DNG", "b.dng", "a.AAE", "README"]))
    save_video("in/f.MOV", moving(2))
    status, out, _ = command(capsys, "run", demo.MODEL, "in", "-o", "out.jsonl", *HERE)
    assert (status, ids()) == (0, [*photos, "f.MOV", "f.MOV"])
    assert "skipped: 2 .dng, 1 without extension, 1 .aae" in out


@pytest.mark.parametrize("given", [["in"], ["in/**/*.png"], ["in/*"], "shell"])
def test_thumbnails_and_bins_are_skipped(given):
    folders = ["@eaDir/a.png", "#recycle", "@Recycle", "$Recycle.Bin/S-1", "__MACOSX", "LOST.DIR"]
    folders += [".Trash-1000", "recycled/@eaDir", "recycled"]
    save_digits("in/a.png", *(f"in/{folder}/b.png" for folder in folders))
    digit_job(sorted(glob.glob("in/*")) if given == "shell" else given)  # noqa: PTH207
    assert [id.removeprefix("in/") for id in ids()] == ["a.png", "recycled/b.png"]


@pytest.mark.parametrize("given", ["#recycle", "#recycle/*.png"])
def test_a_bin_is_read_when_it_is_asked_for(given):
    save_digits("#recycle/a.png")
    digit_job(given)
    assert ids() == ["a.png"]


def test_a_folder_that_cannot_be_read_is_an_error_row(monkeypatch):
    def scandir(path, real=os.scandir):  # root may read any folder
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    save_digits("in/a.png", "in/locked/b.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert digit_job("in").failed == 1
    assert rows()[1] == {"id": "locked/", "error": "cannot read the folder: Permission denied"}
    assert digit_job("in").failed == 0
    assert ids() == ["a.png", "locked/b.png"]


@pytest.mark.parametrize(("suffix", "options"), [(".npy", {}), (".dcm", {"preprocess": len})])
def test_a_stray_photo_does_not_displace_a_folders_items(suffix, options):
    save_digits("in/cover.png", f"in/a{suffix}", f"in/b{suffix}")
    with pytest.raises(InputError, match=f"more {suffix} files than .png files"):
        digit_job("in", **options)


@pytest.mark.parametrize("given", ["in", "in/*.png", "list.txt"])
def test_any_name_comes_back_as_it_was(given):
    names = ["#1.png", "100%25.png", "[x].png", "a b.png", "猫.png", os.fsdecode(b"\xff\xfe.png")]
    save_digits(*(f"in/{name}" for name in names))
    write("in/list.txt", os.fsencode("\n".join(names)))
    assert digit_job(given.replace("list", "in/list")).failed == 0
    assert ids() == names
    assert digit_job(given.replace("list", "in/list")).ran == 0


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["day1/a.png"], ["a.png"]),
        (["day1", "day2/"], ["day1/a.png", "day1/x/b.png", "day2/a.png"]),
        (["day2/a.png", "day1/a.png"], ["day2/a.png", "day1/a.png"]),
        (["day1", "day1/a.png"], ["day1/a.png", "day1/x/b.png"]),
        (["day*/a.png"], ["day1/a.png", "day2/a.png"]),
        (["day1/**/*.png"], ["a.png", "x/b.png"]),
        (["day?"], ["day1/a.png", "day1/x/b.png", "day2/a.png"]),
    ],
)
def test_ids(given, expected):
    save_digits("day1/a.png", "day1/x/b.png", "day2/a.png")
    digit_job(given)
    assert ids() == expected


@pytest.mark.parametrize(
    "text",
    [
        "in/b.png\nin/a.png",
        "\ufeffin/b.png\r\n\r\nin/a.png\r\n",
        '"in\\b.png"\n  in/a.png \t\n',
    ],
)
def test_a_list_file_keeps_its_order_however_it_is_saved(text):
    save_digits("in/a.png", "in/b.png")
    assert digit_job(write("list.txt", text)).failed == 0
    assert ids() == ["in/b.png", "in/a.png"]


FIND_LISTED = """
from shoal.jobs.sources.inputs import find_inputs
from shoal.jobs.sources.kinds import Reads
from shoal.jobs.text import normalized
(item,) = find_inputs(["list.txt"], Reads(), own=[], notify=print)
assert item.read() == b""
assert normalized(item.id) == "\\xe9.png"  # as a table of true classes has it
"""


def test_a_list_names_its_files_in_utf8_whatever_the_locale():
    write("é.png", "")
    write("list.txt", "é.png")
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", FIND_LISTED], env=variables, check=True)


def test_a_listed_path_that_could_mean_two_files_is_refused():
    save_digits("a.png", "in/a.png")
    with pytest.raises(InputError, match="both beside the list and in the current folder"):
        digit_job(write("in/list.txt", "a.png"))


def test_each_unreadable_file_costs_one_error_row():
    save_digits("in/a.png", "in/z.png")
    write("in/cut.png", Path("in/a.png").read_bytes()[:60])
    write("in/empty.jpg", "")
    write("in/text.jpg", "<html>")
    Path("in/link.png").symlink_to("nowhere")
    os.mkfifo("in/pipe.png")
    summary = digit_job("in")
    assert (summary.total, summary.failed) == (7, 5)
    assert {row["id"]: row["error"].split(":")[0] for row in rows() if "error" in row} == {
        "cut.png": "the photo is damaged",
        "empty.jpg": "the file is empty",
        "link.png": "cannot read the file",
        "pipe.png": "not a regular file",
        "text.jpg": "not a JPEG, PNG, HEIC, AVIF, WebP, GIF, BMP or TIFF photo",
    }


def test_links_are_followed_but_not_in_circles():
    save_digits("in/a.png", "elsewhere/b.png")
    Path("in/more").symlink_to("../elsewhere")
    Path("in/self").symlink_to(".")
    digit_job("in")
    assert ids() == ["a.png", "more/b.png"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent", "no such file or folder: absent"),
        ("in/*.jpg", "nothing matches"),
        ("in", "no photos, videos or array rows in in .skipped 1 .txt: notes.txt"),
        ("in/notes.txt", "read as a list of files, and none of them exists"),
    ],
)
def test_a_job_with_no_items_is_refused_and_writes_nothing(given, message):
    write("in/notes.txt", "hello")
    with pytest.raises(InputError, match=message):
        digit_job(given)
    assert not list(Path().glob("out*"))


def test_a_limit_can_be_raised_later():
    save_digits("in/a.png", "in/b.png", "in/c.png")
    digit_job("in", limit=2)
    assert ids() == ["a.png", "b.png"]
    assert digit_job("in").ran == 1
    assert "kept 2 earlier rows beyond --limit" in digit_job("in", limit=1).notices
    assert ids() == ["a.png", "b.png", "c.png"]
