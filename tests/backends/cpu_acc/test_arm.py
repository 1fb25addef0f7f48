"""AArch64 without an Arm machine: results under qemu, on each kind of core."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import shoal
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import arm_target
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.graph.errors import ModelError
from shoal.graph.shapes.binding import bind
from shoal.graph.shapes.symbolic import Trace
from shoal.graph.shapes.symbolic_binding import SymbolicBinding

from support.chips import write_cpu_info
from support.dynamic_graphs import random_case
from support.litert import random_inputs
from support.needs import ROOT, corpus, require, tool
from support.on_arm import arm_cases, extreme_graphs

MODELS = ["tiny_kws_dscnn_int8.tflite", "tiny_resnet8_cifar10_int8.tflite"]


def cross_compile(graphs, target, winograd=False):
    """Fills the cache, as LLVM is slow under qemu. The task runner and fp16 are compiled there."""
    for graph in graphs:
        if not any(refusal(node, target) for node in graph.nodes):
            sources = [step.source for step in lower(graph, Steps(target, winograd)).steps]
            CodeCache(target).add_functions(sources, threads=2)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("cpu", "name", "part"),
    [
        ("cortex-a53", "neon", 0xD03),
        ("cortex-a72", "neon", 0xD08),
        ("cortex-a76", "neon-dot", 0xD05),  # qemu has no A55, which has the same instructions
        ("cortex-a76", "neon-dot", 0xD0B),
        ("max", "neon-i8mm", 0xFFF),
    ],
)
def test_kernels_and_models_are_exact_in_aarch64_python(cpu, name, part, tmp_path):
    root = sysroot()
    paths = [corpus("models", name) for name in MODELS]
    models = [shoal.load(path) for path in paths]
    graphs = [bind(model.graph, random_inputs(model.inputs)) for model in models]
    target = arm_target(name, part, threads=2)
    cross_compile([*graphs, *extreme_graphs(), *(c.graph for c in arm_cases(target))], target)
    arguments = name, target.core.name, *paths
    assert int(emulate(root, cpu, part, tmp_path, "on_arm.py", *arguments).split()[0]) > 100


@pytest.mark.timeout(900)
def test_random_graphs_at_random_sizes_touch_nothing_outside_their_buffers(tmp_path):
    root, target, seeds = sysroot(), TARGETS["neon-dot"], range(200, 208)
    for _, graph, items in map(random_case, seeds):
        with Trace().active() as trace, suppress(ModelError):  # its first item may not fit
            binding = SymbolicBinding(graph, items[0], trace, lambda n: not refusal(n, target))
            cross_compile([binding.graph], target, winograd=True)
    arguments = target.name, str(seeds[0]), str(len(seeds)), "dynamic"
    printed = emulate(root, "cortex-a76", 0xD0B, tmp_path, "guarded.py", *arguments)
    assert printed.count("passed") == len(seeds)


def sysroot():
    root = Path(os.environ.get("SHOAL_AARCH64_SYSROOT", ROOT / "build" / "aarch64"))
    require(root.is_dir(), "no AArch64 Python: run `make aarch64`")
    return root


def emulate(root, cpu, part, tmp_path, name, *arguments):
    """What a script of `tests/support` prints under qemu."""
    # qemu shows the files of this folder in place of the machine's.
    write_cpu_info(tmp_path / "proc" / "cpuinfo", dict.fromkeys(os.sched_getaffinity(0), part))
    (tmp_path / "sys/devices/system/cpu").mkdir(parents=True)
    for folder in "lib", "usr", "etc":
        (tmp_path / folder).symlink_to(root.resolve() / folder)
    # Signing pointers, which `max` would do, is by far the slowest thing that qemu emulates.
    qemu = [
        tool("qemu-aarch64-static"),
        "-cpu",
        cpu.replace("max", "max,pauth=off"),
        "-L",
        tmp_path,
    ]
    script = [root / "usr/bin/python3", "-P", ROOT / "tests/support" / name, *arguments]
    places = os.pathsep.join(map(str, [root / "wheels", ROOT, ROOT / "tests"]))
    environment = os.environ | {"PYTHONPATH": places, "OPENBLAS_NUM_THREADS": "1"}
    environment["OPENBLAS_CORETYPE"] = "ARMV8"
    done = subprocess.run([*qemu, *script], env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr)
    assert done.returncode == 0
    return done.stdout
