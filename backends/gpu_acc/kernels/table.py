"""The one table that says which nodes have a kernel, and generates it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shoal.backends.compiler.fusion import Fused
from shoal.backends.compiler.operands import are_constant_when_bound, are_quantized_bytes
from shoal.backends.gpu_acc.kernels import (
    attention,
    dynamic,
    elementwise,
    movement,
    pooling,
    products,
    reductions,
    resize,
)
from shoal.backends.gpu_acc.kernels.code import C_TYPES, ClCode
from shoal.backends.gpu_acc.kernels.kernel import ClKernel
from shoal.backends.gpu_acc.storage import HALF, Storage
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph import ops
from shoal.graph.decomposition import parts
from shoal.graph.ir import Node, Op

MAX_ELEMENTS = 2**30  # in one tensor of a whole batch: indices have 32 bits
MAX_EPILOGUE = 8

Check = Callable[[Node], str | None]


class KernelFamily(NamedTuple):
    kinds: tuple[type[Op], ...]
    generate: Callable[[ClCode], ClKernel] | None  # a view needs no kernel
    checks: tuple[Check, ...] = ()


def _not_real(node: Node) -> str | None:
    ends = (node.inputs[0], node.output)
    if all(t.dtype == np.float32 for t in ends) or are_quantized_bytes(*ends):
        return None
    return f"its {node.op.kind} is for float32, and for int8 and uint8 with one scale"


def _part_refusal(node: Node) -> str | None:
    """Some devices run a fused operator's parts."""
    return next(filter(None, map(refusal, parts(node))), None)


FAMILIES = (
    KernelFamily((ops.Attention,), attention.generate, (_part_refusal,)),
    KernelFamily(products.KINDS, products.generate, (products.refusal,)),
    KernelFamily(pooling.KINDS, pooling.generate, (_not_real, pooling.refusal)),
    KernelFamily((ops.Resize,), resize.generate, (_not_real, resize.refusal)),
    KernelFamily(
        tuple(reductions.OPERATIONS), reductions.reduce, (_not_real, reductions.reduce_refusal)
    ),
    KernelFamily((ops.ArgMax, ops.ArgMin), reductions.arg_extreme),
    KernelFamily((ops.CumSum,), reductions.running_sum, (reductions.running_sum_refusal,)),
    KernelFamily(
        (ops.Softmax, ops.LogSoftmax), reductions.softmax, (_not_real, reductions.softmax_refusal)
    ),
    KernelFamily((ops.LayerNorm,), reductions.layer_norm, (reductions.layer_norm_refusal,)),
    KernelFamily(movement.KINDS, movement.generate, (movement.refusal,)),
    KernelFamily(movement.GATHERS, movement.gather, (movement.gather_refusal,)),
    KernelFamily((ops.GatherElements,), movement.gather_elements, (movement.gather_refusal,)),
    KernelFamily((ops.Concat,), movement.concat, (movement.concat_refusal,)),
    KernelFamily((ops.DynamicQuantize,), dynamic.quantize, (dynamic.quantize_refusal,)),
    KernelFamily((ops.DynamicDense,), dynamic.dense, (dynamic.dense_refusal,)),
)
# These also match subclasses. In the others, a subclass may compute something else.
VIEWS = KernelFamily((ops.View,), None)
ELEMENTWISE = KernelFamily(elementwise.KINDS, elementwise.generate, (elementwise.refusal,))


def refusal(node: Node) -> str | None:
    """Why the node has no kernel. Its shapes may still be dynamic."""
    family = _family(node)
    if family is None:
        return f"it has no kernel for {node.op.kind}"
    # Of a concatenation, parts may be empty. Other constant operands only describe the operator.
    data = () if isinstance(node.op, ops.Concat) else node.inputs[:1]
    computed = (tensor for tensor in node.inputs if not are_constant_when_bound(tensor))
    for tensor in (*data, *computed, *node.outputs):
        if tensor.dtype not in C_TYPES:
            return f"it has no {tensor.dtype}"
        if tensor.is_static and tensor.size > MAX_ELEMENTS:
            return f"a tensor has over {MAX_ELEMENTS} elements"
    if any(0 in tensor.shape for tensor in (*data, *node.outputs)):
        return "a tensor is empty"
    return next(filter(None, (check(node) for check in family.checks)), None)


def can_fuse(group: Sequence[Node], node: Node) -> bool:
    """Whether a node may go into a group's epilogue. A half is rounded only by being stored."""
    return (
        isinstance(node.op, elementwise.KINDS)
        and not isinstance(group[0].op, ops.View)
        and group[-1].output.dtype != HALF
        and len(group) <= MAX_EPILOGUE
    )


def generate(group: Fused, storage: Storage, target: GpuTarget) -> list[ClKernel]:
    """One kernel for each output, from the last: values may need their own scale."""
    family = _family(group.head)
    if family is None or family.generate is None:
        return []
    return [
        family.generate(ClCode(group, storage, target, result)) for result in group.outputs[::-1]
    ]


def _family(node: Node) -> KernelFamily | None:
    exact = (family for family in FAMILIES if type(node.op) in family.kinds)
    broad = (family for family in (VIEWS, ELEMENTWISE) if isinstance(node.op, family.kinds))
    return next(exact, None) or next(broad, None)
