"""AArch64 without an Arm machine: results under qemu, on each kind of core."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import arm_target
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.runtime.code_cache import CodeCache
from shoal.graph.shapes.binding import bind

from support.chips import write_cpu_info
from support.litert import random_inputs
from support.needs import ROOT, corpus, require, tool
from support.on_arm import arm_cases, extreme_graphs

MODELS = ["tiny_kws_dscnn_int8.tflite", "tiny_resnet8_cifar10_int8.tflite"]


def cross_compile(graphs, target):
    """Fills the cache, as LLVM is slow under qemu. The task runner and fp16 are compiled there."""
    for graph in graphs:
        if not any(refusal(node, target) for node in graph.nodes):
            sources = [step.source for step in lower(graph, Steps(target, False)).steps]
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
    root = Path(os.environ.get("SHOAL_AARCH64_SYSROOT", ROOT / "build" / "aarch64"))
    require(root.is_dir(), "no AArch64 Python: run `make aarch64`")
    paths = [corpus("models", name) for name in MODELS]
    models = [shoal.load(path) for path in paths]
    graphs = [bind(model.graph, random_inputs(model.inputs)) for model in models]
    target = arm_target(name, part, threads=2)
    cross_compile([*graphs, *extreme_graphs(), *(c.graph for c in arm_cases(target))], target)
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
    script = [root / "usr/bin/python3", "-P", ROOT / "tests/support/on_arm.py"]
    script += [name, target.core.name, *paths]
    places = os.pathsep.join(map(str, [root / "wheels", ROOT, ROOT / "tests"]))
    environment = os.environ | {"PYTHONPATH": places, "OPENBLAS_NUM_THREADS": "1"}
    environment["OPENBLAS_CORETYPE"] = "ARMV8"
    done = subprocess.run([*qemu, *script], env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr)
    assert done.returncode == 0
    assert int(done.stdout.split()[0]) > 100
