"""Packed weights in the order of their use: by panels of columns, with a column in each lane."""

from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.memory import Pointer
from shoal.backends.cpu_acc.codegen.values import F16, F32, I32, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView, constant_view
from shoal.backends.cpu_acc.targets import Target
from shoal.graph.ir import Array, Node
from shoal.graph.ops import BlockDense
from shoal.graph.weights import evict

VECTORS = 2  # registers across a panel


class PackedWeights(NamedTuple):
    """`codes [panels, blocks, words, columns]` hold four bytes of a row in each word.

    `scales` are `[panels, blocks, columns]`, as are `zeros` unless one serves all.
    """

    op: BlockDense
    codes: TensorView
    scales: TensorView
    zeros: TensorView | float

    @classmethod
    def of(cls, node: Node, target: Target) -> "PackedWeights":
        assert isinstance(node.op, BlockDense)
        codes, scales, zeros = (tensor.constant for tensor in node.inputs[1:])
        columns = VECTORS * target.lanes

        def in_panels(rows: Array) -> TensorView:
            pads = [(0, -len(rows) % columns), *[(0, 0)] * (rows.ndim - 1)]
            padded = np.pad(rows, pads) if len(rows) % columns else rows
            view = constant_view(np.moveaxis(padded.reshape(-1, columns, *rows.shape[1:]), 1, -1))
            evict(rows)
            return view

        with np.errstate(over="ignore"):
            if target.converts_halves and (scales.astype(F16) == scales).all():
                scales = scales.astype(F16)
        words = np.ascontiguousarray(codes).view(I32)
        each = in_panels(zeros) if zeros.ndim else float(zeros)
        return cls(node.op, in_panels(words), in_panels(scales), each)

    @property
    def blocks(self) -> int:
        return self.codes.shape[1]

    @property
    def words(self) -> int:
        return self.codes.shape[2]

    @property
    def columns(self) -> int:
        return self.codes.shape[3]

    def codes_at(self, kernel: Kernel, panel: Index, block: Index, word: Index) -> Pointer:
        number = (panel * self.blocks + block) * self.words + word
        return kernel.pointer(self.codes) + number * self.columns

    def parameters(
        self, kernel: Kernel, panel: Index, block: Index, vector: int
    ) -> tuple[Value, Value]:
        """A register's scales and zeros, as floats."""
        lanes = kernel.target.lanes
        at = (panel * self.blocks + block) * self.columns + vector * lanes
        scales, zeros = (
            kernel.number(each, F32, lanes)
            if isinstance(each, float)
            else (kernel.pointer(each) + at).load(lanes).to(F32)
            for each in (self.scales, self.zeros)
        )
        return scales, zeros
