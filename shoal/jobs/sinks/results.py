"""A job's rows: the results file, kept in step with the resume record and the side files."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cache
from itertools import chain, islice
from typing import Any

from shoal.backends.files import replacing
from shoal.graph.errors import InputError
from shoal.jobs.postprocess.tasks import Answer
from shoal.jobs.settings import START_OVER, Settings
from shoal.jobs.sinks.folders import MASKS, Folder
from shoal.jobs.sinks.formats import Format
from shoal.jobs.sinks.npy import write_ids
from shoal.jobs.sinks.paths import Paths, writing
from shoal.jobs.sinks.record import Entry, Record
from shoal.jobs.sinks.side_files import SideFiles
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import Id, Item, is_absent, is_same_file
from shoal.scheduler.plan import Route


class State(IntEnum):
    LEFT = 0
    DONE = 1
    FAILED = 2


class Results:
    """Locks the files, and changes nothing in them until `start`.

    A row leaves the record only when another replaces it, or when it is pruned.
    """

    def __init__(
        self,
        paths: Paths,
        inputs: Inputs,
        format: Format,
        folders: Sequence[Folder],
        settings: Settings,
        *,
        overwrite: bool,
        prune: bool,
    ) -> None:
        self.states = bytearray(len(inputs))  # a State for each item
        self.changed = 0  # items to run again, as their content is not what their row was made from
        self.redone = 0  # items to run again for the backend that made their rows
        self.outdated = 0  # such items beyond the limit, which keep their rows
        self.missing: list[Id] = []  # rows whose input is gone or out of reach
        self.prune = prune
        self._paths = paths
        self._inputs = inputs
        self._settings = settings
        self._folders = folders
        self._files = SideFiles(paths.results.parent, folders)
        self._format = format
        self._afresh = True
        self._has_good_row = bytearray(len(inputs))  # in the record, whatever the state
        self._old_ids: dict[Id, Id] = {}  # by new id, where an INPUT is now spelled otherwise
        self._unlisted: dict[Id | None, list[Id]] = {}  # rows of no item, by the item before them
        self._dropped: list[Id] = []
        self._last = -1  # a row before this position cannot be appended
        self._needs_rewrite = False
        for folder in folders:
            folder.check(overwrite=overwrite)
        with writing(paths.results):
            paths.results.parent.mkdir(parents=True, exist_ok=True)
        self._record = Record(paths.record, overwrite=overwrite)

    def resume(
        self, total: int, *, retry_failed: bool, keep_rows: bool, redo: Collection[str] = ()
    ) -> None:
        """Takes up the rows of an earlier run, to go on with the first `total` items."""
        if not self._has_earlier_run():
            return
        record = self._record
        self._settings.take_over(record.settings(), self._paths.results, keep_rows=keep_rows)
        with self._paths.results.open("rb") as file:
            if not self._format.wrote(file, record.all_rows):
                raise InputError(
                    f"{self._paths.results} holds what Shoal did not write: {START_OVER}"
                )
        self._afresh = False
        if self._folders:
            for id, row in zip(record.ids(), record.all_rows(), strict=True):
                self._files.adopt(id, self._format.decode(row))
        self._old_ids = self._settings.old_ids(record.ids(), (item.id for item in self._inputs))
        for new, old in self._old_ids.items():
            self._files.rename(old, new)
        if self._take_states(total, retry_failed or keep_rows, redo) < len(record):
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

    def _take_states(self, total: int, retry_failed: bool, redo: Collection[str]) -> int:
        """Returns how many items have a row."""
        found = 0
        stored = self._record.states(self._old_ids.get(item.id, item.id) for item in self._inputs)
        for position, (item, state) in enumerate(zip(self._inputs, stored, strict=True)):
            if state is None:
                continue
            found += 1
            stamp, failed, made_by = state
            is_same = is_same_file(stamp, item.stamp)
            if (
                is_same and is_absent(item.stamp) and not is_absent(stamp)
            ):  # a list names it, but it is not there
                self.missing.append(item.id)
                again = self.prune
            elif position >= total:
                self.outdated += stamp != item.stamp
                again = False
            elif stamp != item.stamp:
                self.changed += bool(stamp)
                again = True
            elif redo and _is_made_by(made_by, redo):
                self.redone += 1
                again = True
            elif failed:
                again = retry_failed
            else:
                again = self._files.need_repair(item.id)
            self._has_good_row[position] = is_same and not failed
            if not again:
                self.states[position] = State.FAILED if failed else State.DONE
        return found

    def _find_unlisted(self) -> None:
        listed = {item.id for item in self._inputs}
        new_ids = {old: new for new, old in self._old_ids.items()}
        unlisted, before = defaultdict(list), None
        for id in self._record.ids():
            if id in listed or id in new_ids:
                before = new_ids.get(id, id)
            elif self._record.entry(id)[1:3] == ("", None):  # it only says "out of reach"
                self._dropped.append(id)
            else:
                unlisted[before].append(id)
        self.missing += chain.from_iterable(unlisted.values())
        self._unlisted = {} if self.prune else unlisted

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
        record.add(self._renamed(old, new) for new, old in self._old_ids.items())
        dropped = [*self._dropped, *self._old_ids.values(), *(self.missing if self.prune else ())]
        if self._format.appends or self._afresh or dropped:
            self._rewrite()
        else:
            self._needs_rewrite = True
        for id in dropped:
            self._files.remove(id)
        record.update(settings, dropped)
        finished = self.states.rstrip(bytes([State.LEFT]))
        self._last = len(self.states if self._unlisted else finished)

    def _renamed(self, old: Id, new: Id) -> Entry:
        entry = self._record.entry(old)
        return entry._replace(id=new, row=self._format.renamed(entry.row, old, new))

    def keep(self, position: int) -> bool:
        """For an item that cannot be read now: gives it back its earlier row, if it has one."""
        if self.prune or not self._has_good_row[position]:
            return False
        self.states[position] = State.DONE
        self._needs_rewrite = True
        return True

    def entry(self, item: Item, answer: Answer, route: Route) -> Entry:
        """Raises TypeError or ValueError for an answer that cannot be stored."""
        fields = answer.fields
        if self._folders and not answer.failed:
            fields = self._files.write(item.id, fields, answer.files)
        row = self._format.encode(item.id, fields)
        ranking = None if answer.failed else answer.ranking
        return Entry(item.id, item.stamp, ranking, row, _named(route))

    def save(self, entries: Mapping[int, Entry]) -> None:
        """Takes rows by position. Side files reach the disk, then the record, then the file."""
        failed = [entry.id for entry in entries.values() if entry.ranking is None]
        self._files.sync(entry.id for entry in entries.values() if entry.ranking is not None)
        self._record.add(entries.values())
        for position, entry in entries.items():
            self.states[position] = State.FAILED if entry.ranking is None else State.DONE
        if not self._format.appends or min(entries) < self._last:
            self._needs_rewrite = True
        if self._format.appends:
            with writing(self._paths.results), self._paths.results.open("ab") as file:
                file.write(b"".join(entry.row for entry in entries.values()))
        for id in failed:
            self._files.remove(id)

    def finish(self) -> None:
        """Puts rows that came late, such as those of new files, where they belong."""
        try:
            self._settings.note_hooks()
            self._record.update(self._settings.values)
        finally:
            if self._needs_rewrite:
                self._rewrite()

    def rankings(self, count: int) -> Iterator[list[int] | None]:
        """None for an item that failed, or whose scores could not be ranked."""
        stored = self._record.rankings(item.id for item in islice(self._inputs, count))
        return (ranking or None for ranking in stored)

    def rows(self, count: int) -> Iterator[dict[str, Any]]:
        stored = self._record.rows(item.id for item in islice(self._inputs, count))
        return map(self._format.decode, stored)

    def close(self) -> None:
        self._record.close()

    def _ids(self) -> Iterator[Id]:
        """Of the rows that the file is to hold, in order."""
        yield from self._unlisted.get(None, ())
        end = None if self._unlisted else len(self.states.rstrip(bytes([State.LEFT])))
        for item, state in islice(zip(self._inputs, self.states, strict=True), end):
            if state:
                yield item.id
            yield from self._unlisted.get(item.id, ())

    def _rewrite(self) -> None:
        results, draft, ids = self._paths.results, self._paths.draft, self._paths.ids

        def rows() -> Iterator[bytes]:
            return self._record.rows(self._ids())

        with writing(results):
            draft.unlink(missing_ok=True)  # it may be a link to another file
            with replacing(results, draft, durable=True) as file:
                if results.exists():
                    shutil.copymode(results, draft)
                self._format.write(file, rows)
                if ids:  # after a crash, no list is better than that of another matrix
                    ids.unlink(missing_ok=True)
            if ids:
                with replacing(ids, draft, durable=True) as file:
                    write_ids(file, rows)
        self._needs_rewrite = False


@cache
def _named(route: Route) -> str | None:
    return ",".join(f"{board}/{backend}" for board, backend in route) or None


def _is_made_by(made_by: str | None, names: Collection[str]) -> bool:
    """Each name is BACKEND or BOARD/BACKEND."""
    stages = (made_by or "").casefold().split(",")
    return any(f"/{stage}".endswith(f"/{name.casefold()}") for stage in stages for name in names)
