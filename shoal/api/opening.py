"""Opens a network where a command's flags say: in process, on an embedded Ray or on a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import shoal
from shoal.api.arguments import PathLike, Priority, check_choice, check_count
from shoal.api.network import Network
from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.scheduler.plan import Preference
from shoal.wording import flag

if TYPE_CHECKING:  # they import Ray
    from shoal.api.remote import PreparedNetwork
    from shoal.api.runtime import Runtime

CLUSTER_WAIT_SECONDS = 3600.0  # for a lane or the head: nobody may be there to start a job again
FP16_BACKENDS = ("CpuAcc", "GpuAcc")


@dataclass(frozen=True)
class NetworkOptions:
    """Where a model runs. Each field is the flag of the same name."""

    backends: str | Sequence[str] | None = None
    address: str | None = None
    in_process: bool = False
    plugin_dirs: Sequence[PathLike] = ()
    threads: int | None = None
    batch_size: int | None = None
    boards: int | None = None
    preference: Preference | None = None
    backend_options: Mapping[str, Mapping[str, Any]] | None = None
    artifacts: Mapping[str, PathLike] | None = None
    priority: Priority = "medium"
    fp16: bool = False

    def __post_init__(self) -> None:
        for name in ("threads", "batch_size", "boards"):
            check_count(getattr(self, name), flag(name))
        for name in ("address", "boards", "preference"):
            if self.in_process and getattr(self, name):
                raise InputError(f"--in-process and {flag(name)} exclude each other")
        check_choice(self.priority, get_args(Priority), "--priority")
        if self.preference is not None:
            check_choice(self.preference, get_args(Preference), "--preference")


@contextmanager
def open_network(
    model: Model,
    options: NetworkOptions,
    *,
    wait_for_gpus: bool = True,
    on_connected: Callable[[], object] = lambda: None,
) -> Iterator[Network]:
    """`on_connected` is called between joining a Ray and compiling the model."""
    if options.in_process:
        starting, compiling = _starting(options), _compiling(options)
        with shoal.compile(model, options.backends, **starting, **compiling) as network:
            yield network
        return
    with open_runtime(options) as runtime:
        on_connected()
        yield prepare_network(runtime, model, options, wait_for_gpus=wait_for_gpus)


def is_local(options: NetworkOptions) -> bool:
    """Whether the networks that are open with these options run on this machine alone."""
    if options.in_process:
        return True
    from shoal.cluster.ray_runtime.connection import is_embedded

    return is_embedded()


def open_runtime(options: NetworkOptions, cluster_wait: float = CLUSTER_WAIT_SECONDS) -> "Runtime":
    waiting: dict[str, Any] = {"lane_timeout": cluster_wait} if options.address else {}
    return shoal.Runtime(options.address, **_starting(options), **waiting)


def prepare_network(
    runtime: "Runtime", model: Model, options: NetworkOptions, *, wait_for_gpus: bool
) -> "PreparedNetwork":
    return runtime.prepare(
        model,
        options.backends,
        preference=options.preference or "throughput",
        boards=first_boards(runtime.boards, options.boards),
        priority=options.priority,
        wait_for_gpus=wait_for_gpus,
        **_compiling(options),
    )


def _starting(options: NetworkOptions) -> dict[str, Any]:
    return {
        "threads": options.threads,
        "backend_options": _backend_options(options),
        "plugin_dirs": options.plugin_dirs,
    }


def _compiling(options: NetworkOptions) -> dict[str, Any]:
    return {"batch_size": options.batch_size, "artifacts": options.artifacts}


def _backend_options(options: NetworkOptions) -> dict[str, Mapping[str, Any]]:
    """A backend's own `fp16` option overrides the flag."""
    merged = dict(options.backend_options or {})
    for backend in FP16_BACKENDS if options.fp16 else ():
        key = next((name for name in merged if name.casefold() == backend.casefold()), backend)
        merged[key] = {"fp16": True, **merged.get(key, {})}
    return merged


def first_boards(names: Sequence[str], count: int | None) -> Sequence[str] | None:
    if count and count > len(names):
        raise InputError(f"--boards is {count}, but the cluster has {len(names)}")
    return names[:count] if count else None
