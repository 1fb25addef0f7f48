"""Saves rows a few times a second, even while the job waits for a slow item."""

import threading
from collections.abc import Callable
from typing import Self

from shoal.jobs.sinks.record import Entry
from shoal.jobs.sinks.sink import Saved

PERIOD_SECONDS = 0.25
MOST_BYTES = 4 * 2**20
MOST_ROWS = 20_000


class Saver:
    """Calls `save` on a thread of its own, which Ctrl-C does not reach. `add` waits while too
    much is unsaved, and raises what `save` raised."""

    def __init__(self, save: Callable[[Saved], None], tick: Callable[[], None]) -> None:
        self._save = save
        self._tick = tick
        self._changed = threading.Condition()
        self._rows: list[tuple[int, Entry]] = []
        self._room = 0  # in bytes; none at first, so that the first row shows at once
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="shoal-saver")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def add(self, entries: Saved, nbytes: int) -> None:
        with self._changed:
            self._rows += entries
            self._room -= nbytes
            if self._is_full():
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._error or not self._is_full())
        if self._error:
            raise self._error

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        if self._error and kind is None:
            raise self._error

    def _is_full(self) -> bool:
        return self._room < 0 or len(self._rows) >= MOST_ROWS

    def _run(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                self._changed.wait_for(lambda: self._closing or self._is_full(), PERIOD_SECONDS)
                rows, self._rows, closing = self._rows, [], self._closing
                if rows:
                    self._room = MOST_BYTES
                self._changed.notify_all()
            try:
                if rows:
                    self._save(rows)
                self._tick()
            except Exception as error:
                with self._changed:
                    self._error, closing = error, True
                    self._changed.notify_all()
