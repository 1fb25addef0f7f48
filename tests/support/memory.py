"""Measures memory in a child process.

Here, `tracemalloc.stop` would race with Ray's native threads, which can crash CPython.
"""

import multiprocessing
import tracemalloc


def peak_bytes(work):
    """The most that Python and NumPy hold during `work()`."""

    def measure():
        tracemalloc.start()
        work()
        peak.value = tracemalloc.get_traced_memory()[1]

    context = multiprocessing.get_context("fork")
    peak = context.RawValue("q")
    child = context.Process(target=measure, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0, "its error is in the captured output"
    return peak.value
