"""The AArch64 inner loops, read as assembly and estimated by llvm-mca."""

import re
import runpy

import pytest

from support.needs import ROOT, tool

arm = runpy.run_path(str(ROOT / "benchmarks" / "arm_loops.py"))


@pytest.mark.parametrize("layer", arm["LAYERS"])
@pytest.mark.parametrize("name", arm["LOOPS"])
def test_a_loop_multiplies_by_element_and_never_spills(name, layer):
    loop = arm["inner_loop"](name, layer)
    products = arm["products"](loop, arm["LOOPS"][name][3])
    assert len(products) > len(loop) / 2
    assert all(line.endswith("]") or line.startswith("smmla") for line in products)
    assert not [line for line in loop if re.search(r"\bsp\b|^st|^(mov|dup)\s+v", line)]


@pytest.mark.parametrize("layer", arm["LAYERS"])
@pytest.mark.parametrize("name", [name for name, loop in arm["LOOPS"].items() if loop[4]])
def test_a_loop_is_estimated_near_the_peak_of_a_cortex_a76(name, layer):
    tool(arm["MCA"])
    loop = arm["inner_loop"](name, layer)
    assert arm["share_of_peak"](loop, arm["LOOPS"][name][3], "cortex-a76") >= 0.85
