"""Runs one inference under qemu, and gives the instructions, cycles and misses of each kernel."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import BOARDS, cycles, disassemble, llvm

from shoal.graph.ir import Array

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SYSROOT = Path(os.environ.get("SHOAL_AARCH64_SYSROOT", ROOT / "build" / "aarch64")).resolve()
FOLDER = ROOT / "build" / "arm"
WINDOW, LINE = 1000, 64  # as in trace.c


class Cost(NamedTuple):
    instructions: float
    cycles: float
    first_missed: float  # bytes
    last_missed: float


def total(costs: dict[str, Cost]) -> Cost:
    return Cost(*np.sum(list(costs.values()), 0).tolist())


class Trace(NamedTuple):
    """Functions are numbered by their place in `names`."""

    names: Array
    counts: Array  # [functions, 3]: instructions, and lines missed in each cache
    owners: Array  # [windows, WINDOW]: the function of each instruction
    words: Array  # [windows, WINDOW]

    def listings(self) -> list[list[str]]:
        words, places = np.unique(self.words, return_inverse=True)
        text = np.array(disassemble(words.tolist()), object)
        assert len(text) == len(words)
        return text[places.reshape(self.words.shape)].tolist()

    def costs(self, core: str) -> dict[str, Cost]:
        """A function's exact count of instructions, at the pace of the windows that it is in."""
        paces = np.array(cycles(self.listings(), core)) / WINDOW
        owners, functions = self.owners.ravel(), len(self.names)
        sampled = np.bincount(owners, minlength=functions)
        spent = np.bincount(owners, paces.repeat(WINDOW), functions)
        pace = np.where(sampled, spent / np.maximum(sampled, 1), paces.mean())
        return {
            str(name): Cost(count, count * own_pace, first * LINE, last * LINE)
            for name, (count, first, last), own_pace in zip(
                self.names, self.counts.tolist(), pace.tolist(), strict=True
            )
        }


class Emulator:
    """AArch64 Python on one kind of core. It starts with the first trace, and serves many."""

    def __init__(self, core: str, script: Path = HERE / "guest.py") -> None:
        self.core, self._script = core, script
        self._folder = tempfile.TemporaryDirectory()
        self._root = Path(self._folder.name)
        self._process: subprocess.Popen[str] | None = None

    def trace(self, runtime: str, model: Path, arrays: Sequence[Array]) -> Trace:
        process = self._process = self._process or self._start()
        np.savez(self._root / "inputs.npz", *arrays)
        job = {"runtime": runtime, "model": str(model), "caches": BOARDS[self.core].caches}
        print(json.dumps(job), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise RuntimeError(f"{runtime} failed on {model} under qemu")
        return _read_trace(self._root, json.loads(answer))

    def outputs(self) -> list[Array]:
        """Of Shoal's latest trace."""
        return list(np.load(self._root / "outputs.npz").values())

    def close(self) -> None:
        if self._process:
            self._process.communicate()
        self._folder.cleanup()

    def _start(self) -> subprocess.Popen[str]:
        write_root(self._root, self.core)
        qemu = ["qemu-aarch64", "-cpu", BOARDS[self.core].qemu_cpu, "-L", self._root]
        environment = os.environ | {
            "PYTHONPATH": f"{SYSROOT / 'wheels'}:{ROOT}",
            "PYTHONPYCACHEPREFIX": str(FOLDER / "bytecode"),
            "PYTHONHASHSEED": "0",
            "OPENBLAS_NUM_THREADS": "1",
            "OPENBLAS_CORETYPE": "ARMV8",
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [*qemu, "-plugin", _plugin(), SYSROOT / "usr/bin/python3", self._script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self._root, env=environment, text=True, **pipes)


def write_root(root: Path, core: str) -> None:
    """The files that qemu shows in place of this machine's. Runtimes choose kernels by them."""
    board, cpus = BOARDS[core], root / "sys/devices/system/cpu"
    for folder in "lib", "usr", "etc":
        (root / folder).symlink_to(SYSROOT / folder)
    cpus.mkdir(parents=True)
    for name in "possible", "present", "kernel_max":
        (cpus / name).write_text("0\n")
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: {board.features}\nCPU implementer\t: 0x41\n"
        f"CPU architecture: 8\nCPU variant\t: 0x2\nCPU part\t: {board.part:#x}\n"
        "CPU revision\t: 0\n\n"
    )


def _plugin() -> Path:
    source = HERE / "trace.c"
    library = FOLDER / f"trace-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.so"
    if not library.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


def _read_trace(folder: Path, places: list[tuple[int, str]]) -> Trace:
    symbols = {0: "other"}
    for start, name in places:
        inside = _symbols(name) if name.startswith("/") else [(0, name)]
        symbols |= {start + offset: symbol for offset, symbol in inside}
    starts = np.array(sorted(symbols), np.uint64)
    blocks = np.loadtxt(folder / "blocks", np.uint64)
    windows = np.fromfile(folder / "windows", np.uint64).reshape(-1, WINDOW, 2)
    labels = np.array([symbols[start] for start in starts.tolist()])
    names, owners = np.unique(
        labels[np.searchsorted(starts, blocks[:, 0], "right") - 1], return_inverse=True
    )
    counts = np.zeros((len(names), 3), np.uint64)
    np.add.at(counts, owners, blocks[:, 1:])
    by_address = np.argsort(blocks[:, 0])
    sampled = by_address[np.searchsorted(blocks[by_address, 0], windows[..., 0])]
    return Trace(names, counts, owners[sampled], windows[..., 1])


@cache
def _symbols(library: str) -> list[tuple[int, str]]:
    """Only LiteRT's library names its kernels. Any other counts as one function."""
    listing = llvm("nm", "--demangle", library) if "litert" in Path(library).name else ""
    found = re.findall(r"(?m)^(\w+) [tT] ([^$].{,90})", listing)
    return [(0, Path(library).name), *((int(offset, 16), name) for offset, name in found)]
