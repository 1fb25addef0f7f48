"""A benchmark for each model and each combination of options, all checked before the first."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import shoal
from shoal.api.arguments import ModelSource, as_model, several, split_names
from shoal.api.opening import first_boards, open_network
from shoal.bench.machine import reset_peak_memory
from shoal.bench.measurement import measure
from shoal.bench.options import SWEPT, BenchOptions
from shoal.bench.result import Benchmark
from shoal.bench.workload import Workload, make_workload
from shoal.destinations import FileName, check_inputs_survive, check_writable
from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs.options import flag
from shoal.scheduler.planning.offers import PEER_FOR

Models = ModelSource | Sequence[ModelSource]


def benchmark(model: ModelSource, **options: Any) -> Benchmark:
    """Does what `shoal bench` does, with its flags as keywords. It prints nothing."""
    (result,) = sweep([model], {}, **options)
    return result


def sweep(
    model: Models, values: Mapping[str, Sequence[Any]], **options: Any
) -> Iterator[Benchmark]:
    """A benchmark for each model and combination of the options' values, as soon as it has run."""
    yield from Sweep(model, values, options).results()


class Run(NamedTuple):
    model: str
    point: dict[str, Any]
    options: BenchOptions


class Sweep:
    """`outputs` are the files that the caller will write, which must not be among the inputs."""

    def __init__(
        self,
        models: Models,
        values: Mapping[str, Sequence[Any]],
        options: dict[str, Any],
        outputs: Sequence[FileName] = (),
    ) -> None:
        self._sources = _by_name(models)
        chosen = [(point, BenchOptions(**options | point)) for point in _points(values, options)]
        self._shared = shared = chosen[0][1]
        if shared.trace and len(chosen) * len(self._sources) > 1:
            raise InputError("--trace records one run, and a sweep has several")
        check_writable([shared.trace])
        self._loaded: dict[str, Workload] = {}
        self._load_seconds: dict[str, float] = {}
        self.runs: list[Run] = []
        for name in self._sources:
            workload = self._workload(name)
            check_inputs_survive([shared.trace, *outputs], workload.files(shared))
            runs = [Run(name, point, its) for point, its in chosen]
            if len(self._sources) > 1:
                # A model that would have no run keeps them all, and is refused with the reason.
                runs = [run for run in runs if _can_read(run.options, workload.model)] or runs
                runs = [run._replace(point={"model": name} | run.point) for run in runs]
            self.runs += runs

    def results(self) -> Iterator[Benchmark]:
        with ExitStack() as resources:
            if len(self.runs) > 1:
                self._check(resources)
            for name, point, options in self.runs:
                workload = self._workload(name)
                if point:
                    reset_peak_memory()
                yield replace(measure(workload, options, self._load_seconds[name]), point=point)

    def _workload(self, name: str) -> Workload:
        """Only one model is kept, so that the others do not count in its peak memory."""
        if name not in self._loaded:
            self._loaded.clear()
            start = perf_counter()
            model = as_model(self._sources[name])
            self._load_seconds.setdefault(name, perf_counter() - start)
            try:
                self._loaded[name] = make_workload(model, self._shared)
            except InputError as error:
                if len(self._sources) == 1:
                    raise
                raise InputError(f"{name}: {error}") from error
        return self._loaded[name]

    def _check(self, resources: ExitStack) -> None:
        """Opens each later model and list of backends, and keeps one Ray up for all the runs."""
        if not self._shared.in_process:
            runtime = resources.enter_context(shoal.Runtime(self._shared.address))
            first_boards(runtime.boards, max(run.options.boards or 0 for run in self.runs))
        distinct: dict[tuple[str, str], Run] = {}
        for run in self.runs:
            distinct.setdefault((run.model, repr(run.options.backends)), run)
        for run in list(distinct.values())[1:]:
            with open_network(self._workload(run.model).model, run.options):
                pass


def _by_name(models: Models) -> dict[str, ModelSource]:
    """A file goes by its name, or by its path as given if two have the same name."""
    sources = (
        [models]
        if isinstance(models, bytes) or not isinstance(models, Sequence)
        else several(models)
    )
    if not sources:
        raise InputError("a benchmark needs a model")
    if len(sources) == 1:
        return {"": sources[0]}
    paths = [
        os.fspath(source) if isinstance(source, str | os.PathLike) else as_model(source).name
        for source in sources
    ]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"the model {twice[0]} is given twice")
    names = [Path(path).name for path in paths]
    return dict(zip(names if len(set(names)) == len(names) else paths, sources, strict=True))


def _points(
    values: Mapping[str, Sequence[Any]], options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    for name, choices in values.items():
        if name not in SWEPT:
            raise InputError(f"a sweep varies {', '.join(SWEPT)}, not {name!r}")
        if options.get(name) is not None:
            raise InputError(f"{flag(name)} cannot be both given and swept")
        if not choices or isinstance(choices, str):
            raise InputError(f"a sweep needs a list of values for {name}")
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def _can_read(options: BenchOptions, model: Model) -> bool:
    """False if the only backend is the peer for another format."""
    backends = options.backends or ()
    names = split_names(backends) if isinstance(backends, str) else backends
    others = {peer.casefold() for format, peer in PEER_FOR.items() if format != model.format}
    return not names or any(name.casefold() not in others for name in names)
