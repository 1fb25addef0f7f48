"""An SSD's post-processing: vector code for the scores, and then `suppression` for the boxes."""

from functools import partial

from shoal.backends.cpu_acc.codegen.kernel import Extent, Step
from shoal.backends.cpu_acc.codegen.values import F32, F64, I64
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.kernels.epilogue.elementwise import dequantized
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply, copy, fill
from shoal.backends.cpu_acc.kernels.reductions import fold, largest
from shoal.backends.cpu_acc.lowering.steps import Steps
from shoal.graph.ir import Node, Tensor
from shoal.graph.ops import DetectionPostProcess


def post_process(schedule: Steps, node: Node) -> None:
    from shoal.backends.cpu_acc.kernels import suppression  # numba takes a second to import

    op, (offsets, scores, anchors) = node.op, node.inputs
    assert isinstance(op, DetectionPostProcess)
    boxes, real = offsets.dims[1], partial(_real, schedule)
    inputs = [
        real(offsets, schedule.read(offsets).map(lambda array: array[0, :, :4])),
        real(scores, schedule.read(scores).map(lambda array: array[0, :, -op.classes :])),
        real(anchors, schedule.read(anchors)),
        schedule.temporary([boxes], F32),
    ]
    fold(schedule, inputs[1], [1], largest(F32), Epilogue(inputs[3]))
    results = [schedule.temporary(tensor.dims, F32) for tensor in node.outputs]
    for result in results:
        fill(schedule, 0, result)
    per_class = -1 if op.per_class is None else min(op.per_class, op.limit)
    counts = constant_view([boxes, op.classes, op.limit, op.classes_per_box, per_class], I64)
    numbers = constant_view([op.score_threshold, op.overlap_threshold, *op.scales], F64)
    arguments = (counts, numbers, *inputs, *results)
    scratch_bytes = suppression.scratch_bytes(boxes, op.limit)
    extent = Extent(1, 20 * boxes)
    schedule.steps.append(
        Step(schedule.nodes, suppression.source(), arguments, scratch_bytes, extent)
    )
    for tensor, result in zip(node.outputs, results, strict=True):
        copy(schedule, result, schedule.write(tensor))


def _real(schedule: Steps, tensor: Tensor, view: TensorView) -> TensorView:
    dense = schedule.temporary(view.shape, F32)
    apply(schedule, view, Epilogue(dense, stages=[lambda _, value: dequantized(value, tensor)]))
    return dense
