"""Chooses each kernel's schedule: the one that was timed fastest, or else the likely best."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from shoal.backends.cache import cache_folder
from shoal.backends.gpu_acc import files
from shoal.backends.gpu_acc.gpu import Gpu, bind_kernel, duration, enqueue, wait
from shoal.backends.gpu_acc.kernels.kernel import ClKernel, Launch, program_source
from shoal.backends.gpu_acc.storage import ConstantTensor

log = logging.getLogger(__name__)

VERSION = 1
LEVELS = {"none": 1, "rapid": 3, "normal": 8, "exhaustive": None}  # how many schedules are timed
REPEATS = 5


class TunedSchedule(NamedTuple):
    label: str  # of the fastest schedule
    timed: int  # how many were tried


Choices = dict[str, dict[str, TunedSchedule]]  # by device, and by layer

_UNTUNED = TunedSchedule("", 1)


class Tuner:
    def __init__(self, gpu: Gpu, level: str, path: Path | None) -> None:
        self._gpu, self._candidates = gpu, LEVELS[level]
        self._path = path or cache_folder() / "gpu-tuning.json"

    def launches(self, kernels: Sequence[ClKernel], items: int) -> list[Launch]:
        """For batches of about this size. Layers that the file lacks are tuned first."""
        choices = files.read(self._path, _parse) or {}
        known = choices.setdefault(self._gpu.name, {})
        keys = [f"{kernel.key} {self._gpu.target.tiling} x{items}" for kernel in kernels]
        trials = {
            key: [
                Launch(kernel, schedule) for schedule in kernel.schedules(items)[: self._candidates]
            ]
            for key, kernel in zip(keys, kernels, strict=True)
        }
        waiting = [key for key in trials if len(trials[key]) > known.get(key, _UNTUNED).timed]
        for key in _with_progress(waiting, f"Tuning for batches of {items}"):
            times = self.times(trials[key], items)
            known[key] = TunedSchedule(
                trials[key][times.index(min(times))].schedule.label, len(times)
            )
            files.write(self._path, _dumps(choices))  # an interrupted run keeps its work
        return [
            _chosen(kernel, items, known.get(key, _UNTUNED).label)
            for key, kernel in zip(keys, kernels, strict=True)
        ]

    def times(self, launches: Sequence[Launch], items: int) -> list[float]:
        """The seconds that each takes, or infinity if the device cannot run it."""
        gpu = self._gpu
        program = gpu.compile(program_source(launches, gpu.target))
        queue = gpu.queue(timed=True)

        def seconds(launch: Launch, buffers: Sequence[cl.Buffer]) -> float:
            function = bind_kernel(program, launch.name, buffers)
            function.set_arg(0, np.uint32(items))
            group, ranges = launch.schedule.group, launch.ranges(items, gpu.target)
            runs = [enqueue(queue, function, group, ranges) for _ in range(REPEATS)]
            wait(queue, [event for run in runs for event in run])
            return min(map(duration, runs))

        times = [math.inf] * len(launches)
        buffers: list[cl.Buffer] = []
        for position, launch in enumerate(launches):
            try:
                buffers = buffers or [
                    gpu.upload(
                        m.value
                        if isinstance(m, ConstantTensor)
                        else np.ones(items * m.size, m.dtype)
                    )
                    for m in launch.kernel.memories
                ]
                times[position] = seconds(launch, buffers)
            except (cl.Error, MemoryError) as error:
                log.info("the tuner skips %s: %s", launch.schedule.label, error)
        return times


def _with_progress(keys: Sequence[str], title: str) -> Iterable[str]:
    if not keys or not sys.stderr.isatty():
        return keys
    from rich.console import Console
    from rich.progress import track

    return track(keys, title, console=Console(stderr=True))


def _chosen(kernel: ClKernel, items: int, label: str) -> Launch:
    """The file only picks among schedules that are generated here: its text is never compiled."""
    schedules = kernel.schedules(items)
    saved = (schedule for schedule in schedules if label and schedule.label == label)
    return Launch(kernel, next(saved, schedules[0]))


def _dumps(choices: Choices) -> bytes:
    return json.dumps({"version": VERSION, "devices": choices}, indent=1).encode()


def _parse(data: bytes) -> Choices:
    try:
        content = json.loads(data)
        if content["version"] != VERSION:
            raise ValueError(f"its version is not {VERSION}")
        return {
            device: {
                key: TunedSchedule(str(label), int(timed)) for key, (label, timed) in layers.items()
            }
            for device, layers in content["devices"].items()
        }
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError("it is not a tuning file") from error
