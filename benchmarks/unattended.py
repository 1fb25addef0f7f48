"""What a cluster's safeguards cost, and how soon it recovers. Two boards run on this machine.

    python benchmarks/unattended.py MODEL [--rounds 5] [--seconds 20] [--only tls]

MODEL has one input of a fixed shape. Both sides of a ratio run in turn in each round.
"""

import argparse
import itertools
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from local_cluster import board, local_cluster, signal_all

import shoal
from shoal.api.remote import PreparedNetwork
from shoal.scheduler.planning.reconciler import Reconciler

BOARDS = {"head": None, "one": None}
WARM_ITEMS = 200
# A simulated accelerator that uses no core. All items are the same, so it computes only the first.
PLUGIN = """
import time
from shoal.backends import Backend
from shoal.backends.cpu_acc.backend import CpuAcc

class Right(Backend):
    id = "Right"

    def __init__(self):
        self.inner = CpuAcc()

    def supports(self, node):
        return self.inner.supports(node)

    def compile(self, graph):
        compute, known = self.inner.compile(graph), {}

        def run(*arrays):
            time.sleep(0.005)
            key = b"".join(array.tobytes()[:4096] for array in arrays)
            if key not in known:
                known[key] = [output.copy() for output in compute(*arrays)]
            return known[key]

        return run
"""
# Prints the items that it finishes in a second. Ray's TLS is set once in a process.
DRIVER = """
import sys, shoal, unattended
address, model, seconds, priority = sys.argv[1:]
with shoal.Runtime(address) as runtime, runtime.prepare(model, ["CpuAcc"]) as net:
    print(unattended.rate(net, float(seconds), priority))
"""


def results(net: PreparedNetwork, priority: str = "medium") -> Iterator[object]:
    """Without end, and once the network is warm."""
    (spec,) = net.inputs
    item = np.random.default_rng(0).integers(0, 100, spec.shape).astype(spec.dtype)
    stream = net.map(itertools.repeat(item), priority=priority)
    list(itertools.islice(stream, WARM_ITEMS))
    return stream


def rate(net: PreparedNetwork, seconds: float, priority: str = "medium") -> float:
    stream, start = results(net, priority), time.monotonic()
    count = sum(
        1 for _ in itertools.takewhile(lambda _: time.monotonic() - start < seconds, stream)
    )
    return count / seconds


def driver(address: str, model: Path, seconds: float, priority: str) -> subprocess.Popen[str]:
    command = sys.executable, "-c", DRIVER, address, model.resolve(), str(seconds), priority
    return subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True)


def tls(model: Path, seconds: float, rounds: int) -> Iterator[float]:
    """rate with TLS, over that without"""

    def rate_with(flag: str) -> float:
        with local_cluster(BOARDS, flag) as (address, _):
            return float(driver(address, model, seconds, "medium").communicate()[0])

    return (rate_with("--tls") / rate_with("--no-tls") for _ in range(rounds))


def checks(model: Path, seconds: float, rounds: int) -> Iterator[float]:
    """rate with a right plug-in that is checked, over that with the checks turned off"""
    with local_cluster({"head": None}) as (address, folder), shoal.Runtime(address) as runtime:
        (folder / "right.py").write_text(PLUGIN)
        runtime.plug(folder / "right.py")

        def plugged_rate() -> float:
            with runtime.prepare(model) as net:
                measured = rate(net, seconds)
                assert not net.rejected and net.stats().items_by_backend["Right"] > WARM_ITEMS
                return measured

        for _ in range(rounds):
            with patch.object(Reconciler, "_marked", lambda _, stage: stage):
                unchecked = plugged_rate()
            yield plugged_rate() / unchecked


def priority(model: Path, seconds: float, rounds: int) -> Iterator[float]:
    """rate of a high-priority driver beside a low-priority one, over its rate alone"""
    with local_cluster(BOARDS) as (address, _):
        for _ in range(rounds):
            alone = float(driver(address, model, seconds, "high").communicate()[0])
            with driver(address, model, 100 * seconds, "low") as other:
                time.sleep(seconds / 2)
                beside = float(driver(address, model, seconds, "high").communicate()[0])
                other.terminate()
            yield beside / alone


def recovery(model: Path, seconds: float, rounds: int) -> Iterator[float]:
    """seconds from a killed head's port opening again to 200 more results"""
    with local_cluster(BOARDS) as (address, _), shoal.Runtime(address) as runtime:
        host, port = address.split(":")
        stream = results(runtime.prepare(model, ["CpuAcc"]))
        for _ in range(rounds):
            _, *processes = board("head")  # its service starts it again
            signal_all(processes, signal.SIGKILL)
            time.sleep(0.5)
            while not is_open(host, int(port)):
                time.sleep(0.05)
            start = time.monotonic()
            list(itertools.islice(stream, WARM_ITEMS))  # more than were done and waiting
            yield time.monotonic() - start
            time.sleep(seconds)


def is_open(host: str, port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((host, port)) == 0


MEASURES: dict[str, Callable[[Path, float, int], Iterator[float]]] = {
    measure.__name__: measure for measure in (tls, checks, priority, recovery)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--only", choices=MEASURES, action="append")
    options = parser.parse_args()
    print("| what | median | range |\n|---|--:|--:|")
    for name in options.only or MEASURES:
        values = list(MEASURES[name](options.model, options.seconds, options.rounds))
        spread = f"{min(values):.2f} to {max(values):.2f}"
        print(f"| {MEASURES[name].__doc__} | {median(values):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
