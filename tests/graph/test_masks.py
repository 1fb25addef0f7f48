"""Infinite and huge constants give ONNX Runtime's results after the rewrites, on every backend."""

from itertools import product

import numpy as np
import pytest

from shoal.backends import CpuRef
from shoal.backends.cpu_acc import CpuAcc

from support.onnx_models import floats, graph_of, parse, session
from support.opencl import gpu_acc, unoptimised

LOWEST = np.finfo(np.float32).min
INPUTS = {"x": floats(3, 4), "z": floats(3, 4, seed=1)}
CONSTANTS = {
    "w": floats(4, 4),
    "ones": np.ones(4, np.float32),
    "zeros": np.zeros(4, np.float32),
    "two": 2.0,
    "zero": 0.0,
    "inf": -np.inf,
    "lowest": LOWEST,
    "tiny": 1e-38,
    "rounder": 1.5 * 2**23,
    "infs": np.float32([0.5, -np.inf, 0.5, 0.5]),
    "lowests": np.float32([0.5, LOWEST, 0.5, 0.5]),
}
SOURCES = [
    "MatMul (x, w)",
    "Gemm (x, w, lowests)",
    "Gemm (x, w, infs)",
    "LayerNormalization (x, ones, zeros)",
    "Mul (x, z)",
]
STEPS = [
    *("Add lowests Mul two", "Add infs Div two", "Add lowests Sub lowests", "Add infs Mul zero"),
    *("Mul inf Max zero", "Mul lowests Add two", "Mul lowest Div lowest", "Div tiny Min two"),
    *("Add rounder Sub rounder", "Max lowest Min inf"),
]


def check(backend, sources, steps):
    lines, outputs = [], []
    for at, (source, chain) in enumerate(product(sources, steps)):
        first, a, second, b = chain.split()
        # Each chain has its own inputs, or their first nodes would be shared, and so not folded.
        source = source.replace("(x", f"(x{at}")
        lines += [f"a{at} = {source}", f"b{at} = {first} (a{at}, {a})"]
        lines.append(f"y{at} = {second} (b{at}, {b})")
        outputs.append(f"y{at}")
    inputs = {f"x{at}": INPUTS["x"] for at in range(len(outputs))} | {"z": INPUTS["z"]}
    model = parse("\n".join(lines), inputs, " ".join(outputs), **CONSTANTS)
    graph = graph_of(model)
    assert all(map(backend.supports, graph.nodes))
    results = backend.compile(graph)(*inputs.values()), session(model).run(None, inputs)
    for name, ours, theirs in zip(product(sources, steps), *results, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6, err_msg=str(name))


@pytest.mark.parametrize("backend", [CpuRef, CpuAcc])
def test_masks_after_a_layer(backend):
    check(backend(), SOURCES, STEPS)


def test_masks_in_a_gpu_kernel():
    with unoptimised(backend := gpu_acc()):
        check(backend, SOURCES[2:3], STEPS)
