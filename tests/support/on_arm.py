"""What AArch64 Python runs under qemu: `on_arm.py TARGET CORE MODEL...`. It prints a report."""

import sys
from functools import partial

import numpy as np

import shoal
from shoal.backends import CpuRef
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.backends.cpu_acc.runtime.half_program import FIRST_CHECKS
from shoal.graph.builder import Builder
from shoal.graph.ops import Clip, Conv
from shoal.graph.quantization import Quantization
from shoal.testing import cases, check_backend

from support.accelerated import cases_for
from support.byte_cases import byte_cases
from support.control_cases import control_cases
from support.dynamic_range import dynamic_range_cases
from support.halves import hidden_overflow
from support.odd_cases import odd_cases, odd_int16_cases


def border_cases():
    """Depthwise layers with enough channels that tiles switch their edge columns to the padding."""

    def draw(stride, width, b):
        op = Conv((stride, stride), padding="same", groups=35)
        return b.layer(op, b.data((1, 5, width, 35)), (35, 3, 3, 1))

    return [
        Case(f"borders/{stride}/{width}", kind, partial(draw, stride, width))
        for kind in ("float32", "int8")
        for stride, width in ((1, 19), (2, 37), (2, 40))
    ]


def arm_cases(target):
    """Each target has its own products. All else is the same on all, so they share the cases."""
    products = cases(*(f"{kind}/*int8*" for kind in ("conv", "depthwise", "dense", "matmul")))
    products = [*products, *dynamic_range_cases(), *border_cases(), *byte_cases()]
    products += cases("block_dense/*")
    share = ["neon", "neon-dot", "neon-i8mm"].index(target.name)
    if target.core.in_order:
        return [
            *products,
            *cases("conv/*/float32", "dense/*/float32", "attention/*"),
            *odd_cases(26, first=91 + 26 * share),
        ]
    # Suppression needs numba, which the AArch64 Python lacks.
    left_out = {case.name for case in (*products, *cases("detection_post_process/*"))}
    others = [case for case in cases_for("CpuAcc") if case.name not in left_out]
    products += [*control_cases(11, first=11 * share), *odd_int16_cases(4, first=4 * share)]
    return [*products, *others[share::3], *odd_cases(26, first=13 + 26 * share)]


def extreme_graphs():
    """Weights of -127, with none, one or all of them -128: two such products overflow 16 bits."""
    for lowest in slice(0), slice(1), slice(None):
        for op, shape in (Conv(), (8, 1, 1, 32)), (Conv(groups=32), (32, 3, 3, 1)):
            b, units = Builder(), Quantization.per_tensor(1)
            weights = np.full(shape, -127)
            weights.reshape(shape[0], -1)[:, lowest] = -128
            bias = 128 * weights.sum((1, 2, 3)) + 9
            x = b.input("x", (1, 6, 6, 32), np.int8, units)
            numbers = b.constant(weights, np.int8, units), b.constant(bias, np.int32, units)
            yield b.finish({"y": b.apply(op, x, *numbers, quantization=units)})


def check_model(path):
    model = shoal.load(path)
    (tensor,) = model.inputs
    x = np.random.default_rng(0).integers(-128, 128, [n or 1 for n in tensor.shape], tensor.dtype)
    with shoal.compile(model, ["CpuAcc"], threads=2) as net:
        assert_same(list(net.run(x).values()), CpuRef().compile(model.graph)(x))


def check_overflow():
    """Between checks, only the CPU's flag tells of it."""
    graph, item = hidden_overflow(Clip(0, 6))
    program = CpuAcc(threads=2, fp16=True).compile(graph)
    for _ in range(FIRST_CHECKS + 1):
        program(item / 2**12)
    assert program.halves == list(graph.nodes)
    assert not program(item)[0].any()


if __name__ == "__main__":
    backend = CpuAcc(threads=2)
    assert [backend.target.name, backend.target.core.name] == sys.argv[1:3], backend.target
    for graph in extreme_graphs():
        (y,) = backend.compile(graph)(np.full((1, 6, 6, 32), -128, np.int8))
        assert (y == 9).all(), y
    for path in sys.argv[3:]:
        check_model(path)
    if "fullfp16" in backend.target.features:
        halves = check_backend(
            CpuAcc(fp16=True), cases("conv/3x3/float32", "attention/causal/*"), tolerance=2e-2
        )
        assert halves, halves
        check_overflow()
    report = check_backend(backend, arm_cases(backend.target))
    print(report)
    sys.exit(not report)
