"""A forked child inherits its parent's connection to Ray, but none of the threads that serve it."""

import atexit
import ctypes
import gc
import os
import socket

import ray
from ray import _raylet
from ray._private import worker

from shoal.graph.errors import ClusterError

_libc = ctypes.CDLL(None)
_is_forked = False

relay_channels: set[socket.socket] = set()
"""A child closes its copies, or a relay would outlive its driver."""


def is_forked() -> bool:
    """Whether this process was forked from one that was connected to Ray."""
    return _is_forked


def check_not_forked() -> None:
    if _is_forked:
        raise ClusterError(
            "a forked process cannot use its parent's Ray: "
            'start the process with multiprocessing\'s "spawn" method, or use shoal.compile in it'
        )


def leak(value: object) -> None:
    """Keeps an object's finalizers from ever running, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _after_fork() -> None:
    """Keeps the child from calling into Ray as it exits, which would wait for missing threads."""
    global _is_forked
    is_in_ray = ray.is_initialized() and not _is_forked
    _is_forked |= is_in_ray or bool(relay_channels)
    while relay_channels:
        os.close(relay_channels.pop().detach())
    if not is_in_ray:
        return
    atexit.unregister(worker.shutdown)
    atexit.register(_leak_native_objects)
    leak(vars(worker.global_worker).pop("core_worker", None))
    # After Python's own exit, and C's streams, this ends it before Ray's C++ exit handlers.
    _libc.on_exit(_libc._exit, None)
    _libc["__cxa_atexit"](_libc.fflush, None, None)


def _leak_native_objects() -> None:
    values = gc.get_referents(*gc.get_objects())
    leak([value for value in values if type(value).__module__ == _raylet.__name__])


os.register_at_fork(after_in_child=_after_fork)
