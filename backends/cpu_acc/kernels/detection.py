"""An SSD's post-processing: vector code for the scores, and then `suppression` for the boxes."""

from functools import partial

from shoal.backends.cpu_acc.codegen.kernel import Extent, Step
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F32, F64, I64
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.epilogue.elementwise import dequantized
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply, copy, fill
from shoal.backends.cpu_acc.kernels.reductions import fold, largest
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops import DetectionPostProcess


def post_process(steps: Steps, node: Node) -> None:
    from shoal.backends.cpu_acc.kernels import suppression  # numba takes a second to import

    op, (offsets, scores, anchors) = node.op, node.inputs
    assert isinstance(op, DetectionPostProcess)
    boxes, real = offsets.dims[1], partial(_real, steps)
    inputs = [
        real(offsets, steps.read(offsets).map(lambda array: array[0, :, :4])),
        real(scores, steps.read(scores).map(lambda array: array[0, :, -op.classes :])),
        real(anchors, steps.read(anchors)),
        steps.temporary([boxes], F32),
    ]
    fold(steps, inputs[1], [1], largest(F32), Epilogue(inputs[3]))
    results = [steps.temporary(tensor.dims, F32) for tensor in node.outputs]
    for result in results:
        fill(steps, 0, result)
    per_class = -1 if op.per_class is None else min(op.per_class, op.limit)
    counts = constant_view([boxes, op.classes, op.limit, op.classes_per_box, per_class], I64)
    numbers = constant_view([op.score_threshold, op.overlap_threshold, *op.scales], F64)
    arguments = (counts, numbers, *inputs, *results)
    scratch_bytes = suppression.scratch_bytes(boxes, op.limit)
    extent = Extent(1, 20 * boxes)
    steps.in_order.append(Step(steps.nodes, suppression.source(), arguments, scratch_bytes, extent))
    for tensor, result in zip(node.outputs, results, strict=True):
        copy(steps, result, steps.write(tensor))


def _real(steps: Steps, tensor: Tensor, view: TensorView) -> TensorView:
    dense = steps.temporary(view.shape, F32)
    apply(steps, view, Epilogue(dense, stages=[lambda _, value: dequantized(value, tensor)]))
    return dense
