"""What counts as an item, and the errors that a failed one raises."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from shoal.api.arguments import check_choice, check_hook_timeout
from shoal.backends.host.device import shaped
from shoal.backends.host.failures import Failure, FailureKind
from shoal.graph.errors import (
    BackendError,
    ClusterError,
    DeadlineExceeded,
    InputError,
    ItemError,
    ShoalError,
)
from shoal.graph.ir import Array, DType, Known, Tensor
from shoal.scheduler.plan import Route

Outputs = dict[str, Array]


class ItemChecker:
    """Turns an array, a list of arrays or `{name: array}` into the model's inputs, uncopied."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._names = [tensor.name for tensor in inputs]
        self._count = len(inputs)
        self._pick = itemgetter(*self._names) if len(inputs) > 1 else None
        # The type and shape that each input had last. Nearly every item has them again.
        self._last: list[tuple[DType, tuple[int, ...]] | None] = [None] * len(inputs)
        # Likewise of an array that was a whole item, and whether it had its leading 1.
        self._lone: tuple[DType | None, tuple[int, ...], bool] = None, (), True

    def __call__(self, item: Any) -> Sequence[Array]:
        arrays: list[Array] = []
        for at, value in enumerate(self.values(item)):
            if type(value) is not np.ndarray:
                value = conform(value, self._inputs[at])
            elif (last := self._last[at]) is None or last[0] is not value.dtype:
                value = self._conform(value, at)
            elif last[1] != value.shape:
                value = value[None] if last[1] == (1, *value.shape) else self._conform(value, at)
            arrays.append(value)
        return arrays

    def take(self, item: Any) -> tuple[Sequence[Array], int]:
        """Copies of the inputs, and their bytes."""
        if type(item) is np.ndarray:
            dtype, shape, is_whole = self._lone
            if item.dtype is dtype and item.shape == shape:
                return ((item if is_whole else item[None]).copy(),), item.nbytes
        arrays = [array.copy() for array in self(item)]
        if type(item) is np.ndarray and arrays[0].dtype is item.dtype:
            self._lone = item.dtype, item.shape, item.ndim == arrays[0].ndim
        return arrays, sum([array.nbytes for array in arrays])

    def values(self, item: Any) -> Sequence[Any]:
        """The item's value for each input, unchecked."""
        kind = type(item)
        if kind is list and len(item) == self._count:
            return item  # type: ignore[no-any-return]
        if kind is np.ndarray and self._count == 1:
            return (item,)
        if kind is dict and len(item) == self._count > 0:
            try:
                return self._pick(item) if self._pick else (item[self._names[0]],)
            except KeyError:
                pass
        if isinstance(item, Mapping):
            if item.keys() != set(self._names):
                raise InputError(f"the model's inputs are {self._names}, not {list(item)}")
            return [item[name] for name in self._names]
        values = item if isinstance(item, list | tuple) else [item]
        if len(values) != len(self._names):
            raise InputError(
                f"the model has {len(self._names)} input(s), {self._names}, but the item has "
                f"{len(values)}; a list holds one item's inputs, and map() takes many items"
            )
        return values

    def _conform(self, value: Array, at: int) -> Array:
        array = conform(value, self._inputs[at])
        if self._inputs[at].known is not Known.NO_RANK:
            self._last[at] = array.dtype, array.shape
        return array


def conform(value: Any, tensor: Tensor) -> Array:
    return shaped(_cast(value, tensor), tensor)


def _cast(value: Any, tensor: Tensor) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {tensor.name!r} is not an array: {error}") from error
    given, wanted = array.dtype, tensor.dtype
    if given == wanted:
        return array
    if given.kind == wanted.kind == "f" or given.newbyteorder() == wanted:
        return array.astype(wanted)
    if type(value) in (bool, int, float) and given.kind != "O":
        with np.errstate(invalid="ignore"):
            cast = array.astype(wanted)
        if wanted.kind == "f" or cast == array:
            return cast
        raise InputError(f"input {tensor.name!r} is {wanted}, which cannot hold {value!r}")
    found = given if isinstance(value, np.ndarray | np.generic) else type(value).__name__
    raise InputError(f"input {tensor.name!r} must be an array of {wanted}, not {found}")


def check_map_arguments(items: Iterable[Any], errors: str, hook_timeout: float) -> None:
    check_hook_timeout(hook_timeout, "hook_timeout")
    check_choice(errors, ("raise", "return"), "errors")
    if isinstance(items, Mapping | str | bytes) or getattr(items, "ndim", 1) == 0:
        raise InputError(f"map() takes many items, not one {type(items).__name__}: use run()")


class BadItem(ItemError, InputError):
    """An item that does not fit the model."""


class FailedItem(ItemError, BackendError):
    """An item on which a backend failed."""


def error_for(failure: Failure, index: int = 0) -> ShoalError:
    match failure.kind:
        case FailureKind.INPUT:
            return BadItem(failure.message, index)
        case FailureKind.HOOK:
            return ItemError(failure.message, index)
        case FailureKind.ITEM | FailureKind.BACKEND | FailureKind.SHAPE | FailureKind.WRONG:
            return FailedItem(failure.message, index)
        case FailureKind.DEADLINE:
            return DeadlineExceeded(failure.message)
        case _:
            return ClusterError(failure.message)


def delivered(
    results: Iterable[tuple[Any, Route]], errors: str, with_routes: bool
) -> Generator[Any]:
    """Results in order, with each failure raised, or yielded as an `ItemError`."""
    for index, (result, route) in enumerate(results):
        if type(result) is Failure:
            result = error_for(result, index)
            if errors == "raise" or not isinstance(result, ItemError):
                raise result
        yield (result, route) if with_routes else result
