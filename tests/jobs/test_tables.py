"""Tables as inputs."""

import base64
import csv
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shoal
from shoal import InputError, ShoalError, demo
from shoal.graph.ir import Quantization
from shoal.jobs.sources.inputs import find_inputs
from shoal.jobs.sources.kinds import Reads
from shoal.jobs.sources.tables.rows import Columns

from support.jobs import (
    HERE,
    digit_job,
    echo,
    fed,
    ids,
    job,
    line_count,
    rows,
    save_digits,
    spawn,
    wait_until,
    write,
)

FORMATS = ["t.csv", "t.jsonl", "t.parquet"]
PAIR = echo((1, 2))
NAMED = {"column": "x", "id_column": "id"}


def save(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    lines = list(zip(*columns.values(), strict=True))
    if name.endswith(".parquet"):
        pq.write_table(pa.table(columns), name, write_batch_size=32)  # a page is read whole
    elif name.endswith(".jsonl"):
        write(
            name,
            "".join(json.dumps(dict(zip(columns, line, strict=True))) + "\n" for line in lines),
        )
    else:
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([columns, *lines])
    return name


def listed(name, *columns):
    return find_inputs([name], Reads(any_file=True), own=(), notify=len, columns=Columns(*columns))


def texts(content, id="id"):
    """Each item's id, with its text or its error."""
    found = {}
    for item in listed(str(write("t.csv", content)), "text", id):
        try:
            found[item.id] = item.read()
        except InputError as error:
            found[item.id] = f"! {error}"
    return found


def best():
    return [row["top"][0]["index"] if "top" in row else row["error"] for row in rows()]


@pytest.mark.parametrize("name", FORMATS)
def test_a_column_of_arrays_with_a_bad_cell(name):
    save(name, id=["007", "b", "c", "d"], x=[[1, 2.5], None, [1, 2, 3], [3, 4]])
    assert job(PAIR, name, **NAMED).failed == 2
    assert rows() == [
        {"id": "007", "outputs": {"x_out": [[1, 2.5]]}},
        {"id": "b", "error": "the cell is empty"},
        {"id": "c", "error": "input 'x' must have shape [1, 2], not [3]"},
        {"id": "d", "outputs": {"x_out": [[3, 4]]}},
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_a_column_of_text_reaches_a_hook(name):
    save(name, other=[1, 2], x=['a, "b"\nc', "[é]"])
    job(PAIR, name, column="x", preprocess=lambda text: np.float32([len(text), ord(text[1])]))
    assert (ids(), np.ravel(fed()).tolist()) == ([0, 1], [8, 44, 3, 233])


@pytest.mark.parametrize("name", FORMATS)
def test_a_column_of_paths_counts_from_the_tables_folder(name):
    classes = save_digits("in/a.png", "in/b.png")
    digit_job(save(f"in/{name}", x=["a.png", "gone.png", "b.png"]), column="x")
    assert best() == [classes[0], "cannot read the file: No such file or directory", classes[1]]


@pytest.mark.parametrize(
    ("name", "cell", "type"),
    [
        ("t.parquet", bytes, None),
        ("t.parquet", lambda data: {"bytes": data, "path": "a.png"}, None),
        ("t.jsonl", lambda data: "data:image/png;base64," + base64.b64encode(data).decode(), None),
        ("t.csv", lambda data: base64.encodebytes(data).decode(), "file"),
    ],
)
def test_a_column_of_encoded_files(name, cell, type):
    classes = save_digits("a.png")
    save(name, x=[cell(b"junk"), cell(Path("a.png").read_bytes())])
    assert digit_job(name, column="x", column_type=type).failed == 1
    assert best()[1:] == classes


def test_arrays_keep_their_layout_and_find_their_inputs():
    array = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(array)
    pq.write_table(
        pa.table({"a": tensors, "b": array.tolist(), "c": array.reshape(2, 6).tolist()}),
        "t.parquet",
    )
    for column in "abc":
        job(echo((1, 2, 3)), "t.parquet", column=column, overwrite=True)
        assert np.array_equal(np.concatenate(fed()), array)
    job(echo((1,), inputs=("x", "y")), save("t.jsonl", x=[{"y": 1, "x": 2}]), "o.jsonl", column="x")
    assert rows("o.jsonl")[0]["outputs"] == {"x_out": [2], "y_out": [1]}


def test_a_whole_column_is_quantised_or_none_of_it():
    model = echo((1, 2), np.int8, Quantization.per_tensor(0.5))
    job(model, save("t.jsonl", x=[[1, 2], [1, 300]]), column="x")
    assert rows()[0]["outputs"]["x_out"] == [[1, 2]]
    assert rows()[1]["error"] == "input 'x' is int8, which cannot hold 300"
    save("t.jsonl", x=[[1, 2], [1, 1.5]])
    with pytest.raises(InputError, match="quantising the arrays was off, now on"):
        job(model, "t.jsonl", column="x")
    job(model, "t.jsonl", column="x", overwrite=True)
    assert np.ravel(fed()).tolist() == [2, 4, 2, 3]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,é',
        "\ufeffsep=;\r\nID;Text\r\n1;a, b\r\n2;é\r\n",
        'My reviews,,\n,,\n id , text ,\n1, "a, b",\n,,\n\n2 , é ,\n,,\n',
        "text\tid\ra, b\t1\rtext\tid\ré\t2\r",
    ],
)
def test_a_spreadsheets_table_gives_the_rows_of_a_clean_one(content):
    assert texts(content) == {"1": "a, b", "2": "é"}


