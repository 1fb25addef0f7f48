"""Computes a batch of one stream: each item's outputs are the next one's state."""

from dataclasses import replace
from typing import Any

import numpy as np

from shoal.backends.host.batch import BatchData, StageTask
from shoal.backends.host.checking import Samples, sampled
from shoal.backends.host.device import Executable
from shoal.backends.host.failures import Failure, FailureKind


def compute_in_order(
    batch: BatchData, task: StageTask, executable: Executable
) -> tuple[int, Samples]:
    """Updates the task's state. Returns how many items it computed, and those to check."""
    assert task.stream
    feedback, _, state, returns = task.stream
    assert state is not None
    inputs, outputs = ([t.name for t in ends] for ends in (executable.inputs, executable.outputs))
    live, samples, count = batch.live, {}, 0
    checked = sampled(live, task.samples) if executable.reference else ()
    columns: dict[str, list[Any]] = {name: [None] * batch.count for name in outputs}
    for at in live:
        arrays = [state[name] if name in state else batch.columns[name][at] for name in inputs]
        if at in checked:
            samples[at] = list(map(np.array, arrays))
        (results,) = executable.run([arrays])
        if isinstance(results, Failure):
            skipped = Failure(FailureKind.SKIPPED, results.message, task.stage)
            batch.failures |= dict.fromkeys(live[count:], skipped)
            batch.failures[at] = replace(results, stage=task.stage)
            break
        count += 1
        for name, array in zip(outputs, results, strict=True):
            if name in feedback:
                state[feedback[name]] = array
            if name in task.outputs or at in checked:  # other items' states are let go
                columns[name][at] = array
    batch.columns |= columns
    made = {t: state[t] for name, t in feedback.items() if name in columns and t in state}
    batch.state_bytes |= {name: array.nbytes for name, array in made.items()}
    if returns:
        batch.state |= made
    return count, samples
