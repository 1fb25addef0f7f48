"""Turns the variables that last from one call to the next into inputs and outputs of the graph."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shoal.graph.builder import Names
from shoal.graph.errors import ModelError
from shoal.graph.importers.tflite.file import StoredOperator, Subgraph
from shoal.graph.importers.tflite.tensors import StoredTensor
from shoal.graph.ir import Array, Graph, Tensor
from shoal.graph.model import Variable
from shoal.graph.ops.control import either

Key = StoredTensor | bytes  # a variable tensor, or the name of a resource variable


class Change(NamedTuple):
    """A variable's value before the first call, and after any call. None if that is unknown."""

    initial: Tensor
    last: Tensor | None


class Carried(NamedTuple):
    input: Tensor
    output: str


class Converted(NamedTuple):
    graph: Graph
    changes: Mapping[Key, Change]


def is_meant_to_last(subgraph: Subgraph, changes: Mapping[Key, Change]) -> bool:
    """Whether it has a resource variable, or a recurrent layer that takes one step in a call."""
    for key in changes:
        users = [operator for operator in subgraph.operators if key in operator.inputs]
        if isinstance(key, bytes) or (len(users) == 1 and _takes_one_step(users[0])):
            return True
    return False


def _takes_one_step(operator: StoredOperator) -> bool:
    shape = operator.inputs[0].signature if operator.inputs[0] else ()
    match operator.kind:
        case "SVDF" | "RNN" | "CIRCULAR_BUFFER":
            return True
        case "LSTM":
            return len(shape) == 2 or shape[:1] == (1,)
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            options = operator.options("UnidirectionalSequenceLSTMOptions")
        case "UNIDIRECTIONAL_SEQUENCE_RNN":
            options = operator.options("SequenceRNNOptions")
        case _:
            return False
    return len(shape) == 3 and shape[0 if options.time_major else 1] == 1


def with_variables(
    subgraph: Subgraph,
    changes: Mapping[Key, Change],
    convert: Callable[[Mapping[Key, Carried]], Converted],
) -> tuple[Graph, tuple[Variable, ...]]:
    """Converts until each input is read, and can take every shape that its output may have."""
    names = Names(tensor.name for tensor in subgraph.tensors)
    carried: dict[Key, Carried] = {}
    for key, (initial, _) in changes.items():
        text = key.decode(errors="replace").lstrip("/") if isinstance(key, bytes) else key.name
        name = names.fresh(f"variable/{text}")
        tensor = Tensor(name, initial.shape, initial.dtype, initial.quantization)
        carried[key] = Carried(tensor, names.fresh(f"{name}/next"))
    while True:
        graph, _ = convert(carried)
        fitting = {
            key: Carried(replace(tensor, shape=either(tensor, graph.tensors[output]).shape), output)
            for key, (tensor, output) in carried.items()
            if tensor.name in graph.consumers
        }
        if [c.input.shape for c in fitting.values()] == [c.input.shape for c in carried.values()]:
            break
        carried = fitting
    return graph, tuple(
        Variable(
            tensor.name, output, _first_value(tensor.name, changes[key]), _source(subgraph, key)
        )
        for key, (tensor, output) in carried.items()
    )


def _source(subgraph: Subgraph, key: Key) -> int | bytes:
    return key if isinstance(key, bytes) else subgraph.tensors.index(key)


def _first_value(name: str, change: Change) -> Array:
    if change.initial.value is None:
        raise unsupported_state(f"the first value of {name!r} is not a constant")
    return np.array(change.initial.value, order="C")


def unsupported_state(reason: str) -> ModelError:
    return ModelError(
        f"its state cannot be carried from one call to the next: {reason} "
        "(with stateful=False, or --no-stateful, every item starts afresh)"
    )
