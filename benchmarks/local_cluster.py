"""A cluster of boards on loopback, started as a user would start it, in a home of its own."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

SHOAL = (sys.executable, "-m", "shoal")


class Usage(NamedTuple):
    megabytes: float  # proportional set size
    descriptors: int
    processes: int


@contextmanager
def local_cluster(boards: Mapping[str, set[int] | None], *flags: str) -> Iterator[tuple[str, Path]]:
    """Boards by name, each on those cores, the head first, with the `flags` of `cluster up`.
    Gives its address and a folder.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SHOAL_HOME"] = f"{folder}/home"
        try:
            for number, (name, cores) in enumerate(boards.items()):
                pin = ["taskset", "-c", ",".join(map(str, cores))] if cores else []
                verb = ["join"] if number else ["up", *flags, "--address"]
                command = [*pin, *SHOAL, "cluster", *verb, address, "--name", name]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            yield address, Path(folder)
        finally:
            subprocess.run([*SHOAL, "cluster", "down"], check=True, stdout=subprocess.DEVNULL)


def family(pid: int) -> dict[int, str]:
    """The command lines of a process and all its descendants."""
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        found[pid] = Path(f"/proc/{pid}/cmdline").read_text()
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                for child in (thread / "children").read_text().split():
                    found |= family(int(child))
    return found


def board(name: str) -> dict[int, str]:
    from shoal.cluster.daemon.pidfile import running

    return family(next(service.pid for service in running() if service.path.stem == name))


def usage(pids: Mapping[int, str]) -> Usage:
    kilobytes = descriptors = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            descriptors += len(list(Path(f"/proc/{pid}/fd").iterdir()))
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            kilobytes += int(rollup.partition("Pss:")[2].split()[0])
    return Usage(kilobytes / 1024, descriptors, len(pids))


def signal_all(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def await_head() -> None:
    while subprocess.run([*SHOAL, "cluster", "status"], capture_output=True).returncode:
        time.sleep(0.5)
