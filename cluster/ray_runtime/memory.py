"""The memory that Ray's processes need, and which of them the kernel kills when it runs out.

Ray's own monitor is off: it kills at 95% use, whoever used the memory, and the controller too.
"""

from contextlib import suppress
from pathlib import Path

from shoal.backends.host.resources import available_memory, machine_memory
from shoal.graph.errors import ClusterError

# Beyond what the process that asks has already. Both are for the smallest of models.
NODE_BYTES = 200_000_000  # Ray's servers, the controller and one backend
BACKEND_BYTES = 100_000_000  # to start in an idle worker, and compile

MEMORY_CONFIG = {"memory_monitor_refresh_ms": 0, "worker_oom_score_adjustment": 0}


def check_memory_for_node() -> None:
    if (available := available_memory()) < NODE_BYTES:
        raise ClusterError(
            f"too little memory to start Ray: it needs {NODE_BYTES / 1e6:,.0f} MB, and "
            f"{available // 10**6:,} MB of {machine_memory() / 1e6:,.0f} MB is available"
        )


def be_killed_first() -> None:
    """For a backend's process, which can be restarted with nothing lost."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
