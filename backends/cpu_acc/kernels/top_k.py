"""TopK, by a heap of the best so far. Most elements cost one comparison with its root."""

import math
from collections.abc import Iterator

import numpy as np

from shoal.backends.cpu_acc.codegen.blocks import address, cover, store_moved
from shoal.backends.cpu_acc.codegen.code import Variable
from shoal.backends.cpu_acc.codegen.kernel import Extent, Kernel
from shoal.backends.cpu_acc.codegen.steps import Steps
from shoal.backends.cpu_acc.codegen.values import I32, I64, Index, Value
from shoal.backends.cpu_acc.codegen.views import TensorView
from shoal.backends.cpu_acc.kernels.epilogue.stages import Epilogue
from shoal.backends.cpu_acc.kernels.mapping import apply
from shoal.graph.ir import Node
from shoal.graph.ops import TopK

_INFINITY = int(np.float32(np.inf).view(np.int32))
_LAST = 2**31 - 1  # less an index, it is the low half of a key, so that earlier ties are larger
_KEYS = np.iinfo(I64)


def top_k(steps: Steps, node: Node) -> None:
    op = node.op
    assert isinstance(op, TopK)
    x, values, indices = (
        view.map(lambda array: np.moveaxis(array, op.axis, -1))
        for view in (steps.read(node.inputs[0]), *map(steps.write, node.outputs))
    )
    ranks, kernel = _ranks(steps, x, op.largest), steps.kernel()
    (*outer, length), count = x.shape, values.shape[-1]
    for line in kernel.positions(outer, kernel.rows):
        heap = _Heap(kernel, count)
        for at in kernel.range(0, length):
            rank = address(kernel, ranks, (*line, at)).load().to(I64)
            heap.offer(rank << 32 | _LAST - at)
        for place, key in heap.drain():
            index, (block,) = _LAST - (key & _LAST), cover((*line, place), [1], steps.target.lanes)
            address(kernel, indices, block.origin).store(index.to(indices.dtype))
            value = address(kernel, x, (*line, index)).gather(block.offsets((1,)))
            store_moved(kernel, x, value, values, block)
    steps.add(kernel, Extent(math.prod(outer), math.prod(outer) * (3 * length + 300 * count)))


def _ranks(steps: Steps, x: TensorView, largest: bool) -> TensorView:
    """Integers of which the best is the largest. As in NumPy, NaN is above infinity."""

    def rank(_: object, value: Value) -> Value:
        if value.dtype.kind == "f":
            size = abs(value).bits_as(I32).at_most(_INFINITY + 1)
            value = ((value.bits_as(I32) < 0) & (size <= _INFINITY)).select(-size, size)
        return value if largest else value ^ -1

    ranks = steps.temporary(x.shape, I32)
    apply(steps, x, Epilogue(ranks, stages=[rank]))
    return ranks


class _Heap:
    """The `count` largest keys so far, with the least of them at the root, which is place 1."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        self._kernel, self._count, self._levels = kernel, count, count.bit_length()
        self._keys = kernel.scratch(1 << self._levels, I64)
        for at in kernel.range(1, 1 << self._levels):  # the last level is filled up
            is_used = kernel.index(at) <= count
            (self._keys + at).store(is_used.select(kernel.number(_KEYS.min), _KEYS.max))

    def offer(self, key: Value) -> None:
        with self._kernel.when(key > (self._keys + 1).load()):
            self._replace_root(key)

    def drain(self) -> Iterator[tuple[Index, Value]]:
        """Loops over the keys, each with its place in falling order."""
        for taken in self._kernel.range(0, self._count):
            yield self._count - 1 - taken, (self._keys + 1).load()
            self._replace_root(self._kernel.number(_KEYS.max))

    def _replace_root(self, key: Value) -> None:
        """It goes down every level without a branch, as one would often be mispredicted."""
        place = Variable(self._kernel.number(1))
        for _ in self._kernel.range(1, self._levels):
            at = place.value
            left, right = ((self._keys + (at * 2 + side)).load() for side in (0, 1))
            smaller = left.at_most(right)
            (self._keys + at).store(smaller.at_most(key))
            place.value = (smaller < key).select(at * 2 + (right < left).to(I64), at)
        (self._keys + place.value).store(key)
