"""Estimates CpuAcc's speed on four Arm cores, beside LiteRT and ONNX Runtime. No board is timed.

It needs `make aarch64`, the corpus, and Debian's qemu-user, llvm-22 and gcc. Traces are kept in
build/arm: a peer is traced once, and Shoal again when its code changes.
"""

import argparse
import hashlib
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from timing import BOARDS
from tracing import FOLDER, HERE, ROOT, SYSROOT, Cost, Emulator, Trace, total

sys.path.append(str(HERE.parent))

from cpu_suite import check, model_path, random_inputs

import shoal
from shoal.backends.cache import source_hash
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.cpu_features import arm_target
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.graph.ir import Array, Graph
from shoal.graph.shapes.binding import bind

SUITE = [
    "MobileNet v2 int8",
    "MoveNet int8",
    "ResNet-8 int8",
    "MobileNet v2 uint8",
    "MobileNet v1 0.25 float",
    "ResNet-8 float",
    "Selfie segmentation",
    "DeepLab float",
    "YOLOX-nano",
    "YOLOv8n dynamic range",
]


class CrossCompiler(CpuAcc):
    """Fills the disk cache for another CPU, since LLVM is slow under qemu. It computes nothing."""

    def __init__(self, core: str) -> None:
        super().__init__(threads=1)
        board = BOARDS[core]
        self.target = arm_target("neon-dot" if "asimddp" in board.features else "neon", board.part)
        self._cache = CodeCache(self.target)

    def compile(self, graph: Graph) -> Callable[..., list[Array]]:
        self.build(graph, winograd=True)
        return lambda *_: [np.zeros(tensor.dims, tensor.dtype) for tensor in graph.outputs]


def trace_shoal(emulator: Emulator, path: Path, arrays: Sequence[Array]) -> Trace:
    with shoal.compile(path, [CrossCompiler(emulator.core), "CpuRef"], 1) as net:
        net.run(arrays)
        trace = emulator.trace("Shoal", path, arrays)
        check(bind(net.model.graph, arrays), arrays, emulator.outputs())
    return trace


def costs(emulator: Emulator, runtime: str, path: Path) -> dict[str, Cost]:
    if runtime in ("Shoal", "cold compile"):
        version = source_hash(ROOT / "backends" / "cpu_acc", ROOT / "graph")
    else:
        wheels = (SYSROOT / "wheels").glob("*.dist-info")
        version = str(sorted(w.name for w in wheels if w.name.startswith(("ai_edge", "onnxr"))))
    key = hashlib.sha256(version.encode() + path.read_bytes()).hexdigest()[:12]
    file = FOLDER / f"{path.stem} {emulator.core} {runtime} {key}.npz"
    if not file.exists():
        arrays = random_inputs(shoal.load(path))
        if runtime == "Shoal":
            trace = trace_shoal(emulator, path, arrays)
        else:
            trace = emulator.trace(runtime, path, arrays)
        np.savez_compressed(file, **trace._asdict())
    return Trace(**np.load(file)).costs(emulator.core)


def report(title: str, kernels: dict[str, Cost], most: int) -> Cost:
    """Prints millions of instructions and cycles, and the megabytes missed in each cache."""
    slowest = sorted(kernels.items(), key=lambda kernel: -kernel[1].cycles)[:most]
    for name, cost in [(title, whole := total(kernels)), *((f"  {n}", c) for n, c in slowest)]:
        print(*(f"{number / 1e6:12.3f}" for number in cost), "", name, flush=True)
    return whole


def print_table(results: dict[str, dict[str, tuple[Cost, Cost]]], cores: Sequence[str]) -> None:
    """A cell has the peer's cycles over Shoal's, and the MB that each misses in the last cache."""
    print("\n| model |", " | ".join(cores), "|\n|---|" + "--:|" * len(cores))
    for name, row in results.items():
        cells = (
            f"{peer.cycles / ours.cycles:.2f} ({ours.last_missed / 1e6:.1f}, "
            f"{peer.last_missed / 1e6:.1f})"
            for ours, peer in row.values()
        )
        print(f"| {name} |", " | ".join(cells), "|")
    rows = [row for name, row in results.items() if "uint8" not in name] or results.values()
    speeds = ([row[core][1].cycles / row[core][0].cycles for row in rows] for core in cores)
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in speeds)
    print("| geometric mean, without uint8 |", " | ".join(means), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=SUITE, help="names in cpu_suite.py, or files")
    parser.add_argument("--cores", nargs="+", choices=BOARDS, default=list(BOARDS))
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the slowest")
    parser.add_argument("--only", choices=["Shoal", "peer", "cold compile"])
    options = parser.parse_args()
    os.environ["SHOAL_CACHE_DIR"] = str(FOLDER / "cache")
    results: dict[str, dict[str, tuple[Cost, Cost]]] = {name: {} for name in options.models}
    print(*(f"{h:>12}" for h in ("M instr.", "M cycles", "MB, first", "MB, last")))
    for core in options.cores:
        with closing(Emulator(core)) as emulator:
            for name, row in results.items():
                path = Path(name).resolve() if Path(name).is_file() else model_path(name)
                peer = "LiteRT" if path.suffix == ".tflite" else "ONNX Runtime"
                runtimes = {None: ["Shoal", peer], "peer": [peer]}.get(options.only, [options.only])
                row[core] = tuple(
                    report(f"{name}, {core}, {r}", costs(emulator, r, path), options.kernels)
                    for r in runtimes
                )
    if not options.only:
        print_table(results, options.cores)


if __name__ == "__main__":
    main()
