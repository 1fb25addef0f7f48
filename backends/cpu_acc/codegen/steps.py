"""The steps that a graph becomes, and the views in which they leave its tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel, Step
from shoal.backends.cpu_acc.codegen.layout import empty
from shoal.backends.cpu_acc.codegen.overflow import clear_overflow, fail_on_overflow
from shoal.backends.cpu_acc.codegen.row_access import BufferAccess
from shoal.backends.cpu_acc.codegen.values import F16, F32, I8, U8
from shoal.backends.cpu_acc.codegen.views import Allocation, TensorView, constant_view
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, DType, Node, Tensor
from shoal.graph.shapes.symbolic import example, same_shape


class Table(NamedTuple):
    """An array that `function(node, *sizes)` computes for each new shape."""

    buffer: Allocation
    function: Callable[..., Array]
    node: Node
    sizes: Sequence[int]


class Steps:
    """What kernel generators add their work to, in running order."""

    def __init__(self, target: Target, winograd: bool = True) -> None:
        self.target = target
        self.floats = F32  # the type in which new steps may compute on floats
        self.halved: set[str] = set()  # the float32 tensors that are stored as halves
        self.may_use_winograd = winograd
        self.may_overflow = False
        self.in_order: list[Step] = []
        self.nodes: tuple[str, ...] = ()  # those that new steps are for
        self.views: dict[str, TensorView] = {}
        # Where a tensor is wanted later, as in a concatenation. Writing it there saves a copy.
        self.destinations: dict[str, TensorView] = {}
        self.tables: list[Table] = []

    @property
    def float_lanes(self) -> int:
        return self.target.vector_bytes // self.floats.itemsize

    def kernel(self) -> Kernel:
        kernel = Kernel(self.target)
        if self.floats == F16:
            clear_overflow(kernel)
        return kernel

    def add(
        self,
        kernel: Kernel,
        extent: Extent,
        reads: BufferAccess | None = None,
        writes: BufferAccess | None = None,
    ) -> None:
        """With its row accesses known, the step may be chained to its neighbours."""
        if self.floats == F16:
            fail_on_overflow(kernel)
        self.in_order.append(kernel.step(self.nodes, extent)._replace(reads=reads, writes=writes))

    def read(self, tensor: Tensor) -> TensorView:
        if tensor.name not in self.views:
            self.views[tensor.name] = constant_view(tensor.constant)
        return _in_sizes_of(tensor, self.views[tensor.name])

    def dtype(self, tensor: Tensor) -> DType:
        return F16 if tensor.name in self.halved else tensor.dtype

    def destination(self, tensor: Tensor) -> TensorView:
        if tensor.name not in self.destinations:
            self.destinations[tensor.name] = self.temporary(tensor.dims, self.dtype(tensor))
        return _in_sizes_of(tensor, self.destinations[tensor.name])

    def write(self, tensor: Tensor) -> TensorView:
        self.views[tensor.name] = self.destination(tensor)
        return self.views[tensor.name]

    def table(
        self, function: Callable[..., Array], node: Node, sizes: Sequence[int], shape: Sequence[int]
    ) -> TensorView:
        """In place of a constant that depends on symbolic sizes. It is one of `kernels.tables`."""
        dtype = function(node, *map(example, sizes)).dtype
        self.tables.append(
            Table(Allocation("argument", empty(shape, dtype)), function, node, sizes)
        )
        return self.tables[-1].buffer.whole

    def temporary(self, shape: Sequence[int], dtype: DType) -> TensorView:
        buffer = Allocation("arena", empty(shape, dtype))
        return TensorView(buffer, buffer.array, flipped=dtype == (U8 if self.target.is_arm else I8))


def _in_sizes_of(tensor: Tensor, view: TensorView) -> TensorView:
    """Equal sizes may be different expressions, and kernels merge only axes that are the same."""
    is_kept = not tensor.is_symbolic or same_shape(view.shape, tensor.shape)
    return view if is_kept else view.broadcast(tensor.dims)
