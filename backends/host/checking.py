"""Checks a plug-in's outputs against those of a built-in backend, in the plug-in's own process."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from time import perf_counter

import numpy as np

from shoal.backends.host.batch import BatchData
from shoal.backends.host.device import Device, Executable
from shoal.backends.host.failures import Failure, FailureKind
from shoal.backends.host.registry import BUILT_IN, shipped_class, start
from shoal.backends.host.slices import last_call
from shoal.graph.errors import BackendError
from shoal.graph.ir import Array, Graph, Tensor

FLOAT_TOLERANCE = 1e-3  # float32 sums that are taken in another order stay well within this
FLOAT_FLOOR = 1e-6  # for values that are rounding errors around zero

Samples = Mapping[int, Sequence[Array]]
"""The reference's inputs, by the item's position in its batch."""


def add_reference(executable: Executable, graph: Graph) -> None:
    """Compiles its graph on the first built-in CPU backend that takes all of it, for one thread."""
    reasons = []
    for name in (name for name, shipped in BUILT_IN.items() if shipped.device_type == "cpu"):
        with ExitStack() as held:
            try:
                device = Device(start(shipped_class(name), {}, threads=1))
                held.callback(device.backend.close)
                if refusal := next(filter(None, device.refusals(graph)), None):
                    raise BackendError(refusal)
                executable.reference = device.compile(graph)
            except BackendError as error:
                reasons.append(f"{name}: {error}")
                continue
            held.callback(executable.reference.close)
            executable.resources.push(held.pop_all())
            return
    executable.close()
    raise BackendError(f"no built-in backend can check it ({'; '.join(reasons)})")


def sampled(live: Sequence[int], count: int) -> Sequence[int]:
    """Spread evenly back from the last item, which shows that the device was sound to the end."""
    return live[:: -max(len(live) // max(count, 1), 1)][:count]


def take_samples(batch: BatchData, reference: Executable, count: int) -> Samples:
    """They are copies, since a plug-in may write to its inputs."""
    positions, columns = sampled(batch.live, count), batch.columns
    return {
        at: [np.array(last_call(columns[tensor.name][at])) for tensor in reference.inputs]
        for at in positions
    }


def check(batch: BatchData, executable: Executable, samples: Samples, stage: int) -> None:
    """Records the time of a check that passes. One that does not fails all of the batch."""
    reference, seconds = executable.reference, []
    for at, inputs in samples.items():
        if reference is None or at in batch.failures:
            continue
        with reference.device.run_lock:
            start = perf_counter()
            (expected,) = reference.run([inputs])
            seconds.append(perf_counter() - start)
        if isinstance(expected, Failure):
            batch.failures[at] = replace(expected, stage=stage)
            continue
        for tensor, wanted in zip(reference.outputs, expected, strict=True):
            got = last_call(batch.columns[tensor.name][at])
            if found := difference(got, wanted, tensor, executable.tolerance):
                message = f"it failed a check against {reference.device.id}: {found}"
                wrong = Failure(FailureKind.WRONG, message, stage)
                batch.failures |= dict.fromkeys(batch.live, wrong)
                return
    if seconds:
        batch.check_seconds[stage] = min(seconds)


def difference(got: Array, wanted: Array, tensor: Tensor, tolerance: float | None) -> str | None:
    """How an output is beyond the tolerance, if it is. docs/plugins.md defines that."""
    if got.shape != wanted.shape:
        return f"{tensor.name!r} has shape {list(got.shape)}, not {list(wanted.shape)}"
    allowed = 0.0
    if wanted.dtype.kind in "fc":
        if tolerance is None:
            tolerance = max(FLOAT_TOLERANCE, 8 * float(np.finfo(wanted.dtype).eps))
        sizes = np.abs(wanted[np.isfinite(wanted)])
        typical = sizes.mean(dtype=np.float64) if sizes.size else 0.0
        margin = tolerance * typical + FLOAT_FLOOR
        is_wrong = ~np.isclose(got, wanted, tolerance, margin, equal_nan=True)
    elif tensor.quantization and tolerance:
        steps = np.abs(got.astype(np.float64) - wanted)
        is_wrong = steps > tolerance * 2.0 ** (8 * wanted.itemsize)
    else:
        is_wrong, allowed = np.asarray(got != wanted), (tolerance or 0.0) * wanted.size
    if (count := np.count_nonzero(is_wrong)) <= allowed:
        return None
    at = tuple(np.argwhere(is_wrong)[0].tolist())
    return (
        f"{tensor.name!r} differs in {count:,} of {wanted.size:,} values, with a tolerance of "
        f"{tolerance or 0:g}; at {list(at)} it is {got[at]!s}, not {wanted[at]!s}"
    )
