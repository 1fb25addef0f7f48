"""Runs a graph whose sizes depend on its data, one phase after another."""

from collections.abc import Callable, Sequence

from shoal.backends.backend import Program
from shoal.backends.host.specialization import close_program
from shoal.graph.ir import Array, Graph
from shoal.graph.shapes.phases import phases


class Phased:
    def __init__(self, graph: Graph, compile_phase: Callable[[Graph], Program]) -> None:
        self._inputs, self._outputs = _names(graph)
        self._phases = [(*_names(phase), compile_phase(phase)) for phase in phases(graph)]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        values = dict(zip(self._inputs, arrays, strict=True))
        for inputs, outputs, program in self._phases:
            values.update(zip(outputs, program(*map(values.__getitem__, inputs)), strict=True))
        return [values[name] for name in self._outputs]

    def close(self) -> None:
        for *_, program in self._phases:
            close_program(program)


def _names(graph: Graph) -> tuple[list[str], list[str]]:
    return [t.name for t in graph.inputs], [t.name for t in graph.outputs]
