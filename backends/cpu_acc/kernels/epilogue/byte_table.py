"""Any function of one byte, as a table. Functions that follow each other become one table."""

from typing import NamedTuple

import numpy as np

from shoal.backends.cpu_acc.codegen.instructions import lookup_byte, lookup_bytes, narrow, saturate
from shoal.backends.cpu_acc.codegen.kernel import Kernel
from shoal.backends.cpu_acc.codegen.values import I8, I32, U8, Value
from shoal.graph.ir import Array, DType


class ByteTable(NamedTuple):
    entries: Array  # for each input, from the lowest up
    dtype: DType  # of the input
    saturates: bool  # whether inputs may lie outside that type

    def then(self, later: "ByteTable") -> "ByteTable":
        positions = self.entries.astype(I32) - np.iinfo(later.dtype).min
        return self._replace(entries=later.entries[positions])

    def apply(self, kernel: Kernel, x: Value) -> Value:
        """`x` is one register, or on Arm up to four: it looks up 16 bytes as quickly as 4."""
        lowest, entries = np.iinfo(self.dtype).min, self.entries.astype(np.int64)
        inputs, low, high = np.arange(256) + lowest, int(entries.min()), int(entries.max())
        shift = int((entries - inputs)[np.argmax(entries > low)])
        inside = saturate(x, self.dtype) if self.saturates else x
        if np.array_equal(entries, np.clip(inputs + shift, low, high)):
            return (inside.to(I32) + shift).at_least(low).at_most(high)
        table = kernel.constant(np.roll(entries, lowest), I8 if low < 0 else U8)
        if not kernel.target.is_arm:
            return lookup_byte(table, inside)
        keys = narrow([x], self.dtype) if self.saturates else x.to(U8)
        return lookup_bytes(table, keys.part(0, 16)).part(0, x.lanes).to(I32)
