"""Which memory holds each tensor of a graph, and in what type."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.backends.compiler.fusion import Fused
from shoal.graph.ir import Array, DType, Graph, Tensor
from shoal.graph.ops import Product, View

HALF = np.dtype(np.float16)


@dataclass(frozen=True, eq=False)
class BatchTensor:
    """Memory for one tensor of each item in a batch, item after item."""

    dtype: DType
    size: int  # elements for each item

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class ConstantTensor:
    """Memory that all items share."""

    value: Array

    @property
    def dtype(self) -> DType:
        return self.value.dtype


Memory = BatchTensor | ConstantTensor

INDEX_ERROR = BatchTensor(np.dtype(np.int32), 1)
"""Zero, until a kernel reads an index that is out of range. A batch has only one."""


class Storage:
    """A view shares its input's memory. With `fp16`, products keep their results as halves."""

    def __init__(self, graph: Graph, groups: Sequence[Fused], fp16: bool) -> None:
        self._viewed = {n.output.name: n.inputs[0] for n in graph.nodes if isinstance(n.op, View)}
        self._memories: dict[str, Memory] = {}
        results = {self._root(tensor).name for tensor in graph.outputs}
        for group in groups:
            made = group.outputs[0]
            is_halved = fp16 and isinstance(group.head.op, Product) and made.dtype == np.float32
            if is_halved and made.name not in results:
                self._memories[made.name] = BatchTensor(HALF, made.size)

    def __getitem__(self, tensor: Tensor) -> Memory:
        root = self._root(tensor)
        if root.name not in self._memories:
            self._memories[root.name] = (
                BatchTensor(root.dtype, root.size)
                if root.value is None
                else ConstantTensor(root.value)
            )
        return self._memories[root.name]

    def _root(self, tensor: Tensor) -> Tensor:
        while tensor.name in self._viewed:
            tensor = self._viewed[tensor.name]
        return tensor
