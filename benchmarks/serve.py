"""`shoal serve`, with clients that are not Shoal's.

    python benchmarks/serve.py speed PERF_ANALYZER     # against `shoal bench` and `net.run`
    python benchmarks/serve.py overload                # memory at ten times what it can serve
    python benchmarks/serve.py yolo PYTHON FILE...     # YOLO("http://...") against YOLO(FILE)

PERF_ANALYZER is the program from `pip install perf-analyzer`, which needs glibc 2.38. PYTHON is
that of an environment with `pip install ultralytics onnxruntime 'tritonclient[http]'`, and each
FILE is an ONNX export of Ultralytics.
"""

import argparse
import asyncio
import csv
import json
import os
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
import tritonclient.http as triton
from local_cluster import SHOAL, family, usage
from tritonclient.utils import np_to_triton_dtype

import shoal

HERE = Path(__file__).resolve().parent
CORPUS = Path(os.environ.get("SHOAL_CORPUS", HERE.parents[1] / "shared" / "corpus"))
MODEL = CORPUS / "models" / "coral_tf2_mobilenet_v2_1.0_224_ptq.tflite"
PHOTOS = [CORPUS / "inputs" / "samples" / name for name in ("cat.bmp", "cats_and_dogs.jpg")]
CLIENTS = (16, 64)
OVERLOAD = 10

# It prints the number of results that both ways gave, and how far apart they are.
ULTRALYTICS = """
import json, sys
from ultralytics import YOLO

file, url, *photos = sys.argv[1:]
local = YOLO(file)
remote, count, worst = YOLO(url, task=local.task), 0, 0.0
for photo in photos:
    (ours,), (theirs,) = remote(photo, verbose=False), local(photo, verbose=False)
    assert ours.names == theirs.names
    for part in ("boxes", "obb", "keypoints", "probs"):
        if getattr(theirs, part) is not None:
            a, b = getattr(ours, part).data, getattr(theirs, part).data
            assert a.shape == b.shape, (part, a.shape, b.shape)
            if len(b):  # rows whose scores tie may swap
                apart = (a.reshape(len(a), 1, -1) - b.reshape(1, len(b), -1)).abs().amax(2)
                count, worst = count + len(b), max(worst, apart.amin(0).max().item())
print(json.dumps([local.task, count, worst]))
"""


