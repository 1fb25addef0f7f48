"""The steps of a branch, and those of a loop's body. Any kernel generator can add to either."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.row_access import BufferAccess
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView


class InnerSteps(Steps):
    """Has tensors of its own, and hands its work on to the steps around it."""

    def __init__(self, outer: Steps) -> None:
        super().__init__(outer.target, outer.may_use_winograd)
        self._outer, self.tables = outer, outer.tables

    def kernel(self) -> Kernel:
        return self._outer.kernel()

    def add(
        self,
        kernel: Kernel,
        extent: Extent,
        reads: BufferAccess | None = None,
        writes: BufferAccess | None = None,
    ) -> None:
        self._outer.may_overflow |= self.may_overflow
        self._outer.add(kernel, extent, reads, writes)


class Branch(InnerSteps):
    """Each step does nothing unless the condition is `wanted`. Threads share them as any others."""

    def __init__(self, outer: Steps, condition: TensorView, wanted: bool) -> None:
        super().__init__(outer)
        self._condition, self._wanted, self._guard = condition, wanted, ExitStack()

    def kernel(self) -> Kernel:
        kernel = super().kernel()
        self._guard.enter_context(
            kernel.when(is_true(kernel, self._condition) ^ (not self._wanted))
        )
        return kernel

    def add(
        self,
        kernel: Kernel,
        extent: Extent,
        reads: BufferAccess | None = None,
        writes: BufferAccess | None = None,
    ) -> None:
        self._guard.close()
        super().add(kernel, extent, reads, writes)


class Body(Steps):
    """Generates steps one after another into `code`, where they can stand inside its loops."""

    def __init__(self, outer: Steps) -> None:
        super().__init__(outer.target, winograd=False)
        self.code, self.tables = outer.kernel(), outer.tables
        self.cycles = 0.0

    def kernel(self) -> Kernel:
        """A step does all of its rows and parts. Their numbers are defined when it is added."""
        code = self.code
        code.rows, code.parts = ((code.number(0), code.undefined()) for _ in range(2))
        return code

    def add(
        self,
        kernel: Kernel,
        extent: Extent,
        reads: BufferAccess | None = None,
        writes: BufferAccess | None = None,
    ) -> None:
        self.cycles += extent.cycles
        kernel.define(kernel.rows[1], extent.rows)
        kernel.define(kernel.parts[1], extent.parts)

    def at(self, view: TensorView, index: Index) -> TensorView:
        """One slice along the first axis, which is chosen as the code runs."""
        first = view.map(lambda array: array[0, ...])
        offset = index * (view.strides[0] * view.dtype.itemsize)
        return replace(first, buffer=self.code.shifted(view.buffer, offset))


@contextmanager
def one_step(steps: Steps, repeats: float) -> Iterator[Body]:
    """For a loop, which runs on one thread. It is expected to go round `repeats` times."""
    body = Body(steps)
    ranges = body.code.rows, body.code.parts
    yield body
    body.code.rows, body.code.parts = ranges
    steps.add(body.code, Extent(1, repeats * body.cycles))


def is_true(kernel: Kernel, condition: TensorView) -> Value:
    return kernel.pointer(condition).load().equals(0) ^ 1
