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
from shoal.backends.cpu_acc.codegen.values import F16, F32, Value
from shoal.backends.cpu_acc.codegen.views import Rearrangement, TensorView, constant_view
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
    stages: list[Stage] = field(default_factory=list)

    @property
    def views(self) -> list[TensorView]:
        return [self.output, *self.operands]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.shape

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

        constants: dict[Hashable, Value] = {}

        def finished(block: Block, value: Value) -> Value:
            register = Register(kernel, block, self.operands, constants)
            for stage in self.stages:
                value = stage(register, value)
            return value

        def in_groups() -> Iterator[Value]:
            """LLVM would start on all the values at once, and run out of registers."""
            pairs = zip(blocks, values, strict=True)
            while pinned := [(block, value.pinned()) for block, value in islice(pairs, _GROUP)]:
                yield from [finished(block, value) for block, value in pinned]

        is_grouped = kernel.target.is_arm and len(blocks) > _GROUP and len(self.stages) > 1
        results = in_groups() if is_grouped else map(finished, blocks, values)
        store(kernel, self.output, blocks, results)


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
