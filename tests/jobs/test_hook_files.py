"""A hook's file, and the files beside it."""

import gc
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import shoal
from shoal import demo
from shoal.jobs.hooks import Hook

FILES = {
    "hook.py": """
import json, helper
from tools.names import NAME
def row(outputs):
    from loose import late
    return json.loads(json.dumps([helper.VALUE, NAME, late.VALUE]))
""",
    "helper.py": "VALUE = 1",
    "json.py": "raise SystemExit('the standard library wins')",
    "unused.py": "raise SystemExit('nothing imports it')",
    "tools/__init__.py": "",
    "tools/names.py": "from . import words\nNAME = words.WORD",
    "tools/words.py": "WORD = 'cat'",
    "loose/late.py": "VALUE = 3",
}


@pytest.fixture
def folder(tmp_path):
    for name, source in FILES.items():
        (tmp_path / "code" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "code" / name).write_text(source)
    np.save(tmp_path / "x.npy", np.zeros((2, 8, 8, 1), np.int8))
    return tmp_path / "code"


def run(folder, results="rows.jsonl", **options):
    items, results = folder.parent / "x.npy", folder.parent / results
    hook = f"{folder}/hook.py:row"
    summary = shoal.run_job(
        demo.MODEL, items, results, postprocess=hook, in_process=True, **options
    )
    return summary.ran, json.loads(results.read_text().splitlines()[0])


def test_they_travel_to_a_process_that_cannot_see_them(folder):
    data = pickle.dumps(Hook.load(f"{folder}/hook.py:row", "--postprocess", {}))
    folder.rename(folder.with_name("gone"))
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(None))"
    said = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert said.stdout == b"[1, 'cat', 3]\n", said.stderr


def test_each_job_loads_them_afresh_and_leaves_no_module(folder):
    gc.collect()
    before = {name for name in sys.modules if name.startswith("shoal_hook")}
    (folder / "helper.py").write_text(f"VALUE = open({str(folder / 'data')!r}).read()")
    for value in ("old", "new"):
        (folder / "data").write_text(value)
        assert run(folder, f"{value}.jsonl")[1]["result"] == [value, "cat", 3]
    gc.collect()
    assert {name for name in sys.modules if name.startswith("shoal_hook")} <= before


def test_a_job_resumes_until_one_of_them_changes(folder):
    assert (run(folder, limit=1)[0], run(folder)[0]) == (1, 1)
    (folder / "loose/late.py").write_text("VALUE = 4")
    with pytest.raises(shoal.InputError, match="--postprocess uses has changed"):
        run(folder)


def test_an_error_in_one_is_named_with_its_line(folder):
    (folder / "helper.py").write_text("\n1 / 0")
    with pytest.raises(shoal.InputError, match=r"ZeroDivisionError.*\(helper.py, line 2\)"):
        run(folder)
