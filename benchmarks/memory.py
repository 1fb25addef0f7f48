"""Measures peak memory and the time to a first result: in process, in actors, and over boards.

usage: python benchmarks/memory.py process FOLDER [PART OF A MODEL'S NAME]...
       python benchmarks/memory.py actors FOLDER [PART OF A MODEL'S NAME]...
       python benchmarks/memory.py boards [--gigabytes 3] [--limit 1.5]

`recent/export.py` fills the folder. It needs the test extra; `boards` needs root, and four times
the model's size on disk. A peak is the most resident memory, mapped weights included.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

sys.path += [str(Path(__file__).parent / "recent"), str(Path(__file__).parents[1] / "tests")]

from cases import CASES

import shoal

from support.machines import Rack
from support.small_boards import MockGroup, write_model

MODELS = "ViT-base", "DistilBERT", "wav2vec2", "SmolLM2, a token"
ROUNDS = 5
WIDTH, ROWS = 2048, 8  # of the generated model's layers, and of its items

# Each is run as `python -c SCRIPT MODEL INPUTS`, and prints a list.
PROLOGUE = """
import json, sys, time
began = time.perf_counter()
import numpy as np
inputs = dict(np.load(sys.argv[2]))
status = lambda pid: open(f"/proc/{pid}/status").read()
peak = lambda pid="self": int(status(pid).split("VmHWM:")[1].split()[0]) << 10
"""
IN_PROCESS = """
import shoal
shoal.compile(sys.argv[1], threads=1).run(inputs)
print(json.dumps([peak(), time.perf_counter() - began, time.process_time()]))
"""
ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
onnxruntime.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"]).run(None, inputs)
print(json.dumps([peak(), time.perf_counter() - began, time.process_time()]))
"""
THROUGH_ACTORS = """
import shoal, shoal.demo
from ray.thirdparty_files import psutil
def peaks():
    actors = (p for p in psutil.Process().children(True) if "BackendActor" in " ".join(p.cmdline()))
    return np.array([peak(), max(peak(p.pid) for p in actors)])
with shoal.Runtime(threads=1) as runtime:
    runtime.prepare(shoal.demo.MODEL, "CpuAcc").close()
    before = peaks()
    runtime.prepare(sys.argv[1], "CpuAcc").run(inputs)
    print(json.dumps((peaks() - before).tolist()))
"""
# It waits for a line, in the middle of a job, while a board is switched off.
OVER_BOARDS = """
import shoal, logging
logging.basicConfig(stream=sys.stdout, format="log: %(message)s")
error = lambda got: float(np.linalg.norm(got["y"] - inputs["y"]) / np.linalg.norm(inputs["y"]))
stages = lambda: ", ".join(f"{s.actor} {len(s.nodes)}" for s in net.plan.lanes[0].stages)
computed = lambda: {s.board: np.array([s.compute, s.items]) for s in net.stats().backends}
with shoal.Runtime(sys.argv[3], lane_timeout=3600) as runtime:
    before = peak()
    net = runtime.prepare(sys.argv[1])
    seconds = time.perf_counter() - began
    errors = [*map(error, net.map([inputs["x"]] * 4))]
    start, earlier = time.perf_counter(), computed()
    errors += map(error, net.map([inputs["x"]] * (count := 400)))
    rate = count / (time.perf_counter() - start)
    slowest = max(np.divide(*(now - earlier[board])) for board, now in computed().items())
    job = map(error, net.map([inputs["x"]] * 16))
    errors.append(next(job))
    print("step:", json.dumps([stages(), seconds, peak() - before, rate, 1 / slowest]))
    input()
    errors += [*job, error(net.run(inputs["x"]))]
    print("step:", json.dumps([stages(), max(errors)]))
"""


