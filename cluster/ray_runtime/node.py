"""Starts a Ray node that contacts no outside address, and attaches a driver to it."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from functools import partial
from types import ModuleType
from typing import Any

import ray
from ray import _raylet
from ray._private import auto_init_hook, ray_constants, services, state, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray.exceptions import RayError
from ray.thirdparty_files import psutil

from shoal.backends.files import scratch_folder
from shoal.backends.host.processes import await_exit
from shoal.cluster.auth.address import CONNECT_SECONDS, LOOPBACK, Address
from shoal.cluster.ray_runtime.memory import MEMORY_CONFIG, check_memory_for_node
from shoal.cluster.ray_runtime.versions import VERSION_KEY, own_versions

# Ray starts this many workers ahead of need: one for the controller and one for the first backend.
# Actors claim a hundredth of a CPU each, so the number limits nothing else.
EARLY_WORKERS = 2
UNREGISTER_SECONDS = 1.0
MAX_SOCKET_FOLDER = 95  # a socket's whole path may have 107 bytes
SILENCE_SECONDS = 10  # after which the head counts as lost
HEAD_RESOURCE = "node:__internal_head__"
# The raylet waits to hear which ports its agents chose.
AGENT_PORTS = (
    _raylet.METRICS_AGENT_PORT_NAME,
    _raylet.METRICS_EXPORT_PORT_NAME,
    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    _raylet.RUNTIME_ENV_AGENT_PORT_NAME,
)
# What Ray's `preexec_fn` does: the process ignores Ctrl-C, and ends with its parent thread.
LAUNCHER = """
import _signal, ctypes, os, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)
_signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
for ignored_by_python in _signal.SIGPIPE, _signal.SIGXFSZ:
    _signal.signal(ignored_by_python, _signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""

SYSTEM_CONFIG = {
    **MEMORY_CONFIG,
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "enable_pipe_based_agent_to_parent_health_check": True,
    "enable_worker_prestart": True,
    "prestart_worker_first_driver": False,
    "preload_python_modules": ["shoal.cluster.worker.actor"],
    "worker_niceness": 0,
    # The raylet often reaches its own object store too early, and would then sleep for a second.
    "raylet_client_connect_timeout_milliseconds": 20,
    "raylet_client_num_connect_attempts": 500,
    # These two would wear out an SD card.
    "automatic_object_spilling_enabled": False,
    "debug_dump_period_milliseconds": 0,
    "maximum_gcs_destroyed_actor_cached_count": 1000,
    # After so long without its head, Ray ends a driver's process. Shoal raises an error instead.
    "gcs_rpc_server_reconnect_timeout_s": 1 << 30,
}
# A silent board counts as dead after 4 x (1.25 + 0.5) = 7 s. One answer starts the count again.
HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 1250,
    "health_check_failure_threshold": 4,
}
# An embedded head never declares its own node dead, however long it was suspended or starved.
NO_HEALTH_CHECKS = {"health_check_failure_threshold": 1 << 30}
ENVIRONMENT = {
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
    "RAY_ROTATION_MAX_BYTES": str(4 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    # Else each thread that takes an actor's calls gets an arena, which keeps a batch's memory.
    "MALLOC_ARENA_MAX": "2",
}
# By way of the object store, an argument of 150 kB costs over twice as much as inside its call.
# Only drivers have this: what one stage hands to another must not start to pass through them.
DRIVER_ENVIRONMENT = {"RAY_max_direct_call_object_size": str(1 << 20)}

# The user may have imported Ray before this package set its environment.
ray_constants.ENABLE_RAY_CLUSTER = False
auto_init_hook.enable_auto_connect = False


class Role(Enum):
    EMBEDDED = auto()  # a head that nobody joins
    HEAD = auto()
    BOARD = auto()
    DRIVER = auto()  # a driver's own node: it holds that driver's objects, and runs nothing


class QuietNode(Node):  # type: ignore[misc]
    def __init__(self, *arguments: Any, is_apart: bool, **options: Any) -> None:
        """`is_apart` from this process's group, whose signals the program may want to outlast."""
        with _replaced(services, "ConsolePopen", partial(_launch, start_new_session=is_apart)):
            super().__init__(*arguments, **options)

    def start_api_server(self, *_: Any, **__: Any) -> None:
        """That server probes cloud metadata addresses, whatever the settings say."""
        version = own_versions()["Shoal"].encode()
        self.get_gcs_client().internal_kv_put(VERSION_KEY, version, True, None)

    def start_raylet(self, *arguments: Any, **options: Any) -> None:
        """Its two agents, for dashboards and runtime environments, only wait for it to end."""
        for name in AGENT_PORTS:
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, name, -1)
        with _replaced(
            services, "_build_python_executable_command_memory_profileable", _idle_command
        ):
            super().start_raylet(*arguments, **options)
        self._await_raylet()

    def _await_raylet(self) -> None:
        """Ray would look once, after 0.1 s, and then sleep for a second."""
        node, due = _raylet.NodeID.from_hex(self.node_id), time.monotonic() + CONNECT_SECONDS
        with suppress(RayError):
            ask = self.get_gcs_client().get_all_node_info
            while node not in ask(timeout=CONNECT_SECONDS) and time.monotonic() < due:
                time.sleep(0.02)

    @property
    def endpoint(self) -> tuple[str, str]:
        """What a driver needs to attach: the head's address, and this node's folder."""
        return self.gcs_address, self.temp_dir

    def is_in_cluster(self) -> bool:
        """False if its head is silent, has started anew, or has declared this node dead."""
        node = _raylet.NodeID.from_hex(self.node_id)
        with suppress(RayError):
            return all(self.get_gcs_client().check_alive([node], timeout=SILENCE_SECONDS))
        return False

    def stop(self) -> None:
        """Ray would leave the workers to notice for themselves, which a frozen one never does.

        The raylet is not suspended first: killing a stopped process ends an strace that follows it.
        """
        for _, root in self.live_processes():
            _kill(psutil.Process(root.pid).children(recursive=True))
        self.kill_all_processes(check_alive=False, wait=True)
        argument = f"--raylet-name={self.raylet_socket_name}"  # a worker that began just now has it
        others = psutil.process_iter(["cmdline"])
        _kill([process for process in others if argument in (process.info["cmdline"] or ())])

    def unregister(self) -> None:
        """Tells the head that this node leaves on purpose. Else it reports a failure to all."""
        for _, process in self.live_processes():
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(UNREGISTER_SECONDS)


