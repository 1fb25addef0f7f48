"""One submitted item: its future, and its way from `submit` to the shell and back."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import time
from typing import Any, Self

import numpy as np

from shoal.api.buffers import Buffer, Contents
from shoal.api.items import error_for
from shoal.backends.failures import Failure
from shoal.cluster.driver.batch_call import ItemStream
from shoal.graph.errors import InputError
from shoal.scheduler.dispatch.state import WorkItem
from shoal.scheduler.stats import Timing, Trip


class Request(Future[dict[str, Any]]):
    """It can be cancelled until its result is here. Then `timing` says where its time went."""

    timing: Timing | None = None

    def __init__(self, courier: Executor, withdraw: Callable[[], None]) -> None:
        super().__init__()
        self._courier = courier
        self._withdrawals = [withdraw]

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with suppress(IndexError):  # only the first to cancel it
            self._withdrawals.pop()()
            self.set_running_or_notify_cancel()
        return True

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """Callbacks have a thread of their own, so that a slow one does not hold up dispatch."""
        if self.done():
            super().add_done_callback(lambda _: fn(self))
        else:
            super().add_done_callback(lambda _: self._hand_over(fn))

    def _hand_over(self, fn: Callable[[Self], object]) -> None:
        try:
            self._courier.submit(self.add_done_callback, fn)
        except RuntimeError:  # the main thread has ended, and executors with it
            self.add_done_callback(fn)


@dataclass(eq=False, slots=True)
class RequestItem(WorkItem):
    """The ticket of a request."""

    request: Any = None
    submitted: float = field(default_factory=time)
    fills: dict[str, tuple[Buffer, Contents]] = field(default_factory=dict)
    dump: Path | None = None

    def fill(self, buffers: Mapping[str, Buffer]) -> None:
        """From now on, those who read these buffers wait for this request."""
        for name, buffer in buffers.items():
            buffer.contents = Future()
            self.fills[name] = buffer, buffer.contents

    def succeed(self, outputs: dict[str, Any], timing: Timing) -> None:
        if self.dump:
            try:
                dump_arrays(self.dump, "output", list(outputs.values()))
            except InputError as error:
                return self.fail(error)
        for name, (buffer, contents) in self.fills.items():
            contents.set_result(outputs[name])
            outputs[name] = buffer
        request, self.request = self.request, None
        request.timing = timing
        with suppress(InvalidStateError):  # cancelled just now
            request.set_result(outputs)
        return None

    def fail(self, error: BaseException) -> None:
        request, self.request = self.request, None
        if request is None:
            return
        for _, contents in self.fills.values():
            contents.set_exception(InputError(f"the request that fills the buffer failed: {error}"))
        with suppress(InvalidStateError):
            request.set_exception(error)


@dataclass(eq=False, kw_only=True)
class RequestStream(ItemStream):
    def settle(
        self, tickets: Sequence[RequestItem], results: Sequence[Any], trip: Trip | None
    ) -> None:
        for claim, result in zip(tickets, results, strict=True):
            if trip is None or isinstance(result, Failure):
                claim.fail(error_for(result))
            else:
                claim.succeed(result, trip.timing(trip.sent - claim.submitted))


def dump_arrays(folder: Path, kind: str, values: Sequence[Any]) -> None:
    """Writes `kind_0.npy` and so on. A value that stays in a buffer is left out."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for at, value in enumerate(values):
            if isinstance(value, np.ndarray):
                np.save(folder / f"{kind}_{at}.npy", value)
    except OSError as error:
        raise InputError(f"cannot dump to {folder}: {error.strerror}") from error
