"""Starts one backend's actor on one board, watches its heartbeats, and restarts it."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.backends.host.plugins import Plugin
from shoal.cluster.protocol.state import ActorSpec, Board, Crash, Hang, Seat, SeatState
from shoal.cluster.ray_runtime.errors import actor_id, cause_of, is_crash
from shoal.cluster.ray_runtime.memory import BACKEND_BYTES
from shoal.cluster.worker.actor import BackendActor, ProcessStatus
from shoal.cluster.worker.watchdog import HEARTBEAT_SECONDS, Heartbeat

# A backend is disabled after this many failures in a row, with no good batch between them.
MAX_FAILURES = 7
MAX_START_FAILURES = 2  # if it has never been ready
HANG_WEIGHT = 2  # a hang wastes more time than a crash
RESET_SECONDS = 600.0  # an actor that runs for this long resets the count too
BUILT_IN_START_SECONDS = 300.0  # also for a process to start, on a board that is overloaded
DRAIN_SECONDS = 30.0
MEMORY_WAIT_SECONDS = 30  # for half of what the last actor had; then the least will do
NOTICE_SECONDS = 0.2  # for drivers to hear of a hang before their calls fail
CALLS_AT_ONCE = 32

_Actor = ray.remote(
    # With no CPU at all, Ray may place a new actor on a node that has died unnoticed.
    num_cpus=0.01,
    max_concurrency=CALLS_AT_ONCE,
    concurrency_groups={"heartbeat": 1},  # so that it does not queue behind work
    allow_out_of_order_execution=True,
    enable_task_events=False,
)(BackendActor)


class _Hung(Exception):
    def __init__(self, seconds: float, task: str = "") -> None:
        super().__init__(f"it hung{task and ' in '}{task} past its timeout of {seconds:g} s")
        self.seconds = seconds


class Supervisor:
    """`seat` is the actor's current state, and `changed` is called after each change to it."""

    def __init__(
        self, board: Board, spec: ActorSpec, named: bool, changed: Callable[[], None]
    ) -> None:
        self.board, self.spec, self.named = board, spec, named
        self.ids: tuple[str, ...] = ()  # of all the backends in its plug-in, once that is imported
        self.device_count = 1
        self.is_disabled = False
        source = spec.source
        name, plugin = (source.origin,) * 2 if isinstance(source, Plugin) else (source, None)
        self.seat = Seat(board.name, name, spec.key, plugin=plugin, device=spec.device)
        self._changed = changed
        self._failures = 0
        self._actor: Any = None
        self._status: ProcessStatus | None = (
            None  # as it started, but with the latest count of kills
        )
        self._task = asyncio.create_task(self._supervise())

    def drain(self) -> "asyncio.Task[None]":
        """Lets the actor finish what it has, and ends it."""
        if self.seat.state is SeatState.READY:
            self.seat = replace(self.seat, state=SeatState.DRAINING)
        return asyncio.create_task(self._drain())

    def stop(self) -> None:
        self._task.cancel()

    async def _drain(self) -> None:
        if self.seat.state is SeatState.DRAINING:
            with suppress(RayError, _Hung):
                await _answer(self.seat.actor.drain.remote(), DRAIN_SECONDS)
        self.stop()

    async def _supervise(self) -> None:
        if self.seat.device_type == "gpu" and not (self.named or self.board.may_have_gpu):
            return self._update(state=SeatState.ABSENT, reason="this board has no GPU")
        self._launch()
        try:
            while reason := await self._run(self._actor):
                if self.seat.advert is None:
                    reason += " as it started"
                limit = MAX_FAILURES if self.seat.advert else MAX_START_FAILURES
                if self._failures >= limit or self.seat.state is SeatState.DRAINING:
                    self.is_disabled = True
                    reason = f"disabled after repeated failures: {reason}"
                    return self._update(state=SeatState.ABSENT, reason=reason, actor=None)
                self._update(state=SeatState.RESTARTING, reason=reason, actor=None)
        finally:
            ray.kill(self._actor)

    def _launch(self) -> None:
        """A new actor takes the place of the last."""
        if self._actor is not None:
            ray.kill(self._actor)
        here = NodeAffinitySchedulingStrategy(self.board.node, soft=False)
        self._actor = _Actor.options(scheduling_strategy=here).remote()

    async def _run(self, actor: Any) -> str | None:
        """Returns why it failed, with the next one launched, or None if it cannot run here."""
        try:
            if not await self._start(actor):
                return None
            reason = await self._follow(actor)
        except RayError as error:
            if is_crash(error):
                return await self._crashed(actor)
            reason = cause_of(error)
        except _Hung as hang:
            reason = str(hang)
            self._failures += HANG_WEIGHT - 1
            self._update(hang=Hang(actor_id(actor), reason, hang.seconds))
            await asyncio.sleep(NOTICE_SECONDS)
        self._failures += 1
        self._launch()
        return reason

    async def _crashed(self, actor: Any) -> str:
        """Only the board knows the cause, so the next actor there is asked."""
        crash = Crash(actor_id(actor))
        if self.seat.state is SeatState.READY:
            self._update(state=SeatState.RESTARTING, reason=crash.reason, actor=None)
        self._launch()
        if self._status:
            with suppress(RayError, _Hung):
                asking = self._actor.crash_of.remote(crash.actor, self._status)
                crash = await _answer(asking, BUILT_IN_START_SECONDS)
        self.seat = replace(self.seat, crash=crash)
        # A backend that has run before is not broken for lack of memory.
        if not (crash.is_out_of_memory and self.seat.advert):
            self._failures += 1
        return crash.reason

    async def _wait_for_memory(self, actor: Any) -> None:
        """After a kill for memory. If another program has it, good work would be killed again."""
        crash, before = self.seat.crash, self._status
        for waited in itertools.count():
            self._status = now = await _answer(actor.status.remote(), BUILT_IN_START_SECONDS)
            if not (before and crash and crash.is_out_of_memory):
                return
            is_expected = waited < MEMORY_WAIT_SECONDS  # drivers wait for a seat that restarts
            wanted = max(before.available_memory // 2 if is_expected else 0, BACKEND_BYTES)
            if now.available_memory >= wanted:
                return
            state = SeatState.RESTARTING if is_expected else SeatState.ABSENT
            reason = f"out of memory: it waits for {wanted / 1e6:,.0f} MB to be available"
            if (state, reason) != (self.seat.state, self.seat.reason):
                self._update(state=state, reason=reason)
            await asyncio.sleep(1)

    async def _start(self, actor: Any) -> bool:
        """Returns whether the backend can run here."""
        await self._wait_for_memory(actor)
        seconds = self.spec.settings.start_timeout if self.seat.plugin else BUILT_IN_START_SECONDS
        starting = actor.start.remote(self.spec, self.board.name, self.named)
        started = await _answer(starting, seconds)
        if started.ids:
            self.ids, self.device_count = started.ids, started.device_count
            self.seat = replace(self.seat, backend=started.ids[self.spec.index])
        if started.advert is None:
            self._update(state=SeatState.ABSENT, reason=started.reason, actor=None)
            return False
        self._update(
            state=SeatState.READY,
            reason="",
            only_named=started.only_named,
            advert=started.advert,
            actor=actor,
        )
        return True

    async def _follow(self, actor: Any) -> str:
        """Returns only if the device is lost, with the reason."""
        heartbeat, started_at = Heartbeat(), monotonic()
        ask = actor.heartbeat.options(concurrency_group="heartbeat")
        while not heartbeat.loss:
            try:
                heartbeat = await _answer(ask.remote(), heartbeat.timeout, 2 * HEARTBEAT_SECONDS)
            except _Hung:
                heartbeat = heartbeat._replace(has_worked=False, has_hung=True)
            if self._status and not heartbeat.has_hung:
                self._status = self._status._replace(oom_kills=heartbeat.oom_kills)
            if heartbeat.has_worked or monotonic() - started_at > RESET_SECONDS:
                self._failures = 0
            if heartbeat.has_hung:
                raise _Hung(heartbeat.timeout, heartbeat.task)
        return heartbeat.loss

    def _update(self, **changes: Any) -> None:
        self.seat = replace(self.seat, **changes)
        self._changed()


async def _answer(call: Any, seconds: float, grace: float = 0.0) -> Any:
    """It counts ticks, so that time in which the controller was suspended does not count."""
    answer, ticks = asyncio.wrap_future(call.future()), 0
    try:
        while ticks < seconds + grace:
            await asyncio.wait([answer], timeout=1)
            if answer.done():
                return answer.result()
            ticks += 1
        raise _Hung(seconds)
    finally:
        answer.cancel()
