"""The labels and the size of the object store for this machine's Ray node."""

import platform
import shutil

from shoal.backends.gpu_acc.discovery import may_have_gpu
from shoal.backends.host.advert import board_memory
from shoal.backends.host.resources import machine_memory
from shoal.cluster.ray_runtime import GPU_LABEL

STORE_SHARE = 0.3  # of a board's memory. It costs nothing until it is used.


def node_resources() -> tuple[dict[str, str], int]:
    """Its labels, and the bytes of its object store."""
    # Ray would move a store that is larger than /dev/shm to the disk.
    shared = shutil.disk_usage("/dev/shm").free if platform.system() == "Linux" else 2 << 30
    memory = min(machine_memory(), 2 * board_memory())
    labels = {GPU_LABEL: "yes" if may_have_gpu() else "no"}
    return labels, int(min(STORE_SHARE * memory, 0.9 * shared))
