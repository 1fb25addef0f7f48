"""Times recent models on one thread: at one shape, and over 20 shapes that are new to the process.

usage: python benchmarks/recent/speed.py FOLDER [PART OF A MODEL'S NAME]...

`export.py` fills the folder. It needs the test extra, the corpus, and
`pip install --no-deps openvino`. Each model has a fresh process, and an empty cache.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cases import CASES, Case, prefilled
from cpu import interleaved
from cpu_suite import Runner, litert, onnx_runtime, peers

import shoal
from shoal.api.network import Network
from shoal.graph.ir import Array


class Row(NamedTuple):
    first_call: float
    seconds: float
    peer: str
    speed: float
    native_share: float
    error: float
    new_shapes: float | None  # speed
    growth: float | None  # MiB


def error_of(case: Case, ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The worst output's, as a share of its Euclidean length."""
    parts = ([array[case.compared].astype(float) for array in side] for side in (ours, theirs))
    pairs = zip(*parts, strict=True)
    return max(
        np.linalg.norm(a - b) / max(np.linalg.norm(b), 1) if a.shape == b.shape else np.inf
        for a, b in pairs
    )


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def over_new_shapes(
    case: Case, net: Network, peer: Runner, cache: Mapping[str, Array], clock: Callable[[], float]
) -> tuple[float, float, float]:
    """The speed, the worst error, and the memory that the other shapes then add."""
    others = sorted(set(case.sizes) - {case.usual_size, case.sizes[-1]})
    sizes = [*np.random.default_rng(0).permutation(others).tolist()]
    sizes.insert(10, case.sizes[-1])  # the largest, so that later shapes need no more memory
    ours = theirs = error = 0.0
    for size in sizes[:20]:
        arrays = case.inputs(net.model, size, cache)
        start, found = clock(), net.run(arrays)
        between, expected = clock(), peer(arrays)
        ours, theirs = ours + between - start, theirs + clock() - between
        error = max(error, error_of(case, list(found.values()), expected))
    before = resident_mib()
    for size in sizes[20:]:
        net.run(case.inputs(net.model, size, cache))
    return theirs / ours, error, resident_mib() - before


def measure(name: str, folder: Path, seconds: float, clock: Callable[[], float]) -> Row:
    case = CASES[name]
    model = shoal.load(path := case.path(folder))
    own = (litert if path.suffix == ".tflite" else onnx_runtime)(path, ())
    cache = prefilled(model, own) if case.has_cache else {}
    arrays = case.inputs(model, case.usual_size, cache)
    expected, start = own(arrays), clock()
    net = shoal.compile(model, ["CpuAcc", "CpuRef"], threads=1)
    outputs, first_call = list(net.run(arrays).values()), clock() - start
    error, new_shapes, growth = error_of(case, outputs, expected), None, None
    if case.sizes:
        new_shapes, worst, growth = over_new_shapes(case, net, own, cache, clock)
        error = max(error, worst)
    others = {peer: partial(run, arrays) for peer, run in peers(path, arrays).items()}
    times = interleaved({"Shoal": partial(net.run, arrays), **others}, seconds, clock)
    peer = min(others, key=times.__getitem__)
    used = net.stats().backends
    share = sum(b.compute for b in used if b.backend == "CpuAcc") / sum(b.compute for b in used)
    speed = times[peer] / times["Shoal"]
    return Row(first_call, times["Shoal"], peer, speed, share, error, new_shapes, growth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads would spin after each check
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(
        "| model | compiling, s | Shoal, ms | fastest peer | speed | in CpuAcc | error "
        "| speed on new shapes | growth, MiB |\n|---|--:|--:|---|--:|--:|--:|--:|--:|"
    )
    speeds, wrong = [], []
    for name, case in CASES.items():
        if not any(part.lower() in name.lower() for part in options.names or [""]):
            continue
        spawn = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as fresh:
            os.environ["SHOAL_CACHE_DIR"] = cache
            row = fresh.submit(measure, name, options.folder, options.seconds, clock).result()
        dynamic = f"{row.new_shapes:.2f} | {row.growth:.0f}" if case.sizes else "|"
        print(
            f"| {name} | {row.first_call:.1f} | {row.seconds * 1e3:.3g} | {row.peer} "
            f"| {row.speed:.2f} | {row.native_share:.0%} | {row.error:.0e} | {dynamic} |",
            flush=True,
        )
        speeds.append(row.speed)
        wrong += [name] * (not row.error <= case.tolerance)
    print(f"\nGeometric mean of the speeds: {statistics.geometric_mean(speeds):.2f}")
    sys.exit(f"Unlike the model's own runtime: {', '.join(wrong)}" if wrong else None)


if __name__ == "__main__":
    main()
