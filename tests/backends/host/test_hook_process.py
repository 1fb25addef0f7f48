"""On a board with many cores, each hook thread hands its work to a process."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from shoal.backends.host import hook_process
from shoal.backends.host.hook_pool import HookPool
from shoal.backends.host.hook_process import call_unlocked
from shoal.backends.host.processes import await_exit

from support.jobs import wait_until


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(hook_process, "FEWEST_THREADS", 1)
    monkeypatch.setattr(hook_process, "START_AFTER_SECONDS", 0)
    with closing(HookPool(1)) as pool:
        yield pool


def call(pool, function, *arguments):
    return pool.apply("it", lambda _: call_unlocked(function, *arguments), [None])[0]


def started(pool):
    wait_until(lambda: call(pool, os.getpid) != os.getpid())
    return call(pool, os.getpid)


def test_arrays_errors_and_processor_time_come_back(pool):
    started(pool)
    np.testing.assert_array_equal(call(pool, np.arange, 3_000_000), np.arange(3_000_000))
    assert call(pool, np.zeros, (0, 3)).shape == (0, 3)
    with pytest.raises(ValueError, match="invalid literal"):
        call(pool, int, "x")
    pool.take_cpu_seconds()
    before = call(pool, time.process_time)
    call(pool, sum, range(10_000_000))
    assert pool.take_cpu_seconds() > 0.5 * (call(pool, time.process_time) - before)


def test_the_thread_takes_over_from_a_process_that_is_killed(pool):
    os.kill(pid := started(pool), signal.SIGKILL)
    await_exit([pid])
    assert call(pool, os.getpid) == os.getpid()
    assert not Path(f"/proc/{pid}").exists()


def test_the_process_ends_with_its_pool(pool):
    pid = started(pool)
    pool.close()
    wait_until(lambda: not Path(f"/proc/{pid}").exists())


@pytest.mark.parametrize(("name", "value"), [("FEWEST_THREADS", 2), ("PROCESS_BYTES", 1 << 60)])
def test_few_cores_or_little_memory_start_none(monkeypatch, name, value):
    monkeypatch.setattr(hook_process, "FEWEST_THREADS", 1)
    monkeypatch.setattr(hook_process, "START_AFTER_SECONDS", 0)
    monkeypatch.setattr(hook_process, name, value)
    monkeypatch.setattr(hook_process, "spawn", lambda *_, **__: pytest.fail("it started one"))
    with closing(HookPool(1)) as pool:
        assert call(pool, os.getpid) == os.getpid()
