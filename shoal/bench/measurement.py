"""A benchmark from start to end."""

import math
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property, partial
from time import perf_counter, process_time
from typing import Any, NamedTuple

from shoal.api.arguments import split_names
from shoal.api.chunks import size_of
from shoal.api.network import Network
from shoal.api.opening import open_network
from shoal.bench.conditions import Conditions, read_conditions
from shoal.bench.devices import device_facts
from shoal.bench.figures import Figures, Latency, figures, highest_rate
from shoal.bench.layers import profile_layers
from shoal.bench.machine import peak_memory, this_machine, versions
from shoal.bench.options import SWEPT, BenchOptions
from shoal.bench.result import Benchmark, Startup, Trial
from shoal.bench.split import bottleneck, device_use
from shoal.bench.traffic import Completion, Recorder, Traffic, poisson
from shoal.bench.workload import Workload
from shoal.scheduler.stats import Stats
from shoal.trace import tracing

SETTINGS = (*SWEPT, "max_p99", "preference", "in_process", "fp16", "warmup", "seed")
BACKLOG_SECONDS, BACKLOG_BYTES = 2.0, 256 << 20  # that may be queued at an overloaded server
FEWEST_OUT = 16
SHORTEST_PROBE = 0.2  # seconds


def measure(workload: Workload, options: BenchOptions, load_seconds: float) -> Benchmark:
    if options.scenario == "single-stream" and not (options.in_process or options.preference):
        options = replace(options, preference="latency")
    times = [perf_counter()]  # the start, and then when Ray was joined, if it is used
    with open_network(
        workload.model, options, on_connected=lambda: times.append(perf_counter())
    ) as network:
        startup = load_seconds, times[-1] - times[0], perf_counter() - times[-1]
        return _Session(network, workload, options).measure(startup)


class _Run(NamedTuple):
    figures: Figures
    before: Stats
    after: Stats
    cpu_seconds: float
    conditions: Conditions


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
        # An actor's first reading imports modules, which must not count in another's reading.
        read_conditions(network, not options.in_process)
        self._warm_up()
        with tracing(self._network, options.trace):
            run = self._serve() if options.scenario == "server" else self._run()
        vitals, driver_memory, seconds = device_facts(network), peak_memory(), run.figures.seconds
        uses = device_use(run.before, run.after, seconds, vitals)
        actor_memory = 0 if options.in_process else sum(v.peak_memory for v in vitals.values())
        is_paced, waits = options.scenario == "server", run.conditions.core_waits()
        return Benchmark(
            **vars(run.figures),
            model=workload.model.name,
            sha256=workload.model.sha256,
            scenario=options.scenario,
            settings=self._settings(),
            startup_seconds=Startup(*startup, first.latency),
            devices=tuple(uses),
            bottleneck=bottleneck(
                uses, seconds, run.cpu_seconds, waits, options, is_paced=is_paced
            ),
            warnings=tuple(run.conditions.warnings()),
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
        read = partial(read_conditions, self._network, not self._options.in_process)
        first_reading = read()
        before, cpu_start = self._network.stats(), process_time()
        answers = self._send(seconds, count, rate)
        cpu_seconds = process_time() - cpu_start
        conditions = Conditions(first_reading, read())
        found = figures(answers, seconds if rate and not count else 0.0)
        return _Run(found, before, self._network.stats(), cpu_seconds, conditions)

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
