"""Shape arithmetic inside an inner graph, where the host cannot do it before the call."""

from collections.abc import Sequence

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import address
from shoal.backends.cpu_acc.codegen.kernel import Extent
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F64, I64
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.graph.ir import Graph, Node, Tensor
from shoal.graph.shapes.symbolic_binding import ancestors, is_listed


def view_of(steps: Steps, tensor: Tensor) -> TensorView:
    """`steps.read`, which first writes out a list whose entries are expressions."""
    if is_listed(tensor) and tensor.name not in steps.views:
        view, kernel = steps.write(tensor), steps.kernel()
        for position, entry in zip(np.ndindex(*tensor.dims), tensor.entries, strict=True):
            address(kernel, view, position).store(kernel.number(entry or 0, view.stored))
        steps.add(kernel, Extent(1, tensor.size))
    return steps.read(tensor)


def without_lists(
    steps: Steps, graph: Graph, inputs: Sequence[TensorView]
) -> tuple[Graph, list[TensorView]]:
    """The graph, with the lists that kernels read as further inputs, and all its inputs' views."""
    nodes = ancestors(graph, graph.outputs, lambda tensor: not is_listed(tensor))
    read = [
        t for node in nodes for at, t in enumerate(node.inputs) if at not in node.op.shape_operands
    ]
    lists = {t.name: t for t in (*read, *graph.outputs) if is_listed(t) and t not in graph.inputs}
    views = [view_of(steps, tensor) for tensor in lists.values()]
    return Graph((*graph.inputs, *lists.values()), graph.outputs, nodes), [*inputs, *views]


def count_up(steps: Steps, node: Node) -> None:
    start, delta = (view_of(steps, node.inputs[at]) for at in (0, 2))
    output, kernel = steps.write(node.output), steps.kernel()
    exact = F64 if output.dtype.kind == "f" else I64
    first, step = (kernel.pointer(view).load().to(exact) for view in (start, delta))
    for at in kernel.range(*kernel.rows):
        value = first + kernel.index(at).to(exact) * step
        address(kernel, output, (at,)).store(value.to(output.dtype))
    steps.add(kernel, Extent(output.shape[0], 2 * output.shape[0]))
