"""A job's rows as JSON Lines on standard output. No record is kept, so nothing resumes."""

import sys
from collections.abc import Mapping, Sequence

from shoal.graph.errors import ShoalError
from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.sinks.formats import JsonLines
from shoal.jobs.sinks.record import Entry
from shoal.jobs.sinks.results import State
from shoal.jobs.sources.items import Id, Item
from shoal.scheduler.plan import Route


class Stream:
    """It takes the place of `Results`, as those of a job with no earlier rows."""

    changed = outdated = 0
    missing: Sequence[Id] = ()
    prune = False

    def __init__(self, count: int) -> None:
        self.states = bytearray(count)
        self._format = JsonLines()
        self._out = sys.stdout

    def start(self) -> None:
        self._out.flush()

    def keep(self, position: int) -> bool:
        return False

    def entry(self, item: Item, answer: Answer, route: Route) -> Entry:
        row = self._format.encode(item.id, answer.fields)
        return Entry(item.id, item.stamp, None if answer.failed else answer.ranking, row)

    def save(self, entries: Mapping[int, Entry]) -> None:
        data = b"".join(entry.row for entry in entries.values())
        try:
            if hasattr(self._out, "buffer"):  # UTF-8 in any locale
                self._out.buffer.write(data)
            else:  # a notebook's
                self._out.write(data.decode())
            self._out.flush()
        except OSError as error:
            raise ShoalError(f"cannot write standard output: {error.strerror}") from error
        for position, entry in entries.items():
            self.states[position] = State.FAILED if entry.ranking is None else State.DONE

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass
