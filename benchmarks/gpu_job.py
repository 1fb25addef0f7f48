"""`shoal run` on GpuAcc, on CpuAcc and on both, and the time to prepare a cached model.

    python benchmarks/gpu_job.py MODEL PHOTOS [--count N] [--cpu-count N] [--quick] [RUN'S FLAGS]

The photos in the folder are repeated through links. Each command is timed from its start to its
exit. The first round has empty caches, NVIDIA's included.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import shoal

CHOICES = {"GpuAcc": ["--backends", "GpuAcc"], "CpuAcc": ["--backends", "CpuAcc"], "both": []}
SHARE = re.compile(r"(\w+Acc) +([\d,]+) ")  # in the table that ends a job


class Run(NamedTuple):
    rate: float
    shares: str  # the photos of each backend


def link(photos: Path, folder: Path, count: int) -> None:
    folder.mkdir()
    for number, photo in zip(range(count), cycle(sorted(photos.resolve().iterdir()))):
        (folder / f"{number:05}{photo.suffix}").symlink_to(photo)


def caches(folder: Path) -> dict[str, str]:
    return {"SHOAL_CACHE_DIR": str(folder / "shoal"), "CUDA_CACHE_PATH": str(folder / "nvidia")}


def run(options: argparse.Namespace, scratch: Path, label: str, cache: str = "cache") -> Run:
    count = options.cpu_count if label == "CpuAcc" and options.cpu_count else options.count
    command = [sys.executable, "-m", "shoal", "run", options.model, scratch / "photos"]
    command += ["-o", scratch / f"{label}.jsonl", "--overwrite", "--limit", str(count)]
    command += ["--top-k", "1", *CHOICES[label], *options.flags]
    environment = os.environ | caches(scratch / cache)
    start = perf_counter()
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    rate = count / (perf_counter() - start)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return Run(rate, ", ".join(map(" ".join, sorted(SHARE.findall(ended.stdout)))))


def report(name: str, rounds: list[dict[str, Run]]) -> None:
    rates = {label: statistics.median(runs[label].rate for runs in rounds) for label in CHOICES}
    ratio = rates["both"] / max(rates["GpuAcc"], rates["CpuAcc"])
    cells = [f"{rate:,.0f}" for rate in rates.values()]
    print("|", " | ".join([name, *cells, f"{ratio:.2f}", rounds[-1]["both"].shares]), "|")


def time_jobs(options: argparse.Namespace, scratch: Path) -> None:
    link(options.photos, scratch / "photos", options.count)
    print(f"| photos/s | {' | '.join(CHOICES)} | both over the better | both's photos |")
    print("|---|--:|--:|--:|--:|---|")
    first = {label: run(options, scratch, label) for label in ("GpuAcc", "CpuAcc")}
    report("empty caches", [first | {"both": run(options, scratch, "both", cache="other")}])
    rounds, labels = [], list(CHOICES)
    for number in range(1 if options.quick else 5):
        rounds.append({label: run(options, scratch, label) for label in labels})
        report(f"round {number + 1}", rounds[-1:])
        labels.reverse()
    report("median", rounds)


def compare_results(scratch: Path) -> None:
    tops = [read_tops(scratch / f"{label}.jsonl") for label in CHOICES]
    rows = list(zip(*tops, strict=False))
    classes = sum(len({top["index"] for top in row}) == 1 for row in rows)
    scores = sum(len({top["score"] for top in row}) == 1 for row in rows)
    print(f"\nOf {len(rows)} photos, all give one class for {classes}, and one score for {scores}.")


def read_tops(results: Path) -> list[dict]:
    return [json.loads(line)["top"][0] for line in results.read_text().splitlines()]


def time_prepare(model: Path, scratch: Path) -> None:
    """In a new runtime, whose actor has only the disk cache."""
    os.environ |= caches(scratch / "cache")
    with shoal.Runtime() as runtime:
        runtime.wait()
        start = perf_counter()
        runtime.prepare(model, backends=["GpuAcc"])
        print(f"Loading and preparing it again on GpuAcc took {perf_counter() - start:.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a job on GpuAcc, CpuAcc and both.")
    parser.add_argument("model", type=Path, help="an image classifier")
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--count", type=int, default=10_000, help="photos in a job")
    parser.add_argument("--cpu-count", type=int, help="fewer for CpuAcc alone, if it is far behind")
    parser.add_argument("--quick", action="store_true", help="one round with full caches")
    options, flags = parser.parse_known_args()
    options.flags = flags
    with tempfile.TemporaryDirectory() as scratch:
        time_jobs(options, Path(scratch))
        compare_results(Path(scratch))
        time_prepare(options.model, Path(scratch))


if __name__ == "__main__":
    main()
