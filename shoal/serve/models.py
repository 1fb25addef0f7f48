"""The models that were named on the command line."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.api.arguments import PathLike, Priority
from shoal.api.items import Outputs
from shoal.api.model_files import SUFFIXES, load
from shoal.api.remote import PreparedNetwork
from shoal.graph.errors import InputError, ModelError
from shoal.graph.model import Model
from shoal.jobs.options import JobOptions
from shoal.serve.messages import RequestParameters
from shoal.serve.metadata import check_types
from shoal.serve.options import ServeOptions
from shoal.serve.queue import Queue
from shoal.serve.rows import Steps, choose_steps
from shoal.serve.sequences import Sequences
from shoal.wording import Notify


@dataclass(frozen=True)
class NamedModel:
    name: str
    model: Model
    options: JobOptions
    steps: Steps | InputError | ModelError  # or why it takes no files


class ServedModel:
    def __init__(self, named: NamedModel, network: PreparedNetwork, options: ServeOptions) -> None:
        self.name, self.model, self.network = named.name, named.model, network
        self.queue = Queue(options)
        self._sequences = Sequences(network) if named.model.is_stateful else None
        self._steps = named.steps
        if isinstance(named.steps, Steps):
            self._submit_file = network.with_hooks(*named.steps, options.hook_timeout)

    @property
    def is_ready(self) -> bool:
        loading = self.network.loading
        return any(all(s not in loading for s in lane.stages) for lane in self.network.plan.lanes)

    def submit(self, inputs: Outputs, asked: RequestParameters) -> Future[Outputs]:
        if self._sequences:
            return self._sequences.submit(inputs, asked)
        return self.network.submit(inputs, asked.level, asked.deadline)

    def check_takes_files(self) -> None:
        if not isinstance(self._steps, Steps):
            raise InputError(f"{self.name} takes no files: {self._steps}")

    def submit_file(self, data: bytes, priority: Priority, deadline: float | None) -> Future[Any]:
        return self._submit_file(data, priority, deadline)


def model_name(source: PathLike) -> str:
    """A file's stem. A folder and a repository keep their whole names, dots and all."""
    path = Path(os.path.normpath(Path(source).absolute()))
    return path.stem if path.suffix.lower() in SUFFIXES or path.is_file() else path.name


def load_models(
    sources: Sequence[PathLike],
    options: JobOptions,
    own_options: Mapping[str, JobOptions],
    notify: Notify,
) -> list[NamedModel]:
    """`options` are for the models that have none of their own."""
    by_name: dict[str, PathLike] = {}
    for source in sources:
        if (name := model_name(source)) in by_name:
            raise InputError(f"{by_name[name]} and {source} would both be served as {name}")
        by_name[name] = source
    if unknown := own_options.keys() - by_name.keys():
        raise InputError(f"--flags names {min(unknown)}, but the models are {', '.join(by_name)}")
    hint = " (--flags gives each model its own)" * (len(sources) > 1)
    return [
        _load(name, source, own_options.get(name, options), hint, notify)
        for name, source in by_name.items()
    ]


def _load(
    name: str, source: PathLike, options: JobOptions, hint: str, notify: Notify
) -> NamedModel:
    """Any model takes tensors. That it takes no files is an error only if flags ask for rows."""
    model = load(source)
    check_types(model)
    lines: list[str] = []
    try:
        steps = choose_steps(model, options, lines.append)
    except (InputError, ModelError) as error:
        if options != JobOptions():
            raise type(error)(f"{name}: {error}{hint}") from error
        notify(f"{name} takes tensors, but no files: {error}")
        return NamedModel(name, model, options, error)
    for line in lines:
        notify(f"{name}: {line}")
    return NamedModel(name, model, options, steps)