def _kill(processes: Sequence[Any]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    await_exit(process.pid for process in processes)


@contextmanager
def _replaced(module: ModuleType, name: str, replacement: object) -> Iterator[None]:
    real = getattr(module, name)
    setattr(module, name, replacement)
    try:
        yield
    finally:
        setattr(module, name, real)


def _launch(command: list[str], *, preexec_fn: object, **options: Any) -> "subprocess.Popen[bytes]":
    """`preexec_fn` would run Python in a forked child. That frees the other threads' locals, and
    never ends if one of them owns threads, as PyAV's colour converter does."""
    return subprocess.Popen([sys.executable, "-IS", "-c", LAUNCHER, *command], **options)


def _idle_command(*_: Any, **__: Any) -> list[str]:
    return ["sh", "-c", "read line"]


def _do_nothing(*_: Any) -> None:
    pass


@contextmanager
def running_node(
    role: Role,
    head: Address,
    node_resources: tuple[dict[str, str], int],
    ip: str = LOOPBACK,
    name: str | None = None,
) -> Iterator[QuietNode]:
    """A node at `ip` that is the head, or joins it. It leaves nothing behind."""
    if role is not Role.DRIVER:
        check_memory_for_node()
    is_head = role in (Role.EMBEDDED, Role.HEAD)
    labels, store_bytes = node_resources
    config = SYSTEM_CONFIG | (HEALTH_CHECKS if role is Role.HEAD else NO_HEALTH_CHECKS)
    with ExitStack() as held:
        folder = str(held.enter_context(scratch_folder()))
        sockets = folder
        if len(os.fsencode(folder)) > MAX_SOCKET_FOLDER:
            held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            sockets = f"/proc/{os.getpid()}/fd/{descriptor}"
        parameters = RayParams(
            node_ip_address=ip,
            node_name=name or socket.gethostname(),
            gcs_address=None if is_head else str(head),
            gcs_server_port=head.port if is_head else None,
            labels=labels,
            num_cpus=0 if role is Role.DRIVER else EARLY_WORKERS,
            num_gpus=0,
            memory=0,  # no actor claims any. Unset, Ray wants the store's whole size to be free.
            object_store_memory=max(store_bytes, ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES),
            temp_dir=folder,
            raylet_socket_name=f"{sockets}/raylet",
            plasma_store_socket_name=f"{sockets}/store",
            no_monitor=True,
            include_log_monitor=False,
            include_dashboard=False,
            _system_config=config if is_head else None,
        )
        # The kernel ends Ray's processes when the thread that started them ends.
        options = {"head": is_head, "shutdown_at_exit": False, "is_apart": role is Role.EMBEDDED}
        start = partial(QuietNode, parameters, **options)
        starting = held.enter_context(_on_own_thread(start))
        try:
            yield starting.result()
        finally:
            if role is Role.DRIVER:
                starting.result().unregister()
            starting.result().stop()


@contextmanager
def attached(address: str, folder: str) -> Iterator[None]:
    """Makes this process a driver on the node with that endpoint, and on no other."""
    options = {"logging_level": "error", "log_to_driver": False, "_temp_dir": folder}
    with configured(DRIVER_ENVIRONMENT), ExitStack() as held:
        held.callback(ray.shutdown)
        # On the main thread, Ray would take over the program's handler of SIGTERM.
        # Its listener would print a paragraph for each actor or node that ends.
        connect = partial(ray.init, address, **options)
        with (
            _replaced(worker, "listen_error_messages", _do_nothing),
            _on_own_thread(connect) as done,
        ):
            done.result()
        # Closing these later would wait for a head that may be gone by then.
        for subscriber in ("gcs_error_subscriber", "gcs_log_subscriber"):
            vars(worker.global_worker).pop(subscriber).close()
        yield


@contextmanager
def _on_own_thread(function: Callable[[], Any]) -> Iterator[Future[Any]]:
    """The thread lasts as long as the context. A pool's would end with the main thread."""
    outcome, is_over = Future[Any](), threading.Event()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        is_over.wait()

    threading.Thread(target=run, name="shoal-node", daemon=True).start()
    try:
        yield outcome
    finally:
        wait([outcome])
        is_over.set()


@contextmanager
def configured(settings: Mapping[str, str]) -> Iterator[None]:
    """Gives these variables to Ray in this process, and to the nodes that it starts."""
    settings = {**ENVIRONMENT, **settings}
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    _read_environment()
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)
        _read_environment()


def _read_environment() -> None:
    _raylet.Config.initialize("")
    _raylet.AuthenticationTokenLoader.instance().reset_cache()


def ray_has_credentials() -> bool:
    """Whether Ray's own settings are enough to ask a head. If they are not, asking aborts."""
    if _raylet.get_authentication_mode() != _raylet.AuthenticationMode.TOKEN:
        return True
    loader = _raylet.AuthenticationTokenLoader.instance()
    return bool(loader.has_token(ignore_auth_mode=True))


def ended_jobs() -> set[str]:
    """The ids of the drivers that have left the cluster, or died."""
    return {job["JobID"] for job in state.jobs() if job["IsDead"]}
