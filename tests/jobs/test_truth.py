"""Accuracy against a table, as spreadsheets save it."""

from pathlib import Path

import numpy as np
import pytest

from shoal import InputError
from shoal.jobs import Accuracy

from support.jobs import echo, job, write

NAMES = ("cat", "dog, hound", "sea_lion", "owl", "elk", "bee", "ant")


def scores(data):
    """A file that holds N ranks N first, then N + 1, and so on round."""
    return np.roll(-np.arange(len(NAMES), dtype=np.float32), int(data))


def score_files(table):
    for name, content in {"a": "0", "b é": "0", "c": "2", "d": "damaged", "e": "0"}.items():
        write(f"in/{name}.png", content)
    files = {"labels": write("labels.txt", "\n".join(NAMES)), "truth": write("truth.csv", table)}
    return job(echo((1, len(NAMES))), "in", preprocess=scores, **files).accuracy


def score_rows(table, best=(2, 2, 0), classes=7):
    np.save("x.npy", np.eye(classes, dtype=np.float32)[list(best)])
    return job(echo((1, classes)), "x.npy", truth=write("truth.csv", table))


@pytest.mark.parametrize(
    "table",
    [
        "file,label\na.png,0\nb é.png,1\nc.png,0\nd.png,3\n",
        "a.png,0\nb é.png,1\nc.png,0\nd.png,3",
        "a.png,0.000e+00\nb\xa0é.png,1E+00\nc.png,0\nd.png,0.3e1",
        "\ufeffFile;Label\r\na.png;0\r\nb é.png;1\r\n;\r\nc.png;0\r\nd.png;3\r\n",
        "sep=;\nfile;label\na.png;0,0\nb é.png;1,0\nc.png;0,0\nd.png;3,0\n",
        "Class\tImage\n0\ta.png\n1\tb é.png\n0\tc.png\n3\td.png\n",
        'Trial 3,,\n,,\n,"file", "label"\n,"a.png", 0.0\n,"b é.png", 1\n,c.png,0\n,d.png,3\n',
        "n,file,label,size\n0,a.png,0,1\n1,b é.png,1,1\n2,c.png,0,1\n3,d.png,3,1\n",
        "file,label\na.png,Cat\nb é.png,hound\nc.png,cat\nd.png,sea lion\ne.png,\n",
        "file,label\nC:\\in\\a.png,0\nin/b e\u0301.png,1\n./c.png,0\nd,3\n",
    ],
)
def test_every_form_of_a_table_gives_the_same_score(table):
    assert score_files(table) == Accuracy(
        scored=3, top_1_hits=1, top_5_hits=2, failed=1, unmatched=1, unused=0
    )


def test_the_score_covers_the_rows_of_earlier_runs():
    score_files("a.png,1")
    accuracy = score_files("file,label\na.png,0\nc.png,3\ngone.png,1")
    assert (accuracy.top_1, accuracy.top_5, accuracy.unused) == (0.5, 1, 1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,x,y2\na.png,0,1\nc.png,1,1", "could be in column 2 or column 3"),
        ("file,class,target\na.png,0,1", "could be in column 'class' or column 'target'"),
        ("file,label\na.png,0\na.png,1", "lines 2 and 3 give one item two classes"),
        ("file,label\na.png,7", "line 2: no class 7"),
        ("file,label\na.png,1.5", "line 2: no class 1.5"),
        ("file,label\na.png,wolf", "line 2: 'wolf' is neither a class number nor one of the"),
        ("file,label\nz.png,1", "no row with a class and an id such as a.png"),
        ("", "no row with a class"),
    ],
)
def test_what_is_ambiguous_is_named_before_any_work(table, message, tmp_path):
    with pytest.raises(InputError, match=message):
        score_files(table)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    "table",
    ["2\n1\n0", "label\n2\n1\n0", "id,label\n2,0\n0,2\n1,1", "clip,label\nx,2\ny,1\nz,0"],
)
def test_rows_of_an_array_match_by_number_or_in_order(table):
    accuracy = score_rows(table).accuracy
    assert (accuracy.scored, accuracy.top_1_hits) == (3, 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [("id,label\n1,2\n2,2\n3,0", "from 1"), ("label\n2\n2", "2 rows for 3 items")],
)
def test_rows_that_cannot_be_lined_up_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        score_rows(table)


def test_a_number_that_may_have_a_thousands_mark_is_refused():
    with pytest.raises(InputError, match=r"line 2: '1\.000' could be 1 or 1000"):
        score_rows("5\n1.000\n7", classes=1001)


@pytest.mark.parametrize(("table", "shifted"), [("4\n8\n500", True), ("5\n9\n500", False)])
def test_numbers_may_leave_out_the_background_class(table, shifted):
    summary = score_rows(table, best=(5, 9, 700), classes=1001)
    assert summary.accuracy.top_1_hits == 2
    assert ("shifted by one" in summary.notices[-1]) == shifted


def score_folder(table, given="2024/val"):
    """Each photo ranks class 0 first."""
    for folder in ("2024/val", "2024/val/cat", "2024/train", "2023/val"):
        write(f"{folder}/a.png", "0")
    table = table.replace("HERE", str(Path.cwd()))
    return job(echo((1, 7)), given, preprocess=scores, truth=write("truth.csv", table)).accuracy


@pytest.mark.parametrize(
    "table",
    [
        "train/a.png,1\nval/a.png,0",
        "train/a,1\nval/a,0",
        "2023/val/a.png,1\n2024/val/a.png,0",
        "2022/val/a.png,1\nHERE/2024/val/a.png,0",
        "HERE/2022/val/a.png,1\na.png,0",
        "D:\\data\\train\\a.png,1\nD:\\data\\val\\a.png,0",
        "dog/a.png,1\n./a.png,0",
        "folder,file,label\ntrain,a.png,1\nval,a.png,0",
    ],
)
def test_a_row_for_another_folder_is_unused(table):
    assert score_folder(table) == Accuracy(1, 1, 1, failed=0, unmatched=1, unused=1)


@pytest.mark.parametrize(
    "name", ["train/a.png", "train/cat/a.png", "2023/val/a.png", "/mnt/x/train/a.png"]
)
def test_a_table_for_another_folder_is_refused(name):
    with pytest.raises(InputError, match=f"{name} is in another folder"):
        score_folder(f"{name},0")


def test_a_longer_path_may_lead_through_a_link():
    Path("latest").symlink_to("2024/val")
    assert score_folder("latest/cat/a.png,0", "latest").scored == 1


def test_a_bare_name_is_not_taken_for_a_subfolders_file_where_the_table_gives_folders():
    for name in ("x/a.png", "y/b.png"):
        write(f"in/{name}", "0")
    for table, scored in (("a.png,0\nb.png,0", 2), ("a.png,0\ny/b.png,0", 1)):
        summary = job(echo((1, 7)), "in", preprocess=scores, truth=write("truth.csv", table))
        assert summary.accuracy.scored == scored
