"""One subgraph of a live interpreter, in Python's terms."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_int, c_void_p
from typing import Any, NamedTuple

import numpy as np

from shoal.backends.host.failures import describe
from shoal.delegate import abi
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, DType


class Partition(NamedTuple):
    """Operators that LiteRT can run as one node, and the tensors that it needs of them."""

    operators: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, params: abi.TfLiteDelegateParams) -> "Partition":
        return cls(*(tuple(sorted(abi.read_ints(a))) for a in (params.nodes, params.outputs)))


class InterpreterContext:
    """It is valid only inside the callback that was given it."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._c = abi.TfLiteContext.from_address(address)

    def is_subgraph(self, index: int) -> bool:
        other = c_void_p()
        self._call("acquire_subgraph_context", index, byref(other))
        self._call("release_subgraph_context", index)
        return other.value == self.address

    def execution_plan(self) -> list[int]:
        plan = c_void_p()
        self._call("get_execution_plan", byref(plan))
        return abi.read_ints(plan.value or 0)

    def partitions(self, operators: Sequence[int]) -> list[Partition]:
        found, count = POINTER(abi.TfLiteDelegateParams)(), c_int()
        self._call("preview_partitioning", abi.ints(operators), byref(found), byref(count))
        return [Partition.of(found[at]) for at in range(count.value)]

    def replace(
        self, operators: Sequence[int], kernel: abi.TfLiteRegistration, delegate: abi.TfLiteDelegate
    ) -> None:
        self._call("replace_node_subsets", kernel, abi.ints(operators), byref(delegate))

    def shape(self, tensor: int) -> tuple[int, ...]:
        return tuple(abi.read_ints(self._c.tensors[tensor].dims))

    def declare(self, tensor: int, shape: Sequence[int] | None) -> None:
        """Tells LiteRT an output's shape or, with None, that only running will tell."""
        stored = self._c.tensors[tensor]
        if shape is not None:
            self._call("resize_tensor", stored, abi.ints_to_give(shape))
        elif stored.allocation_type != abi.DYNAMIC:
            stored.allocation_type, stored.data = abi.DYNAMIC, None

    def view(self, tensor: int, shape: tuple[int, ...], dtype: DType) -> Array:
        stored = self._c.tensors[tensor]
        if not stored.data:
            if 0 not in shape:
                raise BackendError(f"tensor {tensor} has no data")
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, (ctypes.c_char * stored.bytes).from_address(stored.data))

    def write(self, tensor: int, array: Array) -> None:
        if self._c.tensors[tensor].allocation_type == abi.DYNAMIC:
            self.declare(tensor, array.shape)
        self.view(tensor, array.shape, array.dtype)[...] = array

    def report(self, message: str) -> None:
        """The interpreter raises it as a RuntimeError, if the callback then fails."""
        self._c.report_error(self.address, b"%s", message.encode(errors="backslashreplace"))

    def _call(self, method: str, *arguments: object) -> None:
        if getattr(self._c, method)(self.address, *arguments) != abi.OK:
            raise BackendError(f"LiteRT refused {method}")


def callback(function: Callable[[InterpreterContext, int], None]) -> Any:
    """A C function that turns whatever `function` raises into a failed status."""

    def guarded(address: int, argument: int) -> int:
        try:
            function(InterpreterContext(address), argument)
        except BaseException as error:
            InterpreterContext(address).report(f"Shoal's delegate: {describe(error)}. ")
            return abi.ERROR
        return abi.OK

    return abi.Callback(guarded)
