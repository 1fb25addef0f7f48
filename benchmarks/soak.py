"""Mixed jobs on two boards, with random faults. Nothing may be lost, and nothing may grow.

    python benchmarks/soak.py [--minutes 15] [--seed 0] [--pause 0.5]

Each job prepares a network, checks every result against CpuRef in this process, and closes it.
Every few seconds a backend, a board or the head is killed, or the drivers are cut off. Exit status
1 says that a check failed.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from statistics import median

import numpy as np
from local_cluster import SHOAL, Usage, await_head, board, family, local_cluster, signal_all, usage

import shoal
from shoal import demo

ITEMS = 400
FAULT_SECONDS = 8, 25  # between faults
FAULTS = "backend", "board", "backend", "cut", "backend", "head"  # in turn
CUT_SECONDS = 12  # past the silence after which the head gives a driver up
SAMPLES = 30
# From the second fifth of the samples to the last, a median may grow by a share and an amount.
GROWTH_SHARE = 0.05
GROWTH = Usage(megabytes=20, descriptors=10, processes=1)
PLUGIN = """
from shoal.backends import Backend, CpuRef

class Soaked(Backend):
    id = "Soaked"

    def supports(self, node):
        return node.op.kind == "Conv"

    def compile(self, graph):
        return CpuRef().compile(graph)
"""
HOOK = """
import time

def slowly(item):
    time.sleep(0.03)
    return item
