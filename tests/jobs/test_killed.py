"""kill -9 in the middle of a recording, a video and a table."""

import os
import signal
from pathlib import Path

import pytest

from support.jobs import HERE, command, line_count, spawn, wait_until
from support.long_inputs import KINDS, lay_out


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_command_does_only_what_is_left(kind, capsys):
    arguments = lay_out(kind, Path())
    assert command(capsys, *arguments, *HERE, "-o", "clean.jsonl").status == 0
    total = line_count("clean.jsonl")
    Path("hold").touch()
    with spawn(*arguments, *HERE, "-o", "out.jsonl") as process:
        try:
            wait_until(lambda: line_count("out.jsonl") or process.poll() is not None)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    saved = line_count("out.jsonl")
    assert 0 < saved < total
    Path("hold").unlink()
    Path("calls").unlink()
    assert command(capsys, *arguments, *HERE, "-o", "out.jsonl").status == 0
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()
    assert line_count("calls") <= total - saved
