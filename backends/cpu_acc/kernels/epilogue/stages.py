"""What happens to a kernel's results in its registers, on their way to memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shoal.backends.cpu_acc.codegen.blocks import Block, load, store
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.row_access import BufferAccess, row_access
from shoal.backends.cpu_acc.codegen.values import F16, F32, Value, join
from shoal.backends.cpu_acc.codegen.views import Rearrangement, TensorView, constant_view
from shoal.backends.cpu_acc.kernels.epilogue.byte_table import ByteTable
from shoal.graph.ir import DType

_GROUP = 4


class Register(NamedTuple):
    """The place in the output for which a register is being computed."""

    kernel: Kernel
    block: Block
    operands: Sequence[TensorView]
    constants: dict[Hashable, Value]  # those that the registers of its tile have loaded


Operand = Callable[[Register], Value]
Stage = Callable[[Register, Value], Value]


@dataclass
class Epilogue:
    """Stages, and the operands that they read, which are all broadcast to the output's shape."""

    output: TensorView
    operands: list[TensorView] = field(default_factory=list)
    stages: list[Stage | ByteTable] = field(default_factory=list)

    @property
    def views(self) -> list[TensorView]:
        return [self.output, *self.operands]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.shape

    @property
    def is_plain(self) -> bool:
        return len(self.stages) < 2 and not any(isinstance(s, ByteTable) for s in self.stages)

    @property
    def begins_by_saturating(self) -> bool:
        """Whether the first stage, or else the store, makes bytes of what it gets."""
        if not self.stages:
            return self.output.dtype.itemsize == 1
        return isinstance(self.stages[0], ByteTable) and self.stages[0].saturates

    def operand(self, view: TensorView) -> Operand:
        at = len(self.operands)
        self.operands.append(view.broadcast(self.shape))
        return lambda register: load(register.kernel, register.operands[at], register.block)

    def constant(self, numbers: ArrayLike, dtype: DType) -> Operand:
        values = np.asarray(numbers).astype(dtype)
        is_uniform, at = (values == values.flat[0]).all(), len(self.operands)
        operand = None if is_uniform else self.operand(constant_view(values))

        def loaded(register: Register) -> Value:
            kernel, block, operands, known = register
            lanes = len(block.cells)
            key = loaded, block.offsets(operands[at].strides) if operand else lanes
            if key not in known:
                known[key] = (
                    operand(register) if operand else kernel.splat(values.flat[0], dtype, lanes)
                )
            return known[key]

        return loaded

    def begin_with(self, stage: Stage) -> None:
        self.stages.insert(0, stage)

    def map(self, rearrange: Rearrangement) -> "Epilogue":
        output, *operands = (view.map(rearrange) for view in self.views)
        return Epilogue(output, operands, list(self.stages))

    def row_accesses(
        self, reads: BufferAccess | None, axis: int
    ) -> tuple[BufferAccess | None, BufferAccess | None]:
        """Of a kernel with rows along this axis. Its input has none if a stage reads it too."""
        is_shared = reads and any(operand.buffer is reads[0] for operand in self.operands)
        return None if is_shared else reads, row_access(self.output, axis)

    def register(self, kernel: Kernel, block: Block) -> Register:
        return Register(kernel, block, self.operands, {})

    def finish(self, kernel: Kernel, blocks: Sequence[Block], values: Iterable[Value]) -> None:
        """Halves fill a register, and stay halves if they are to be stored so."""
        if self.output.dtype != F16 and len(blocks[0].cells) > kernel.target.lanes:
            blocks, values = _widened(blocks, values, kernel.target.lanes)

        is_grouped = kernel.target.is_arm and not self.is_plain
        if is_grouped and len(blocks) > _GROUP:
            values = [value.pinned() for value in values]  # or LLVM would put their products off
        store(kernel, self.output, blocks, self._results(kernel, blocks, values, is_grouped))

    def _results(
        self, kernel: Kernel, blocks: Sequence[Block], values: Iterable[Value], is_grouped: bool
    ) -> Iterator[Value]:
        """Without groups, LLVM would start on all values at once, and run out of Arm registers."""
        constants: dict[Hashable, Value] = {}
        pairs = zip(blocks, values, strict=True)
        while taken := list(islice(pairs, _GROUP if is_grouped else 1)):
            registers = [Register(kernel, block, self.operands, constants) for block, _ in taken]
            must_pin = is_grouped and len(blocks) > _GROUP
            group = [value.pinned() if must_pin else value for _, value in taken]
            for stage in self.stages:
                if isinstance(stage, ByteTable):
                    lanes, whole = group[0].lanes, stage.apply(kernel, join(group))
                    group = [whole.part(at * lanes, lanes) for at in range(len(group))]
                else:
                    group = list(map(stage, registers, group))
            yield from group


def _widened(
    blocks: Sequence[Block], halves: Iterable[Value], lanes: int
) -> tuple[list[Block], list[Value]]:
    parts = [
        (Block(block.origin, block.cells[at : at + lanes]), value.part(at, lanes).to(F32))
        for block, value in zip(blocks, halves, strict=True)
        for at in (0, lanes)
        if any(block.cells[at : at + lanes])
    ]
    return [block for block, _ in parts], [value for _, value in parts]
