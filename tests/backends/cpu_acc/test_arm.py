"""AArch64 without an Arm machine: results under qemu, and the inner loops' assembly."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import shoal
from shoal.backends.cache import DiskCache
from shoal.backends.cpu_acc.codegen.compiler import compile_object, function_key
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.backends.cpu_acc.lowering.support import refusal
from shoal.backends.cpu_acc.targets import TARGETS
from shoal.graph.shapes.binding import bind

from support.litert import random_inputs
from support.needs import ROOT, corpus, require, tool
from support.on_arm import arm_cases

MODELS = ["tiny_kws_dscnn_int8.tflite", "tiny_resnet8_cifar10_int8.tflite"]


def cross_compile(graphs, target):
    """Fills the cache, as LLVM is slow under qemu. The task runner and fp16 are compiled there."""
    cache = DiskCache("cpu")
    for graph in graphs:
        if not any(refusal(node, target) for node in graph.nodes):
            for source in {step.source for step in lower(graph, Steps(target, False)).steps}:
                cache.put(function_key(source, target), compile_object(source, target))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("cpu", "target"), [("cortex-a72", "neon"), ("cortex-a76", "neon-dot"), ("max", "neon-i8mm")]
)
def test_kernels_and_models_are_exact_in_aarch64_python(cpu, target):
    root = Path(os.environ.get("SHOAL_AARCH64_SYSROOT", ROOT / "build" / "aarch64"))
    require(root.is_dir(), "no AArch64 Python: run `make aarch64`")
    paths = [corpus("models", name) for name in MODELS]
    models = [shoal.load(path) for path in paths]
    graphs = [bind(model.graph, random_inputs(model.inputs)) for model in models]
    cross_compile(graphs + [case.graph for case in arm_cases(target)], TARGETS[target])
    # Signing pointers, which `max` would do, is by far the slowest thing that qemu emulates.
    qemu = [tool("qemu-aarch64-static"), "-cpu", cpu.replace("max", "max,pauth=off"), "-L", root]
    script = [root / "usr/bin/python3", "-P", ROOT / "tests/support/on_arm.py", target, *paths]
    places = os.pathsep.join(map(str, [root / "wheels", ROOT, ROOT / "tests"]))
    environment = os.environ | {"PYTHONPATH": places, "OPENBLAS_NUM_THREADS": "1"}
    environment["OPENBLAS_CORETYPE"] = "ARMV8"
    done = subprocess.run([*qemu, *script], env=environment, capture_output=True, text=True)
    print(done.stdout, done.stderr, file=sys.stderr)
    assert done.returncode == 0
    assert int(done.stdout.split()[0]) > 100
