"""Times CpuAcc against the fastest peer on one thread, and against itself on two.

usage: python benchmarks/cpu.py [--seconds S] [--json FILE] [PART OF A MODEL'S NAME]...

It needs the test extra, the corpus, and `pip install --no-deps openvino`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cpu_peak import operations_a_second
from cpu_suite import SUITE, check, model_path, peers, random_inputs

import shoal
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.codegen.values import F32
from shoal.backends.cpu_acc.kernels import multiply_add
from shoal.backends.cpu_acc.kernels.dynamic_range import integer_layers
from shoal.graph.ir import Graph
from shoal.graph.ops import DynamicDense, Product
from shoal.graph.shapes.binding import bind
from shoal.graph.work import operations

TURN = (
    0.03  # seconds that one runtime has before the next: long enough to have the caches to itself
)


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each call's median time. The first of each turn warms up, and is not counted."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = clock() + seconds
    while clock() < end or min(map(len, times.values())) < 5:
        for name, call in calls.items():
            call()
            turn_ends, now = clock() + TURN, 0.0
            while now < turn_ends:
                start = clock()
                call()
                now = clock()
                times[name].append(now - start)
    return {name: statistics.median(values) for name, values in times.items()}


def seconds_at_peak(graph: Graph, peaks: Mapping[bool, float]) -> float:
    products = [node for node in graph.nodes if isinstance(node.op, Product | DynamicDense)]
    in_bytes = integer_layers(graph, CpuAcc().target)
    floats = {node for node in products if node.inputs[0].dtype.kind == "f"} - in_bytes.keys()
    return sum(operations(node) / peaks[node in floats] for node in products)


def live_bytes(graph: Graph) -> int:
    """The most that the graph's tensors hold at once, when nodes run in order."""
    last_use = {t.name: at for at, node in enumerate(graph.nodes) for t in node.inputs}
    last_use |= {tensor.name: len(graph.nodes) for tensor in graph.outputs}
    live, peak = {tensor.name: tensor.nbytes for tensor in graph.inputs}, 0
    for at, node in enumerate(graph.nodes):
        live |= {tensor.name: tensor.nbytes for tensor in node.outputs}
        peak = max(peak, sum(live.values()))
        live = {name: size for name, size in live.items() if last_use.get(name, 0) > at}
    return peak


def measure(name: str, peaks: Mapping[bool, float], seconds: float) -> dict[str, Any]:
    path = model_path(name)
    model = shoal.load(path)
    arrays = random_inputs(model)
    graph = bind(model.graph, arrays)
    one, two = (shoal.compile(model, ["CpuAcc", "CpuRef"], threads) for threads in (1, 2))
    failure = ""
    try:
        for net in one, two:
            check(graph, arrays, list(net.run(arrays).values()))
    except AssertionError as error:
        failure = f"{name} fails its check: {error}"
    others = {peer: lambda run=run: run(arrays) for peer, run in peers(path, arrays).items()}
    times = interleaved({"Shoal": lambda: one.run(arrays), **others}, seconds)
    peer = min(others, key=times.__getitem__)
    single = interleaved(
        {"one": lambda: one.run(arrays), "two": lambda: two.run(arrays)}, seconds / 2
    )
    items = [arrays] * 2 * max(round(0.2 / times["Shoal"]), 2)
    many = interleaved(
        {"one": lambda: list(one.map(items)), "two": lambda: list(two.map(items))}, 0
    )
    return {
        "name": name,
        "failure": failure,
        "shoal_ms": times["Shoal"] * 1e3,
        "peer": peer,
        "peer_ms": times[peer] * 1e3,
        "peak": seconds_at_peak(graph, peaks) / times["Shoal"],
        "one_item": single["one"] / single["two"],
        "many_items": many["one"] / many["two"],
        "memory": CpuAcc(2).compile(graph).working_bytes / live_bytes(graph),
    }


def compile_times() -> list[float]:
    """From an empty cache and then from a full one, each in a new process."""
    script = (
        "import shoal, shoal.backends.cpu_acc, shoal.graph.importers.tflite, sys, time\n"
        "compile, start = shoal.compile, time.perf_counter()\n"
        "compile(sys.argv[1], ['CpuAcc', 'CpuRef'], 1)\n"
        "print(time.perf_counter() - start)"
    )
    command = [sys.executable, "-c", script, str(model_path("MobileNet v2 int8"))]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"SHOAL_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    target = CpuAcc().target
    kinds = {True: multiply_add.for_floats(target, F32), False: multiply_add.for_bytes(target, 2)}
    peaks = {is_float: operations_a_second(target, kind) for is_float, kind in kinds.items()}
    cpu = "".join(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    print(
        f"{cpu}, {target.name}: {peaks[True] / 1e9:.0f} GFLOP/s, {peaks[False] / 1e9:.0f} GOP/s\n"
    )
    print(
        "| model | Shoal, ms | fastest peer, ms | speed | of peak | 2 threads, one item "
        "| 2 threads, many | memory |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    rows = []
    for name in SUITE:
        if any(part.lower() in name.lower() for part in options.names or [""]):
            rows.append(row := measure(name, peaks, options.seconds))
            print(
                f"| {name} | {row['shoal_ms']:.3g} | {row['peer']} {row['peer_ms']:.3g} "
                f"| {row['peer_ms'] / row['shoal_ms']:.2f} | {row['peak']:.0%} "
                f"| {row['one_item']:.2f} | {row['many_items']:.2f} | {row['memory']:.2f} |",
                flush=True,
            )
    mean = statistics.geometric_mean(row["peer_ms"] / row["shoal_ms"] for row in rows)
    print(f"\nGeometric mean of the speeds: {mean:.2f}")
    print("MobileNet v2 int8 is ready in {:.2f} s cold, {:.2f} s cached".format(*compile_times()))
    if options.json:
        options.json.write_text(json.dumps({"cpu": cpu, "models": rows}, indent=1))
    sys.exit("\n".join(row["failure"] for row in rows if row["failure"]) or None)


if __name__ == "__main__":
    main()
