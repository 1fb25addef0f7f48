"""Copies lines of an image to scratch memory: dense, padded, and in the type that is wanted."""

from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.blocks import Position, load_stored, sweep, sweep_heights
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import Index, offset_of
from shoal.backends.cpu_acc.codegen.views import TensorView, merged
from shoal.backends.cpu_acc.kernels.axes import Axes
from shoal.graph.shapes.symbolic import larger, same, smaller, typical


class Staging(NamedTuple):
    """Of `x [*outer, H, W, C]`. Integers get `shift` added, and padding is `pad_value`."""

    kernel: Kernel
    x: TensorView
    axes: Axes
    shift: int = 0
    pad_value: int = 0

    @property
    def width(self) -> int:
        across = self.axes[1]
        return across.reach(across.outputs)

    def lines(self, outer: Position, top: Index, count: Index, stage: Pointer) -> None:
        kernel, down, pitch = self.kernel, self.axes[0], self.width * self.x.shape[-1]
        for line in kernel.range(0, count):
            source, destination = kernel.index(top + line), stage + line * pitch
            if not down.is_padded:
                self._line((*outer, source), destination)
                continue
            is_inside = (source >= 0) & (source < down.inputs)
            with kernel.when(is_inside):
                self._line((*outer, source), destination)
            with kernel.when(is_inside ^ 1):
                self._pad(destination, pitch)

    def _line(self, line: Position, destination: Pointer) -> None:
        across, channels = self.axes[1], self.x.shape[-1]
        left, first = smaller(larger(across.before, 0), self.width), larger(-across.before, 0)
        pixels = larger(smaller(across.inputs - first, self.width - left), 0)
        self._pad(destination, left * channels)
        if not same(pixels, 0):
            inside = self.x.map(lambda array: array[..., first : first + pixels, :])
            self._convert(inside, line, destination + left * channels)
        right = self.width - left - pixels
        self._pad(destination + (left + pixels) * channels, right * channels)

    def _convert(self, x: TensorView, line: Position, destination: Pointer) -> None:
        kernel, dtype = self.kernel, destination.dtype
        rows, columns = [1, *merged([x], (-2, -1))][-2:]
        x, lanes = x.reshape((*x.shape[:-2], rows, columns)), kernel.target.lanes
        if x.has_dense_rows and typical(columns) > lanes:
            lanes = kernel.target.vector_bytes // dtype.itemsize
        for blocks in sweep(
            kernel, line, (0, rows), sweep_heights(rows, columns, lanes), columns, lanes
        ):
            for block in blocks:
                value = load_stored(kernel, x, block).to(dtype)
                value = value if dtype.kind == "f" else value + (self.shift - x.flip)
                start = destination + offset_of(block.origin[-2:], (columns, 1))
                start.scatter(value, block.offsets((columns, 1)))

    def _pad(self, destination: Pointer, count: int) -> None:
        kernel, dtype = self.kernel, destination.dtype
        lanes = kernel.target.vector_bytes // dtype.itemsize
        for start, width in kernel.spans(count, lanes):
            (destination + start).store(kernel.number(self.pad_value, dtype, lanes), width)