@contextmanager
def server(*arguments: object) -> Iterator[tuple[str, int]]:
    """Gives its address and its process."""
    command = [*SHOAL, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip().rpartition("//")[2], process.pid
        finally:
            process.terminate()


def random_input(model: Path) -> tuple[np.ndarray, list[triton.InferInput]]:
    (tensor,) = shoal.load(model).inputs
    shape = [size or 1 for size in tensor.shape]
    x = np.random.default_rng(0).integers(0, 128, shape).astype(tensor.dtype)
    input = triton.InferInput(tensor.name, shape, np_to_triton_dtype(x.dtype))
    return x, [input.set_data_from_numpy(x)]


def analyse(program: str, address: str, model: Path, clients: int, seconds: float) -> dict:
    """Three windows, whether or not perf_analyzer would call them stable."""
    with TemporaryDirectory() as folder:
        flags = f"-u {address} --concurrency-range {clients} -p {seconds * 1000 / 3:.0f} -s 999"
        command = [program, "-m", model.stem, *flags.split(), "--async", "-f", f"{folder}/out.csv"]
        if clients == 1:
            command.remove("--async")
        before = os.times()
        done = subprocess.run(command, capture_output=True, text=True)
        *_, user, system, elapsed = np.subtract(os.times(), before)
        assert done.returncode == 0, done.stdout + done.stderr
        (row,) = csv.DictReader(Path(folder, "out.csv").read_text().splitlines())
    rate, ms = float(row["Inferences/Second"]), float(row["p50 latency"]) / 1000
    return {"rate": rate, "ms": ms, "own_ms": 1000 * (user + system) / elapsed / rate}


def median_ms(call, seconds: float) -> float:
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def speed(program: str, model: Path, rounds: int, seconds: float) -> None:
    """Clients, server and boards share this machine's cores. Each side idles while another runs."""
    x, inputs = random_input(model)
    shares, added = {clients: [] for clients in CLIENTS}, {"perf_analyzer": [], "tritonclient": []}
    with server(model) as (address, _):
        analyse(program, address, model, CLIENTS[0], 1)
        for _ in range(rounds):
            command = [*SHOAL, "bench", model, "--time", str(seconds), "--json"]
            report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            line = f"shoal bench {report['items_per_second']:.0f}/s"
            for clients in CLIENTS:
                found = analyse(program, address, model, clients, seconds)
                rate = found["rate"]
                shares[clients].append(rate / report["items_per_second"])
                line += f", {clients} clients {rate:.0f}/s (own CPU {found['own_ms']:.2f} ms each)"
            print(line, flush=True)
        with shoal.Runtime() as runtime, triton.InferenceServerClient(address) as client:
            net = runtime.prepare(model)
            for name, y in net.run(x).items():
                np.testing.assert_array_equal(client.infer(model.stem, inputs).as_numpy(name), y)
            for _ in range(rounds):
                direct = median_ms(lambda: net.run(x), seconds / 2)
                served = {
                    "perf_analyzer": analyse(program, address, model, 1, seconds / 2)["ms"],
                    "tritonclient": median_ms(
                        lambda: client.infer(model.stem, inputs), seconds / 2
                    ),
                }
                for name, ms in served.items():
                    added[name].append(ms - direct)
                others = ", ".join(f"{name} {ms:.2f} ms" for name, ms in served.items())
                print(f"net.run {direct:.2f} ms, {others}", flush=True)
    for clients, values in shares.items():
        print(f"{clients} clients get {median(values):.0%} of the offline rate")
    for name, values in added.items():
        print(f"with {name}, serving adds {median(values):.2f} ms to the median of net.run")


async def overload(model: Path, seconds: float) -> None:
    """On CpuRef, so that a client on the same cores can offer ten times what is served."""
    body, length = triton.InferenceServerClient.generate_request_body(random_input(model)[1])
    headers, statuses, refusals = {"Inference-Header-Content-Length": str(length)}, Counter(), []

    async def send() -> None:
        start = time.perf_counter()
        async with session.post(f"/v2/models/{model.stem}/infer", data=body) as response:
            await response.read()
        statuses[response.status] += 1
        if response.status == 503:
            refusals.append(time.perf_counter() - start)

    with server(model, "--backends", "CpuRef") as (address, pid):
        options = {"headers": headers, "connector": aiohttp.TCPConnector(limit=0)}
        async with aiohttp.ClientSession(f"http://{address}", **options) as session:
            for _ in range(2):  # the first warms up
                start = time.perf_counter()
                await asyncio.gather(*(send() for _ in range(32)))
            rate = OVERLOAD * 32 / (time.perf_counter() - start)
            print(f"offering {rate:.0f} requests a second")
            async with asyncio.TaskGroup() as tasks:
                for step in range(1, 11):
                    start, count = time.perf_counter(), round(rate * seconds / 10)
                    statuses.clear()
                    for number in range(count):
                        await asyncio.sleep(start + number / rate - time.perf_counter())
                        tasks.create_task(send())
                    own, whole = usage({pid: ""}).megabytes, usage(family(pid)).megabytes
                    memory = f"server {own:.0f} MB, with Ray {whole:.0f} MB"
                    print(f"{step * seconds / 10:4.0f} s: {dict(statuses)}; {memory}", flush=True)
    print(f"a 503 takes {1000 * median(refusals):.1f} ms")


def yolo(python: str, files: list[Path]) -> None:
    environment = os.environ | {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
    environment["ORT_DISABLE_TELEMETRY"] = "1"
    with server(*files) as (address, _):
        for file in files:
            command = [python, "-c", ULTRALYTICS, file, f"http://{address}/{file.stem}", *PHOTOS]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            task, count, worst = json.loads(done.stdout.splitlines()[-1])
            print(f"{file.name}: {task}, {count} results, at most {worst:.2g} apart", flush=True)
            assert count and worst < 0.5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mode", choices=["speed", "overload", "yolo"])
    parser.add_argument("program", nargs="?")
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, help="of each measurement")
    given = parser.parse_args()
    if given.mode == "overload":
        asyncio.run(overload(given.model, given.seconds or 60))
    elif given.program is None:
        parser.error(f"{given.mode} needs its program")
    elif given.mode == "speed":
        speed(given.program, given.model, given.rounds, given.seconds or 6)
    else:
        yolo(given.program, given.files)


if __name__ == "__main__":
    main()
