"""Running sums, an element at a time, in the order in which CpuRef adds."""

import math

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import computed_as, cover, load
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.lowering.steps import Steps
from shoal.graph.ir import Array, Node
from shoal.graph.ops import CumSum


def cumulative_sum(schedule: Steps, node: Node, epilogue: Epilogue) -> None:
    op = node.op
    assert isinstance(op, CumSum)

    def as_lines(array: Array) -> Array:
        return np.moveaxis(array, op.axis, -1)[..., :: -1 if op.reverse else 1]

    x, epilogue = schedule.read(node.inputs[0]).map(as_lines), epilogue.map(as_lines)
    (*outer, length), kernel, lanes = x.shape, schedule.kernel(), schedule.target.lanes
    for line in kernel.positions(outer, kernel.rows):
        total = Variable(kernel.number(0, computed_as(x.dtype), lanes))
        for step in kernel.range(0, length):
            (block,) = cover((*line, step), [1], lanes)
            before = total.value
            total.value = after = before + load(kernel, x, block)
            epilogue.finish(kernel, [block], [before if op.exclusive else after])
    schedule.add(kernel, Extent(math.prod(outer), 4 * x.array.size))
