"""The delegate's options, under the keys of Arm NN's."""

import difflib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shoal.api.arguments import split_names
from shoal.graph.errors import InputError

T = TypeVar("T")

# What Arm NN's delegate accepts, and means nothing here.
IDLE = """
    allow-expanded-dims counter-capture-period debug-data enable-external-profiling enable-fast-math
    enable-internal-profiling file-only-external-profiling gpu-enable-profiling
    gpu-kernel-profiling-enabled gpu-mlgo-tuning-file incoming-capture-file infer-output-shape
    internal-profiling-detail memory-import outgoing-capture-file profiling-file-format
    reduce-fp32-to-bf16 save-cached-network serialize-to-dot timeline-profiling
""".split()  # noqa: SIM905
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
TUNING_LEVELS = {"0": "none", "1": "rapid", "2": "normal", "3": "exhaustive"}
VERBOSE = dict.fromkeys(["trace", "debug", "info"], True) | dict.fromkeys(
    ["warning", "error", "fatal"], False
)


@dataclass
class DelegateOptions:
    backends: Any = None
    threads: int | None = None
    plugin_dirs: list[str] = field(default_factory=list)
    backend_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    fallback: bool = True
    is_verbose: bool = False


def read_options(given: Mapping[str, Any]) -> DelegateOptions:
    """Values may be text, as LiteRT passes them to a delegate's library, or Python's own."""
    rest, known = dict(given), list(IDLE)

    def take(key: str, parse: Callable[[Any], T], default: T) -> T:
        known.append(key)
        try:
            return parse(rest.pop(key)) if key in rest else default
        except (TypeError, ValueError) as error:
            raise InputError(f"the option {key} cannot be {given[key]!r}: {error}") from error

    fp16 = {"fp16": take("reduce-fp32-to-fp16", _one_of(BOOLEANS), False)}
    gpu = {
        "tuning": take("gpu-tuning-level", _one_of(TUNING_LEVELS), ""),
        "tuning_file": take("gpu-tuning-file", os.fspath, ""),
        "cache_file": take("cached-network-filepath", os.fspath, ""),
    }
    by_backend: dict[str, Mapping[str, object]] = {"CpuAcc": fp16, "GpuAcc": {**fp16, **gpu}}
    options = DelegateOptions(
        take("backends", lambda v: split_names(v) if isinstance(v, str) else list(v), None),
        take("number-of-threads", lambda value: int(str(value)), 0) or None,
        take("dynamic-backends-path", lambda value: os.fspath(value).split(":"), []),
        {
            backend: chosen
            for backend, values in by_backend.items()
            if (chosen := {name: value for name, value in values.items() if value})
        },
        not take("disable-tflite-runtime-fallback", _one_of(BOOLEANS), False),
        take("logging-severity", _one_of(VERBOSE), False),
    )
    for key in rest:
        if key not in IDLE:
            near = difflib.get_close_matches(str(key), known, 1)
            hint = f": did you mean {near[0]}?" if near else ""
            raise InputError(f"the delegate has no option {key!r}{hint}")
        warnings.warn(f"the option {key} has no effect in Shoal", stacklevel=3)
    return options


def _one_of(choices: Mapping[str, T]) -> Callable[[Any], T]:
    def parse(value: Any) -> T:
        if (text := str(value).strip().lower()) not in choices:
            raise ValueError(f"it is one of {', '.join(choices)}")
        return choices[text]

    return parse