def test_one_column_has_no_delimiter():
    found = texts('text\na, b; c\n""\n"d, e"\n\n', id=None)
    assert found == {0: "a, b; c", 1: "! the cell is empty", 2: "d, e"}


def test_a_bad_line_costs_one_row():
    assert texts(b'id,text\n1,a,b\n2,caf\xe9\n,c\n4,"d" e\n1.2E+11,f\n6\n7,g\n') == {
        "t.csv#0": "! the row has more cells than the header: quote a cell with ','",
        "2": "! the row is not UTF-8 text: save the table as UTF-8",
        "t.csv#2": "! the row has no id",
        "t.csv#3": "! the row's quotes do not pair up",
        "t.csv#4": "! a spreadsheet has rounded the id to 1.2E+11: format its column as text",
        "6": "! the cell is empty",
        "7": "g",
    }
    write("t.jsonl", '{"x": [1,\n[]\n{"x": "a"}\n{"x": [1, null]}\n{}\n\n{"x": [1, 2]}\n')
    assert job(PAIR, "t.jsonl", column="x").failed == 5
    assert rows()[5] == {"id": 5, "outputs": {"x_out": [[1, 2]]}}


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "id,x\n1,2", {}, "t.csv is a table: say which column"),
        ("t.csv", "id,x\n1,2", {"id_column": "id"}, "--id-column does not apply"),
        ("t.csv", "Title\nid;y\n1;2", NAMED, "t.csv has no column 'x': it has 'id', 'y'$"),
        ("t.csv", "id,x,x\n1,2,3", NAMED, "2 columns named 'x'"),
        ("t.csv", "x\nid,x\n1,2", NAMED, "lines 1 and 2, and either could be the header"),
        ("t.csv", 'id,x\n1,"2\n3,4\n', NAMED, "line 2 opens a quote"),
        ("t.csv", "id,x\na,1\nb,1\na,1", NAMED, "line 2 and t.csv line 4 both have the id 'a'"),
        ("t.csv", "id,x\n1,2".encode("utf-16"), NAMED, "save it as UTF-8"),
        ("t.csv", "id,x\n", NAMED, "has nothing in column 'x'"),
        ("t.csv", "id,x\n1,hello", NAMED, "read as paths, and none of them exists"),
        ("t.csv", "id,x\n1,a", {**NAMED, "column_type": "text"}, "does not take text"),
        ("t.jsonl", '{"id": 1, "x": 1}\n{"id": "1"}', NAMED, "both have the id"),
        ("t.jsonl", '[\n{"x": 1},\n]', NAMED, "is not JSON Lines"),
        ("t.parquet", "PAR1 cut short", NAMED, "cannot read t.parquet as Parquet"),
        ("t.xlsx", "PK", NAMED, "--column reads .csv"),
    ],
)
def test_what_is_refused(name, content, options, message):
    with pytest.raises(InputError, match=message):
        job(PAIR, write(name, content), **options)
    assert os.listdir() == [name]  # noqa: PTH208


def test_parquet_names_its_extra(monkeypatch):
    save("t.parquet", x=[1])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for table, results in ("t.parquet", "o.jsonl"), (save("t.csv", x=[1]), "o.parquet"):
        with pytest.raises(InputError, match=r"Parquet needs an extra: .*shoal\[tables\]"):
            job(PAIR, table, results, column="x")


def test_without_a_column_a_hook_gets_whole_files_as_before():
    sizes = [Path(save(f"in/{name}", x=[1, 2, 3])).stat().st_size for name in FORMATS]
    for given in "in", [f"in/{name}" for name in FORMATS]:
        job(echo((1,)), given, preprocess=len, overwrite=True)
        assert np.ravel(fed()).tolist() == sizes


def test_a_folder_of_tables_may_hold_the_results():
    save("in/a.csv", x=[[1, 2]])
    save("in/b.parquet", x=[[3, 4]])
    write("in/_SUCCESS", "")
    assert [job(PAIR, "in", "in/o.jsonl", column="x").ran for _ in range(2)] == [2, 0]
    assert ids("in/o.jsonl") == ["a.csv#0", "b.parquet#0"]


