"""Copies a decoder's earlier and new rows into its cache, in one pass."""

import math

from shoal.backends.cpu_acc.codegen.blocks import address
from shoal.backends.cpu_acc.codegen.kernel import BAD_INDEX, Extent
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import I64
from shoal.backends.cpu_acc.kernels.attention.kernel import dense_output
from shoal.backends.cpu_acc.kernels.mapping import forward
from shoal.graph.ir import Node


def update_cache(steps: Steps, node: Node) -> None:
    past, new = (forward(steps, steps.read(x)) for x in node.inputs[:2])
    starts, cache = steps.read(node.inputs[2]), dense_output(steps, node.output)
    *outer, length, width = cache.shape
    kernel, lanes = steps.kernel(), steps.target.lanes
    for position in kernel.positions(outer, kernel.parts):
        start = address(kernel, starts, position[:1]).load().to(I64)
        end = start + new.shape[2]
        with kernel.when((start < 0) | (start > past.shape[2]) | (end > length)):
            kernel.leave(BAD_INDEX)
        for source, first, stop in (past, 0, start), (new, start, end), (None, end, length):
            for row in kernel.range(first, stop):
                for column, count in kernel.spans(width, lanes):
                    values = kernel.number(0, cache.dtype, lanes)
                    if source:
                        place = address(kernel, source, (*position, row - first, column))
                        values = place.load(count, lanes).to(cache.dtype)
                    address(kernel, cache, (*position, row, column)).store(values, count)
    steps.add(kernel, Extent(1, math.prod(cache.shape) / 4, 1, math.prod(outer)))
