"""The inner loops of GpuAcc's convolutions, as Mesa compiles them for a Mali-G610.

    make mali && python benchmarks/mali_loops.py

Nothing runs, so these are counts and not times. Mesa's own model gives a load one cycle.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from shoal import ops
from shoal.backends.conformance.case import Case, CaseBuilder
from shoal.graph.ir import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.mali import G610, compile_for_mali, launches_of

KINDS = {
    "float32": ("float32", G610),
    "fp16": ("float32", replace(G610, fp16=True)),
    "int8": ("int8", G610),
    "int8, with no dot product": ("int8", replace(G610, dot="none")),
}
SIDES = (1, 3)


def layers(side: int, s: CaseBuilder) -> Tensor:
    """The second is measured. The first lets its input be halves."""
    conv = ops.Conv(padding="same")
    x = s.layer(conv, s.data((1, 28, 28, 4)), (192, 1, 1, 4))
    return s.layer(conv, x, (96, side, side, 192))


def main() -> None:
    print("| instructions (loads) for 64 products |", " | ".join(f"{n}x{n}" for n in SIDES), "|")
    print("|---" + "|--:" * len(SIDES) + "|")
    for label, (number_format, target) in KINDS.items():
        graphs = [Case("conv", number_format, partial(layers, side)).graph for side in SIDES]
        launches = [launches_of(graph, target)[1] for graph in graphs]
        kernels = compile_for_mali(*((target, [launch]) for launch in launches), listing=True)
        cells = []
        for launch, kernel in zip(launches, kernels, strict=True):
            block, loop = launch.schedule.macros, kernel.inner_loop
            products = block["BLOCK_ROWS"] * block["BLOCK_QUADS"] * 16
            share = 64 / (products * 4 if number_format == "int8" else products)
            loads = sum(instruction.startswith("LOAD") for instruction in loop)
            cells.append(f"{len(loop) * share:.0f} ({loads * share:g})")
        print(f"| {label} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
