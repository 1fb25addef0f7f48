"""Which memory holds each tensor of a graph, and in what type."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.backends.compiler.fusion import Fused
from shoal.backends.gpu_acc.strided import Strided, strided
from shoal.graph.ir import Array, DType, Graph, Tensor
from shoal.graph.ops import Attention, LayerNorm, MatMul, Product, Softmax, View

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
    """A view shares its input's memory. With `fp16`, some floats are stored as halves."""

    def __init__(self, graph: Graph, groups: Sequence[Fused], fp16: bool) -> None:
        self._viewed = {n.output.name: n.inputs[0] for n in graph.nodes if isinstance(n.op, View)}
        self._memories: dict[str, Memory] = {}
        self._strided = {
            tensor.name: strided(graph, tensor)
            for node in graph.nodes
            if isinstance(node.op, MatMul | Attention)
            for tensor in node.inputs[:3]
        }
        results = {self._root(tensor).name for tensor in graph.outputs}
        factors = {
            self._root(tensor).name
            for node in graph.nodes
            if isinstance(node.op, Product | Attention)
            for tensor in node.inputs[:3]
        }
        for group in groups if fp16 else ():
            for made in group.outputs:
                is_free = made.dtype == np.float32 and made.name not in {*results, *self._viewed}
                if is_free and self._is_halved(group, made.name in factors):
                    self._memories[made.name] = BatchTensor(HALF, made.size)

    def strided(self, tensor: Tensor) -> Strided:
        return self._strided[tensor.name]

    def _is_halved(self, group: Fused, is_factor: bool) -> bool:
        """Products are, and what lies between them. What comes from an input may be too large."""
        op, data = group.head.op, [t for t in group.head.inputs if t.value is None]
        halves = [self[tensor].dtype == HALF for tensor in data]
        return (
            isinstance(op, Product | Attention)
            or (is_factor and (isinstance(op, LayerNorm | Softmax) or any(halves)))
            or (op.moves_data and not group.epilogue and bool(halves) and all(halves))
        )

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
