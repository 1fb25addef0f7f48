"""Tensors that stay in the object store, so that one network can feed another."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shoal.api.items import conform
from shoal.cluster.ray_runtime import object_store
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Dim, Tensor

Contents = Future[Any]
"""A reference to a buffer's value, once the request that fills it is done."""


class Buffer:
    """What `Runtime.allocate` returns. A reader sees the last write or fill made before it."""

    def __init__(self, shape: Sequence[Dim], dtype: DTypeLike) -> None:
        try:
            self.shape, self.dtype = tuple(shape), np.dtype(dtype)
            blank = np.zeros([dim or 0 for dim in self.shape], self.dtype)
        except (TypeError, ValueError, MemoryError) as error:
            raise InputError(f"cannot allocate {dtype} of shape {shape}: {error}") from error
        self.write(blank)

    def write(self, value: Any) -> None:
        contents: Contents = Future()
        array = conform(value, Tensor("buffer", self.shape, self.dtype))
        contents.set_result(object_store.put(array, may_change=True))
        self.contents = contents

    def read(self) -> Array:
        """A copy. It waits for a fill that is under way, and raises if that failed."""
        check_not_forked()
        return np.array(object_store.get(self.contents.result()))

    def check(self, tensor: Tensor) -> None:
        """Raises unless it could hold the tensor."""
        shape = (1, *self.shape) if len(self.shape) + 1 == tensor.rank else self.shape
        agrees = len(shape) == tensor.rank and all(
            None in dims or dims[0] == dims[1] for dims in zip(shape, tensor.shape, strict=True)
        )
        if not agrees or self.dtype != tensor.dtype:
            raise InputError(
                f"{tensor.name!r} is {tensor.dtype}{list(tensor.shape)}, "
                f"but the buffer is {self.dtype}{list(self.shape)}"
            )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype)

    def __repr__(self) -> str:
        return f"Buffer({list(self.shape)}, {self.dtype})"


def targets(
    into: Buffer | Mapping[str, Buffer] | None, outputs: Sequence[Tensor]
) -> dict[str, Buffer]:
    """The buffer for each output that has one."""
    if into is None:
        return {}
    tensors = {tensor.name: tensor for tensor in outputs}
    buffers = dict(into) if isinstance(into, Mapping) else dict.fromkeys(tensors, into)
    if not buffers.keys() <= tensors.keys() or len(set(map(id, buffers.values()))) < len(buffers):
        raise InputError(f"into takes a buffer for each of any of the outputs {list(tensors)}")
    for name, buffer in buffers.items():
        if not isinstance(buffer, Buffer):
            raise InputError(f"into takes buffers from allocate(), not {type(buffer).__name__}")
        buffer.check(tensors[name])
    return buffers
