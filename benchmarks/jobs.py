"""Batch jobs as whole processes: `shoal run` against its peers.

    python benchmarks/jobs.py photos|large|rows|plugin [--quick]

`photos` classifies copies of the corpus's imagenet200 with MobileNet v2 int8, and `large` does so
with mosaics of them of 12 megapixels. `rows` spots keywords in the rows of an array. `plugin` is
`photos` beside a plug-in that computes on the CPU. Each contender first runs a small job to warm
every cache; then they take turns. Memory is sampled each second, as proportional set size.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import median

import numpy as np
from PIL import ExifTags, Image

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"))
MODEL = CORPUS / "models" / "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite"
KEYWORDS = CORPUS / "models" / "tiny_kws_dscnn_int8.tflite"
ORIGINALS = sorted((CORPUS / "inputs" / "imagenet200").rglob("*.jpg"))
SHOAL = (sys.executable, "-m", "shoal", "run")
PEERS = (sys.executable, HERE / "jobs_peers.py")
POLL_SECONDS = 0.02
POLLS_TO_A_SAMPLE = 50
HUNGRY = """
import time
from shoal.backends import Backend, CpuRef

class Hungry(Backend):
    id = "Hungry"

    def supports(self, node):
        return True

    def compile(self, graph):
        reference = CpuRef().compile(graph)
        return lambda *arrays: time.sleep(0.05) or reference(*arrays)
"""


@dataclass
class Run:
    seconds: float = 0.0
    first_result: float = 0.0
    megabytes: float = 0.0  # all processes together


def measure(command: tuple, results: Path) -> Run:
    """Runs a command whose last argument is where its results go."""
    run, polls = Run(), 0
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as log:
        start = time.monotonic()
        arguments = list(map(str, (*command, results)))
        with subprocess.Popen(arguments, stdout=log, stderr=log, env=environment) as process:
            while process.poll() is None:
                time.sleep(POLL_SECONDS)
                if not run.first_result and results.exists() and results.stat().st_size:
                    run.first_result = time.monotonic() - start
                polls += 1
                if polls % POLLS_TO_A_SAMPLE == 0:
                    total = sum(megabytes(pid, "Pss") for pid in family(process.pid))
                    run.megabytes = max(run.megabytes, total)
        run.seconds = time.monotonic() - start
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read()}")
    return run


def family(pid: int) -> list[int]:
    try:
        tasks = list(Path(f"/proc/{pid}/task").iterdir())
        children = [int(n) for task in tasks for n in (task / "children").read_text().split()]
    except OSError:  # it has just ended
        return [pid]
    return [pid, *(member for child in children for member in family(child))]


def megabytes(pid: int, field: str) -> float:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


def best_classes(results: Path) -> dict[str, int]:
    rows = map(json.loads, results.read_text().splitlines())
    return {row["id"]: row["top"][0]["index"] for row in rows}


def compare(contenders: dict[str, tuple], small: Path, whole: Path, rounds: int) -> None:
    """In a command, "{}" stands for the input."""
    runs, answers = defaultdict(list), {}
    for turn, inputs in enumerate([small] + [whole] * rounds):
        for number, (name, command) in enumerate(contenders.items()):
            results = whole.with_name(f"{turn}-{number}.jsonl")
            runs[name].append(measure(tuple(inputs if a == "{}" else a for a in command), results))
            answers[name] = best_classes(results)
    ours = answers["shoal run"]
    seconds = {name: median(run.seconds for run in runs[name][1:]) for name in contenders}
    print(f"{len(ours):,} items on {len(os.sched_getaffinity(0))} cores, median of {rounds}\n")
    print("| job | time | against `shoal run` | first result | peak memory | same top-1 |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, (_, *timed) in runs.items():
        same = np.mean([answers[name][id] == index for id, index in ours.items()])
        print(
            f"| {name} | {seconds[name]:.1f} s | {seconds[name] / seconds['shoal run']:.2f} "
            f"| {median(run.first_result for run in timed):.1f} s "
            f"| {max(run.megabytes for run in timed):,.0f} MB | {same:.1%} |"
        )


def shoal_run(model: Path, *options: object) -> tuple:
    return *SHOAL, *options, "--top-k", 5, model, "{}", "-o"


def copied(files: list[Path], folder: Path, copies: int) -> tuple[Path, Path]:
    for copy in range(copies):
        (folder / f"{copy:03}").mkdir(parents=True)
        for number, file in enumerate(files):
            shutil.copy(file, folder / f"{copy:03}" / f"{number:03}.jpg")
    return folder / "000", folder


def mosaic(path: Path, seed: int) -> Path:
    """As a camera saves it. Its tiles are not enlarged, so it has a real photo's detail."""
    image, random = Image.new("RGB", (4000, 3000)), np.random.default_rng(seed)
    for corner in itertools.product(range(0, 4000, 256), range(0, 3000, 256)):
        image.paste(Image.open(random.choice(ORIGINALS)), corner)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 1
    image.save(path, quality=90, exif=exif)
    return path


PHOTO_JOBS = {
    "shoal run": shoal_run(MODEL),
    "shoal run --in-process": shoal_run(MODEL, "--in-process"),
    "Ray Data, LiteRT": (*PEERS, "ray-data", MODEL, "{}"),
    "process pool, LiteRT": (*PEERS, "pool", MODEL, "{}"),
}


def photos(scratch: Path, share: float, rounds: int) -> None:
    compare(PHOTO_JOBS, *copied(ORIGINALS, scratch / "photos", ceil(50 * share)), rounds)


def large(scratch: Path, share: float, rounds: int) -> None:
    files = [mosaic(scratch / f"{seed}.jpg", seed) for seed in range(10)]
    print(f"{median(file.stat().st_size for file in files) / 1e6:.1f} MB a photo")
    compare(PHOTO_JOBS, *copied(files, scratch / "photos", ceil(100 * share)), rounds)


def plugin(scratch: Path, share: float, rounds: int) -> None:
    (folder := scratch / "plugins").mkdir()
    (folder / "hungry.py").write_text(HUNGRY)
    jobs = {"shoal run": shoal_run(MODEL), "beside it": shoal_run(MODEL, "--plugin-dir", folder)}
    compare(jobs, *copied(ORIGINALS, scratch / "photos", ceil(200 * share)), rounds)


def rows(scratch: Path, share: float, rounds: int) -> None:
    shape = ceil(300_000 * share), 49, 10, 1
    values = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    np.save(small := scratch / "small.npy", values[:10])
    np.save(whole := scratch / "whole.npy", values)
    jobs = {
        "shoal run": shoal_run(KEYWORDS),
        "shoal run --in-process": shoal_run(KEYWORDS, "--in-process"),
        "loop of LiteRT, one thread": (*PEERS, "loop", KEYWORDS, "{}"),
    }
    compare(jobs, small, whole, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    jobs = {job.__name__: job for job in (photos, large, rows, plugin)}
    parser.add_argument("what", choices=jobs)
    parser.add_argument("--quick", action="store_true", help="only check that it works")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        jobs[given.what](Path(scratch), *(0.01, 1) if given.quick else (1, given.rounds))


if __name__ == "__main__":
    main()