"""


class Soak:
    def __init__(self, runtime: shoal.Runtime, address: str, folder: Path, seed: int) -> None:
        self.runtime, self.address, self.folder = runtime, address, folder
        self.random = random.Random(seed)
        self.counts = Counter[str]()
        self.calm = threading.Lock()  # no fault begins while it is held
        self.results = folder / "results.jsonl"
        self._round: list[Callable[[], list[object]]] = []
        self.items = np.random.default_rng(seed).integers(-128, 128, (ITEMS, 8, 8, 1), np.int8)
        self.expected = list(map(_plain, shoal.compile(demo.MODEL, ["CpuRef"]).map(self.items)))
        np.save(folder / "items.npy", self.items)
        (folder / "soaked.py").write_text(PLUGIN)
        (folder / "hook.py").write_text(HOOK)

    def job(self) -> None:
        """Each kind comes up once in a round. The dear ones are rarer, and go first."""
        if not self._round:
            self._round = self.random.sample(5 * [self.mapped, self.submitted, self.hooked], 15)
            self._round += [self.plugged, self.command, self.cancelled]
        kind = self._round.pop()
        if kind() != self.expected:
            raise SystemExit(f"a job of the kind {kind.__name__!r} gave other results")
        self.counts.update({f"jobs: {kind.__name__}": 1, "items checked": ITEMS})

    def mapped(self, backends: list[str] | None = None) -> list[object]:
        with self.runtime.prepare(demo.MODEL, backends) as net:
            return list(map(_plain, net.map(self.items)))

    def submitted(self) -> list[object]:
        with self.runtime.prepare(demo.MODEL, [self.random.choice(["CpuAcc", "CpuRef"])]) as net:
            levels = self.random.choices(["low", "medium", "high"], k=ITEMS)
            return [_plain(future.result()) for future in list(map(net.submit, self.items, levels))]

    def hooked(self) -> list[object]:
        """Slow enough that faults meet work in flight."""
        with self.runtime.prepare(demo.MODEL) as net:
            return list(
                map(_plain, net.map(self.items, preprocess=lambda x: time.sleep(0.03) or x))
            )

    def plugged(self) -> list[object]:
        self.runtime.plug(self.folder / "soaked.py")
        results = self.mapped(["Soaked", "CpuAcc"])
        self.runtime.unplug("Soaked")
        return results

    def command(self) -> list[object]:
        """A second driver, which comes and goes."""
        self._delete_results()
        return self._run_to_end()

    def _run_to_end(self, *options: str) -> list[object]:
        with self.calm:  # a driver needs the head to start
            saved = len(self._rows())
            driver = subprocess.Popen(self._command(*options), stdout=subprocess.DEVNULL)
            while driver.poll() is None and len(self._rows()) <= saved:
                time.sleep(0.1)
        if driver.wait():
            raise SystemExit("`shoal run` failed")
        return self._rows()

    def cancelled(self) -> list[object]:
        """A detached job is cancelled after its first rows, and then resumed."""
        hook = "--preprocess", f"{self.folder / 'hook.py'}:slowly"
        with self.calm:
            self._delete_results()
            id = subprocess.check_output(self._command(*hook, "--detach"), text=True).split()[0]
            while not self._rows():
                time.sleep(0.1)
            subprocess.check_output([*SHOAL, "jobs", "cancel", id])
            self.counts["faults: cancellation"] += len(self._rows()) < ITEMS
        return self._run_to_end(*hook)

    def _command(self, *options: str) -> list[str | Path]:
        files = demo.MODEL, self.folder / "items.npy", "-o", self.results
        return [*SHOAL, "run", *files, "--task", "raw", "--address", self.address, *options]

    def _delete_results(self) -> None:
        for path in self.folder.glob(f"{self.results.name}*"):
            path.unlink()

    def _rows(self) -> list[object]:
        *lines, _ = self.results.read_text().split("\n") if self.results.exists() else [""]
        return [json.loads(line)["outputs"] for line in lines]

    def disturb(self, fault: str, choose: random.Random) -> None:
        if fault == "cut":  # a driver whose relay is stopped is as silent as one without a link
            victims = [pid for pid, title in family(os.getpid()).items() if "relay" in title]
            signal_all(victims, signal.SIGSTOP)
            time.sleep(CUT_SECONDS)
            signal_all(victims, signal.SIGCONT)
        elif fault == "backend":
            processes = board("head") | board("one")
            actors = [pid for pid, title in processes.items() if "BackendActor" in title]
            victims = choose.sample(actors, min(len(actors), 1))
            signal_all(victims, signal.SIGKILL)
        else:
            _, *victims = board("head" if fault == "head" else "one")  # its service starts it again
            signal_all(victims, signal.SIGKILL)
            await_head()
        self.counts[f"faults: {fault}"] += bool(victims)

    def sample(self) -> dict[str, Usage]:
        """With both boards in, and all their backends started."""
        while len(self.runtime.boards) < 2:
            time.sleep(0.5)
        self.runtime.wait()
        families = {"driver": family(os.getpid()), "head": board("head"), "board": board("one")}
        return {name: usage(pids) for name, pids in families.items()}


def _plain(outputs: dict[str, np.ndarray]) -> object:
    return {name: array.tolist() for name, array in outputs.items()}


def run(soak: Soak, seconds: float, pause: float, seed: int) -> list[dict[str, Usage]]:
    def disturb_at_random() -> None:
        choose, faults = random.Random(seed), cycle(FAULTS)
        while not is_over.wait(choose.uniform(*FAULT_SECONDS)):
            with soak.calm:
                soak.disturb(next(faults), choose)

    is_over, samples = threading.Event(), []
    disturber = threading.Thread(target=disturb_at_random)
    disturber.start()
    start = time.monotonic()
    try:
        while time.monotonic() - start < seconds or len(samples) < 5:
            soak.job()
            time.sleep(pause)
            if time.monotonic() - start > seconds * (len(samples) + 1) / SAMPLES:
                with soak.calm:
                    samples.append(soak.sample())
    finally:
        is_over.set()
        disturber.join()
    return samples


def report(samples: list[dict[str, Usage]]) -> bool:
    """Says whether all stayed flat. The first fifth, in which caches fill, is left out."""
    fifth, is_flat = len(samples) // 5, True
    print("| what | early | late | flat |\n|---|---|---|---|")
    for name in samples[0]:
        for at, measure in enumerate(Usage._fields):
            values = [sample[name][at] for sample in samples]
            early, late = median(values[fifth : 2 * fifth]), median(values[-fifth:])
            holds = late <= early * (1 + GROWTH_SHARE) + GROWTH[at]
            print(f"| {name}: {measure} | {early:.0f} | {late:.0f} | {'yes' if holds else 'NO'} |")
            is_flat &= holds
    return is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between jobs")
    options = parser.parse_args()
    cluster = local_cluster({"head": None, "one": None})
    with cluster as (address, folder), shoal.Runtime(address) as runtime:
        soak = Soak(runtime, address, folder, options.seed)
        samples = run(soak, 60 * options.minutes, options.pause, options.seed)
    print(f"In {options.minutes:g} minutes, every result was right.\n")
    print("| what | count |\n|---|---|")
    print(*(f"| {name} | {count} |" for name, count in sorted(soak.counts.items())), "", sep="\n")
    raise SystemExit(not report(samples))


if __name__ == "__main__":
    main()
