"""Lets a backend that needs fixed shapes run a dynamic graph."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from weakref import finalize

from shoal.backends.backend import Program
from shoal.backends.lru import LruCache
from shoal.graph.ir import Array, Graph, Known
from shoal.graph.ops.layout import Identity
from shoal.graph.shapes.binding import bind, binding_key

KEPT_SHAPES = 32


def needs_binding(graph: Graph) -> bool:
    """Whether it has dynamic shapes, or inputs that carry sizes from an earlier subgraph."""
    return not graph.is_static or any(tensor.known is Known.VALUE for tensor in graph.inputs)


def has_empty_tensor(graph: Graph) -> bool:
    return any(0 in tensor.shape for tensor in graph.tensors.values())


def run_batch(program: Program, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
    if batch := getattr(program, "batch", None):
        return list(batch(items))
    return [program(*arrays) for arrays in items]


def close_program(program: Program) -> None:
    if close := getattr(program, "close", None):
        close()


class Specialized:
    """A program that compiles its graph for each input shape, and keeps those used last."""

    def __init__(self, graph: Graph, compile_fixed: Callable[[Graph], Program]) -> None:
        self._graph = graph
        self._compile_fixed = compile_fixed
        self._programs = LruCache[Bound](KEPT_SHAPES)
        self._lock = threading.Lock()

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.batch([arrays])[0]

    def batch(self, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
        results: list[Sequence[Array]] = []
        for key, group in groupby(items, lambda arrays: binding_key(self._graph, arrays)):
            alike = list(group)
            results += self._program(key, alike[0]).batch(alike)
        return results

    def close(self) -> None:
        self._programs.clear()

    def _program(self, key: Hashable, arrays: Sequence[Array]) -> "Bound":
        with self._lock:
            return self._programs.get(
                key, lambda: Bound(bind(self._graph, arrays), self._compile_fixed)
            )


class Bound:
    """A bound graph. The backend sees neither unread inputs nor outputs that became constants."""

    _program: Program | None = None

    def __init__(self, graph: Graph, compile_fixed: Callable[[Graph], Program]) -> None:
        self._names = [tensor.name for tensor in graph.outputs]
        self._constants = {
            node.output.name: node.inputs[0].value
            for node in graph.nodes
            if isinstance(node.op, Identity) and node.inputs[0].value is not None
        }
        self._read = [at for at, t in enumerate(graph.inputs) if t.name in graph.consumers]
        live = replace(
            graph,
            inputs=tuple(graph.inputs[at] for at in self._read),
            outputs=tuple(t for t in graph.outputs if t.name not in self._constants),
            nodes=tuple(n for n in graph.nodes if n.outputs[0].name not in self._constants),
        )
        if live.nodes:
            self._program = compile_fixed(live)
            # Not on eviction, nor at exit: another thread may still be running it.
            finalize(self, close_program, self._program).atexit = False

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        read = [arrays[at] for at in self._read]
        computed = () if self._program is None else self._program(*read)
        return self._with_constants(computed) if self._constants else computed

    def innermost(self, inputs: int) -> Program:
        """The backend's own program, where there is nothing to drop or to add."""
        is_plain = len(self._read) == inputs and not self._constants
        return self._program if self._program and is_plain else self

    def batch(self, items: Sequence[Sequence[Array]]) -> list[Sequence[Array]]:
        if self._program is None or len(items) == 1:
            return [self(*arrays) for arrays in items]
        if len(self._read) < len(items[0]):
            items = [[arrays[at] for at in self._read] for arrays in items]
        computed = run_batch(self._program, items)
        return list(map(self._with_constants, computed)) if self._constants else computed

    def _with_constants(self, computed: Sequence[Array]) -> list[Array]:
        rest = iter(computed)
        return [
            self._constants[name].copy() if name in self._constants else next(rest)
            for name in self._names
        ]