def measured(script: str, model: Path, folder: Path) -> list[float]:
    command = [sys.executable, "-c", PROLOGUE + script, model, folder / "inputs.npz"]
    settings = {"SHOAL_CACHE_DIR": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def write_inputs(name: str, model: Path, folder: Path) -> None:
    os.environ["SHOAL_CACHE_DIR"] = str(folder / "other cache")
    loaded, case = shoal.load(model), CASES[name]
    arrays = zip(loaded.inputs, case.inputs(loaded, case.usual_size), strict=True)
    np.savez(folder / "inputs.npz", **{tensor.name: array for tensor, array in arrays})


def in_process(model: Path, folder: Path) -> list[str]:
    cold, *_ = measured(IN_PROCESS, model, folder)
    os.sync()  # or the disk would still be busy with the cache
    rounds = [
        [measured(s, model, folder) for s in (IN_PROCESS, ONNX_RUNTIME)] for _ in range(ROUNDS)
    ]
    (warm, *ours), (peer, *theirs) = np.median(rounds, axis=0)
    peaks = (f"{peak / 1e6:,.0f} ({peak / peer:.2f})" for peak in (cold, warm))
    times = (f"{a:.2f} ({a / b:.2f})" for a, b in zip(ours, theirs, strict=True))
    return [f"{peer / 1e6:,.0f}", *peaks, *times]


def through_actors(model: Path, folder: Path) -> list[str]:
    growths = (n for _ in ("cold", "warm") for n in measured(THROUGH_ACTORS, model, folder))
    return [f"{growth / model.stat().st_size:.2f}" for growth in growths]


TABLES = {
    "process": (
        in_process,
        "ONNX Runtime's peak, MB | cold peak, MB (ratio) | warm peak, MB (ratio) | "
        "first result, s (ratio) | its CPU time, s (ratio)",
    ),
    "actors": (
        through_actors,
        "driver's growth over the file, cold | actor's, cold | driver's, warm | actor's, warm",
    ),
}


def print_table(kind: str, models: Path, parts: Sequence[str]) -> None:
    measure, heading = TABLES[kind]
    print(f"| model | file, MB | {heading} |\n|---|{'--:|' * (heading.count('|') + 2)}")
    for name in [name for name in CASES if any(part in name for part in parts)] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(name, model := CASES[name].path(models), Path(folder))
            cells = name, f"{model.stat().st_size / 1e6:,.0f}", *measure(model, Path(folder))
        print("|", " | ".join(cells), "|", flush=True)


def over_boards(nbytes: float, limit: int) -> None:
    """Three boards share the model. One dies, and later a fourth joins."""
    with Rack() as rack:
        write_model(rack.inputs, math.ceil(nbytes / (4 * WIDTH**2)), WIDTH, ROWS)
        head, b, c, d, desk = map(rack.add, (*"abcd", "desk"))
        for machine in rack.machines.values():
            machine.environment["SHOAL_CACHE_DIR"] = str(machine.scratch.with_name("cache"))
        groups = {m.name: rack.enter_context(closing(MockGroup(m, limit))) for m in (head, b, c, d)}
        up = head.shoal("cluster", "up", "--address", head.ip)
        joining = re.search(r"\| shoal (.*)", up)[1].split()
        token = (head.home / "token").read_text()
        b.shoal(*joining, input=token)
        c.shoal(*joining, input=token)
        desk.carry_token(head)
        arguments = rack.inputs / "model.onnx", rack.inputs / "inputs.npz", f"{head.ip}:7465"
        pipes = {"stdin": subprocess.PIPE, "stderr": None}
        driver = desk.start(sys.executable, "-uc", PROLOGUE + OVER_BOARDS, *arguments, **pipes)

        def wait_for(start: str) -> str:
            for line in driver.stdout:
                if line.startswith(start):
                    return line.removeprefix(start).strip()
                print(line, end="", file=sys.stderr)
            sys.exit("the driver ended early")

        def row(name: str, value: str) -> None:
            print(f"| {name} | {value} |", flush=True)

        print(f"| {nbytes / 1e6:,.0f} MB of weights, {limit / 1e6:,.0f} MB a board | |\n|---|---|")
        stages, seconds, growth, rate, slowest = json.loads(wait_for("step:"))
        row("nodes on each board", stages)
        row("ready, with empty caches", f"{seconds:.0f} s")
        row("growth of the driver's peak", f"{growth / 1e6:,.0f} MB")
        row("items a second (of the slowest stage's rate)", f"{rate:.2f} ({rate / slowest:.0%})")
        groups["b"].close()
        b.power_off()
        print(file=driver.stdin, flush=True)
        row("without b, it waits", wait_for("log: a network waits for memory:"))
        d.shoal(*joining, input=token)
        stages, error = json.loads(wait_for("step:"))
        row("nodes on each board, once d has joined", stages)
        row("largest relative error, against NumPy", f"{error:.1e}")
        row("peaks, MB", ", ".join(f"{name} {m.peak / 1e6:,.0f}" for name, m in groups.items()))
        driver.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=[*TABLES, "boards"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--limit", type=float, default=1.5, help="gigabytes for each board")
    given = parser.parse_args()
    if given.kind == "boards":
        over_boards(given.gigabytes * 1e9, int(given.limit * 1e9))
    else:
        print_table(given.kind, given.folder, given.names)
