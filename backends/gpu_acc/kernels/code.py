"""Collects the parameters and the statements of one kernel.

Only numbers, and names that are generated here, go into the source: no text of a model does.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shoal.backends.compiler.fusion import Fused
from shoal.backends.gpu_acc.kernels.indexing import broadcast_strides, offset
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Macros, Schedule
from shoal.backends.gpu_acc.storage import (
    HALF,
    INDEX_ERROR,
    BatchTensor,
    ConstantTensor,
    Memory,
    Storage,
)
from shoal.backends.gpu_acc.strided import Strided
from shoal.backends.gpu_acc.target import GpuTarget
from shoal.graph.ir import DType, Tensor

C_TYPES: dict[DType, str] = {
    np.dtype(dtype): name
    for dtype, name in {
        "bool": "uchar",
        "int8": "char",
        "uint8": "uchar",
        "int16": "short",
        "int32": "int",
        "int64": "long",
        "float16": "half",
        "float32": "float",
    }.items()
}

ELEMENT_WORK = 32  # loading and transforming one element takes as long as this many multiply-adds

Lanes = list[str]
"""An expression for each of some neighbouring elements."""


def register_type(dtype: DType) -> str:
    """Halves are for storage only."""
    return "float" if dtype == HALF else C_TYPES[dtype]


def vector_type(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"{scalar}{width}"


def literal(value: float, dtype: DTypeLike = np.float32) -> str:
    if np.dtype(dtype).kind != "f":
        # The lowest long has no literal of its own.
        text = "LONG_MIN" if value == -(2**63) else int(value)
        return f"(({C_TYPES[np.dtype(dtype)]}){text})"
    with np.errstate(over="ignore"):
        single = float(np.float32(value))
    if math.isfinite(single):
        return f"({single.hex()}f)"
    return "NAN" if math.isnan(single) else f"({'-' * (single < 0)}INFINITY)"


class ClPointer(NamedTuple):
    """A vector is read and written at a multiple of its width."""

    name: str
    dtype: DType
    item_stride: int  # zero for a constant

    def load(self, index: str, width: int = 1) -> str:
        if self.dtype == HALF and width == 1:
            return f"vload_half(0, {self.name} + ({index}))"
        value = f"(*(global const {self._vector(width)} *)({self.name} + ({index})))"
        return f"from_halves{value}" if self.dtype == HALF else value

    def store(self, index: str, lanes: Lanes) -> str:
        width, place = len(lanes), f"{self.name} + ({index})"
        value = f"({vector_type(register_type(self.dtype), width)})({', '.join(lanes)})"
        if self.dtype == HALF and width == 1:
            return f"vstore_half({value}, 0, {place});"
        value = f"to_halves({value})" if self.dtype == HALF else value
        return f"*(global {self._vector(width)} *)({place}) = {value};"

    def _vector(self, width: int) -> str:
        """NVIDIA's `vloada_half4` is four loads, so four halves are two words."""
        return "int2" if self.dtype == HALF else vector_type(C_TYPES[self.dtype], width)


class ClCode:
    """Statements may use `at`, the flat position of their first lane in the batch's output, and
    `channel`, its last coordinate.
    """

    def __init__(self, group: Fused, storage: Storage, target: GpuTarget, result: Tensor) -> None:
        self.node, self.epilogue = group.head, group.epilogue
        self.result, self.target = result, target
        self._storage = storage
        self._pointers: dict[tuple[Memory, DType], ClPointer] = {}
        self._statements: list[str] = []
        self._variables = 0
        output = storage[result]
        assert isinstance(output, BatchTensor)
        self._output = output
        self.output = self.pointer(output)

    def pointer(self, source: Tensor | Memory, dtype: DTypeLike | None = None) -> ClPointer:
        """A parameter that points to this memory, as its own type unless one is given."""
        memory = self._storage[source] if isinstance(source, Tensor) else source
        seen = memory.dtype if dtype is None else np.dtype(dtype)
        stride = memory.nbytes // seen.itemsize if isinstance(memory, BatchTensor) else 0
        return self._pointers.setdefault(
            (memory, seen), ClPointer(f"p{len(self._pointers)}", seen, stride)
        )

    def is_halved(self, tensor: Tensor) -> bool:
        return self._storage[tensor].dtype == HALF

    def strided(self, tensor: Tensor) -> Strided:
        """For an operand of a matrix product or of attention, which need not have been moved."""
        return self._storage.strided(tensor)

    def table(self, values: ArrayLike, dtype: DTypeLike | None = None) -> ClPointer:
        return self.pointer(ConstantTensor(np.ascontiguousarray(values, dtype)))

    def add(self, *statements: str) -> None:
        self._statements += statements

    def let(self, kind: str, expression: str) -> str:
        self._variables += 1
        self.add(f"const {kind} v{self._variables} = {expression};")
        return f"v{self._variables}"

    def split(self, kind: str, vector: str, width: int) -> Lanes:
        name = self.let(vector_type(kind, width), vector)
        return [name] if width == 1 else [f"{name}.s{lane}" for lane in range(width)]

    def load(self, pointer: ClPointer, index: str, width: int) -> Lanes:
        return self.split(register_type(pointer.dtype), pointer.load(index, width), width)

    def operand(self, tensor: Tensor, width: int) -> Lanes:
        """The elements of a tensor that are broadcast to `at`."""
        if tensor.value is not None and tensor.size == 1:
            return [literal(tensor.value.item(), tensor.dtype)] * width
        pointer, dims = self.pointer(tensor), self.result.dims
        if not pointer.item_stride and tensor.dims[-1:] == dims[-1:] == (tensor.size,):
            return self.load(pointer, "channel", width)
        strides = broadcast_strides(tensor.dims, len(dims))
        index = offset("at", dims, strides, pointer.item_stride)
        if strides and strides[-1]:
            return self.load(pointer, index, width)
        return self.load(pointer, index, 1) * width

    def kernel(
        self,
        macros: Macros,
        schedules: Callable[[int], Sequence[Schedule]],
        work: int,
        **device_macros: object,
    ) -> ClKernel:
        """The statements so far become the macro FINISH. `work` is what comes before it."""
        parameters = ["const uint items"]
        for (memory, dtype), pointer in self._pointers.items():
            access = "" if memory is self._output or memory is INDEX_ERROR else "const "
            parameters.append(f"global {access}{C_TYPES[dtype]} *restrict {pointer.name}")
        return ClKernel(
            tuple(node.name for node in (self.node, *self.epilogue)),
            ", ".join(parameters),
            tuple(memory for memory, _ in self._pointers),
            self._output,
            {**macros, "FINISH": "\n".join(["{", *self._statements, "}"])},
            schedules,
            work + ELEMENT_WORK * self.result.size * (1 + len(self.epilogue)),
            device_macros,
        )
