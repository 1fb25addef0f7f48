"""How one device runs a subgraph, in an actor or in the user's process.

This module has the names that a plug-in needs.
"""

from shoal.backends.backend import (
    API_VERSION,
    Backend,
    DeviceLost,
    ModelFile,
    Program,
    Unavailable,
    Unsupported,
)
from shoal.backends.cpu_ref import CpuRef
from shoal.backends.identity import BackendId, Compute, DeviceSpec

__all__ = [
    "API_VERSION",
    "Backend",
    "BackendId",
    "Compute",
    "CpuRef",
    "DeviceLost",
    "DeviceSpec",
    "ModelFile",
    "Program",
    "Unavailable",
    "Unsupported",
]
