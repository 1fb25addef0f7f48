"""What a benchmark found. Its fields are also the keys of its JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.bench.figures import Figures
from shoal.bench.layers import LayerTime
from shoal.bench.machine import Machine
from shoal.bench.split import Bottleneck, DeviceUse


@dataclass(frozen=True)
class Startup:
    """Seconds, none of which count in the steady state."""

    load: float  # reading the model
    start: float  # starting or joining Ray
    compile: float  # starting the backends too
    first_item: float  # a dynamic model compiles here


@dataclass(frozen=True)
class Trial:
    """One rate of arrivals that a server was given."""

    rate: float
    p99_ms: float
    passed: bool


@dataclass(frozen=True)
class Benchmark(Figures):
    model: str
    sha256: str
    scenario: str
    settings: dict[str, Any]  # the options that decide the figures
    startup_seconds: Startup
    devices: tuple[DeviceUse, ...]
    bottleneck: Bottleneck
    warnings: tuple[str, ...]  # that a machine was busy or throttled
    peak_memory_bytes: int  # of the driver and every actor
    driver_peak_memory_bytes: int
    trials: tuple[Trial, ...]
    layers: tuple[LayerTime, ...]
    hardware: Machine  # the driver's
    boards: dict[str, Machine]
    versions: dict[str, str]
    date: str
    point: dict[str, Any] = field(default_factory=dict)  # in a sweep, its model and swept values

    @property
    def met_bound(self) -> bool:
        """False if a server had no rate at which it kept to its bound on latency."""
        return not self.trials or any(trial.passed for trial in self.trials)


def title(results: Sequence[Benchmark]) -> str:
    """What the runs of a table or a plot have in common."""
    first = results[0]
    model = "" if "model" in first.point else f"{first.model}: "
    fp16 = " with --fp16" if first.settings["fp16"] else ""
    cpus = dict.fromkeys(machine.cpu for result in results for machine in result.boards.values())
    return f"{model}{first.scenario}{fp16}, on {', '.join(cpus)}"
