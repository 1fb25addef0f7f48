"""Runs a backend on the cases that it supports, and compares it with CpuRef."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal.backends.backend import Backend, Unsupported
from shoal.backends.conformance.case import Case
from shoal.backends.conformance.catalogue import cases as every_case
from shoal.backends.cpu_ref import CpuRef
from shoal.graph.ir import Array

TOLERANCE = 1e-4
BATCH = 3


@dataclass
class Report:
    """The names of the cases, with the reason for each that failed or was declined.

    It is true if some passed and none failed.
    """

    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    declined: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.passed) and not self.failed

    def __repr__(self) -> str:
        counts = f"{len(self.passed)} passed, {len(self.failed)} failed"
        failures = "".join(f"\n  {name}: {reason}" for name, reason in self.failed.items())
        return f"{counts}, {len(self.declined)} declined{failures}"


def check_backend(
    backend: Backend, cases: Iterable[Case] | None = None, *, tolerance: float = TOLERANCE
) -> Report:
    """Checks a backend on these cases, or on all. It gets those whose every node it supports.

    Integers must equal CpuRef's bit for bit. A float may differ by `tolerance` times the sum of
    its own size and the output's mean size.
    """
    report = Report()
    for case in every_case() if cases is None else cases:
        try:
            if refusal := _refusal(backend, case):
                report.declined[case.name] = refusal
            else:
                _run(backend, case, tolerance)
                report.passed.append(case.name)
        except Exception as error:  # whatever a backend raises is a finding
            report.failed[case.name] = f"{type(error).__name__}: {error}"
    return report


def assert_same(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float = TOLERANCE
) -> None:
    """Raises AssertionError unless one item's outputs agree as `check_backend` demands."""
    if len(actual) != len(expected):
        raise AssertionError(f"{len(actual)} outputs, not {len(expected)}")
    for index, (got, wanted) in enumerate(zip(map(np.asarray, actual), expected, strict=True)):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            raise AssertionError(
                f"output {index} is {got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
            )
        wrong = ~_agreement(got, wanted, tolerance)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"output {index} differs in {wrong.sum()} of {wrong.size} values;"
                f" at {list(at)} it is {got[at]}, not {wanted[at]}"
            )


def _agreement(got: Array, wanted: Array, tolerance: float) -> Array:
    if wanted.dtype.kind not in "fc":
        return np.asarray(got == wanted)
    sizes = np.abs(wanted[np.isfinite(wanted)]).astype(np.float64)
    typical = sizes.mean() if sizes.size else 0.0
    return np.asarray(np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True))


def _refusal(backend: Backend, case: Case) -> str:
    for node in case.graph.nodes:
        if not backend.dynamic_shapes and not all(tensor.is_static for tensor in node.outputs):
            return f"{node.op.kind}: its shapes depend on the data"
        answer = backend.supports(node)
        if not answer:
            reason = answer.reason if isinstance(answer, Unsupported) else "not supported"
            return f"{node.op.kind}: {reason}"
    return ""


def _run(backend: Backend, case: Case, tolerance: float) -> None:
    """Compares only after the last call, to catch a program that reuses its results' memory."""
    items = case.items(BATCH)
    items[1] = [_awkward(array) for array in items[1]]
    reference = CpuRef().compile(case.graph)
    expected = [reference(*item) for item in items]
    program = backend.compile(case.graph)
    try:
        runs = [[program(*item) for item in items]]
        if hasattr(program, "batch"):
            runs.append(program.batch(items))
    finally:
        if hasattr(program, "close"):
            program.close()
    for results in runs:
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted, tolerance)


def _awkward(array: Array) -> Array:
    """The same values as a program must be ready to get them: read-only, and not contiguous."""
    view = np.stack([array, array], axis=-1)[..., 0]
    view.flags.writeable = False
    return view
