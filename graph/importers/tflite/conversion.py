"""Turns a subgraph of the file into a graph, one operator at a time."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

import numpy as np

from shoal.graph import limits, ops
from shoal.graph.composer import Composer
from shoal.graph.errors import MISFITS, ModelError, UnsupportedUse
from shoal.graph.importers.tflite import converters  # noqa: F401  (fills CONVERTERS)
from shoal.graph.importers.tflite.calls import check_calls
from shoal.graph.importers.tflite.file import File, StoredOperator, Subgraph
from shoal.graph.importers.tflite.operation import CONVERTERS, Converter, Operation, expect_known
from shoal.graph.importers.tflite.tensors import StoredTensor
from shoal.graph.importers.tflite.variables import (
    Carried,
    Change,
    Converted,
    Key,
    unsupported_state,
)
from shoal.graph.ir import Array, Graph, Spec, Tensor

_VARIABLE_OPERATORS = ("READ_VARIABLE", "ASSIGN_VARIABLE")


def convert(file: File, index: int, carried: Mapping[Key, Carried] = {}) -> Converted:
    """The variables that are not `carried` start from their first values in every call."""
    check_calls(file, index)
    inputs = [
        Tensor(stored.name, stored.signature, stored.dtype)
        for stored in file.subgraph(index).inputs
    ]
    conversion = _Conversion(file, (index,), count(1), carried=carried)
    return Converted(conversion.graph(inputs), conversion.changes())


@dataclass
class _Conversion:
    """Converts the last subgraph on `path`. Those before it hold the operators that call it."""

    file: File
    path: tuple[int, ...]
    converted: Iterator[int]  # counts operators, each time that their subgraph is called
    builder: Composer = field(default_factory=Composer)
    variables: dict[bytes, Tensor | None] = field(default_factory=dict)
    is_in_control_flow: bool = False
    carried: Mapping[Key, Carried] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tensors: dict[StoredTensor, Tensor] = {}
        self._guessed: set[StoredTensor] = set()  # downstream of an unknown operator
        self._lost: set[StoredTensor] = set()  # variables that one may have changed
        self._initial: dict[Key, Tensor] = {}  # of each variable

    @property
    def _stored(self) -> Subgraph:
        return self.file.subgraph(self.path[-1])

    def graph(self, inputs: Sequence[Tensor]) -> Graph:
        """The subgraph on its own, under the file's names, for inputs of these shapes."""
        self.builder = Composer(tensor.name for tensor in self._stored.tensors)
        self._take([
            self.builder.input(stored.name, like.shape, like.dtype, stored.quantization)
            for stored, like in zip(self._stored.inputs, inputs, strict=True)
        ])  # fmt: skip
        for key, (tensor, _) in self.carried.items():
            self.builder.add_input(tensor)
            if isinstance(key, StoredTensor):
                self._tensors[key] = tensor
        for index, operator in enumerate(self._stored.operators):
            name = f"{operator.kind.lower()}_{index}"
            with self.builder.scope(name, [index] if len(self.path) == 1 else []):
                names = [stored.name for stored in operator.outputs]
                self._write(operator, self.builder.rename_all(self._convert(name, operator), names))
            if operator.kind == "CALL_ONCE":
                self._note_first_values()
        if not self._stored.outputs:
            raise ModelError("the model has no outputs")
        outputs: dict[str, Tensor] = {}
        for position, stored in enumerate(self._stored.outputs):
            name = f"{stored.name}#{position}#" if stored.name in outputs else stored.name
            outputs[name] = self._result(stored)
        for key, (tensor, name) in self.carried.items():
            outputs[name] = self._next_value(key, tensor)
        return self.builder.finish(outputs)

    def changes(self) -> dict[Key, Change]:
        """Of the variables that a call changes, once the graph is made."""
        lasts = {key: Change(initial, self._last(key)) for key, initial in self._initial.items()}
        return {key: change for key, change in lasts.items() if change.last is not change.initial}

    def subgraph(self, index: int, inputs: Sequence[Tensor]) -> Graph:
        inner = self._called(index)
        inner.is_in_control_flow = True
        return inner.graph(inputs)

    def inline(self, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        inner = self._called(index)
        inner.variables, inner.is_in_control_flow = self.variables, self.is_in_control_flow
        inner._take(inputs)
        for operator in inner._stored.operators:
            inner._write(operator, inner._convert(operator.kind.lower(), operator))
        return list(map(inner._result, inner._stored.outputs))

    def update(self, state: Tensor, value: Tensor) -> None:
        for stored, tensor in self._tensors.items():
            if stored.is_variable and tensor is state:
                self._tensors[stored] = value

    def _note_first_values(self) -> None:
        for key, value in self.variables.items():
            if value and key not in self._initial:
                self._initial[key] = value
                self.variables[key] = self.carried[key].input if key in self.carried else value

    def _last(self, key: Key) -> Tensor | None:
        if isinstance(key, bytes):
            return self.variables[key]
        return None if key in self._lost else self._tensors[key]

    def _next_value(self, key: Key, like: Tensor) -> Tensor:
        if (last := self._last(key)) is None:
            raise unsupported_state(f"an unsupported operator may change {like.name!r}")
        if isinstance(key, StoredTensor):  # a layer may read it in another shape
            last = self.builder.reshape(last, *key.shape)
        return self.builder.relabel(last, like.quantization)

    def _called(self, index: int) -> "_Conversion":
        limits.NESTING.check(len(self.path))
        return _Conversion(self.file, (*self.path, index), self.converted, self.builder)

    def _take(self, inputs: Sequence[Tensor]) -> None:
        if not len(inputs) == len(self._stored.inputs) == len(set(self._stored.inputs)):
            raise ModelError(f"subgraph {self.path[-1]} does not take {len(inputs)} inputs")
        self._tensors.update(zip(self._stored.inputs, inputs, strict=True))

    def _read(self, stored: StoredTensor) -> Tensor:
        if stored.blocks:
            return stored.blocks.add_to(self.builder)
        if stored not in self._tensors:
            constant = self.builder.constant(_initial_value(stored), None, stored.quantization)
            is_inlined = len(self.path) > 1  # its names may clash with the caller's
            self._tensors[stored] = constant if is_inlined else replace(constant, name=stored.name)
            if stored.is_variable:
                self._initial[stored] = self._tensors[stored]
        return self._tensors[stored]

    def _result(self, stored: StoredTensor) -> Tensor:
        """An output of the subgraph. No operator may have been there to refuse it."""
        result = self._read(stored)
        if stored.unreadable and result.value is not None:
            raise ModelError(f"output {stored.name!r} cannot be read: {stored.unreadable}")
        return result

    def _write(self, operator: StoredOperator, results: Sequence[Tensor]) -> None:
        for stored, result in zip(operator.outputs, results, strict=True):
            if stored in self._tensors:
                raise ModelError(f"tensor {stored.name!r} is written twice")
            self._tensors[stored] = result

    def _convert(self, name: str, operator: StoredOperator) -> list[Tensor]:
        limits.NODES.check(next(self.converted))
        if self.is_in_control_flow and operator.kind in _VARIABLE_OPERATORS:
            # Not `Custom`: with no reader of its outputs, that would vanish with its effects.
            raise ModelError("variables inside a branch or a loop are not supported")
        inputs = [self._read(stored) if stored else None for stored in operator.inputs]
        is_guess = not self._guessed.isdisjoint(operator.inputs)
        if is_guess:
            self._guessed.update(operator.outputs)
        if operator.kind not in CONVERTERS:
            return self._custom(operator, inputs)
        try:
            return self._known(operator, inputs)
        except UnsupportedUse as reason:
            if not operator.outputs:  # as `Custom` it would vanish, and its effects with it
                raise ModelError(f"operator {name} is not supported: {reason}") from None
            return self._custom(operator, inputs, str(reason))
        except (ModelError, AttributeError, *MISFITS) as error:  # the second: an input left out
            if is_guess:  # files often leave out the shapes of a custom operator's results
                return self._custom(operator, inputs, "the shapes of its inputs are not known")
            raise ModelError(f"operator {name} is invalid: {error}") from error

    def _known(self, operator: StoredOperator, inputs: list[Tensor | None]) -> list[Tensor]:
        expect_known(operator)
        if not self._lost.isdisjoint(operator.inputs):
            raise UnsupportedUse("it shares a variable with an unsupported operator")
        converter = CONVERTERS[operator.kind].converter
        least, most = _arity(converter)
        if not least <= len(inputs) <= most or None in inputs[:least]:
            raise ModelError("it has the wrong number of inputs")
        made = converter(Operation(operator, self), *inputs)
        results = [made] if isinstance(made, Tensor) else made
        if len(results) != len(operator.outputs):
            raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(results)}")
        return list(map(self._as_declared, results, operator.outputs))

    def _as_declared(self, result: Tensor, stored: StoredTensor) -> Tensor:
        """TFLite reads a result's integers by the output's quantisation, whatever made them."""
        if result.dtype != stored.dtype:
            raise UnsupportedUse(f"it gives {stored.dtype} where {result.dtype} is usual")
        return self.builder.relabel(result, stored.quantization)

    def _custom(
        self, operator: StoredOperator, inputs: list[Tensor | None], reason: str = ""
    ) -> list[Tensor]:
        self._guessed.update(operator.outputs)
        self._lost.update(stored for stored in operator.inputs if stored and stored.is_variable)
        for handle in filter(None, inputs if self.variables else ()):
            if handle.value is not None and (name := handle.value.tobytes()) in self.variables:
                self.variables[name] = None
        specs = tuple(Spec(stored.signature, stored.dtype) for stored in operator.outputs)
        return self.builder.apply_many(
            ops.Custom(operator.kind, specs, operator.custom_options, reason, "tflite"),
            *filter(None, inputs),
            quantizations=[stored.quantization for stored in operator.outputs],
        )


def _initial_value(stored: StoredTensor) -> Array:
    """Of a tensor that no operator has written. Variables start from zero."""
    if stored.value is not None and not stored.is_variable:
        return stored.value
    if stored.is_variable or 0 in stored.shape or stored.unreadable:
        zero = stored.quantization.zero_points[0] if stored.quantization else 0
        return np.broadcast_to(np.array(zero, stored.dtype), stored.shape)
    raise ModelError(f"tensor {stored.name!r} has no data, and no operator has written it")


@cache
def _arity(converter: Converter) -> tuple[int, float]:
    """The fewest and the most inputs that a converter takes."""
    _, *inputs = inspect.signature(converter).parameters.values()
    named = [p for p in inputs if p.kind is not p.VAR_POSITIONAL]
    return sum(p.default is p.empty for p in named), len(named) if named == inputs else math.inf
