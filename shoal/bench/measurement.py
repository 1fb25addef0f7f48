"""A benchmark from start to end, and a sweep of them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from time import perf_counter, process_time
from typing import Any, NamedTuple

import shoal
from shoal.api.arguments import ModelSource, as_model, split_names
from shoal.api.chunks import size_of
from shoal.api.network import Network
from shoal.api.opening import first_boards, open_network
from shoal.bench.devices import device_facts
from shoal.bench.figures import Figures, Latency, figures, highest_rate
from shoal.bench.layers import profile_layers
from shoal.bench.machine import peak_memory, reset_peak_memory, this_machine, versions
from shoal.bench.options import BenchOptions
from shoal.bench.result import Benchmark, Startup, Trial
from shoal.bench.split import bottleneck, device_use
from shoal.bench.traffic import Completion, Recorder, Traffic, poisson
from shoal.bench.workload import Workload, make_workload
from shoal.destinations import FileName, check_inputs_survive, check_writable
from shoal.graph.errors import InputError
from shoal.jobs.options import flag
from shoal.scheduler.stats import Stats
from shoal.trace import tracing

SWEPT = ("backends", "threads", "batch_size", "boards", "concurrency", "rate")
SETTINGS = (*SWEPT, "max_p99", "preference", "in_process", "fp16", "warmup", "seed")
BACKLOG_SECONDS, BACKLOG_BYTES = 2.0, 256 << 20  # that may be queued at an overloaded server
FEWEST_OUT = 16
SHORTEST_PROBE = 0.2  # seconds


def benchmark(model: ModelSource, **options: Any) -> Benchmark:
    """Does what `shoal bench` does, with its flags as keywords. It prints nothing."""
    (result,) = sweep(model, {}, **options)
    return result


def sweep(
    model: ModelSource, values: Mapping[str, Sequence[Any]], **options: Any
) -> Iterator[Benchmark]:
    """A benchmark for each combination of the options' values, as soon as it has been run."""
    return measure(model, values, options)


def measure(
    model: ModelSource,
    values: Mapping[str, Sequence[Any]],
    options: dict[str, Any],
    outputs: Sequence[FileName] = (),
) -> Iterator[Benchmark]:
    """`sweep`, for a caller that will write to `outputs`, which must not be among the inputs."""
    runs = [(point, BenchOptions(**options | point)) for point in points(values, options)]
    shared = runs[0][1]
    if shared.trace and len(runs) > 1:
        raise InputError("--trace records one run, and a sweep has several")
    check_writable([shared.trace])
    start = perf_counter()
    model = as_model(model)
    load_seconds = perf_counter() - start
    workload = make_workload(model, shared)
    check_inputs_survive([shared.trace, *outputs], workload.files(shared))
    with ExitStack() as resources:
        if len(runs) > 1:
            _check_sweep(workload, [chosen for _, chosen in runs], resources)
        for point, chosen in runs:
            if point:
                reset_peak_memory()
            if chosen.scenario == "single-stream" and not (chosen.in_process or chosen.preference):
                chosen = replace(chosen, preference="latency")
            result = _measure(workload, chosen, load_seconds)
            yield replace(result, point=point)


def _measure(workload: Workload, options: BenchOptions, load_seconds: float) -> Benchmark:
    times = [perf_counter()]  # the start, and then when Ray was joined, if it is used
    with open_network(
        workload.model, options, on_connected=lambda: times.append(perf_counter())
    ) as network:
        startup = load_seconds, times[-1] - times[0], perf_counter() - times[-1]
        return _Session(network, workload, options).measure(startup)


