"""The fast CPU backend, which generates machine code for each layer.

`lowering` turns a graph into `kernels`, `scheduling` orders them, and `runtime` runs them.
"""

from shoal.backends.cpu_acc.backend import CpuAcc

__all__ = ["CpuAcc"]
