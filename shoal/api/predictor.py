"""A network as a callable on columns, for Ray Data's `map_batches`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shoal.api.arguments import ModelSource
from shoal.api.compile import BackendChoice, compile
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor


class Predictor:
    """Takes `{column: array}`, where a row is an item, and puts the outputs in the inputs' place.

    `columns` names the column of each of the model's inputs, in order; left out, they have the
    inputs' names. `preprocess` makes an item out of a row's values in those columns. Ray gives each
    actor one core unless asked for more, hence one thread. Other keywords go to `shoal.compile`.
    """

    def __init__(
        self,
        model: ModelSource,
        backends: str | Sequence[BackendChoice] | None = None,
        threads: int = 1,
        *,
        columns: str | Sequence[str] | None = None,
        preprocess: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        self.network = compile(model, backends, threads, **options)
        names = [tensor.name for tensor in self.network.inputs]
        self._columns = [columns] if isinstance(columns, str) else list(columns or names)
        self._make_item = preprocess or self._as_inputs
        if not preprocess and len(self._columns) != len(names):
            raise InputError(f"columns must name one column for each of the inputs {names}")

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        if absent := [name for name in self._columns if name not in batch]:
            raise InputError(
                f"there is no column {absent[0]!r} among {list(batch)}: choose with columns="
            )
        rows = zip(*(batch[name] for name in self._columns), strict=True)
        results = list(self.network.map(self._make_item(*row) for row in rows))
        kept = {name: column for name, column in batch.items() if name not in self._columns}
        return kept | {
            t.name: _column([r[t.name] for r in results], t) for t in self.network.outputs
        }

    def _as_inputs(self, *values: Any) -> list[Array]:
        return list(map(_shaped, map(_dense, values), self.network.inputs))


def _dense(value: Any) -> Array:
    """Parquet's nested lists arrive as arrays of arrays."""
    array = np.asarray(value)
    return np.array(list(map(_dense, array))) if array.dtype == object and array.ndim else array


def _shaped(array: Array, tensor: Tensor) -> Array:
    """A table may hold a tensor as a flat list."""
    shape = (1, *tensor.shape[1:]) if tensor.shape[:1] == (None,) else tensor.shape
    sizes = [size for size in shape if size is not None]
    is_flat = array.ndim <= 1 and len(sizes) == tensor.rank and array.size == math.prod(sizes)
    return array.reshape(sizes) if is_flat else array


def _column(arrays: list[Array], tensor: Tensor) -> Array:
    """Rows stand for a leading axis of 1. Those that differ in shape make a column of objects."""
    if tensor.shape[:1] in ((1,), (None,)) and all(len(array) == 1 for array in arrays):
        arrays = [array[0] for array in arrays]
    if len({array.shape for array in arrays}) > 1:
        return np.fromiter(arrays, object)
    return np.array(arrays, tensor.dtype)
