"""Runs in the user's process, for `shoal bench`.

Measures a model's throughput and latency, and says where its time goes.
"""

from shoal.bench.measurement import benchmark, sweep
from shoal.bench.result import Benchmark

__all__ = ["Benchmark", "benchmark", "sweep"]