def test_no_result_replaces_a_table_or_a_file_that_it_names():
    save("t.csv", x=[write("o.jsonl", "mine").name])
    for results in "t.csv", "o.jsonl":
        with pytest.raises(InputError, match="it would replace the input"):
            job(
                PAIR,
                "t.csv",
                results,
                column="x",
                column_type="path",
                preprocess=len,
                overwrite=True,
            )


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("id_column", "again"), [("id", 2), (None, 4)])
def test_a_changed_table_resumes_to_a_fresh_runs_results(name, id_column, again):
    options = {"column": "x", "id_column": id_column}
    job(PAIR, save(name, id=["a", "b", None], x=[[1, 1], [2, 2], [3, 3]]), **options)
    save(name, id=["b", "c", "a", "d"], x=[[2, 2], [3, 3], [1, 1], [4, 4]])
    assert job(PAIR, name, **options).ran == again
    save(name, id=["b", "c", "a", "d"], x=[[2, 2], [3, 9], [1, 1], [4, 4]])
    assert job(PAIR, name, **options).ran == 1
    job(PAIR, name, "clean.jsonl", **options)
    assert rows() == rows("clean.jsonl")
    with pytest.raises(InputError, match="--column was x, now id"):
        job(PAIR, name, column="id", id_column=id_column, column_type="array")


def test_a_row_outlives_its_file_but_not_its_path():
    classes = save_digits("a.png", "b.png", "c.png")
    digit_job(save("t.csv", x=["a.png", "b.png", "c.png"]), column="x")
    Path("a.png").unlink()
    summary = digit_job(save("t.csv", x=["a.png", "other.png", "c.png"]), column="x")
    assert any("kept 1 earlier row whose input is gone" in line for line in summary.notices)
    assert best() == [classes[0], "cannot read the file: No such file or directory", classes[2]]
    Path("b.png").rename("other.png")
    digit_job("t.csv", column="x")
    assert best() == classes


def test_a_table_that_changes_under_the_job_stops_it():
    def edit(_):
        save("t.csv", id=["a", "c", "b"], x=[[1, 1], [3, 3], [2, 2]])

    save("t.csv", id=["a", "b", "c"], x=[[1, 1], [2, 2], [3, 3]])
    with pytest.raises(ShoalError, match=r"t\.csv line 3 changed while the job ran"):
        job(PAIR, "t.csv", notify=edit, **NAMED)
    job(PAIR, "t.csv", **NAMED)
    assert (ids(), np.ravel(fed()).tolist()) == (["a", "c", "b"], [1, 1, 3, 3, 2, 2])


@pytest.mark.parametrize("name", FORMATS)
def test_memory_holds_a_few_rows(name):
    save(name, id=list(range(2000)), x=[os.urandom(3000).hex() for _ in range(2000)])
    tracemalloc.start()
    try:
        size = sum(len(item.read()) for item in listed(name, "x", "id"))
        assert tracemalloc.get_traced_memory()[1] < size / 3 == 4_000_000
    finally:
        tracemalloc.stop()


SLOW = """
import os, time
def best(outputs):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return outputs["scores"].argmax()
"""


def test_a_killed_job_resumes_to_an_undisturbed_runs_results():
    write("slow.py", SLOW)
    cells = np.random.default_rng(0).integers(-128, 128, (100, 64)).tolist()
    save("t.parquet", id=[f"n{n}" for n in range(101)], x=[None, *cells])
    flags = ("--column", "x", "--id-column", "id", "--postprocess", "slow.py:best", *HERE)
    env = os.environ | {"PAUSE": "0.2"}
    with spawn("run", demo.MODEL, "t.parquet", "-o", "out.jsonl", *flags, env=env) as process:
        wait_until(lambda: line_count("out.jsonl") > 1)
        process.send_signal(signal.SIGKILL)
    assert 0 < job(demo.MODEL, "t.parquet", postprocess="slow.py:best", **NAMED).ran < 100
    job(demo.MODEL, "t.parquet", "clean.jsonl", postprocess="slow.py:best", **NAMED)
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()


def test_a_table_runs_through_actors(embedded_ray):
    save("t.parquet", id=[5, 6, 7], x=[[0] * 64, [0], [9] * 64])
    shoal.run_job(demo.MODEL, "t.parquet", "o.parquet", backends=["CpuRef"], top_k=1, **NAMED)
    digit_job("t.parquet", **NAMED)
    empty = {"top": None, "error": None}
    assert pq.read_table("o.parquet").to_pylist() == [empty | row for row in rows()]
    assert ["error" in row for row in rows()] == [False, True, False]
