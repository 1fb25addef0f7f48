"""The real dispatch thread and real backend actors, with the test in the place of Ray and time.

A call to an actor waits in `FakeCluster.calls` until the test runs it, in any order.
"""

import math
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

from ray.exceptions import ActorDiedError

from shoal.api.arguments import model_file
from shoal.api.remote import PreparedNetwork
from shoal.cluster.driver import model_loader
from shoal.cluster.driver.deployment import Deployment, PlacementOptions
from shoal.cluster.driver.dispatch_thread import DispatchThread
from shoal.cluster.driver.event_loop import EventLoop
from shoal.cluster.protocol.state import (
    ActorSpec,
    BackendSettings,
    Board,
    ClusterView,
    Seat,
    SeatState,
)
from shoal.cluster.ray_runtime import object_store
from shoal.cluster.worker import actor
from shoal.scheduler.stats import StatsCollector


class Reference(Future):
    def future(self):
        return self


def put(value):
    reference = Reference()
    reference.set_result(value)
    return reference


class ManualLoop(EventLoop):
    """An exception that reaches the loop itself fails the test."""

    def __init__(self):
        super().__init__(lambda: self.time)
        self.time = 0.0

    def start(self, step, on_error):
        self.step, self.on_error = step, on_error

    def run_turn(self):
        def fail(error):
            raise error

        return self.turn(self.step, fail, -math.inf)

    def run_until_idle(self):
        while self.run_turn() <= self.time or not self._events.empty():
            pass


class Handle:
    def __init__(self, cluster, source, board):
        self._cluster, self._id, self.is_dead = cluster, uuid4().hex, False
        self._actor_id = SimpleNamespace(hex=lambda: self._id)
        self.real = actor.BackendActor()
        self.real._id = self._id
        with (
            mock.patch.object(actor, "calibrated_speed", lambda *_: None),
            mock.patch.object(actor, "node_file", lambda name: cluster.files / f"{name}-{board}"),
        ):
            started = self.real.start(ActorSpec("", source, BackendSettings(1)), board, True)
        self.real._device.watch = nullcontext  # there is no supervisor to hear of a compile
        self.advert = started.advert

    def __getattr__(self, method):
        return Method(self._cluster, self, method)


class Method:
    def __init__(self, cluster, handle, name, returns=1):
        self.cluster, self.handle, self.name, self.returns = cluster, handle, name, returns

    def options(self, num_returns):
        return Method(self.cluster, self.handle, self.name, num_returns)

    def remote(self, *arguments):
        if self.name == "run":
            self.cluster.on_send(arguments[0][1])
        references = [Reference() for _ in range(self.returns)]
        self.cluster.calls.append((self, arguments, references))
        return references if self.returns > 1 else references[0]

    def call(self, arguments):
        if self.handle.is_dead:
            error = ActorDiedError()
            error.actor_id = self.handle._id
            raise error
        values = [a.result() if isinstance(a, Reference) else a for a in arguments]
        result = getattr(self.handle.real, self.name)(*values)
        return result if self.returns > 1 else [result]


class FakeCluster(ExitStack):
    """It is the dispatch thread's controller too."""

    node, error = "node", None

    def __init__(self, boards, sources, lane_timeout):
        super().__init__()
        fake = SimpleNamespace(
            put=put,
            get=lambda reference, timeout: reference.result(),
            ObjectRef=Reference,
            is_initialized=lambda: True,
            get_runtime_context=lambda: SimpleNamespace(get_actor_id=str),
        )
        for module in (object_store, actor):
            self.enter_context(mock.patch.object(module, "ray", fake))
        self.enter_context(mock.patch.object(actor, "record_crashes"))  # it needs Ray's log folder
        self.enter_context(mock.patch.object(actor, "be_killed_first"))
        self.files = Path(self.enter_context(TemporaryDirectory()))
        self.calls, self.handles, self.on_send = [], {}, lambda data: None
        self.view = ClusterView(0, tuple(Board(name, self.node) for name in boards))
        self.loop = ManualLoop()
        self.dispatch = DispatchThread(self, lane_timeout, self.loop)
        for board in boards:
            for source in sources:
                self.start(board, source)

    def want(self, wanted):
        self._publish(wanted={**self.view.wanted, **wanted})

    def is_connected(self):
        return True

    def start(self, board, source, crash=None):
        """A new actor takes the place of the one that the board had, which `crash` may explain."""
        self.handles[board, source] = Handle(self, source, board)
        seats = (
            Seat(board, h.advert.backend, "", SeatState.READY, advert=h.advert, actor=h)
            for (board, _), h in self.handles.items()
        )
        self._publish(seats=tuple(replace(seat, crash=crash) for seat in seats))

    def prepare(self, model, backends):
        dispatch = self.dispatch
        loader = model_loader.ModelLoader(
            model.graph, f"{uuid4().hex}/", partial(model_file, model), {}
        )
        options, stats = PlacementOptions(backends), StatsCollector()
        deployment = Deployment(loader, options, dispatch.actors, dispatch.dispatcher, stats)
        self.loop.post(dispatch.add, deployment)
        return PreparedNetwork(model, dispatch, deployment, "medium", None)

    def run_call(self, index=0):
        """One of those whose arguments are there."""
        ready = [
            call
            for call in self.calls
            if all(a.done() for a in call[1] if isinstance(a, Reference))
        ]
        method, arguments, references = chosen = ready[index % len(ready)]
        self.calls = [call for call in self.calls if call is not chosen]
        try:
            for reference, value in zip(references, method.call(arguments), strict=True):
                reference.set_result(value)
        except Exception as error:
            for reference in references:
                reference.set_exception(error)

    def run_until_idle(self):
        self.loop.run_until_idle()
        while self.calls:
            self.run_call()
            self.loop.run_until_idle()

    def _publish(self, **changes):
        self.view = replace(self.view, version=self.view.version + 1, **changes)
        self.changed()
