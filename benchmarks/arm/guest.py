"""What AArch64 Python runs under qemu. Each line of its input is a job, which it traces.

It answers with a line that says where each function and library starts.
"""

import ctypes
import gc
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))

from cpu_suite import litert, onnx_runtime

import shoal
from shoal.backends.cpu_acc.runtime.half_program import FIRST_CHECKS
from shoal.backends.cpu_acc.runtime.linker import LinkedSchedule
from shoal.graph.ir import Graph

ATTACH, RESTART, REPORT = 1, 2, 3  # as in trace.c
_system_call = ctypes.CDLL(None).syscall


def command(number: int, *arguments: int) -> None:
    _system_call(141, 0x5EA1, number, *arguments)


def trace(run: Callable[[], Any], caches: Sequence[int]) -> Any:
    """The second of two runs, so that the first has filled the caches."""
    command(ATTACH, *caches)
    run()
    command(RESTART)
    results = run()
    command(REPORT)
    return results


def libraries() -> list[tuple[int, str]]:
    maps = Path("/proc/self/maps").read_text()
    found = re.findall(r"(?m)^(\w+)-\w+ r..p 0+ \S+ \d+ +(/\S*(?:\.so|/python3)\S*)$", maps)
    return [(int(start, 16), file) for start, file in found]


def kernels(graph: Graph) -> list[tuple[int, str]]:
    """Each is named for the operators and shapes of one of its calls."""
    nodes, places = {node.name: node for node in graph.nodes}, []
    for linked in (found for found in gc.get_objects() if type(found) is LinkedSchedule):
        for address, names in linked.kernels():
            group = [nodes[name] for name in names if name in nodes]
            tensors = [*group[0].inputs[:2], group[-1].outputs[0]] if group else []
            shapes = ("x".join(map(str, tensor.shape)) for tensor in tensors)
            places.append((address, " ".join(["+".join(n.op.kind for n in group), *shapes])))
    return places


def perform(runtime: str, model: str, caches: list[int]) -> list[tuple[int, str]]:
    arrays = list(np.load("inputs.npz").values())
    if runtime == "cold compile":
        shoal.load(model)  # imports are no part of a compile
        with tempfile.TemporaryDirectory() as os.environ["SHOAL_CACHE_DIR"]:
            command(ATTACH, 0, 0)
            shoal.compile(model, ["CpuAcc"], 1).run(arrays)
            command(REPORT)
    elif runtime.startswith("Shoal"):
        fp16 = runtime == "Shoal fp16"
        options = {"CpuAcc": {"fp16": fp16}}
        with shoal.compile(model, ["CpuAcc", "CpuRef"], 1, backend_options=options) as net:
            for _ in range(FIRST_CHECKS * fp16):  # these run in float32 too
                net.run(arrays)
            np.savez("outputs.npz", *trace(lambda: net.run(arrays), caches).values())
            return libraries() + kernels(net.model.graph)
    else:
        peer = {"LiteRT": litert, "ONNX Runtime": onnx_runtime}[runtime](Path(model), arrays)
        trace(lambda: peer(arrays), caches)
    return libraries()


if __name__ == "__main__":
    for line in sys.stdin:
        gc.collect()
        print(json.dumps(perform(**json.loads(line))), flush=True)
