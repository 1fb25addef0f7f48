"""`shoal run --detach` and `shoal jobs`, with no cluster."""

import json
import os
import signal

import numpy as np
import pytest

from shoal import demo

from support.cluster import eventually
from support.machines import Host

HOOK = """
import os, time
def prepare(item):
    while item.flat[0] and os.path.exists({hold!r}):
        time.sleep(0.05)
    return item
"""


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    host.hold, host.results = tmp_path / "hold", tmp_path / "rows.jsonl"
    host.hold.touch()
    (tmp_path / "hook.py").write_text(HOOK.format(hold=str(host.hold)))
    np.save(tmp_path / "x.npy", np.int8(np.arange(5)[:, None, None, None] * np.ones((8, 8, 1))))
    flags = "--preprocess", f"{tmp_path}/hook.py:prepare", "--in-process", "--detach"
    host.job = "run", demo.MODEL, tmp_path / "x.npy", "-o", host.results, *flags
    yield host
    host.hold.unlink(missing_ok=True)


def jobs(host):
    return {job["id"]: job for job in json.loads(host.shoal("jobs", "--json"))["jobs"]}


def test_a_job_is_listed_cancelled_lost_resumed_and_watched(host):
    assert "No jobs" in host.shoal("jobs")
    first = host.shoal(*host.job).split()[0]
    eventually(lambda: jobs(host)[first]["total"] == 5)
    assert "cancelled" in host.shoal("jobs", "cancel", first)

    second = host.shoal(*host.job).split()[0]
    os.kill(json.loads((host.home / f"jobs/{second}.json").read_text())["pid"], signal.SIGKILL)
    assert "lost" in host.shoal("jobs", "watch", second, status=1)

    third = host.shoal(*host.job).split()[0]
    host.hold.unlink()
    assert "5 of 5" in host.shoal("jobs", "watch", third)
    assert [job["state"] for job in jobs(host).values()] == ["cancelled", "lost", "done"]
    assert len(host.results.read_text().splitlines()) == 5
    assert "there is no job nope" in host.shoal("jobs", "cancel", "nope", status=2)


def test_a_refusal_reaches_the_terminal(host):
    assert "--top-k must be" in host.shoal(*host.job, "--top-k", 0, status=2)
