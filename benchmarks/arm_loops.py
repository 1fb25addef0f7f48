"""Estimates of the AArch64 inner loops' share of peak, by llvm-mca. No Arm board is timed."""

import re
import subprocess
from collections.abc import Iterator

from shoal.backends.conformance.case import FORMATS, CaseBuilder
from shoal.backends.cpu_acc.codegen.compiler import assembly
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.graph.ops import Conv

MCA = "llvm-mca-22"
# llvm-mca times the Cortex-A76 as if it were an A57. Its model of the A76's twin, the N1, is finer.
NEWER = ("cortex-a55", "cortex-a76", "neoverse-n1")
CORES = ("cortex-a72", *NEWER)

# name: target, number_format, fp16, the instruction that multiplies, and the cores that have it
LOOPS = {
    "float32": ("neon", "float32", False, "fmla", CORES),
    "fp16": ("neon-dot", "float32", True, "fmla", NEWER),
    "int8, plain NEON": ("neon", "int8", False, "smlal", CORES),
    "int8, sdot": ("neon-dot", "int8", False, "sdot", NEWER),
    "int8, i8mm": ("neon-i8mm", "int8", False, "smmla", ()),
}
# input, and weights
LAYERS = {
    "1x1": ((1, 28, 28, 192), (64, 1, 1, 192)),
    "3x3": ((1, 28, 28, 64), (96, 3, 3, 64)),
}


def inner_loop(name: str, layer: str) -> list[str]:
    """The instructions of the loop that multiplies most."""
    target, number_format, fp16, multiplies, _ = LOOPS[name]
    builder, (x, weights) = CaseBuilder(FORMATS[number_format], seed=0), LAYERS[layer]
    graph = builder.finish(
        {"y": builder.layer(Conv((2, 2), padding="same"), builder.data(x), weights)}
    )
    (step,) = lower(graph, Steps(TARGETS[target], fp16)).steps
    loops = _loops(assembly(step.source, TARGETS[target]))
    return max(loops, key=lambda loop: len(products(loop, multiplies)))


def products(loop: list[str], multiplies: str) -> list[str]:
    return [line for line in loop if line.startswith(multiplies)]


def share_of_peak(loop: list[str], multiplies: str, cpu: str) -> float:
    """The peak is that of the same multiplications with nothing between them."""
    return _cycles(products(loop, multiplies), cpu) / _cycles(loop, cpu)


def _loops(text: str) -> Iterator[list[str]]:
    for match in re.finditer(
        r"^(\.LBB\w+):.*\n((?:[\t ].*\n)+?\t(?:b\.\w+|cbnz.*,)\s\1\n)", text, re.M
    ):
        lines = (line.split("//")[0].strip() for line in match[2].splitlines())
        yield [line for line in lines if line]


def _cycles(loop: list[str], cpu: str) -> int:
    command = [MCA, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=200"]
    report = subprocess.run(
        command, input="\n".join(loop), capture_output=True, text=True, check=True
    )
    return int(report.stdout.split("Total Cycles:")[1].split()[0])


def main() -> None:
    print("| loop | layer |", " | ".join(CORES), "|\n|---|---|" + "---|" * len(CORES))
    for name, (*_, multiplies, has_it) in LOOPS.items():
        for layer in LAYERS if has_it else ():
            loop = inner_loop(name, layer)
            shares = [
                f"{share_of_peak(loop, multiplies, c):.0%}" if c in has_it else "" for c in CORES
            ]
            print(f"| {name} | {layer} |", " | ".join(shares), "|")


if __name__ == "__main__":
    main()
