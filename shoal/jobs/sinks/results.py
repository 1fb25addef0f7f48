"""A job's rows: the results file, kept in step with the resume record and the side files."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from shoal.backends.files import replacing
from shoal.graph.errors import InputError
from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.preprocess.splitter import Place
from shoal.jobs.settings import START_OVER, Settings
from shoal.jobs.sinks.folders import MASKS, Folder
from shoal.jobs.sinks.formats import Format
from shoal.jobs.sinks.npy import write_ids
from shoal.jobs.sinks.paths import Paths, writing
from shoal.jobs.sinks.record import Entry, Record, StoredPiece
from shoal.jobs.sinks.side_files import Owner, SideFiles
from shoal.jobs.sinks.sink import Resuming, Saved, Sink, State
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import Id, Item, is_absent, is_same_file


class Results(Sink):
    """Locks the files, and changes nothing in them until `start`.

    A row leaves the record only when another replaces it, or when it is pruned.
    """

    takes_any_order = True

    def __init__(
        self,
        paths: Paths,
        inputs: Inputs,
        format: Format,
        folders: Sequence[Folder],
        settings: Settings,
        resuming: Resuming,
    ) -> None:
        super().__init__(len(inputs), format)
        self._paths = paths
        self._inputs = inputs
        self._settings = settings
        self._resuming = resuming
        self._folders = folders
        self._files = SideFiles(paths.results.parent, folders)
        self._afresh = True
        self._has_good_row = bytearray(len(inputs))  # in the record, whatever the state
        self._earlier_pieces: dict[int, list[StoredPiece]] = {}  # of the inputs that are left
        self._replaced: set[Id] = set()  # changed inputs, whose pieces' files are still there
        self._old_ids: dict[Id, Id] = {}  # by new id, where an INPUT is now spelled otherwise
        self._unlisted: dict[Id | None, list[Id]] = {}  # rows of no item, by the item before them
        self._dropped: list[Id] = []
        self._last = -1, 0  # a position and a piece: what comes before them cannot be appended
        self._needs_rewrite = False
        for folder in folders:
            folder.check(overwrite=resuming.overwrite)
        with writing(paths.results):
            paths.results.parent.mkdir(parents=True, exist_ok=True)
        self._record = Record(paths.record, overwrite=resuming.overwrite)

    def __exit__(self, *_: object) -> None:
        self._record.close()

    def resume(self, total: int) -> None:
        if self._resuming.overwrite or not self._has_earlier_run():
            return
        record, keep_rows = self._record, self._resuming.keep_rows
        self._settings.take_over(record.settings(), self._paths.results, keep_rows=keep_rows)
        with self._paths.results.open("rb") as file:
            if not self.format.wrote(file, record.all_rows):
                raise InputError(
                    f"{self._paths.results} holds what Shoal did not write: {START_OVER}"
                )
        self._afresh = False
        for id, piece, row in record.owned_rows() if self._folders else ():
            self._files.adopt((id, piece), self.format.decode(row))
        self._old_ids = self._settings.old_ids(record.ids(), (item.id for item in self._inputs))
        for new, old in self._old_ids.items():
            self._files.rename(old, new)
        if self._take_states(total) < len(record):
            self._find_unlisted()

    def _has_earlier_run(self) -> bool:
        paths = self._paths
        if not self._record.is_blank:
            return paths.results.exists()
        taken = [folder.path for folder in self._folders if folder.has_files()]
        files = filter(None, (paths.results, paths.ids))
        taken[:0] = (file for file in files if file.exists() and file.stat().st_size)
        if taken:
            raise InputError(f"{taken[0]} exists, with no record that Shoal wrote it: {START_OVER}")
        return False

    def _take_states(self, total: int) -> int:
        """Returns how many items have a row."""
        found = 0
        states = self._record.states(self._old_ids.get(item.id, item.id) for item in self._inputs)
        for position, (item, stored) in enumerate(zip(self._inputs, states, strict=True)):
            if stored is None:
                continue
            found += 1
            stamp, failed, made_by, has_pieces = stored
            is_same = is_same_file(stamp, item.stamp)
            self._has_good_row[position] = is_same and not failed
            old_id = self._old_ids.get(item.id, item.id)
            pieces = self._record.pieces(old_id) if has_pieces else []
            if is_same and is_absent(item.stamp) and not is_absent(stamp):  # a list names it
                self.missing.append(item.id)
                again = self._resuming.prune
            elif position >= total:
                self.outdated += stamp != item.stamp
                again = False
            elif stamp != item.stamp:
                self.changed += bool(stamp)
                self._replaced.update([item.id] if pieces else ())
                again = True
            elif pieces:
                again = self._take_pieces(position, item.id, pieces)
            else:
                again = self._must_run((item.id, None), 1, failed, made_by)
            if pieces and not again:
                self.states[position] = State.MANY
                self._count(pieces if position < total else ())
            elif not again:
                self.states[position] = State.FAILED if failed else State.DONE
        return found

    def _must_run(self, owner: Owner, rows: int, failed: bool, made_by: str | None) -> bool:
        """For rows whose input has not changed."""
        resuming = self._resuming
        if resuming.redo and _is_made_by(made_by, resuming.redo):
            self.redone += rows
            return True
        if failed and (resuming.retry_failed or resuming.keep_rows):
            return True
        return bool(self._folders) and self._files.need_repair(owner)

    def _take_pieces(self, position: int, id: Id, pieces: list[StoredPiece]) -> bool:
        """Returns whether any is left. With state, so are all those after the first that is."""
        last = pieces[-1]
        kept = [
            p for p in pieces if not self._must_run((id, p.number), p.size, p.errors > 0, p.made_by)
        ]
        if last.errors and not last.is_last:  # it may only say that the file was out of reach
            kept = [piece for piece in kept if piece is not last]
        if any(piece.has_state for piece in pieces):
            kept = [piece for at, piece in enumerate(kept) if piece.number == at]
        if last.is_last and len(kept) > last.number:
            return False
        if last.is_last and last in kept:
            self._last_pieces[position] = last.number
        self._earlier_pieces[position] = pieces
        self.finished_pieces[position] = {piece.number for piece in kept}
        self._count(kept)
        return True

    def _count(self, pieces: Iterable[StoredPiece]) -> None:
        for piece in pieces:
            self.piece_rows += piece.size
            self.piece_errors += piece.errors

    def _find_unlisted(self) -> None:
        listed = {item.id for item in self._inputs}
        new_ids = {old: new for new, old in self._old_ids.items()}
        unlisted, before = defaultdict(list), None
        for id in self._record.ids():
            if id in listed or id in new_ids:
                before = new_ids.get(id, id)
            elif next(self._record.entries(id))[1:3] == ("", None):  # it only says "out of reach"
                self._dropped.append(id)
            else:
                unlisted[before].append(id)
        self.missing += chain.from_iterable(unlisted.values())
        self._unlisted = {} if self._resuming.prune else unlisted

    def start(self) -> None:
        """From here on, the file holds the rows that are finished, and only those.

        It never holds one that the record lacks, so a crash at any step can be resumed.
        """
        record, settings = self._record, self._settings.values
        if self._afresh:
            with writing(self._paths.results):
                self._paths.results.unlink(missing_ok=True)
            if not record.is_blank:  # the earlier job may have made masks, though this one does not
                Folder(MASKS, self._paths.masks, self._paths.results).clear()
            for folder in self._folders:
                folder.clear()
        record.start(settings if self._afresh else {}, afresh=self._afresh)
        for folder in self._folders:
            folder.claim()
        record.add(e for new, old in self._old_ids.items() for e in self._renamed(old, new))
        pruned = self.missing if self._resuming.prune else ()
        dropped = [*self._dropped, *self._old_ids.values(), *pruned]
        if self.format.appends or self._afresh or dropped:
            self._rewrite()
        else:
            self._needs_rewrite = True
        for id in dropped:
            for owner in self._files.owners(id):
                self._files.remove(owner)
        record.update(settings, dropped)
        end = len(self.states if self._unlisted else self.states.rstrip(bytes([State.LEFT])))
        begun = ((at, max(pieces)) for at, pieces in self.finished_pieces.items() if pieces)
        self._last = max([(end, 0), *begun])

    def _renamed(self, old: Id, new: Id) -> Iterator[Entry]:
        for entry in self._record.entries(old):
            rows = [self.format.renamed(row, old, new) for row in entry.rows]
            if entry.piece:
                yield entry._replace(id=new, piece=entry.piece._replace(rows=rows))
            else:
                yield entry._replace(id=new, row=rows[0])

    def keep(self, position: int, piece: int = 0) -> bool:
        earlier = self._earlier_pieces.get(position, [])
        is_past_them = piece > (earlier[-1].number if earlier else 0)
        if self._resuming.prune or not self._has_good_row[position] or is_past_them:
            return False
        counted = self.finished_pieces.get(position, ())
        self._count(p for p in earlier if p.number >= piece and p.number not in counted)
        self._close_pieces(position)
        self.states[position] = State.MANY if earlier else State.DONE
        self._needs_rewrite = True
        return True

    def state_after(self, id: Id, piece: int) -> bytes | None:
        return self._record.state(self._old_ids.get(id, id), piece)

    def _remove_files(self, item: Item, piece: int | None) -> None:
        if not self._folders:
            return
        replaces_all = piece is None or item.id in self._replaced
        self._replaced.discard(item.id)
        for owner in self._files.owners(item.id) if replaces_all else [(item.id, piece)]:
            self._files.remove(owner, keeps_corrections=True)

    def _with_files(
        self, id: Id, piece: int | None, place: Place, answer: Answer
    ) -> dict[str, Any]:
        if not answer.files:
            return answer.fields
        return self._files.write((id, piece), _stem(id, place), answer.fields, answer.files)

    def save(self, entries: Saved) -> None:
        """Side files reach the disk, then the record, then the file."""
        owners = [
            ((entry.id, entry.piece and entry.piece.number), entry.ranking is None)
            for _, entry in (entries if self._folders else ())
        ]
        self._files.sync(owner for owner, failed in owners if not failed)
        self._record.add(entry for _, entry in entries)
        super().save(entries)
        places = [self._last, *((at, e.piece.number if e.piece else 0) for at, e in entries)]
        self._needs_rewrite |= places != sorted(places) or not self.format.appends
        self._last = max(places)
        if self.format.appends:
            with writing(self._paths.results), self._paths.results.open("ab") as file:
                file.write(b"".join(row for _, entry in entries for row in entry.rows))
        for owner in (owner for owner, failed in owners if failed):
            self._files.remove(owner)

    def finish(self) -> None:
        """Puts rows that came late, such as those of new files, where they belong."""
        try:
            self._settings.note_hooks()
            self._record.update(self._settings.values)
        finally:
            if self._needs_rewrite:
                self._rewrite()

    def rankings(self, count: int) -> Iterator[list[int] | None]:
        stored = self._record.rankings(item.id for item in islice(self._inputs, count))
        return (ranking or None for ranking in stored)

    def rows(self, count: int) -> Iterator[dict[str, Any]]:
        stored = self._record.rows((item.id, None) for item in islice(self._inputs, count))
        return map(self.format.decode, stored)

    def _wanted(self) -> Iterator[tuple[Id, list[int] | None]]:
        """The ids that the file is to hold, in order; with the pieces, if not all are done."""
        yield from ((id, None) for id in self._unlisted.get(None, ()))
        end = len(self.states if self._unlisted else self.states.rstrip(bytes([State.LEFT])))
        end = max([end, *(position + 1 for position in self.finished_pieces)])
        for position, item in enumerate(islice(self._inputs, end)):
            if self.states[position]:
                yield item.id, None
            elif pieces := self.finished_pieces.get(position):
                yield item.id, sorted(pieces)
            yield from ((id, None) for id in self._unlisted.get(item.id, ()))

    def _rewrite(self) -> None:
        results, draft, ids = self._paths.results, self._paths.draft, self._paths.ids

        def rows() -> Iterator[bytes]:
            return self._record.rows(self._wanted())

        with writing(results):
            draft.unlink(missing_ok=True)  # it may be a link to another file
            with replacing(results, draft, durable=True) as file:
                if results.exists():
                    shutil.copymode(results, draft)
                self.format.write(file, rows)
                if ids:  # after a crash, no list is better than that of another matrix
                    ids.unlink(missing_ok=True)
            if ids:
                with replacing(ids, draft, durable=True) as file:
                    write_ids(file, rows)
        self._needs_rewrite = False


def _stem(id: Id, place: Place) -> Id:
    """The files of an input's many rows lie in a folder of its name."""
    numbers = [f"{value:06}" for name, value in place.items() if name in ("frame", "part")]
    return "/".join([str(id), *numbers]) if numbers else id


def _is_made_by(made_by: str | None, names: Collection[str]) -> bool:
    """Each name is BACKEND or BOARD/BACKEND."""
    stages = (made_by or "").casefold().split(",")
    return any(f"/{stage}".endswith(f"/{name.casefold()}") for stage in stages for name in names)
