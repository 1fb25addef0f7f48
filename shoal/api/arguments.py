"""Reads what `compile` and `prepare` are given: a model, its artifacts and backend names."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Literal, TypeVar

from shoal.api.model_files import load
from shoal.backends.backend import ModelFile
from shoal.backends.host.device import Artifact
from shoal.backends.identity import BackendId
from shoal.graph.errors import InputError
from shoal.graph.model import Model

PathLike = str | os.PathLike[str]
ModelSource = Model | PathLike | bytes
Key = TypeVar("Key")
Value = TypeVar("Value")
Priority = Literal["low", "medium", "high"]


def as_model(source: ModelSource, stateful: bool | None = None) -> Model:
    if not isinstance(source, Model):
        return load(source, stateful=stateful)
    if stateful is None or not (source.resets_variables if stateful else source.is_stateful):
        return source
    again = load(source.data, source.signature, stateful=stateful)
    return replace(again, name=source.name, files=source.files)


def model_file(model: Model) -> ModelFile:
    is_too_large = model.format == "onnx" and model.file.nbytes >= 2 << 30  # for protobuf
    described = (
        model.name,
        model.format,
        model.sha256,
        b"" if is_too_large else model.data,
        model.graph.inputs,
        model.graph.outputs,
    )
    return ModelFile(*described, signature=model.signature, variables=model.variables)


def read_artifacts(paths: Mapping[str, PathLike | Artifact]) -> dict[str, Artifact]:
    return {key: p if isinstance(p, Artifact) else Artifact.read(p) for key, p in paths.items()}


def check_count(count: int | None, what: str) -> None:
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise InputError(f"{what} must be a whole number of at least 1, not {count!r}")


def check_choice(given: object, choices: Collection[str], what: str) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{what} must be one of {', '.join(choices)}, not {given!r}")


def seconds(given: float | None, what: str) -> float:
    """None is for ever."""
    if given is None:
        return math.inf
    if not isinstance(given, Real) or math.isnan(given):
        raise InputError(f"{what} must be a number of seconds, not {given!r}")
    return float(given)


def check_hook_timeout(given: float, what: str) -> None:
    if given is None or seconds(given, what) <= 0:
        raise InputError(f"{what} must be a positive number of seconds, or inf, not {given!r}")


def several(given: PathLike | Iterable[Value]) -> list[Any]:
    """One name or path stands for a list of itself, and not of its letters."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def split_names(backends: str) -> list[str]:
    """The ids in `"CpuAcc, CpuRef"`."""
    return [name.strip() for name in backends.split(",") if name.strip()]


def resolved_keys(values: Mapping[str, Value] | None, known: Iterable[str]) -> dict[str, Value]:
    return {BackendId(name).resolve(known): value for name, value in (values or {}).items()}


def resolved_values(names: Mapping[Key, str] | None, known: Iterable[str]) -> dict[Key, str]:
    return {key: BackendId(name).resolve(known) for key, name in (names or {}).items()}
