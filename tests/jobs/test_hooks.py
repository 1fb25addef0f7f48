"""A changed hook never resumes silently, an unchanged one always does, and errors have a place."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import shoal
from shoal import InputError
from shoal.jobs.fingerprint import fingerprint

from support.jobs import echo, job, rows, write

# Each defines `hook`, and is changed by giving X another value.
HOOKS = [
    "def hook(o): return X",
    "def hook(o, k=X): return k",
    "def hook(o, *, k=X): return k",
    "K = X\ndef hook(o): return [K for _ in o]",
    "K = X\ndef inner(): return K and inner()\nhook = lambda o: inner()",
    "hook = (lambda k: lambda o: k)(X)",
    "import functools\nhook = functools.partial(max, default=X)",
    "import functools\n@functools.cache\ndef inner(): return X\nhook = lambda o: inner()",
    "import contextlib\n@contextlib.contextmanager\ndef hook(o): yield X",
    "class H:\n def __call__(s, o): return s.k\nhook = H()\nhook.k = X",
    "class H:\n k = X\n def run(s, o): return s.k\nhook = H().run",
    "class A:\n @property\n def k(s): return X\nclass H(A): pass\nhook = H()",
    "class H:\n @staticmethod\n def k(): return X\nhook = H()",
    "class H:\n __slots__ = ['k']\nhook = H()\nhook.k = X",
    "import dataclasses\n@dataclasses.dataclass\nclass H:\n k: int\nhook = H(X)",
    "import enum\nclass E(enum.Enum):\n A = X\nhook = lambda o: E.A",
    "import threading\nclass H: pass\nhook = H()\nhook.lock = threading.Lock()\nhook.k = X",
    "import numpy as np\nK = np.zeros(5000)\nK[2500] = X\nhook = lambda o: K",
    "import numpy as np\nK = np.float32(X)\nhook = lambda o: K",
    "K = {'cat', 'dog', 'eel', 'fox', X}\nhook = lambda o: o in K or o in {'a', 'b', 'c'}",
    "import collections\nK = collections.defaultdict(list, a=X)\nhook = lambda o: K",
    "import re, logging\nK, L = re.compile('X'), logging.getLogger('a')\nhook = lambda o: (K, L)",
    "import pathlib\nK = pathlib.Path('X')\nhook = lambda o: K",
    "from os import environ\nK = [X]\nK.append(K)\nhook = lambda o: (K, environ)",
    "import types\nconfig = types.ModuleType('config')\nconfig.K = X\nhook = lambda o: config.K",
    "import shoal.jobs\nfit = shoal.jobs.Fit((X, 8), 'L')\nhook = lambda o: fit(o)",
]
FINGERPRINTS = """
import sys
from shoal.jobs.fingerprint import fingerprint
for source in sys.argv[1:]:
    exec(source, names := {"__name__": "__main__"})
    print(fingerprint(names["hook"]))
"""


def made(source):
    exec(source, names := {"__name__": "__main__"})
    return names["hook"]


@pytest.mark.parametrize("source", HOOKS)
def test_a_change_changes_the_fingerprint(source):
    one, two = (made(source.replace("X", value)) for value in "12")
    assert fingerprint(one) != fingerprint(two)


def test_fingerprints_are_the_same_in_a_new_process_and_on_other_lines():
    sources = [source.replace("X", "1") for source in HOOKS]
    printed = subprocess.check_output(
        [sys.executable, "-c", FINGERPRINTS, *(f"\n\n{source}" for source in sources)],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        text=True,
    )
    assert printed.split() == [fingerprint(made(source)) for source in sources]


def scaled(outputs, factor):
    return factor * float(outputs["x_out"][0])


@pytest.fixture
def numbers():
    np.save("x.npy", np.arange(3.0).reshape(3, 1))
    return partial(job, echo((1,)), "x.npy")


def test_a_changed_partial_is_refused(numbers):
    numbers(postprocess=partial(scaled, factor=1), limit=1)
    with pytest.raises(InputError, match=r"that --postprocess uses has changed.*--keep-rows"):
        numbers(postprocess=partial(scaled, factor=2))
    assert numbers(postprocess=partial(scaled, factor=1)).ran == 2


def test_a_hook_that_changes_its_own_state_resumes(numbers):
    calls = []

    def counted(outputs):
        calls.append(1)

    assert [numbers(postprocess=counted, limit=limit).ran for limit in (1, 2)] == [1, 1]
    calls.clear()  # as in a new process
    assert numbers(postprocess=counted).ran == 1


def test_a_module_that_a_hook_imports_counts(numbers, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    write("late_helper.py", "K = 1")
    write("hook.py", "def f(outputs):\n    import late_helper\n    return late_helper.K")
    numbers(postprocess="hook.py:f", limit=1)
    write("late_helper.py", "K = 2")
    with pytest.raises(InputError, match="--keep-rows"):
        numbers(postprocess="hook.py:f")


def test_a_mended_hook_keeps_the_good_rows_and_runs_the_failed(numbers):
    write("hook.py", "def f(outputs):\n    return 2 // int(outputs['x_out'][0])")
    numbers(postprocess="hook.py:f")
    assert rows()[0]["error"].startswith("ZeroDivisionError: ")
    assert rows()[0]["error"].endswith(" (hook.py, line 2)")
    write("hook.py", "def f(outputs): return 'mended'")
    with pytest.raises(InputError, match="--keep-rows"):
        numbers(postprocess="hook.py:f", retry_failed=True)
    assert numbers(postprocess="hook.py:f", keep_rows=True).ran == 1
    assert [row["result"] for row in rows()] == ["mended", 2, 1]
    assert numbers(postprocess="hook.py:f").ran == 0


def test_a_record_without_fingerprints_resumes_and_gains_them(numbers):
    numbers(postprocess=partial(scaled, factor=1), limit=1)
    with closing(sqlite3.connect("out.jsonl.resume")) as record, record:
        record.execute("DELETE FROM settings WHERE name IN ('fingerprints', 'id prefixes')")
    summary = numbers(postprocess=partial(scaled, factor=1))
    assert summary.ran == 2 and any("too old" in line for line in summary.notices)
    with pytest.raises(InputError, match="--keep-rows"):
        numbers(postprocess=partial(scaled, factor=2))


FAILING = """import json

def parse(text):
    return json.loads(text)

def row(outputs):
    if outputs["x_out"][0]:
        raise SystemExit("enough")
    return parse("{")
"""


@pytest.mark.parametrize("in_process", [True, False])
def test_an_error_names_the_last_line_of_the_users_own_code(in_process, request):
    if not in_process:
        request.getfixturevalue("embedded_ray")
    np.save("x.npy", [[0.0], [1.0]])
    write("hook.py", FAILING)
    where = {"in_process": in_process, "backends": ["CpuRef"]}
    shoal.run_job(echo((1,)), "x.npy", "out.jsonl", postprocess="hook.py:row", **where)
    first, second = (row["error"] for row in rows())
    assert first.startswith("JSONDecodeError: ") and first.endswith(" (hook.py, line 4)")
    assert second == "SystemExit: enough (hook.py, line 8)"
