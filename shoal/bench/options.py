"""What a benchmark measures, and where. Each field is the `shoal bench` flag of the same name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, get_args

from shoal.api.arguments import check_choice, check_count
from shoal.api.opening import NetworkOptions
from shoal.graph.errors import InputError
from shoal.jobs.options import FileName, flag

Scenario = Literal["offline", "single-stream", "server"]
Shapes = Sequence[int] | Mapping[str, Sequence[int]]

DEFAULT_SECONDS = 5.0
SWEPT = ("backends", "threads", "batch_size", "boards", "concurrency", "rate")


@dataclass(frozen=True)
class InputOptions:
    """What a model is given: real inputs, or random ones."""

    inputs: FileName | Sequence[FileName] = ()
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    shape: Shapes | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int) or self.seed < 0:
            raise InputError(f"--seed must be a whole number of at least 0, not {self.seed!r}")
        if self.inputs and self.shape:
            raise InputError("--shape does not apply: the inputs have their own shapes")
        if not self.inputs and (self.mean, self.std) != (None, None):
            raise InputError("--mean and --std apply only to the photos of --inputs")


@dataclass(frozen=True)
class BenchOptions(NetworkOptions, InputOptions):
    scenario: Scenario = "offline"
    concurrency: int | None = None
    rate: float | None = None
    max_p99: float | None = None  # milliseconds
    time: float | None = None
    iterations: int | None = None
    warmup: float = 1.0
    profile: bool = False
    trace: FileName | None = None

    def __post_init__(self) -> None:
        NetworkOptions.__post_init__(self)
        InputOptions.__post_init__(self)
        check_choice(self.scenario, get_args(Scenario), "--scenario")
        for name in ("concurrency", "iterations"):
            check_count(getattr(self, name), flag(name))
        for name in ("rate", "max_p99", "time"):
            check_amount(name, getattr(self, name))
        check_amount("warmup", self.warmup, may_be_zero=True)
        if self.time and self.iterations:
            raise InputError("--time and --iterations exclude each other")
        self._check_scenario()

    @property
    def is_batch_job(self) -> bool:
        """Whether the items go through `map`, and not as single requests."""
        return self.scenario == "offline" and not self.concurrency

    @property
    def seconds(self) -> float:
        return math.inf if self.iterations else self.time or DEFAULT_SECONDS

    def _check_scenario(self) -> None:
        for name, scenario in ("concurrency", "offline"), ("rate", "server"), ("max_p99", "server"):
            if getattr(self, name) and self.scenario != scenario:
                raise InputError(f"{flag(name)} applies only to --scenario {scenario}")
        if self.scenario == "server" and not (self.rate or self.max_p99):
            raise InputError("--scenario server needs --max-p99 MS, or --rate N, or both")
        if self.batch_size and self.scenario == "single-stream":
            raise InputError("--batch-size does not apply: a single stream has one item at a time")
        if self.batch_size and self.in_process and not self.is_batch_job:
            raise InputError("--batch-size does not apply: in process, requests run one by one")


def check_amount(name: str, amount: float | None, may_be_zero: bool = False) -> None:
    is_number = isinstance(amount, Real) and math.isfinite(amount)
    if amount is not None and not (is_number and (amount >= 0 if may_be_zero else amount > 0)):
        least = "0 or more" if may_be_zero else "more than 0"
        raise InputError(f"{flag(name)} must be a finite number, {least}, not {amount!r}")
