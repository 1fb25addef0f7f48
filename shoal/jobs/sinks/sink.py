"""What a job asks of the place where its rows go."""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import repeat
from typing import Any, NamedTuple, Self

from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.preprocess.splitter import Place
from shoal.jobs.sinks.formats import Format
from shoal.jobs.sinks.record import Entry, PieceRows
from shoal.jobs.sources.items import Id, Item
from shoal.scheduler.plan import Route

Saved = Sequence[tuple[int, Entry]]  # each after its input's position


class State(IntEnum):
    LEFT = 0
    DONE = 1
    FAILED = 2  # its one row is an error
    MANY = 3  # done, and its rows are counted with its pieces


class EncodedRows(NamedTuple):
    rankings: Sequence[tuple[int, ...]]
    rows: Sequence[bytes]


class Resuming(NamedTuple):
    """Each field is the flag of the same name."""

    overwrite: bool = False
    retry_failed: bool = False
    keep_rows: bool = False
    prune: bool = False
    redo: Collection[str] = ()


class Sink:
    """As it is, that of a job with no earlier rows. A subclass stores them."""

    takes_any_order = False  # whether it puts rows that come late where they belong

    def __init__(self, count: int, format: Format) -> None:
        self.states = bytearray(count)  # a State for each input
        self.changed = 0  # inputs to run again, as they are not what their rows were made from
        self.redone = 0  # rows to make again for the backend that made them
        self.outdated = 0  # changed inputs beyond the limit, which keep their rows
        self.missing: list[Id] = []  # rows whose input is gone or out of reach
        # Of the inputs that are left, the pieces that are done.
        self.finished_pieces: dict[int, set[int]] = {}
        self.piece_rows = self.piece_errors = 0  # of all the pieces that are done
        self.format = format
        self._last_pieces: dict[int, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def resume(self, total: int) -> None:
        """Takes up the rows of an earlier run, to go on with the first `total` inputs."""

    def start(self) -> None:
        """Nothing is changed before this."""

    def finish(self) -> None:
        pass

    def keep(self, position: int, piece: int = 0) -> bool:
        """For an input that cannot be read from that piece on: gives it back its earlier rows."""
        return False

    def state_after(self, id: Id, piece: int) -> bytes | None:
        """A stateful model's, at the end of a finished piece."""
        return None

    def rankings(self, count: int) -> Iterator[list[int] | None]:
        """None for an input that failed, or whose scores could not be ranked."""
        return iter(())

    def rows(self, count: int) -> Iterator[dict[str, Any]]:
        return iter(())

    def entry(self, item: Item, answer: Answer, route: Route) -> tuple[Entry, Answer]:
        """An input's one row, and the answer that it holds."""
        self._remove_files(item, None)
        row, answer = self._encoded(item.id, None, {}, answer)
        ranking = None if answer.failed else answer.ranking
        return Entry(item.id, item.stamp, ranking, row, _named(route)), answer

    def entries(
        self, ids: Sequence[Id], stamps: Sequence[str], encoded: EncodedRows, route: Route
    ) -> Iterator[Entry]:
        """For rows that a board has encoded."""
        return map(Entry, ids, stamps, *encoded, repeat(_named(route)))

    def piece_entry(
        self, item: Item, piece: PieceRows, answers: Sequence[tuple[Place, Answer]], route: Route
    ) -> tuple[Entry, list[Answer]]:
        """Fills in the piece's rows. Also returns the errors among them."""
        self._remove_files(item, piece.number)
        encoded = [self._encoded(item.id, piece.number, *placed) for placed in answers]
        errors = [answer for _, answer in encoded if answer.failed]
        piece = piece._replace(rows=[row for row, _ in encoded], errors=len(errors))
        return Entry(item.id, item.stamp, (), b"", _named(route), piece), errors

    def save(self, entries: Saved) -> None:
        """A subclass calls it once they are stored."""
        for position, entry in entries:
            if (piece := entry.piece) is None:
                self.states[position] = State.FAILED if entry.ranking is None else State.DONE
                continue
            self.piece_rows += len(piece.rows)
            self.piece_errors += piece.errors
            finished = self.finished_pieces.setdefault(position, set())
            finished.add(piece.number)
            if piece.is_last or piece.is_retried:
                self._last_pieces[position] = piece.number
            if len(finished) > self._last_pieces.get(position, len(finished)):
                self._close_pieces(position)

    def _close_pieces(self, position: int) -> None:
        self.states[position] = State.MANY
        self.finished_pieces.pop(position, None)
        self._last_pieces.pop(position, None)

    def _encoded(
        self, id: Id, piece: int | None, place: Place, answer: Answer
    ) -> tuple[bytes, Answer]:
        try:
            fields = self._with_files(id, piece, place, answer)
            return self.format.encode(id, place | fields if place else fields), answer
        except (TypeError, ValueError) as error:
            answer = Answer.failure(f"the result cannot be stored: {error}")
            return self.format.encode(id, place | answer.fields), answer

    def _remove_files(self, item: Item, piece: int | None) -> None:
        """Those of the rows that this one is to replace."""

    def _with_files(
        self, id: Id, piece: int | None, place: Place, answer: Answer
    ) -> dict[str, Any]:
        """Writes the answer's side files, and returns its fields with their names."""
        return answer.fields


@cache
def _named(route: Route) -> str | None:
    return ",".join(f"{board}/{backend}" for board, backend in route) or None
