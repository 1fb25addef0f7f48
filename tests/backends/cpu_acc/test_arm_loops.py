"""The inner loops for each Arm core, and the model that times them."""

import re
import runpy

import pytest

from shoal.backends.conformance.case import FORMATS, CaseBuilder
from shoal.backends.cpu_acc.codegen.compiler import assembly
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.cpu_features import arm_target
from shoal.backends.cpu_acc.lowering.lower import lower
from shoal.graph.ops import Conv

from support.needs import ROOT, tool

timing = runpy.run_path(str(ROOT / "benchmarks" / "arm" / "timing.py"))
LAYERS = {"1x1": ((1, 28, 28, 192), (64, 1, 1, 192)), "3x3": ((1, 28, 28, 64), (96, 3, 3, 64))}
MULTIPLIES = "fmla", "smull", "smlal", "sadalp", "sdot", "smmla"
LOOPS = [
    *((core, "neon", kind) for core in ("A53", "A72") for kind in ("float32", "int8")),
    *((core, "neon-dot", kind) for core in ("A55", "A76") for kind in ("float32", "fp16", "int8")),
]


def inner_loop(core, target, kind, layer):
    """The instructions of the loop that multiplies most, and those multiplies."""
    target = arm_target(target, timing["BOARDS"][core].part)
    b, (x, weights) = CaseBuilder(FORMATS[kind.replace("fp16", "float32")], seed=0), LAYERS[layer]
    graph = b.finish({"y": b.layer(Conv((2, 2), padding="same"), b.data(x), weights)})
    step = max(
        lower(graph, Steps(target), graph.nodes if kind == "fp16" else ()).steps,
        key=lambda s: len(s.source),
    )
    text = re.sub(r"\s*//.*", "", assembly(step.source, target)).replace("\t", " ")
    bodies = re.findall(r"(?m)^(\.LBB\w+):\n((?: .*\n)+? (?:b\.\w+|cbnz.*,) \1\n)", text)
    loops = [[line.strip() for line in body.splitlines()] for _, body in bodies]
    found = [(loop, [line for line in loop if line.startswith(MULTIPLIES)]) for loop in loops]
    return max(found, key=lambda pair: len(pair[1]))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("core", "target", "kind"), [*LOOPS, ("A76", "neon-i8mm", "int8")])
def test_a_loop_mostly_multiplies_and_never_spills(core, target, kind, layer):
    loop, multiplies = inner_loop(core, target, kind, layer)
    assert len(multiplies) > len(loop) / 2
    assert all(line.endswith("]") for line in multiplies if line.startswith(("fmla", "sdot")))
    assert not [line for line in loop if re.search(r"\bsp\b|^st|^(mov v\d+\.16b|dup)", line)]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(("core", "target", "kind"), LOOPS)
def test_a_loop_is_estimated_near_the_peak(core, target, kind, layer):
    """The peak is that of the multiplies alone. On the A53, each load takes a cycle from them."""
    tool("llvm-mca-22")
    loop, multiplies = inner_loop(core, target, kind, layer)
    whole, alone = timing["cycles"]([20 * loop[:-1], 20 * multiplies], core)
    assert alone / whole >= (0.7 if core == "A53" else 0.85)


FMLA = [f"fmla v{n}.4s, v30.4s, v31.s[0]" for n in range(8)]
SPLIT = ["ldr d20, [x0]", "ldr x1, [x0, #8]", "mov v21.d[1], x2"]


@pytest.mark.parametrize(
    ("listing", "on_a53", "on_a55"),
    [
        (FMLA, 8, 8),
        (FMLA[:1], 4, 4),
        ([line.replace("4s", "2s") for line in FMLA], 4, 4),
        ([*FMLA, "ldr q20, [x0]"], 10, 10),
        ([*FMLA, "ldr x1, [x0]"], 8, 8),
        ([*FMLA, "ldr d20, [x0]"], 9, 8),
        ([*FMLA[:4], SPLIT[0], SPLIT[2], *FMLA[4:], SPLIT[1]], 9, 8),
        ([FMLA[0], SPLIT[0], FMLA[1], SPLIT[1], FMLA[2], SPLIT[2], *FMLA[3:]], 10, 8),
    ],
)
def test_the_model_of_in_order_cores_pairs_what_they_pair(listing, on_a53, on_a55):
    paces = [timing["cycles"]([100 * listing], core)[0] / 100 for core in ("A53", "A55")]
    assert paces == pytest.approx([on_a53, on_a55], abs=0.05)


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_a_depthwise_layers_borders_take_no_code_of_their_own(kind):
    def stores(padding):
        b, side = CaseBuilder(FORMATS[kind], seed=0), 24 if padding == "same" else 26
        layer = Conv((1, 1), padding=padding, groups=64)
        graph = b.finish({"y": b.layer(layer, b.data((1, side, side, 64)), (64, 3, 3, 1))})
        (step,) = lower(graph, Steps(arm_target("neon", timing["BOARDS"]["A72"].part))).steps
        return step.source.count("\nstore <")

    assert stores("same") == stores("valid") > 0
