"""Kernels that visit each element once: copies, and chains of elementwise nodes."""

import math
from collections.abc import Iterator, Sequence

from shoal.backends.cpu_acc.codegen.blocks import (
    Block,
    load,
    load_stored,
    store_moved,
    sweep,
    sweep_heights,
)
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.row_access import row_access
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import F16
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view, merged, reshaping
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.graph.shapes.symbolic import is_symbolic, same, typical


def apply(steps: Steps, source: TensorView, epilogue: Epilogue) -> None:
    """Takes each element of the source through the epilogue."""
    source = source.broadcast(epilogue.shape)
    shape = _matrices([source, *epilogue.views])
    source, epilogue = source.reshape(shape), epilogue.map(reshaping(shape))
    work = 1 + 2 * len(epilogue.stages)
    in_halves = steps.floats == source.dtype == epilogue.output.dtype == F16
    lanes, read = (steps.float_lanes, load_stored) if in_halves else (steps.target.lanes, load)
    for kernel, blocks in _visit(steps, source, epilogue, lanes, work):
        epilogue.finish(kernel, blocks, [read(kernel, source, block) for block in blocks])


def copy(steps: Steps, source: TensorView, destination: TensorView) -> None:
    source = source.broadcast(destination.shape)
    if source.coincides(destination) or same(source.array.size, 0):
        return
    shape = _matrices([source, destination])
    source, destination = source.reshape(shape), destination.reshape(shape)
    lanes = steps.target.vector_bytes // source.dtype.itemsize
    run_axis = -2 if same(shape[-1], 1) else -1
    read, written = (typical(view.strides[run_axis]) for view in (source, destination))
    if read not in (0, 1) or written != 1:
        lanes = steps.target.lanes
    elif not is_symbolic(shape[-1]) and shape[-1] > 1:
        lanes = min(lanes, max(steps.target.lanes, 1 << (shape[-1] - 1).bit_length()))
    for kernel, blocks in _visit(steps, source, Epilogue(destination), lanes, 1):
        for block in blocks:
            store_moved(kernel, source, load_stored(kernel, source, block), destination, block)


def fill(steps: Steps, number: float, destination: TensorView) -> None:
    copy(steps, constant_view(number, destination.dtype), destination)


def contiguous(steps: Steps, view: TensorView) -> TensorView:
    """The view itself if it can take any shape, or else a copy that can."""
    if view.array.flags.c_contiguous:
        return view
    duplicate = steps.temporary(view.shape, view.dtype)
    copy(steps, view, duplicate)
    return duplicate


def forward(steps: Steps, view: TensorView) -> TensorView:
    """With dense rows, and no axis that runs backwards."""
    is_forward = all(stride >= 0 for stride in view.strides)
    return view if view.has_dense_rows and is_forward else contiguous(steps, view)


def reshaped(steps: Steps, view: TensorView, shape: Sequence[int]) -> TensorView:
    """Copies only where no view has that shape."""
    try:
        return view.reshape(shape)
    except ValueError:
        return contiguous(steps, view).reshape(shape)


def _matrices(views: Sequence[TensorView]) -> list[int]:
    """A shape `[*outer, rows, columns]` for all the views. One long run becomes many rows."""
    shape = merged(views, range(len(views[0].shape)))
    return shape if len(shape) > 1 else [*shape, 1]


def _visit(
    steps: Steps, source: TensorView, epilogue: Epilogue, lanes: int, cycles_each: float
) -> Iterator[tuple[Kernel, list[Block]]]:
    *outer, rows, columns = source.shape
    kernel, heights = steps.kernel(), sweep_heights(rows, columns, lanes)
    for position in kernel.positions(outer, kernel.parts):
        for blocks in sweep(kernel, position, kernel.rows, heights, columns, lanes):
            yield kernel, blocks
    cycles = source.array.size / lanes * (2 + cycles_each)
    extent = Extent(rows, cycles, heights[0], math.prod(outer))
    steps.add(kernel, extent, *epilogue.row_accesses(row_access(source, -2), -2))
