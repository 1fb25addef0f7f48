"""What AArch64 Python runs under qemu: `on_arm.py TARGET MODEL...`. It prints a report."""

import sys

import numpy as np

import shoal
from shoal.backends import CpuRef
from shoal.backends.conformance.check import assert_same
from shoal.backends.cpu_acc import CpuAcc
from shoal.testing import cases, check_backend

from support.accelerated import cases_for
from support.odd_cases import odd_cases


def arm_cases(target):
    """Each target has its own integer products. Everything else is the same on all three."""
    products = cases(*(f"{kind}/*int8*" for kind in ("conv", "depthwise", "dense", "matmul")))
    share = ["neon", "neon-dot", "neon-i8mm"].index(target)
    # Suppression needs numba, which the AArch64 Python lacks.
    left_out = {case.name for case in (*products, *cases("detection_post_process/*"))}
    others = [case for case in cases_for("CpuAcc") if case.name not in left_out]
    return [*products, *others[share::3], *odd_cases(26, first=13 + 26 * share)]


def check_model(path):
    model = shoal.load(path)
    (tensor,) = model.inputs
    x = np.random.default_rng(0).integers(-128, 128, [n or 1 for n in tensor.shape], tensor.dtype)
    with shoal.compile(model, ["CpuAcc"], threads=2) as net:
        assert_same(list(net.run(x).values()), CpuRef().compile(model.graph)(x))


if __name__ == "__main__":
    backend = CpuAcc(threads=2)
    assert backend.target.name == sys.argv[1], backend.describe()
    for path in sys.argv[2:]:
        check_model(path)
    if "fullfp16" in backend.target.features:
        halves = check_backend(CpuAcc(fp16=True), cases("conv/3x3/float32"), tolerance=2e-2)
        assert halves, halves
    report = check_backend(backend, arm_cases(sys.argv[1]))
    print(report)
    sys.exit(not report)
