"""A subgraph in half precision, held to its float32 program by checks on the items that it runs."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from shoal.backends.cpu_acc.runtime.program import NativeProgram
from shoal.graph import ops
from shoal.graph.ir import Array, Graph, Node
from shoal.graph.shapes.symbolic import Trace, current_trace

TOLERANCE = 0.03  # the length of an output's error, over the length of that output
FIRST_CHECKS = 4
CHECK_PERIOD = 128  # items from one later check to the next
_MOST_TRIALS = 16  # in one search, as each is a compile
_PROBABILITIES = ops.Sigmoid, ops.Softmax


class HalfProgram:
    """`in_halves` compiles the graph with some nodes in halves, to a program that raises
    OverflowError if a value leaves their range. `halves` are the nodes that have passed so far.
    """

    def __init__(
        self,
        graph: Graph,
        halves: Sequence[Node],
        exact: NativeProgram,
        in_halves: Callable[[Sequence[Node]], NativeProgram],
    ) -> None:
        self.halves = list(halves)
        self._exact, self._in_halves, self._program = exact, in_halves, in_halves(halves)
        self.working_bytes = max(exact.working_bytes, self._program.working_bytes)
        # Small probabilities are compared with a certainty, not with themselves.
        producers = (graph.producers.get(tensor.name) for tensor in graph.outputs)
        self._least_lengths = [float(bool(n and type(n.op) in _PROBABILITIES)) for n in producers]
        self._inputs, self._symbols = len(graph.inputs), current_trace().values
        self._checks = self._unchecked = 0
        self._lock = threading.Lock()

    def __call__(self, *arrays: Array) -> list[Array]:
        if self._items_before_check() > 0:
            with suppress(OverflowError):
                outputs = self._program(*arrays)
                self._unchecked += 1
                return outputs
        with self._lock:
            return self._checked(arrays)

    def batch(self, items: Sequence[Sequence[Array]]) -> list[list[Array]]:
        results: list[list[Array]] = []
        while len(results) < len(items):
            part = items[len(results) : len(results) + max(self._items_before_check(), 0)]
            try:
                results += self._program.batch(part) if part else [self(*items[len(results)])]
                self._unchecked += len(part)
            except OverflowError:
                results += [self(*arrays) for arrays in part]
        return results

    def profile(self, *arrays: Array) -> list[tuple[Sequence[str], float]]:
        return self._program.profile(*arrays)

    def _items_before_check(self) -> int:
        if not self.halves:
            return CHECK_PERIOD
        return 0 if self._checks < FIRST_CHECKS else CHECK_PERIOD - self._unchecked

    def _checked(self, arrays: Sequence[Array]) -> list[Array]:
        expected = self._exact(*arrays)
        if not _is_telling(arrays[: self._inputs]):
            return expected
        outputs = self._near(self._program, arrays, expected, TOLERANCE)
        self._checks, self._unchecked = self._checks + 1, 0
        if outputs is None:
            self._search(arrays, expected)
            self._checks = 0
        return expected if outputs is None else outputs

    def _search(self, arrays: Sequence[Array], expected: Sequence[Array]) -> None:
        """Starts from float32, and gives back to halves each run of nodes that the item allows.

        A run that fails is cut in two. The margin keeps the next item from starting a new search.
        """
        passed: list[Node] = []
        program, runs = self._exact, deque(_both_parts(self.halves))
        for _ in range(_MOST_TRIALS):
            if not runs:
                break
            run = runs.popleft()
            with Trace(self._symbols).active():
                trial = self._in_halves(passed + run)
            if self._near(trial, arrays, expected, TOLERANCE / 2) is None:
                runs += _both_parts(run)
            else:
                passed, program = passed + run, trial
        self._program, self.halves = program, sorted(passed, key=self.halves.index)

    def _near(
        self,
        program: NativeProgram,
        arrays: Sequence[Array],
        expected: Sequence[Array],
        tolerance: float,
    ) -> list[Array] | None:
        """The program's outputs, unless it overflows or they are too far from those expected."""
        try:
            outputs = program(*arrays)
        except OverflowError:
            return None
        errors = map(_error, outputs, expected, self._least_lengths)
        return outputs if all(error <= tolerance for error in errors) else None


def _is_telling(arrays: Sequence[Array]) -> bool:
    """A blank item, as for warming up, says little of those to come. A NaN is no layer's fault."""
    is_blank = all(array.size > 1 and array.min() == array.max() for array in arrays)
    return not is_blank and all(np.isfinite(array).all() for array in arrays)


def _both_parts(run: list[Node]) -> list[list[Node]]:
    """The later part comes first, as the rounding of early layers tends to matter most."""
    return [run[len(run) // 2 :], run[: len(run) // 2]] if len(run) > 1 else []


def _error(output: Array, expected: Array, least_length: float) -> float:
    """For integers, such as classes, it is the share that differ."""
    if expected.dtype.kind != "f":
        return np.count_nonzero(output != expected) / max(expected.size, 1)
    is_finite = np.isfinite(expected)
    if not np.array_equal(output[~is_finite], expected[~is_finite], equal_nan=True):
        return math.inf
    wanted = expected[is_finite].astype(np.float64)
    error, length = (math.sqrt(np.square(v).sum()) for v in (output[is_finite] - wanted, wanted))
    return error / max(length, least_length, math.ulp(0))
