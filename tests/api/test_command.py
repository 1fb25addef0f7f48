"""`shoal run` through an embedded Ray: what it touches, what it leaves, and how it refuses."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from shoal import demo
from shoal.cli import invoke

from support.cluster import eventually, plugin
from support.needs import require, tool


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model, and a folder of photos for it."""
    model, photos, _, _ = demo.lay_out(tmp_path_factory.mktemp("job") / "files")
    return str(model), str(photos)


def start(folder, *arguments, prefix=()):
    """The command, in a folder and with a temporary folder of its own."""
    (folder / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "shoal", *arguments],
        env=environment | {"TMPDIR": str(folder / "tmp")},
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def processes_in(folder):
    """Each of a job's processes has the job's working folder."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):  # it has ended
            found += [link.parent.name] * (link.readlink() == folder)
    return found


def test_a_job_aims_at_nothing_but_loopback_and_leaves_nothing(job, tmp_path):
    sealed = [tool("unshare"), "-n", "sh", "-c", f'{tool("ip")} link set lo up && exec "$@"', "sh"]
    require(subprocess.run([*sealed, "true"]).returncode == 0, "cannot make a network namespace")
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = [tool("strace"), "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", "calls.txt"]
    process = start(tmp_path, "run", *job, "-o", "out.jsonl", prefix=[*sealed, *strace])
    _, said = process.communicate()
    assert process.returncode == 0, said
    pattern = r'inet_addr\("([^"]*)"|inet_pton\(AF_INET6, "([^"]*)"'
    addresses = {a or b for a, b in re.findall(pattern, (tmp_path / "calls.txt").read_text())}
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == len(
        list(Path(job[1]).iterdir())
    )
    assert processes_in(tmp_path) == list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("moment", "sign"),
    [("starting", signal.SIGINT), ("running", signal.SIGINT), ("running", signal.SIGKILL)],
)
def test_no_process_outlives_a_job_that_is_stopped(job, tmp_path, moment, sign):
    (plugins := tmp_path / "plugins").mkdir()
    plugin(plugins, "Slow", running=f"open({str(tmp_path / 'busy')!r}, 'w'); time.sleep(60)")
    options = "--plugin-dir", "plugins", "--backends", "Slow"
    process = start(tmp_path, "run", *job, "-o", "out.jsonl", *options)
    mark = "tmp/*/session_latest/logs/python-core-driver*" if moment == "starting" else "busy"
    eventually(lambda: list(tmp_path.glob(mark)), 180)
    if sign == signal.SIGKILL:
        process.kill()
        process.wait()
        eventually(lambda: not processes_in(tmp_path), seconds=30)
        return
    os.killpg(process.pid, sign)  # as a terminal sends Ctrl-C
    _, said = process.communicate()
    assert (process.returncode, said.splitlines()[-1]) == (130, "shoal: interrupted")
    assert "Traceback" not in said
    assert processes_in(tmp_path) == list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize("ray_is_up", [False, True])
def test_a_refused_job_takes_back_the_ray_that_it_started_early(job, tmp_path, ray_is_up):
    os.mkfifo(tmp_path / "hook.py")  # the job waits for as long as nobody writes to it
    process = start(tmp_path, "run", *job, "-o", "out.jsonl", "--preprocess", "hook.py:absent")
    if ray_is_up:
        eventually(lambda: list(tmp_path.glob("tmp/*/raylet")), 180)
    (tmp_path / "hook.py").write_text("")
    _, said = process.communicate()
    assert (process.returncode, len(said.splitlines())) == (2, 1), said
    assert processes_in(tmp_path) == list((tmp_path / "tmp").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.tflite", "{photos}"], "missing.tflite: No such file"),
        (["cut.tflite", "{photos}"], "cut.tflite: "),
        (["foreign.onnx", "{photos}"], "foreign.onnx: "),
        (["{model}", "{photos}", "--backends", "CpuAc"], "unknown backend 'CpuAc'"),
        (["{model}", "wrong.npy"], "must have shape"),
    ],
)
def test_bad_input_gets_one_line(embedded_ray, job, tmp_path, monkeypatch, capfd, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Path("cut.tflite").write_bytes(Path(job[0]).read_bytes()[:2000])
    Path("foreign.onnx").write_text("<html>Not found</html>")
    np.save("wrong.npy", np.zeros((3, 5), np.int8))
    arguments = [argument.format(model=job[0], photos=job[1]) for argument in arguments]
    assert invoke(["run", *arguments, "-o", "out.jsonl"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_an_unreadable_photo_costs_one_row(embedded_ray, job, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    whole = next(Path(job[1]).iterdir()).read_bytes()
    for name, data in {"a.png": whole, "b.png": whole[:40], "c.png": whole}.items():
        (photos / name).write_bytes(data)
    results = tmp_path / "out.jsonl"
    assert invoke(["run", job[0], str(photos), "-o", str(results), "--backends", "CpuRef"]) == 3
    rows = map(json.loads, results.read_text().splitlines())
    assert [(row["id"], "error" in row) for row in rows] == [
        ("a.png", False),
        ("b.png", True),
        ("c.png", False),
    ]


def test_backends_are_listed(embedded_ray, tmp_path, capfd):
    plugin(tmp_path, "MyNpu")
    assert invoke(["backends", "--plugin-dir", str(tmp_path)]) == 0
    table = capfd.readouterr().out
    assert re.search(r"CpuRef +built in +ready +NumPy reference", table)
    assert re.search(r"MyNpu +mynpu\.py +ready", table)
