"""Mesa's real compiler for the Mali-G610 builds the kernels. Nothing runs."""

from dataclasses import replace
from pathlib import Path

from shoal import ops
from shoal.backends.conformance.case import Case
from shoal.backends.gpu_acc import kernels
from shoal.testing import cases

from support.mali import G610, compile_for_mali, launches_of

WITH_FP16, WITH_NO_DOT = replace(G610, fp16=True), replace(G610, dot="none")
FOR_DISCRETE_GPUS = {"staged", "tiles", "ptx", "fragments", "mma", "attention"}
OTHERS = (
    "conv_transpose/grouped_dilated/int8 matmul/broadcast/float32 add/both_broadcast/int8 "
    "sum/everything/float32 arg/*/float32 softmax/beta/float32 softmax/beta/int8 "
    "layer_norm/odd/float32 cum_sum/*/float32 dynamic_dense/*"
)


def residual_block(s):
    """Large enough for the largest blocks. Its last layer has an addition in its epilogue."""
    conv, depthwise = ops.Conv(padding="same"), ops.Conv(padding="same", groups=144)
    x = s.layer(conv, s.data((1, 28, 28, 3)), (48, 3, 3, 3))
    y = s.layer(depthwise, s.layer(conv, x, (144, 3, 3, 48)), (144, 3, 3, 1))
    return s.op(ops.Add(), s.layer(conv, y, (48, 1, 1, 144)), x)


def test_every_template_builds_with_no_spills():
    kinds = [(G610, "float32"), (WITH_FP16, "float32"), (G610, "int8"), (G610, "uint8")]
    programs = [
        (target, launches_of(Case("block", number_format, residual_block).graph, target))
        for target, number_format in [*kinds, (WITH_NO_DOT, "uint8")]
    ]
    programs.append((G610, [x for c in cases(*OTHERS.split()) for x in launches_of(c.graph, G610)]))
    assert {kernel.spills for kernel in compile_for_mali(*programs)} == {0}
    built = {name for _, launches in programs for x in launches for name in x.schedule.templates}
    written = {file.stem for file in Path(kernels.__file__).parent.glob("*.cl")}
    assert {"prelude", *built} == written - FOR_DISCRETE_GPUS


def test_inner_loops_have_dot_products_and_halves_and_find_no_index():
    wanted = [(G610, "int8", "IDP"), (WITH_FP16, "float32", "FMA.v2f16")]
    programs = [
        (target, launches_of(Case("block", number_format, residual_block).graph, target)[1:2])
        for target, number_format, _ in wanted
    ]
    compiled = compile_for_mali(*programs, listing=True)
    for kernel, (*_, product) in zip(compiled, wanted, strict=True):
        assert sum(line.startswith(product) for line in kernel.inner_loop) >= 32
        assert not any(line.startswith("IMUL") for line in kernel.inner_loop)
