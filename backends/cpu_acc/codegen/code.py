"""Variables, loops and branches. Generators read like the loops that they emit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

from shoal.backends.cpu_acc.codegen.values import (
    BOOL,
    I64,
    Emitter,
    Index,
    Value,
    least,
)

_SHORT_LOOP = 150  # instructions: up to here, LLVM soon finds better counters, and they matter


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        with initial.code.at_entry():
            self._slot = initial.code.assign(f"alloca {initial.type}")
        self.value = initial

    @property
    def value(self) -> Value:
        like = self._like
        name = like.code.assign(f"load {like.type}, ptr {self._slot}")
        return Value(like.code, name, like.dtype, like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        new.code.line(f"store {new}, ptr {self._slot}")


class Code(Emitter):
    """An emitter with loops and branches."""

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """A loop. Its body is generated once, and needs no loop if it is known to run once."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        position = Variable(self.index(start))
        with self.when(self.index(start) < stop), self.repeat() as again:
            current, first_line = position.value, len(self._lines)
            yield current
            following = current + step
            if len(self._lines) - first_line > _SHORT_LOOP:
                following = Value(self, self.counter("i64", following.name), I64)
            position.value = following
            again.value = following < stop

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Runs the body, and again for as long as it sets the variable."""
        again, body, after = Variable(self.number(0, BOOL)), self._label(), self._label()
        self.line(f"br label %{body}\n{body}:")
        with self._block():
            yield again
            self.line(f"br {again.value}, label %{body}, label %{after}\n{after}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.line(f"br {condition}, label %{body}, label %{after}\n{body}:")
        with self._block():
            yield
        self.line(f"br label %{after}\n{after}:")

    def tiles(self, start: Index, stop: Index, size: int) -> Iterator[Index]:
        """Where tiles start that cover a range of at least `size`. The last may overlap another."""
        divides = isinstance(start, int) and isinstance(stop, int) and (stop - start) % size == 0
        for position in self.range(start, stop, size):
            yield position if divides or size == 1 else least(position, stop - size)

    def undefined(self) -> Value:
        """A number that code may use before `define` says what it is."""
        return Value(self, f"%v{next(self._numbers)}", I64)

    def define(self, undefined: Value, number: int) -> None:
        with self.at_entry():
            self.line(f"{undefined.name} = add {self.index(number)}, 0")

    def shrinking_tiles(
        self, start: Index, stop: Index, sizes: Sequence[int]
    ) -> Iterator[tuple[Index, int]]:
        """`tiles` with their sizes, for a range of at least the last of these falling sizes.

        The body is generated for each size. What is left over takes the least size that covers it.
        """
        sizes = list(dict.fromkeys(sizes))
        if len(sizes) == 1:
            yield from ((first, sizes[0]) for first in self.tiles(start, stop, sizes[0]))
            return
        position, end = Variable(self.index(start)), self.index(stop)
        for size, following in pairwise([*sizes, 0]):
            with self.when(end - start >= size):
                for first in self.range(position.value, end - following, size):
                    yield least(first, end - size), size
                    position.value = self.index(first + size)

    def leave(self, result: Index) -> None:
        self.line(f"ret {self.index(result)}\n{self._label()}:")

    @contextmanager
    def _block(self) -> Iterator[None]:
        outer, self._known = self._known, self._known.copy()
        yield
        self._known = outer

    def _label(self) -> str:
        return f"b{next(self._numbers)}"
