"""Estimates CpuAcc's speed on four Arm cores, beside LiteRT and ONNX Runtime. No board is timed.

It needs `make aarch64-peers`, the corpus, and Debian's qemu-user, llvm-22 and gcc. Traces are
kept in build/arm: a peer is traced once, and Shoal again when its code changes.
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
from PIL import Image

import shoal
from shoal.backends.cache import source_hash
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.cpu_features import arm_target
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.graph.ir import Array, Graph
from shoal.graph.shapes.binding import bind

# With the values that each takes for black and for white.
FLOAT_SUITE = {
    "MobileNet v1 0.25 float": (-1, 1),
    "ResNet-8 float": (0, 255),
    "Selfie segmentation": (0, 1),
    "DeepLab float": (-1, 1),
    "YOLOX-nano": (0, 255),
}
SUITE = [
    "MobileNet v2 int8",
    "MoveNet int8",
    "ResNet-8 int8",
    "MobileNet v2 uint8",
    *FLOAT_SUITE,
    "YOLOv8n dynamic range",
]


class CrossCompiler(CpuAcc):
    """Fills the disk cache for another CPU, since LLVM is slow under qemu. It computes nothing."""

    def __init__(self, core: str, fp16: bool) -> None:
        super().__init__(threads=1)
        board = BOARDS[core]
        self.target = arm_target("neon-dot" if "asimddp" in board.features else "neon", board.part)
        self._cache, self.fp16 = CodeCache(self.target), fp16

    def compile(self, graph: Graph) -> Callable[..., list[Array]]:
        self.build(graph, winograd=True)
        if halves := self._halves(graph):
            self.build(graph, True, halves)
        return lambda *_: [np.zeros(tensor.dims, tensor.dtype) for tensor in graph.outputs]


def trace_shoal(emulator: Emulator, runtime: str, path: Path, arrays: Sequence[Array]) -> Trace:
    fp16 = runtime == "Shoal fp16"
    with shoal.compile(path, [CrossCompiler(emulator.core, fp16), "CpuRef"], 1) as net:
        net.run(arrays)
        trace = emulator.trace(runtime, path, arrays)
        if not fp16:  # which the run has held to float32 by itself
            check(bind(net.model.graph, arrays), arrays, emulator.outputs())
    return trace


def real_inputs(path: Path) -> list[Array]:
    """A photo for the suite's models, since the item decides which layers may use halves."""
    arrays = random_inputs(shoal.load(path))
    if not (name := next((n for n in FLOAT_SUITE if model_path(n) == path), None)):
        return arrays
    (low, high), (_, channels, side, _) = FLOAT_SUITE[name], arrays[0].shape
    photo = Image.open(path.parents[1] / "inputs" / "samples" / "grace_hopper.bmp")
    pixels = np.float32(photo.resize((side, side)))[None] / 255 * (high - low) + low
    return [np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) if channels == 3 else pixels)]


def costs(emulator: Emulator, runtime: str, path: Path) -> dict[str, Cost]:
    if runtime in ("Shoal", "Shoal fp16", "cold compile"):
        version = source_hash(ROOT / "backends" / "cpu_acc", ROOT / "graph")
    else:
        wheels = (SYSROOT / "wheels").glob("*.dist-info")
        version = str(sorted(w.name for w in wheels if w.name.startswith(("ai_edge", "onnxr"))))
    key = hashlib.sha256(version.encode() + path.read_bytes()).hexdigest()[:12]
    file = FOLDER / f"{path.stem} {emulator.core} {runtime} {key}.npz"
    if not file.exists():
        arrays = real_inputs(path) if runtime == "Shoal fp16" else random_inputs(shoal.load(path))
        if runtime.startswith("Shoal"):
            trace = trace_shoal(emulator, runtime, path, arrays)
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


def compare_fp16(models: dict[str, Path], cores: Sequence[str], kernels: int) -> None:
    """A cell has the cycles of an item between checks with fp16, over those in float32."""
    rows = {name: list[str]() for name in models}
    for core in cores:
        with closing(Emulator(core)) as emulator:
            for name, path in models.items():
                halves, floats = (
                    report(f"{name}, {core}, {r}", costs(emulator, r, path), kernels).cycles
                    for r in ("Shoal fp16", "Shoal")
                )
                rows[name].append(f"{halves / floats:.2f}")
    print("\n| model |", " | ".join(cores), "|\n|---|" + "--:|" * len(cores))
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names in cpu_suite.py, or files")
    parser.add_argument("--cores", nargs="+", choices=BOARDS)
    parser.add_argument("--kernels", type=int, default=0, help="list so many of the slowest")
    parser.add_argument("--only", choices=["Shoal", "peer", "cold compile"])
    parser.add_argument("--fp16", action="store_true", help="compare fp16 with float32 instead")
    options = parser.parse_args()
    names = options.models or (FLOAT_SUITE if options.fp16 else SUITE)
    models = {n: Path(n).resolve() if Path(n).is_file() else model_path(n) for n in names}
    cores = options.cores or (["A55", "A76"] if options.fp16 else list(BOARDS))
    os.environ["SHOAL_CACHE_DIR"] = str(FOLDER / "cache")
    results: dict[str, dict[str, tuple[Cost, Cost]]] = {name: {} for name in models}
    print(*(f"{h:>12}" for h in ("M instr.", "M cycles", "MB, first", "MB, last")))
    if options.fp16:
        compare_fp16(models, cores, options.kernels)
        return
    for core in cores:
        with closing(Emulator(core)) as emulator:
            for name, row in results.items():
                path = models[name]
                peer = "LiteRT" if path.suffix == ".tflite" else "ONNX Runtime"
                runtimes = {None: ["Shoal", peer], "peer": [peer]}.get(options.only, [options.only])
                row[core] = tuple(
                    report(f"{name}, {core}, {r}", costs(emulator, r, path), options.kernels)
                    for r in runtimes
                )
    if not options.only:
        print_table(results, cores)


if __name__ == "__main__":
    main()
