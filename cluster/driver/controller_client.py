"""A driver's side of the controller: its lease, its requests, and the latest view."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.backends.host.plugins import Plugin
from shoal.cluster.controller.controller import Controller
from shoal.cluster.protocol.state import (
    START_SECONDS,
    BackendSettings,
    ClusterView,
    Seat,
)
from shoal.cluster.ray_runtime.errors import root_of
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.cluster.ray_runtime.node import HEAD_RESOURCE, this_job
from shoal.graph.errors import ClusterError, DeadlineExceeded, ShoalError

log = logging.getLogger(__name__)

SILENCE_SECONDS = 10  # after which the head counts as lost. It answers every second.
OPEN_SECONDS = 120  # the controller may have to start first
OPEN_ATTEMPTS = 3  # an idle controller may be exiting just then
CLOSE_SECONDS = 2.0

_Controller = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001}, enable_task_events=False)(
    Controller
)


class ControllerClient:
    """`changed` is called, on another thread, when `view` or `error` has changed."""

    def __init__(self, settings: BackendSettings) -> None:
        self.lease = secrets.token_hex(8)
        self.view = ClusterView()
        self.error: ClusterError | None = None  # why there will be no more views
        self.changed: Callable[[], None] = lambda: None
        self._settings = settings
        self._head = ray.get_runtime_context().gcs_address
        self.node: str = ray.get_runtime_context().get_node_id()
        self._condition = threading.Condition()
        self._actor: Any = None
        self._wanted: dict[str, bool] = {}
        threading.Thread(target=self._follow, name="shoal-controller", daemon=True).start()

    def want(self, backends: Mapping[str, bool]) -> None:
        """Asks for shipped backends, each by name or not. A later view `includes` them."""
        check_not_forked()
        with self._condition:
            self._wanted |= {
                b: named or self._wanted.get(b, False) for b, named in backends.items()
            }
            if self.view.version >= 0 and not self.view.includes(self._wanted):
                self.send("want", self.lease, self._wanted)

    def current(self) -> ClusterView:
        """The latest view, once the lease is open."""
        return self.wait(lambda view: view.version >= 0)

    def wait(
        self, condition: Callable[[ClusterView], bool], timeout: float = math.inf
    ) -> ClusterView:
        """The first view that meets the condition."""
        check_not_forked()
        longest = min(timeout, threading.TIMEOUT_MAX)
        with self._condition:
            if not self._condition.wait_for(lambda: self.error or condition(self.view), longest):
                raise DeadlineExceeded(f"the backends did not start within {timeout:g} s")
            if self.error:
                raise self.error
            return self.view

    def plug(
        self,
        plugin: Plugin,
        may_replace: bool = False,
        timeout: float = START_SECONDS,
        persistent: bool = False,
    ) -> list[Seat]:
        owner = None if persistent else self.lease
        settings = replace(self._settings, start_timeout=timeout)
        version, seats = self.ask("plug", plugin, owner, settings, may_replace)
        self.wait(lambda view: view.version >= version)
        return list(seats)

    def offer(self, slots: Mapping[str, Plugin | None]) -> None:
        """The first to claim an id has it. A plug-in that fails only warns."""
        version, errors = self.ask("offer", self.lease, slots)
        for error in errors:
            log.warning("a plug-in is left out: %s", error)
        self.wait(lambda view: view.version >= version)

    def unplug(self, backend: str | None) -> None:
        version = self.ask("unplug", backend)
        self.wait(lambda view: view.version >= version)

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls the controller, and waits for as long as the head answers."""
        self.current()
        answer = self.send(method, *arguments)
        answer.add_done_callback(self._notify)
        self.wait(lambda _: answer.done())
        return self._result(answer)

    def send(self, method: str, *arguments: Any) -> Future[Any]:
        with self._condition:
            if self.is_connected():
                sent: Future[Any] = getattr(self._actor, method).remote(*arguments).future()
                return sent
        return Future()

    def close(self) -> None:
        with self._condition:
            is_open = self._actor is not None and self.is_connected()
            closing = [self.send("close", self.lease)] if is_open else []
            self._end(ClusterError("the runtime is closed"))
        wait(closing, CLOSE_SECONDS)

    def _follow(self) -> None:
        try:
            self._set_view(self._open())
            self.want({})
            while not self.error:
                watching = self.send("watch", self.lease, self.view.version)
                if view := self._within(watching, SILENCE_SECONDS):
                    self._set_view(view)
        except ClusterError as error:
            self._end(error)

    def _open(self) -> ClusterView:
        for _ in range(OPEN_ATTEMPTS - 1):
            with suppress(ClusterError):
                return self._open_once()
            time.sleep(0.5)
        return self._open_once()

    def _open_once(self) -> ClusterView:
        options = {"name": "controller", "namespace": "shoal", "lifetime": "detached"}
        with self._condition:
            if not self.is_connected():
                return self.view
            try:
                self._actor = _Controller.options(get_if_exists=True, **options).remote()
            except (RayError, ValueError) as error:  # the second, if the name has just gone
                raise self._lost() from error
            opening = self.send("open", self.lease, this_job(), self._settings)
        return self._within(opening, OPEN_SECONDS) or self.view

    def _within(self, answer: Future[Any], seconds: int) -> Any:
        """It counts ticks, so that time in which this process was suspended does not count."""
        for _ in range(seconds):
            if wait([answer], 1).done:
                return self._result(answer)
            if self.error:
                return None
        raise self._lost()

    def _result(self, answer: Future[Any]) -> Any:
        if error := answer.exception():
            root = root_of(error)
            raise root if isinstance(root, ShoalError) else self._lost() from root
        return answer.result()

    def _lost(self) -> ClusterError:
        return ClusterError(f"lost the cluster's head at {self._head}")

    def is_connected(self) -> bool:
        """The program may shut Ray down itself, with this runtime still open."""
        if not self.error and not ray.is_initialized():
            self._end(ClusterError("Ray was shut down"))
        return not self.error

    def _set_view(self, view: ClusterView) -> None:
        self.view = view
        self._notify()
        self.changed()

    def _end(self, error: ClusterError) -> None:
        self.error = self.error or error
        self._notify()
        self.changed()

    def _notify(self, _: object = None) -> None:
        with self._condition:
            self._condition.notify_all()
