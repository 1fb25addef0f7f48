"""Which of a graph's tensors an item gives, which a stream keeps, and which the caller gets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.api.arguments import several
from shoal.api.items import conform
from shoal.graph.errors import InputError
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model


@dataclass(frozen=True)
class Layout:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    state: Mapping[str, Array]  # the first value of each of the graph's other inputs, read-only
    feedback: Mapping[str, str]  # the input that each of these outputs feeds

    @classmethod
    def of_network(cls, model: Model) -> "Layout":
        state = {variable.input: _frozen(variable.initial) for variable in model.variables}
        feedback = {variable.output: variable.input for variable in model.variables}
        return cls(model.inputs, model.outputs, state, feedback)

    @classmethod
    def of_stream(
        cls,
        model: Model,
        feedback: Mapping[str, str] | None,
        state: Mapping[str, Any] | None,
        outputs: str | Sequence[str] | None,
    ) -> "Layout":
        if model.resets_variables and not feedback:
            raise InputError(
                f"{model.name} starts from fresh variables for each item: "
                "compile or prepare it with stateful=True to carry them through a stream"
            )
        own, feedback = cls.of_network(model), _mapping(feedback, "feedback")
        _check_feedback(model, feedback)
        tensors = {tensor.name: tensor for tensor in model.graph.inputs}
        given = _mapping(state, "state")
        _check_names(given, tensors, "state", "input")
        first = {name: _zeros(tensors[name]) for name in feedback.values() if name not in given}
        first |= {name: conform(value, tensors[name]) for name, value in given.items()}
        results = {tensor.name: tensor for tensor in model.outputs if tensor.name not in first}
        wanted = [n for n in results if n not in feedback] if outputs is None else several(outputs)
        _check_names(wanted, results, "outputs", "output")
        return cls(
            tuple(tensor for tensor in model.inputs if tensor.name not in first),
            tuple(results[name] for name in dict.fromkeys(wanted)),
            {**own.state, **{name: _frozen(value.copy()) for name, value in first.items()}},
            {**own.feedback, **feedback},
        )


def _mapping(given: Mapping[str, Any] | None, what: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{what} must be a dict, not {type(given).__name__}")
    return given or {}


def _check_names(names: Iterable[str], known: Mapping[str, Tensor], what: str, kind: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise InputError(f"{what}: {name!r} is not among the model's {kind}s, {list(known)}")


def _check_feedback(model: Model, feedback: Mapping[str, str]) -> None:
    inputs = {tensor.name: tensor for tensor in model.inputs}
    outputs = {tensor.name: tensor for tensor in model.outputs if tensor.name not in inputs}
    _check_names(feedback, outputs, "feedback is {output: input}", "output")
    _check_names(feedback.values(), inputs, "feedback is {output: input}", "input")
    if len(set(feedback.values())) < len(feedback):
        raise InputError("feedback gives two outputs to one input")
    for source, target in ((outputs[a], inputs[b]) for a, b in feedback.items()):
        sizes = zip(source.shape, target.shape, strict=False)
        differs = any(None not in pair and pair[0] != pair[1] for pair in sizes)
        if differs or (source.rank, source.dtype) != (target.rank, target.dtype):
            raise InputError(
                f"output {source.name!r} is {source.dtype}{list(source.shape)}, and cannot feed "
                f"input {target.name!r}, which is {target.dtype}{list(target.shape)}"
            )
        if source.quantization != target.quantization:
            raise InputError(
                f"output {source.name!r} cannot feed input {target.name!r}, "
                "which is quantised differently"
            )


def _zeros(tensor: Tensor) -> Array:
    if not tensor.is_static:
        raise InputError(
            f"input {tensor.name!r} has the dynamic shape {list(tensor.shape)}: "
            "give its first value in state"
        )
    zero = tensor.quantization.zero_points[0] if tensor.quantization else 0
    return np.full(tensor.dims, zero, tensor.dtype)


def _frozen(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
