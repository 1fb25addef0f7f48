"""`shoal run` on GpuAcc, on CpuAcc and on both, beside the rate at which the cores can decode.

    python benchmarks/gpu_job.py MODEL PHOTOS [--count N] [--cpu-count N] [--rounds N] [RUN'S FLAGS]

The photos in the folder are repeated through links. Each command is timed from its start to its
exit, and from its first result, after short jobs have filled the caches.
"""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

import simplejpeg

CHOICES = {"GpuAcc": ["--backends", "GpuAcc"], "both": [], "CpuAcc": ["--backends", "CpuAcc"]}
SHARE = re.compile(r"(\w+Acc) +([\d,]+) ")  # in the table that ends a job


class Run(NamedTuple):
    rate: float
    first_result: float  # seconds
    later_rate: float
    shares: str  # the photos of each backend


def link(photos: Path, folder: Path, count: int) -> None:
    folder.mkdir()
    for number, photo in zip(range(count), cycle(sorted(photos.resolve().iterdir()))):
        (folder / f"{number:06}{photo.suffix}").symlink_to(photo)


def decode(path: Path) -> None:
    simplejpeg.decode_jpeg(path.read_bytes())


def decoding_rate(folder: Path) -> float:
    """With one process on each core."""
    paths = sorted(folder.iterdir())
    with multiprocessing.Pool() as pool:
        start = perf_counter()
        pool.map(decode, paths, chunksize=256)
        return len(paths) / (perf_counter() - start)


def run(options: argparse.Namespace, scratch: Path, label: str, count: int) -> Run:
    results = scratch / f"{label}.jsonl"
    for earlier in scratch.glob(f"{results.name}*"):
        earlier.unlink()
    command = [sys.executable, "-m", "shoal", "run", options.model, scratch / "photos"]
    command += ["-o", results, "--limit", str(count), "--top-k", "1"]
    command += [*CHOICES[label], *options.flags]
    start = perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log, stderr=log) as job:
            while job.poll() is None and not (results.exists() and results.stat().st_size):
                sleep(0.01)
            first = perf_counter() - start
        seconds = perf_counter() - start
        log.seek(0)
        said = log.read()
    if job.returncode:
        raise SystemExit(said)
    shares = ", ".join(map(" ".join, sorted(SHARE.findall(said))))
    return Run(count / seconds, first, count / (seconds - first), shares)


def time_jobs(options: argparse.Namespace, scratch: Path) -> None:
    link(options.photos, scratch / "photos", options.count)
    print(f"The cores decode {decoding_rate(scratch / 'photos'):,.0f} photos a second.")
    for label in "GpuAcc", "CpuAcc":
        run(options, scratch, label, 1000)
    print("\n| backends | photos/s | first result | photos/s after it | photos of each |")
    print("|---|--:|--:|--:|---|")
    for _ in range(options.rounds):
        for label in CHOICES:
            count = (label == "CpuAcc" and options.cpu_count) or options.count
            rate, first, later, shares = run(options, scratch, label, count)
            print(f"| {label} | {rate:,.0f} | {first:.1f} s | {later:,.0f} | {shares} |")


def compare_results(scratch: Path) -> None:
    tops = [read_tops(scratch / f"{label}.jsonl") for label in CHOICES]
    rows = list(zip(*tops, strict=False))
    classes = sum(len({top["index"] for top in row}) == 1 for row in rows)
    scores = sum(len({top["score"] for top in row}) == 1 for row in rows)
    print(f"\nOf {len(rows)} photos, all give one class for {classes}, and one score for {scores}.")


def read_tops(results: Path) -> list[dict]:
    return [json.loads(line)["top"][0] for line in results.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a job on GpuAcc, CpuAcc and both.")
    parser.add_argument("model", type=Path, help="an image classifier")
    parser.add_argument("photos", type=Path, help="a folder of photos")
    parser.add_argument("--count", type=int, default=100_000, help="photos in a job")
    parser.add_argument("--cpu-count", type=int, help="fewer for CpuAcc alone")
    parser.add_argument("--rounds", type=int, default=1)
    options, flags = parser.parse_known_args()
    options.flags = flags
    with tempfile.TemporaryDirectory() as scratch:
        time_jobs(options, Path(scratch))
        compare_results(Path(scratch))


if __name__ == "__main__":
    main()
