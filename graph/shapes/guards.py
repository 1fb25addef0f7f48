"""The conditions under which what was compiled for symbolic sizes is right."""

from collections.abc import Iterable, Sequence

from shoal.graph.shapes.symbolic import evaluator


class Guards:
    """Conditions on the values of symbols. Each may rely on those before it."""

    def __init__(self, symbols: int, conditions: Iterable[str]) -> None:
        self._symbols, self._conditions = symbols, list(conditions)
        self._all = evaluator(symbols, [" and ".join(self._conditions) or True])

    def hold(self, values: Sequence[int]) -> bool:
        try:
            return len(values) == self._symbols and bool(self._all(*values)[0])
        except ZeroDivisionError:
            return False

    def broken(self, values: Sequence[int]) -> str | None:
        """The first that does not hold, for a message."""
        each = (c for c in self._conditions if not Guards(self._symbols, [c]).hold(values))
        return next(each, None)
