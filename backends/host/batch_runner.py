"""Runs one stage of a batch, in an actor or in process: preprocess, compute, postprocess."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import time
from typing import Any

from shoal.backends.host.advert import Advert
from shoal.backends.host.batch import BatchData, Span, StageTask
from shoal.backends.host.checking import check, take_samples
from shoal.backends.host.cpu_time import HOOKS_AND_CHECKS, CpuSeconds, device_time
from shoal.backends.host.device import Executable
from shoal.backends.host.failures import Failure, FailureKind
from shoal.backends.host.hook_pool import HookPool
from shoal.backends.host.in_order import compute_in_order
from shoal.backends.host.parts import run_parts
from shoal.backends.host.resources import usable_cores
from shoal.backends.host.slices import Slice, run_slices


class BatchRunner:
    """One for each device. It is thread-safe, so one batch is decoded while another is computed."""

    def __init__(self, advert: Advert) -> None:
        self.advert = advert
        self._cores = usable_cores()
        self._last_computed = self._last_cpu = 0.0

    def run(
        self, batch: BatchData, task: StageTask, executable: Executable, pool: HookPool
    ) -> None:
        """Adds the stage's outputs, failures and times to the batch."""
        if task.fans_out or batch.rounds:
            run_parts(batch, task, pool, partial(self.run, executable=executable, pool=pool))
            return
        arrived = time()
        if task.preprocess:
            self._preprocess(batch, task, pool)
        reference = None if task.stream else executable.reference
        samples = take_samples(batch, reference, task.samples) if reference and task.samples else {}
        decoded = time()
        with executable.device.run_lock:
            began, cpu_began = time(), device_time()
            for at, seconds in batch.seconds_left.items():
                if began - arrived >= seconds:
                    batch.failures.setdefault(
                        at, Failure(FailureKind.DEADLINE, "the deadline passed")
                    )
            if task.stream:
                (count, samples), slices = compute_in_order(batch, task, executable), 0
            else:
                count, slices = _compute(batch, executable, task.stage)
            if self.advert.concurrency == 1:  # where batches overlap, that time counts once
                began = max(began, self._last_computed)
            self._last_computed = computed = time()
            cpu_began, self._last_cpu = max(cpu_began, self._last_cpu), device_time()
            cpu = max(self._last_cpu - cpu_began, 0.0)
        if samples:
            with HOOKS_AND_CHECKS.counting():
                check(batch, executable, samples, task.stage)
        if task.postprocess:
            self._postprocess(batch, task, pool, arrived)
        hooks = pool.take_cpu_seconds()
        batch.cpu_seconds[task.stage] = CpuSeconds(hooks / self._cores, cpu / self._cores)
        times = arrived, decoded, began, computed, time()
        place = self.advert.board, self.advert.backend
        batch.spans[task.stage] = Span(*place, count, *times, slices)

    def _preprocess(self, batch: BatchData, task: StageTask, pool: HookPool) -> None:
        live, hook = batch.live, task.preprocess
        made = pool.apply("preprocess", hook, [batch.objects[at] for at in live])
        inputs = [item if isinstance(item, Failure) else item.inputs for item in made]
        _store(batch, task.inputs, live, inputs, task.stage)
        pairs = zip(live, made, strict=True)
        batch.contexts = {at: item.context for at, item in pairs if at not in batch.failures}
        batch.objects = ()

    def _postprocess(
        self, batch: BatchData, task: StageTask, pool: HookPool, arrived: float
    ) -> None:
        live = batch.live
        outputs = [{name: batch.columns[name][at] for name in task.outputs} for at in live]
        contexts = [batch.contexts.get(at) for at in live]
        made = pool.apply("postprocess", task.postprocess, outputs, contexts, arrived=arrived)
        results: list[Any] = [None] * batch.count
        for at, result in zip(live, made, strict=True):
            if isinstance(result, Failure):
                batch.failures[at] = replace(result, stage=task.stage + 1)
            else:
                results[at] = result
        batch.objects = results


def _compute(batch: BatchData, executable: Executable, stage: int) -> tuple[int, int]:
    """The number of calls, and of slices."""
    live = batch.live
    columns = [batch.columns.get(tensor.name, ()) for tensor in executable.inputs]
    items = [[column[at] for column in columns] for at in live]
    results: Sequence[Any]
    if is_sliced := bool(items) and Slice in map(type, items[0]):
        results, calls = run_slices(executable, items)
    else:
        results, calls = executable.run(items) if live else (), len(live)
    _store(batch, [tensor.name for tensor in executable.outputs], live, results, stage)
    return calls, len(live) * is_sliced


def _store(
    batch: BatchData, names: Sequence[str], live: Sequence[int], items: Sequence[Any], stage: int
) -> None:
    """Adds each item's arrays to the columns of those names, or records its failure."""
    columns: list[list[Any]] = [[None] * batch.count for _ in names]
    for at, arrays in zip(live, items, strict=True):
        if isinstance(arrays, Failure):
            batch.failures[at] = replace(arrays, stage=stage)
        else:
            for column, array in zip(columns, arrays, strict=True):
                column[at] = array
    batch.columns.update(zip(names, columns, strict=True))
