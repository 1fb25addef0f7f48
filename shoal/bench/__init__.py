"""Runs in the user's process, for `shoal bench`.

Measures a model's throughput and latency, and says where its time goes.
"""

from shoal.bench.result import Benchmark
from shoal.bench.sweeps import benchmark, sweep

__all__ = ["Benchmark", "benchmark", "sweep"]
