"""How a cluster scales, how soon it reacts, and what an idle board costs.

    python benchmarks/cluster.py [--quick]

Two boards run on this machine, each on one core of its own, and talk over loopback. The driver
takes the other cores. If there are none it shares the boards', which counts against two boards.
"""

import argparse
import itertools
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from local_cluster import SHOAL, board, local_cluster, usage

import shoal
from shoal import demo

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"))
MODEL = CORPUS / "models" / "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite"
NAP_SECONDS = 0.02
SLEEPER = """
import time
from shoal.backends import Backend, CpuRef

class Sleeper(Backend):
    id = "Sleeper"
    device_count = {devices}

    def __init__(self, device=0):
        pass

    def supports(self, node):
        return True

    def compile(self, graph):
        reference, known = CpuRef().compile(graph), {{}}

        def run(array):  # it must pass the checks, and the items are all alike
            time.sleep({seconds})
            if (key := array.tobytes()) not in known:
                known[key] = reference(array)
            return known[key]

        return run
"""

Row = tuple[str, str]


def blank(net: shoal.PreparedNetwork) -> np.ndarray:
    return np.zeros([size or 1 for size in net.inputs[0].shape], net.inputs[0].dtype)


def rate(net: shoal.PreparedNetwork, seconds: float) -> float:
    """Items each second of a job that is fed for so long, from first call to last result."""
    item, start = blank(net), time.perf_counter()
    items = itertools.takewhile(
        lambda _: time.perf_counter() < start + seconds, itertools.repeat(item)
    )
    return sum(1 for _ in net.map(items)) / (time.perf_counter() - start)


def two_boards(runtime: shoal.Runtime, seconds: float, rounds: int) -> Iterator[Row]:
    nets = [runtime.prepare(MODEL, ["CpuAcc"], boards=boards) for boards in (["one"], None)]
    _, *rates = ([rate(net, seconds) for net in nets] for _ in range(1 + rounds))
    for title, column in zip(("one board", "two boards"), zip(*rates, strict=True), strict=True):
        yield f"MobileNet v2 int8, {title}", f"{median(column):.0f} items/s"
    yield "two boards over one", f"{median(two / one for one, two in rates):.2f}"


def sleepers(runtime: shoal.Runtime, folder: Path, seconds: float, devices: int) -> Iterator[Row]:
    (folder / "sleeper.py").write_text(SLEEPER.format(devices=devices, seconds=NAP_SECONDS))
    actors = len(runtime.plug(folder / "sleeper.py"))
    net = runtime.prepare(demo.MODEL, ["Sleeper"])
    rate(net, seconds / 4)
    share = rate(net, 2 * seconds) / (actors / NAP_SECONDS)
    yield (
        f"{actors} actors that sleep {NAP_SECONDS * 1e3:g} ms an item",
        f"{share:.0%} of their sum",
    )


def first_use(runtime: shoal.Runtime, folder: Path) -> Iterator[Row]:
    (folder / "sleeper.py").write_text(SLEEPER.format(devices=1, seconds=0.001))
    with runtime.prepare(MODEL) as net:
        results = net.map(itertools.repeat(blank(net)))
        next(results)
        runtime.plug(folder / "sleeper.py")
        ready = time.perf_counter()
        while not net.stats().items_by_backend.get("Sleeper"):
            next(results)
            if time.perf_counter() > ready + 30:
                raise SystemExit("the plug-in got no items")
        yield "from `plug` returning to its first result", f"{time.perf_counter() - ready:.2f} s"
    runtime.unplug("Sleeper")


def refusal(address: str) -> Iterator[Row]:
    start = time.perf_counter()
    command = [*SHOAL, "cluster", "join", address, "--name", "stranger", "--token-file", "-"]
    said = subprocess.run(command, input="0" * 64, text=True, capture_output=True).stderr
    if "refuses" not in said:
        raise SystemExit(f"a wrong token was not refused: {said}")
    yield "`join` with a wrong token is refused in", f"{time.perf_counter() - start:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    seconds, rounds, devices = (0.5, 1, 2) if parser.parse_args().quick else (2.5, 3, 8)
    first, second, *others = sorted(os.sched_getaffinity(0))
    with local_cluster({"head": {first}, "one": {second}}) as (address, folder):
        os.sched_setaffinity(0, others or {first, second})
        with shoal.Runtime(address) as runtime:
            runtime.wait()
            rows = [
                (f"idle {title} (PSS)", f"{usage(board(name)).megabytes:.0f} MB")
                for title, name in (("head", "head"), ("board", "one"))
            ]
            rows += refusal(address)
            rows += two_boards(runtime, seconds, rounds)
            rows += first_use(runtime, folder)
            rows += sleepers(runtime, folder, seconds, devices)
    rows.append(("cores left for the driver", str(len(others))))
    print("| measure | result |\n|---|---|")
    for title, result in rows:
        print(f"| {title} | {result} |")


if __name__ == "__main__":
    main()
