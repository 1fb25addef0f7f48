"""Which bytes of a buffer each row of a step touches, where that is simple enough to say."""

from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.views import Allocation, TensorView
from shoal.graph.shapes.symbolic import is_symbolic

Range = tuple[int, int]


class RowAccess(NamedTuple):
    """Row `r` touches `span` slices of `pitch` bytes, from slice `r * stride - before`."""

    nbytes: int
    pitch: int
    stride: int = 1
    span: int = 1
    before: int = 0

    def touched(self, rows: Range) -> Range:
        first = rows[0] * self.stride - self.before
        end = (rows[1] - 1) * self.stride - self.before + self.span
        return max(first * self.pitch, 0), min(end * self.pitch, self.nbytes)


BufferAccess = tuple[Allocation, RowAccess]


def row_access(
    view: TensorView, axis: int, stride: int = 1, span: int = 1, before: int = 0
) -> BufferAccess | None:
    """None unless the view's slices along the axis follow each other through its buffer."""
    if is_symbolic(*view.shape, *view.strides, view.byte_offset, view.buffer.array.nbytes, before):
        return None
    size, pitch = view.dtype.itemsize, view.strides[axis]
    reach = sum((n - 1) * step for n, step in zip(view.shape, view.strides, strict=True))
    within_slice = view.byte_offset // size + reach - (view.shape[axis] - 1) * pitch
    if min(view.strides) < 0 or within_slice >= pitch:
        return None
    return view.buffer, RowAccess(view.buffer.array.nbytes, pitch * size, stride, span, before)