def points(values: Mapping[str, Sequence[Any]], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name, choices in values.items():
        if name not in SWEPT:
            raise InputError(f"a sweep varies {', '.join(SWEPT)}, not {name!r}")
        if options.get(name) is not None:
            raise InputError(f"{flag(name)} cannot be both given and swept")
        if not choices or isinstance(choices, str):
            raise InputError(f"a sweep needs a list of values for {name}")
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def _check_sweep(workload: Workload, runs: Sequence[BenchOptions], resources: ExitStack) -> None:
    """Checks every run's options before the first, and keeps one Ray up for all the runs."""
    if not runs[0].in_process:
        runtime = resources.enter_context(shoal.Runtime(runs[0].address))
        first_boards(runtime.boards, max(run.boards or 0 for run in runs))
    for run in list({repr(run.backends): run for run in reversed(runs)}.values()):
        if run.backends != runs[0].backends:
            with open_network(workload.model, run):
                pass


class _Run(NamedTuple):
    figures: Figures
    before: Stats
    after: Stats
    cpu_seconds: float


class _Session:
    """One network's first item, warm-up and steady state."""

    def __init__(self, network: Network, workload: Workload, options: BenchOptions) -> None:
        self._network = network
        self._workload, self._options = workload, options
        self._trials: dict[Trial, _Run] = {}
        self._capacity = math.inf

    def measure(self, startup: tuple[float, float, float]) -> Benchmark:
        network, workload, options = self._network, self._workload, self._options
        (first,) = Traffic(workload.items, count=1).one_by_one(self._network.run)
        self._warm_up()
        with tracing(self._network, options.trace):
            run = self._serve() if options.scenario == "server" else self._run()
        vitals, driver_memory, seconds = device_facts(network), peak_memory(), run.figures.seconds
        uses = device_use(run.before, run.after, seconds, vitals)
        actor_memory = 0 if options.in_process else sum(v.peak_memory for v in vitals.values())
        is_paced = options.scenario == "server"
        return Benchmark(
            **vars(run.figures),
            model=workload.model.name,
            sha256=workload.model.sha256,
            scenario=options.scenario,
            settings=self._settings(),
            startup_seconds=Startup(*startup, first.latency),
            devices=tuple(uses),
            bottleneck=bottleneck(uses, seconds, run.cpu_seconds, options, is_paced=is_paced),
            peak_memory_bytes=driver_memory + actor_memory,
            driver_peak_memory_bytes=driver_memory,
            trials=tuple(self._trials),
            layers=tuple(profile_layers(network, workload, uses) if options.profile else ()),
            hardware=this_machine(),
            boards={board: facts.machine for (board, _), facts in vitals.items()},
            versions=versions(),
            date=datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def _warm_up(self) -> None:
        """A server's runs at the peak rate, which bounds the rates that are tried."""
        options = self._options
        if options.scenario == "server":
            traffic = Traffic(self._workload.items, max(options.warmup, SHORTEST_PROBE))
            self._capacity = traffic.peak_rate(self._network.map)
        elif options.warmup:
            self._send(options.warmup, None)

    def _serve(self) -> _Run:
        """The run at the highest rate that kept to the bound, or else at the lowest of all."""
        bound = self._options.max_p99 or math.inf

        def attempt(rate: float) -> Latency:
            run = self._run(rate)
            latency = run.figures.latency_ms
            self._trials[Trial(rate, latency.p99, latency.p99 <= bound)] = run
            return latency

        if self._options.rate:
            attempt(self._options.rate)
        else:
            highest_rate(attempt, self._capacity, bound)
        return self._trials[max(self._trials, key=lambda t: t.rate if t.passed else -t.rate)]

    def _run(self, rate: float | None = None) -> _Run:
        seconds, count = self._options.seconds, self._options.iterations
        before, cpu_start = self._network.stats(), process_time()
        answers = self._send(seconds, count, rate)
        cpu_seconds = process_time() - cpu_start
        found = figures(answers, seconds if rate and not count else 0.0)
        return _Run(found, before, self._network.stats(), cpu_seconds)

    def _send(
        self, seconds: float, count: int | None, rate: float | None = None
    ) -> list[Completion]:
        workload, options, submit = self._workload, self._options, self._network.submit
        traffic = Traffic(workload.items, seconds, count)
        if rate:
            held = BACKLOG_BYTES / max(size_of(workload.items[0]), 1)
            most_out = max(round(min(BACKLOG_SECONDS * self._capacity, held)), FEWEST_OUT)
            return traffic.arriving(submit, poisson(rate, options.seed), most_out)
        if options.concurrency:
            return traffic.in_flight(submit, options.concurrency)
        if options.scenario == "single-stream":
            return traffic.one_by_one(self._network.run)
        traffic.items = workload.encoded or workload.items
        return traffic.in_batches(
            partial(self._network.map, preprocess=workload.decode), self._recorder
        )

    @cached_property
    def _recorder(self) -> Recorder:
        self._network.observe(recorder := Recorder())
        return recorder

    def _settings(self) -> dict[str, Any]:
        options = self._options
        settings = {name: getattr(options, name) for name in SETTINGS}
        if isinstance(options.backends, str):
            settings["backends"] = split_names(options.backends)
        inputs = "real" if options.inputs else "random"
        return settings | {"inputs": inputs, "shapes": self._workload.shapes}
