"""Each template under a simulator that finds races, and accesses that are out of bounds."""

import subprocess
import sys
from pathlib import Path

from shoal.backends.gpu_acc import kernels

from support.needs import ROOT, tool

SCRIPT = """
import sys
from shoal.backends.gpu_acc import GpuAcc
from shoal.backends.gpu_acc.plan import GpuPlan
from shoal.testing import cases
from shoal.backends import CpuRef
from shoal.backends.conformance.check import assert_same
from support.opencl import with_matrix_instructions

for tiling, *names in map(str.split, sys.argv[1:]):
    backend = with_matrix_instructions() if tiling == "mma" else GpuAcc(named=True, tiling=tiling)
    assert "Oclgrind" in backend.describe()
    for case in cases(*names):
        (item,) = case.items(1)
        results = backend.compile(case.graph)(*item)
        if tiling == "mma":
            assert_same(results, CpuRef().compile(case.graph)(*item))
        for kernel in GpuPlan(case.graph, backend.gpu.target).kernels:
            print(*kernel.schedules(1)[0].templates)
"""
PRODUCTS = "conv/1x1_odd/uint8 conv/kernel_over_input/int8 matmul/broadcast/float32"
OTHERS = (
    "conv_transpose/grouped_dilated/int8 depthwise/strided/float32 max_pool/3x3/uint8 "
    "resize/linear_corners/int8 pad/crop/* pad/reflect/* concat/odd/int8 gather/batched/* "
    "add/both_broadcast/int8 sum/everything/* arg/* softmax/beta/* layer_norm/odd/* "
    "cum_sum/* gather_elements/* dynamic_dense/*"
)


def test_kernels_are_clean(tmp_path):
    log = tmp_path / "findings"
    oclgrind = [
        tool("oclgrind"),
        "--data-races",
        "--check-api",
        "--local-mem-size",
        "65536",
        "--log",
        log,
    ]
    command = [sys.executable, "-c", SCRIPT, f"blocks {PRODUCTS} {OTHERS}", f"tiles {PRODUCTS}"]
    command.append("mma conv/1x1_odd/float32 attention/causal/*")
    templates = subprocess.check_output([*oclgrind, *command], text=True, cwd=ROOT / "tests")
    assert log.read_text() == ""
    written = {file.stem for file in Path(kernels.__file__).parent.glob("*.cl")}
    assert {"prelude", "ptx", *templates.split()} == written  # programs start with those two
