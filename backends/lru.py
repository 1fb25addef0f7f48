"""A cache of the values that were used last, such as programs by input shape."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_MISSING: Any = object()


class LruCache(Generic[Value]):
    """`evicted` is called with each value that is dropped, also by `clear`."""

    def __init__(self, limit: int, evicted: Callable[[Value], object] = id) -> None:
        self._limit, self._evicted = limit, evicted
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def find(self, key: Hashable) -> Value | None:
        """It does not count as a use."""
        return self._values.get(key)

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        found = self._values.pop(key, _MISSING)
        value = self._values[key] = make() if found is _MISSING else found
        if len(self._values) > self._limit:
            self._evicted(self._values.popitem(last=False)[1])
        return value

    def clear(self) -> None:
        while self._values:
            self._evicted(self._values.popitem()[1])
