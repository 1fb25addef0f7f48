"""Runs a dynamic graph on a backend whose programs take their sizes at run time."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shoal.backends.backend import Program, RepeatedCall
from shoal.backends.cpu_ref import CpuRef
from shoal.backends.host.specialization import KEPT_SHAPES, Bound, has_empty_tensor, run_batch
from shoal.backends.lru import LruCache
from shoal.graph.errors import MISFITS, BackendError, InputError
from shoal.graph.ir import Array, Graph, Known, Node
from shoal.graph.shapes.binding import bind, binding_key
from shoal.graph.shapes.guards import Guards
from shoal.graph.shapes.symbolic import Trace
from shoal.graph.shapes.symbolic_binding import SymbolicBinding

log = logging.getLogger(__name__)

_FEW_VARIANTS = 8  # as for sizes of 0 and 1. More than these suggest that each shape needs one.

Items = Sequence[Sequence[Array]]


class Symbolic:
    """Compiles the graph for symbolic sizes, and again only for a call that breaks a guard.

    Where that fails, the exact shape is compiled. `takes` says whether the backend takes a node.
    """

    def __init__(
        self, graph: Graph, compile_bound: Callable[[Graph], Program], takes: Callable[[Node], bool]
    ) -> None:
        self._graph, self._compile_bound, self._takes = graph, compile_bound, takes
        self._variants: list[_Variant] = []  # the one that was used last comes first
        self._exact = LruCache[Bound](KEPT_SHAPES)
        self._last: tuple[Hashable, Bound | _Sized] | None = None
        self._lock = threading.Lock()
        # Most jobs have one shape. For a small model, looking it up would be a fifth of the time.
        self._repeat: tuple[list[tuple[int, ...]], Program] | None = None
        self._takes_sizes = any(tensor.known is Known.VALUE for tensor in graph.inputs)

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        shapes = [array.shape for array in arrays]
        if (repeat := self._repeat) and repeat[0] == shapes:
            return repeat[1](*arrays)
        program = self._program(binding_key(self._graph, arrays), arrays)
        if not self._takes_sizes:
            self._repeat = shapes, program.innermost(len(arrays))
        return program(*arrays)

    def repeated(self, arrays: Sequence[Array]) -> RepeatedCall | None:
        shapes, program = self._repeat or ([], None)
        find = getattr(program, "repeated", None)
        return find(arrays) if find and shapes == _shapes(arrays) else None

    def batch(self, items: Items) -> list[Sequence[Array]]:
        results: list[Sequence[Array]] = []
        key = partial(binding_key, self._graph)
        for _, group in groupby(items, key if self._takes_sizes else _shapes):
            alike = list(group)
            results += self._program(key(alike[0]), alike[0]).batch(alike)
        return results

    def close(self) -> None:
        self._last, self._repeat, self._variants = None, None, []
        self._exact.clear()

    def _program(self, key: Hashable, arrays: Sequence[Array]) -> "Bound | _Sized":
        if (last := self._last) and last[0] == key:
            return last[1]
        with self._lock:
            is_exact = key in self._exact or self._is_batch_of_one(arrays)
            program = (None if is_exact else self._sized(arrays)) or self._exact.get(
                key, lambda: Bound(bind(self._graph, arrays), self._compile_exact)
            )
            self._last = key, program
            return program

    def _compile_exact(self, graph: Graph) -> Program:
        try:
            return self._compile_bound(graph)
        except BackendError:
            if not _may_be_interpreted(graph):
                raise
            return CpuRef().compile(graph)

    def _is_batch_of_one(self, arrays: Sequence[Array]) -> bool:
        """Most models whose batch alone is dynamic never get another, and lose nothing so."""
        inputs = self._graph.inputs
        return not self._variants and all(
            tensor.known is not Known.VALUE
            and array.shape
            == tuple(1 if (dim, at) == (None, 0) else dim for at, dim in enumerate(tensor.shape))
            for tensor, array in zip(inputs, arrays, strict=True)
        )

    def _sized(self, arrays: Sequence[Array]) -> "_Sized | None":
        sized = next(filter(None, (variant.at(arrays) for variant in self._variants)), None)
        if not sized and (variant := self._compile(arrays)):
            sized = variant.at(arrays)
        if sized:
            self._variants = list(dict.fromkeys([sized.variant, *self._variants]))[:KEPT_SHAPES]
        return sized

    def _compile(self, arrays: Sequence[Array]) -> "_Variant | None":
        shapes = ", ".join(str(list(array.shape)) for array in arrays)
        try:
            with Trace().active() as trace:
                binding = SymbolicBinding(self._graph, arrays, trace, self._takes)
                program = self._compile_bound(binding.graph) if binding.graph.nodes else None
        except Exception as error:  # as from a rule or a kernel that takes only numbers
            if not _may_be_interpreted(bind(self._graph, arrays)):  # it raises if inputs do not fit
                log.warning("inputs of shape %s are compiled for that alone: %s", shapes, error)
            return None
        if self._variants:
            reason = self._variants[0].broken_guard(arrays)
            level = logging.WARNING if len(self._variants) == _FEW_VARIANTS else logging.INFO
            log.log(level, "inputs of shape %s are compiled again, as %s fails", shapes, reason)
        return _Variant(binding, Guards(len(trace.values), trace.guards), program)


def _shapes(arrays: Sequence[Array]) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _may_be_interpreted(bound: Graph) -> bool:
    """Some kernels take no empty tensor. A loop whose body does not fit leaves shapes unknown."""
    return has_empty_tensor(bound) or not bound.is_static


class _Variant(NamedTuple):
    binding: SymbolicBinding
    guards: Guards
    program: Program | None

    def at(self, arrays: Sequence[Array]) -> "_Sized | None":
        try:
            if not self.guards.hold(values := self.binding.values(arrays)):
                return None
        except (InputError, *MISFITS):  # a new binding will say why
            return None
        computed = self.binding.computed(values, arrays)
        count = len(self.binding.graph.inputs) - len(self.binding.read)
        sizes = [np.array(values, np.int64)] * self.binding.graph.is_symbolic
        return _Sized(self, (*computed[:count], *sizes), computed[count:])

    def broken_guard(self, arrays: Sequence[Array]) -> str | None:
        try:
            return self.guards.broken(self.binding.values(arrays))
        except (InputError, *MISFITS):
            return "its shape arithmetic"


class _Sized(NamedTuple):
    """A variant at one shape, with the inputs and the outputs that follow from that alone."""

    variant: _Variant
    inputs: Sequence[Array]
    outputs: Sequence[Array]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.batch([arrays])[0]

    def innermost(self, _: int) -> Program:
        return self.__call__

    def batch(self, items: Items) -> list[Sequence[Array]]:
        binding, _, program = self.variant
        given = [[*(arrays[at] for at in binding.read), *self.inputs] for arrays in items]
        results = run_batch(program, given) if program else [() for _ in items]
        return list(map(self._with_outputs, results)) if self.outputs else list(results)

    def _with_outputs(self, results: Sequence[Array]) -> Sequence[Array]:
        native, others = iter(results), iter(self.outputs)
        kinds = self.variant.binding.is_native
        return [next(native) if is_native else next(others).copy() for is_native in kinds]
