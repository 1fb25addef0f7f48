"""A driver's side of the controller: its lease, its requests, and the latest view."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError

from shoal.backends.host.plugins import Plugin
from shoal.cluster.controller.controller import Controller
from shoal.cluster.protocol.state import (
    START_SECONDS,
    BackendSettings,
    ClusterView,
    OwnedPlugin,
    Seat,
)
from shoal.cluster.ray_runtime import object_store, relay_client
from shoal.cluster.ray_runtime.connection import head_address, joined_relay, run_in_ray
from shoal.cluster.ray_runtime.errors import is_unreachable, root_of
from shoal.cluster.ray_runtime.fork import check_not_forked
from shoal.cluster.ray_runtime.node import HEAD_RESOURCE, SILENCE_SECONDS
from shoal.cluster.ray_runtime.relay_client import Relay
from shoal.graph.errors import ClusterError, DeadlineExceeded, ShoalError

log = logging.getLogger(__name__)
T = TypeVar("T")

OPEN_SECONDS = 120  # the controller may have to start first
OPEN_ATTEMPTS = 3  # an idle controller may be exiting just then
CLOSE_SECONDS = 2.0
RETRY_SECONDS = 0.5
NOTICE_SECONDS = 60  # between warnings that it is still waiting

_Controller = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001}, enable_task_events=False)(
    Controller
)


class ControllerClient:
    """`changed` is called, on another thread, when `view` or `error` has changed.

    Through a relay it connects again whenever the head is lost. Meanwhile the view is empty and
    calls wait. After `timeout` seconds they fail with `error`, until the head is back.
    """

    def __init__(self, settings: BackendSettings, timeout: float = 0.0) -> None:
        self.lease = secrets.token_hex(8)
        self.head = head_address()
        self.node = ""  # Ray's id for this driver's own
        self.view = ClusterView()
        self.error: ClusterError | None = None
        self.has_ended = False  # and so `error` is final
        self.changed: Callable[[], None] = lambda: None
        self._settings, self._timeout = settings, timeout
        self._condition = threading.Condition()
        self._actor: Any = None
        self._wanted: dict[str, bool] = {}
        self._plugins: Sequence[OwnedPlugin] = ()  # as of the last view
        self._openings = 0
        self._cause: ClusterError | None = None  # the latest, while the head is lost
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
        return self.wait(lambda _: True)

    def wait(
        self, condition: Callable[[ClusterView], bool], timeout: float = math.inf
    ) -> ClusterView:
        """The first view that meets the condition."""
        check_not_forked()
        with self._condition:
            if not self._condition.wait_for(
                lambda: self.error or (self.view.version >= 0 and condition(self.view)),
                min(timeout, threading.TIMEOUT_MAX),
            ):
                raise DeadlineExceeded(f"the backends did not start within {timeout:g} s")
            if self.error:
                raise self.error
            return self.view

    def wait_for(self, future: Future[Any], timeout: float = math.inf) -> None:
        future.add_done_callback(self._notify)
        self.wait(lambda _: future.done(), timeout)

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
        self._wait_for_version(version)
        return list(seats)

    def offer(self, slots: Mapping[str, Plugin | None]) -> None:
        """The first to claim an id has it. A plug-in that fails only warns."""
        version, errors = self.ask("offer", self.lease, slots)
        for error in errors:
            log.warning("a plug-in is left out: %s", error)
        self._wait_for_version(version)

    def unplug(self, backend: str | None) -> None:
        self._wait_for_version(self.ask("unplug", backend))

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls the controller, and again if the connection is lost before it answers."""
        while True:
            self.current()
            self.wait_for(answer := self.send(method, *arguments))
            if not ((error := answer.exception()) and is_unreachable(error)):
                return self._result(answer)
            time.sleep(RETRY_SECONDS)

    def uninterrupted(self, work: Callable[[], T]) -> T:
        """Repeats work that calls actors, until one connection has lasted through it."""
        while True:
            self.current()
            openings, result = self._openings, work()
            self.ask("host_status")
            if self._openings == openings:
                return result

    def send(self, method: str, *arguments: Any) -> Future[Any]:
        """Does not wait. With no connection, the future has failed."""
        sent = Future[Any]()
        with self._condition:
            self._check_ray()
            if self._actor is None:
                sent.set_exception(RayActorError())
            else:
                sent = getattr(self._actor, method).remote(*arguments).future()
        return sent

    def close(self) -> None:
        with self._condition:
            closing = self.send("close", self.lease)
            self._end(ClusterError("the runtime is closed"))
        wait([closing], CLOSE_SECONDS)

    def is_connected(self) -> bool:
        self._check_ray()
        return not self.error

    def _check_ray(self) -> None:
        """The program may shut Ray down itself, with this runtime still open."""
        if not self.has_ended and not object_store.is_connected():
            self._end(ClusterError("Ray was shut down"))

    def _follow(self) -> None:
        while not self.has_ended:
            relay = None
            try:
                relay = joined_relay()
                self._open()
                while not self.has_ended:
                    watching = self.send("watch", self.lease, self.view.version)
                    if view := self._within(watching, SILENCE_SECONDS):
                        self._set_view(view)
            except (ShoalError, OSError) as error:  # the second, if no relay can be started
                self._lose(relay, ClusterError(str(error)))

    def _open(self) -> None:
        for _ in range(OPEN_ATTEMPTS - 1):
            with suppress(ClusterError):
                return self._open_once()
            time.sleep(RETRY_SECONDS)
        return self._open_once()

    def _open_once(self) -> None:
        with self._condition:
            self._check_ray()
            if self.has_ended:
                return
            finding = run_in_ray(_find_controller)
        actor, job, self.node = self._within(finding, OPEN_SECONDS)
        with self._condition:
            self._actor = None if self.has_ended else actor
        opening = self.send("open", self.lease, job, self._settings, self._plugins)
        view = self._within(opening, OPEN_SECONDS)
        with self._condition:
            if self.has_ended:
                return
            if self._cause and self._timeout:
                log.warning("back in the cluster at %s", self.head)
            self.error = self._cause = None
            self._openings += 1
        object_store.is_head_lost.clear()
        self._set_view(view)
        self.want({})

    def _lose(self, relay: Relay | None, cause: ClusterError) -> None:
        self._check_ray()
        if self.has_ended:
            return
        if not relay_client.current:
            object_store.is_head_lost.set()
            self._end(cause)
            return
        if relay:
            relay.kill()
        with self._condition:
            previous, self._cause = self._cause, cause
            self._actor, self.view = None, ClusterView()
        if previous is None:
            threading.Thread(target=self._time_out, args=[self._openings], daemon=True).start()
        else:
            time.sleep(RETRY_SECONDS)
        self.changed()

    def _time_out(self, openings: int) -> None:
        """It counts ticks, so that time in which this process was suspended does not count."""

        def is_over() -> bool:
            return self.has_ended or self._openings > openings

        first, waited = self._cause, 0.0
        with self._condition:
            while waited < self._timeout:
                if waited % NOTICE_SECONDS == 0:
                    left = self._timeout - waited
                    log.warning("%s; waiting up to %.0f s for the head", self._cause, left)
                if self._condition.wait_for(is_over, min(self._timeout - waited, 1)):
                    return
                waited += 1
            if is_over():
                return
            self.error = first
            if waited:
                self.error = ClusterError(
                    f"{self._lost()} for over {self._timeout:g} s: {self._cause}"
                )
        self._notify()
        self.changed()

    def _wait_for_version(self, version: int) -> None:
        openings = self._openings  # another controller counts its views afresh
        self.wait(lambda view: view.version >= version or self._openings > openings)

    def _within(self, answer: Future[Any], seconds: int) -> Any:
        """It counts ticks too."""
        for _ in range(seconds):
            if wait([answer], 1).done:
                return self._result(answer)
            if self.has_ended:
                break
        raise self._lost()

    def _result(self, answer: Future[Any]) -> Any:
        if error := answer.exception():
            root = root_of(error)
            raise root if isinstance(root, ShoalError) else self._lost() from root
        return answer.result()

    def _lost(self) -> ClusterError:
        return ClusterError(f"lost the cluster's head at {self.head}")

    def _set_view(self, view: ClusterView) -> None:
        self.view, self._plugins = view, view.plugins
        self._notify()
        self.changed()

    def _end(self, error: ClusterError) -> None:
        with self._condition:
            if not self.has_ended:
                self.error, self.has_ended, self._actor = error, True, None
        self._notify()
        self.changed()

    def _notify(self, _: object = None) -> None:
        with self._condition:
            self._condition.notify_all()


def _find_controller() -> tuple[Any, str, str]:
    """The controller, which is started if need be, and the ids of the caller's job and node."""
    options = {"name": "controller", "namespace": "shoal", "lifetime": "detached"}
    actor = _Controller.options(get_if_exists=True, **options).remote()
    context = ray.get_runtime_context()
    return actor, context.get_job_id(), context.get_node_id()
