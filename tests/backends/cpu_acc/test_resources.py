"""Threads and memory within the affinity mask and the control groups."""

import os

import pytest

from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.host import resources


@pytest.fixture
def groups(tmp_path, monkeypatch):
    def lay(membership, files):
        for name, text in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(resources, "MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(resources, "GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 5, 6, 7})
    return lay


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 6),
        ("0::/a/b", {"a/b/cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "900000 100000"}, 6),
        ("1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "1000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 6),
    ],
)
def test_threads_honour_the_tightest_limit(groups, membership, files, threads):
    groups(membership, files)
    assert CpuAcc().threads == threads


def test_memory_honours_a_parent_group(groups):
    groups("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "2000000"})
    assert resources.machine_memory() == 2_000_000


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/b/memory.max": "max",
                "a/b/memory.events": "oom 9\noom_kill 3",
                "a/memory.max": "9000",
                "a/memory.current": "8000",
                "a/memory.stat": "shmem 700\nactive_file 200\ninactive_file 30",
                "a/memory.events": "oom_kill 5",
            },
        ),
        (
            "4:memory:/a\n0::/",
            {
                "memory/a/memory.limit_in_bytes": "9000",
                "memory/a/memory.usage_in_bytes": "8000",
                "memory/a/memory.stat": "active_file 1\ntotal_active_file 230",
                "memory/a/memory.oom_control": "oom_kill_disable 0\noom_kill 3",
            },
        ),
    ],
)
def test_a_group_tells_what_is_left_of_its_limit_and_its_kills(groups, membership, files):
    groups(membership, files)
    assert (resources.available_memory(), resources.oom_kills()) == (1230, 3)
