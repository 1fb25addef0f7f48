"""Results as Parquet, as a matrix, and on standard output."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shoal import InputError, demo
from shoal.jobs.sinks import parquet

from support.jobs import HERE, command, echo, job, rows, save_digits, write

PAIR = echo((1, 2))
TABLE = 'id,x\na,\nb,"[1, 2]"\nc,"[3, 4]"\n'


def run(results, **options):
    return job(PAIR, write("t.csv", TABLE), results, column="x", id_column="id", **options)


def test_a_matrix_has_a_row_and_a_line_for_every_item():
    run("o.npy")
    matrix = np.load("o.npy", mmap_mode="r")
    np.testing.assert_array_equal(matrix, np.float32([[np.nan] * 2, [1, 2], [3, 4]]), strict=True)
    failed = {"id": "a", "error": "the cell is empty"}
    assert rows("o.npy.ids.jsonl") == [failed, {"id": "b"}, {"id": "c"}]
    with pytest.raises(InputError, match=r"a \.npy file holds embeddings"):
        run("top.npy", top_k=1)


def test_a_list_of_ids_that_is_the_users_stays():
    write("o.npy.ids.jsonl", "mine")
    with pytest.raises(InputError, match=r"ids\.jsonl exists, with no record"):
        run("o.npy")


@pytest.mark.parametrize("suffix", [".npy", ".parquet"])
def test_they_resume_to_the_same_bytes(suffix):
    results = Path(f"o{suffix}")
    assert [run(results, limit=limit).ran for limit in (1, 2, 3)] == [1, 1, 1]
    results.write_bytes(results.read_bytes()[:40])
    assert run(results).ran == 0
    run(f"clean{suffix}")
    assert results.read_bytes() == Path(f"clean{suffix}").read_bytes()


def test_results_that_were_saved_over_are_not_replaced():
    run("o.npy")
    run("o.parquet")
    np.save("o.npy", np.load("o.npy") * 2)
    pq.write_table(pq.read_table("o.parquet").slice(1), "o.parquet")
    for results in "o.npy", "o.parquet":
        with pytest.raises(InputError, match="holds what Shoal did not write"):
            run(results)


def test_parquet_keeps_types_and_error_rows():
    run("e.parquet", task="embed")
    table = pq.read_table("e.parquet")
    assert table.schema.types == [pa.string(), pa.list_(pa.float32()), pa.string()]
    assert table.to_pydict() == {
        "id": ["a", "b", "c"],
        "embedding": [None, [1, 2], [3, 4]],
        "error": ["the cell is empty", None, None],
    }
    np.save("x.npy", np.float32([[np.inf, 0.1]]))
    job(PAIR, "x.npy", "raw.parquet")
    outputs = pq.read_table("raw.parquet")["outputs"]
    assert outputs.type == pa.struct({"x_out": pa.list_(pa.list_(pa.float32()))})
    assert outputs.to_pylist() == [{"x_out": [[np.inf, np.float32(0.1)]]}]


@pytest.mark.parametrize("group_bytes", [1, 2**20])
def test_parquet_holds_whatever_a_hook_gives(group_bytes, monkeypatch):
    def row(outputs):
        if outputs["x_out"][0, 0] == 1:
            return {"boxes": [], "number": 1, "mixed": 1, "none": {}}
        return {"boxes": [{"a": 1}], "number": 1.5, "mixed": ["a"], "name": "\udcff"}

    monkeypatch.setattr(parquet, "GROUP_BYTES", group_bytes)
    run("o.parquet", postprocess=row)
    assert pq.read_table("o.parquet").slice(1).drop_columns(["id", "error"]).to_pydict() == {
        "boxes": [[], [{"a": 1}]],
        "number": [1, 1.5],
        "mixed": ["1", '["a"]'],
        "none": ["{}", None],
        "name": [None, "\\udcff"],
    }


def test_standard_output_gets_the_rows_and_nothing_else(capsys):
    save_digits("in/a.png")
    write("in/b.png", "junk")
    write("hook.py", "def row(outputs):\n    print('noise')\n    return outputs['scores'].argmax()")
    arguments = ("run", demo.MODEL, "in", "--postprocess", "hook.py:row", *HERE, "-o")
    status, out, err = command(capsys, *arguments, "-")
    assert status == 3
    assert "noise" in err
    assert err.endswith("standard output: 2 rows, 1 failed\n")
    assert not [name for name in os.listdir() if name.startswith("-")]  # noqa: PTH208
    command(capsys, *arguments, "out.jsonl")
    assert list(map(json.loads, out.splitlines())) == rows()


@pytest.mark.parametrize("flags", [["--detach"], ["--prune"], ["--format", "yolo"]])
def test_standard_output_refuses_what_needs_a_file(flags, capsys):
    outcome = command(capsys, "run", demo.MODEL, "in", "-o", "-", *flags, *HERE)
    assert outcome == (2, "", f"shoal: {flags[0]} needs results in a file, not -o -\n")
