"""Turns INPUT arguments into items: folders, files, globs, list files and tables."""

import glob
import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.jobs.sources.arrays import ArraySource
from shoal.jobs.sources.items import FileSource, InputFile, Item, LineSource, Source, listed_file
from shoal.jobs.sources.kinds import (
    ARRAY_SUFFIXES,
    LIST_SUFFIXES,
    Reads,
    chosen_suffixes,
    suffix_of,
)
from shoal.jobs.sources.tables.rows import Columns
from shoal.jobs.sources.tables.source import TABLE_SUFFIXES, Table, TableSource
from shoal.jobs.text import read_text
from shoal.wording import Notify, count, listing

# It marks a folder of drawings, crops or labels, and names the results that they belong to.
OWNER_FILE = ".shoal"
WRITTEN = "written by Shoal"

# Thumbnails, bins and snapshots. Those of Linux desktops and most of macOS's start with a dot.
SYSTEM_FOLDERS = frozenset(
    name.casefold()
    for name in (
        *("@eaDir", "#recycle", "#snapshot", "@sharesnap", "@tmp"),  # Synology
        *("@Recycle", "@Recently-Snapshot", "@__thumb", "@Transcode"),  # QNAP
        *("$RECYCLE.BIN", "RECYCLER", "System Volume Information", "~snapshot"),  # Windows shares
        *("__MACOSX", "Network Trash Folder", "Temporary Items"),  # macOS
        *("lost+found", "LOST.DIR"),  # Linux, Android
    )
)


@dataclass
class Inputs:
    """Every item of a job, in the order of its results."""

    sources: list[Source] = field(default_factory=list)
    # The folders and files that ids count from, each with what its ids start with.
    origins: dict[Path, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)  # of each file, by its id
    skipped: Counter[str] = field(default_factory=Counter)  # by extension, or by kind

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain.from_iterable(self.sources)

    def files(self) -> Iterator[str | Path]:
        """All that are read: lists, and the files that hold items."""
        return itertools.chain(
            self.origins, self.paths.values(), self.table.files() if self.table else ()
        )

    def has_suffix(self, suffixes: Collection[str]) -> bool:
        """Whether an item is such a file."""
        paths = self.table.files() if self.table else self.paths.values()
        return any(suffix_of(path) in suffixes for path in paths)

    @property
    def table(self) -> TableSource | None:
        """A job over tables has no other source."""
        return next((source for source in self.sources if isinstance(source, TableSource)), None)

    @property
    def arrays(self) -> list[ArraySource]:
        return [source for source in self.sources if isinstance(source, ArraySource)]

    @property
    def has_arrays(self) -> bool:
        return bool(self.arrays) or self.has_only_arrays

    @property
    def has_only_arrays(self) -> bool:
        if self.table:
            return self.table.type == "array"
        return len(self.arrays) == len(self.sources)

    @property
    def has_files(self) -> bool:
        if self.table:
            return self.table.type in ("path", "file")
        return any(isinstance(source, FileSource) for source in self.sources)


def find_inputs(
    arguments: Sequence[str],
    reads: Reads,
    *,
    own: Sequence[Path],
    notify: Notify,
    columns: Columns | None = None,
) -> Inputs:
    """`own` are the paths that the job writes.

    With `columns`, the inputs are tables, and their rows are the items.
    """
    finder = Finder(len(arguments) > 1, reads, own, columns)
    for argument in arguments:
        finder.add(argument)
    if columns and finder.tables:
        finder.inputs.sources.append(TableSource(finder.tables, columns, reads_text=reads.any_file))
        notify(f"table: {finder.inputs.table}")
    elif arguments and all(suffix_of(a) in TABLE_SUFFIXES and a in finder.named for a in arguments):
        if not reads.any_file:
            raise InputError(f"{arguments[0]} is a table: say which column to read, with --column")
        notify("each table is one item, as a whole file; with --column, each row would be")
    skipped = f"{describe_skipped(finder.inputs.skipped)}: {listing(finder.skipped)}"
    if not len(finder.inputs):
        kinds = (
            f"{'recordings' if reads.sound else 'photos'}{', videos' * reads.video} or array rows"
        )
        raise InputError(
            f"no {'tables' if columns else kinds} in {listing(list(arguments))}"
            + (f" (skipped {skipped})" if finder.skipped else "")
        )
    if finder.skipped:
        notify(f"skipped {skipped}")
    if len(arguments) > 1 and (written := [name for name in arguments if _is_written(name)]):
        notify(f"reading what Shoal wrote as photos: {listing(written)}")  # from the shell's *?
    if finder.repeated:
        notify(f"{count(len(finder.repeated), 'file')} given again: {listing(finder.repeated)}")
    return finder.inputs


def describe_skipped(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {kind}" for kind, number in Counter(skipped).most_common())


def _is_written(folder: str | Path) -> bool:
    return os.path.isfile(Path(folder, OWNER_FILE))  # noqa: PTH113 - never raises


class Finder:
    def __init__(
        self, several: bool, reads: Reads, own: Sequence[Path], columns: Columns | None
    ) -> None:
        self.inputs = Inputs()
        self.skipped: list[str] = []
        self.repeated: list[str] = []
        self.named: set[str] = set()  # the arguments that are one file each
        self.tables: list[Table] = []
        self._columns = columns
        self._several = several
        self._reads = reads
        self._own = {str(path.resolve()) for path in own}

    def add(self, argument: str) -> None:
        path = Path(argument)
        name = argument if self._several else path.name
        suffix = path.suffix.lower()
        if not argument or not os.path.exists(argument):  # noqa: PTH110 - never raises
            self._add_pattern(argument)
        elif str(path.resolve()) in self._own:
            raise InputError(f"{argument} is both an input and where the results go")
        elif self._several and path.name.casefold() in SYSTEM_FOLDERS:  # from the shell's *
            self._skip(argument, "system folder")
        elif path.is_dir():
            prefix = argument.rstrip("/") + "/" if self._several else ""
            files = list(self._walk(str(path.resolve()), prefix, ()))
            self._add_files(path, prefix, self._choose(files))
        elif self._columns:
            self._add_table(InputFile.at(argument, name), name if self._several else None)
            self._add_origin(path, f"{name}#" if self._several else "")
        elif suffix in ARRAY_SUFFIXES or (suffix == ".txt" and self._reads.any_file):
            if self._is_new(InputFile.at(argument, name)):
                source = ArraySource if suffix in ARRAY_SUFFIXES else LineSource
                self.inputs.sources.append(source(path, name if self._several else None))
                self._add_origin(path, f"{name}#" if self._several else "")
        elif suffix in LIST_SUFFIXES:
            self._add_list(path)
        else:
            self.named.add(argument)
            self._add_files(
                path.parent, name.removesuffix(path.name), [InputFile.at(argument, name)]
            )

    def _add_pattern(self, pattern: str) -> None:
        if pattern.startswith("@"):
            self._add_list(Path(pattern[1:]))
            return
        if not glob.has_magic(pattern):
            raise InputError(f"no such file or folder: {pattern}")
        root = Path(*itertools.takewhile(lambda p: not glob.has_magic(p), Path(pattern).parts))
        matches = sorted(glob.glob(pattern, recursive=True), key=Path)  # noqa: PTH207
        if not matches:
            raise InputError(f"nothing matches {pattern}")
        files: list[InputFile] = []
        named = {part.casefold() for part in Path(pattern).parts}
        is_written = cache(lambda at: at not in (root, *root.parents) and _is_written(at))
        for match in matches:
            path = Path(match)
            id = match if self._several else str(path.relative_to(root))
            if self._own.intersection(map(str, (path.resolve(), *path.resolve().parents))):
                continue
            if (SYSTEM_FOLDERS - named).intersection(map(str.casefold, path.parts)):
                if not path.is_dir() or "**" not in pattern:
                    self._skip(id, "system folder" if path.is_dir() else "in system folders")
            elif any(map(is_written, (path, *path.parents) if path.is_dir() else path.parents)):
                if not path.is_dir() or "**" not in pattern:
                    self._skip(id, WRITTEN)
            elif not path.is_dir():
                files.append(InputFile.at(match, id))
            elif "**" not in pattern:  # which matches the files inside by itself
                files += self._walk(str(path.resolve()), id.rstrip("/") + "/", ())
        fixed = re.split(r"[^/]*[*?[]", pattern)[0]  # the root, as it was typed
        self._add_files(root, fixed if self._several else "", self._choose(files))

    def _add_list(self, path: Path) -> None:
        lines = read_text(path, errors="surrogateescape").split("\n")
        files = [listed_file(line, path) for line in lines if line.strip()]
        if files and not any(file.stamp for file in files):
            raise InputError(
                f"{path} is read as a list of files, and none of them exists (the first is "
                f"{files[0].id[:80]!r}); lines of text need --preprocess"
            )
        self._add_files(path, "", files)

    def _walk(self, folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[InputFile]:
        """`folder` is a real path. Links are followed, unless they lead back to one `above`."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:  # it may hold items, so it gets an error row, which gives the cause
            yield InputFile(prefix or "./", folder, "")
            return
        for entry in entries:
            id = prefix + entry.name
            if entry.path in self._own or entry.name == OWNER_FILE:
                continue
            if entry.name.startswith("."):
                self._skip(id, "hidden")
            elif entry.name.casefold() in SYSTEM_FOLDERS:
                self._skip(id, "system folder")
            elif not os.path.isdir(entry):  # noqa: PTH112 - never raises
                yield InputFile.at(entry.path, id)
            elif _is_written(entry.path):
                self._skip(id + "/", WRITTEN)
            elif (real := os.path.realpath(entry)) not in (*above, folder):
                yield from self._walk(real, id + "/", (*above, folder))

    def _choose(self, files: list[InputFile]) -> list[InputFile]:
        found = Counter(suffix_of(file.id) for file in files)
        wanted = TABLE_SUFFIXES if self._columns else chosen_suffixes(found, self._reads)
        chosen = []
        for file in files:
            if file.id.endswith("/") and wanted in (ARRAY_SUFFIXES, TABLE_SUFFIXES):
                raise InputError(f"cannot read the folder {file.path}")
            if suffix_of(file.id) in wanted or file.id.endswith("/"):
                chosen.append(file)
            else:
                self._skip(file.id, suffix_of(file.id) or "without extension")
        return chosen

    def _skip(self, id: str, kind: str) -> None:
        self.skipped.append(id)
        self.inputs.skipped[kind] += 1

    def _add_origin(self, origin: Path, prefix: str) -> None:
        has_own_ids = self._columns and self._columns.id is not None
        self.inputs.origins[origin.resolve()] = "" if has_own_ids else prefix

    def _add_table(self, file: InputFile, name: str | None) -> None:
        if suffix_of(file.path) not in TABLE_SUFFIXES:
            raise InputError(f"--column reads {', '.join(TABLE_SUFFIXES)} files, not {file.path}")
        if self._is_new(file):
            self.tables.append(Table(Path(file.path), name))

    def _add_files(self, origin: Path, prefix: str, files: list[InputFile]) -> None:
        self._add_origin(origin, prefix)
        if self._columns:
            for file in files:
                self._add_table(file, file.id)
            return
        for is_array, run in itertools.groupby(
            filter(self._is_new, files), lambda file: file.id.lower().endswith(ARRAY_SUFFIXES)
        ):
            sources = self.inputs.sources
            if is_array:
                sources += [ArraySource(Path(file.path), file.id) for file in run]
            elif sources and isinstance(sources[-1], FileSource):  # a slice lies in one source
                sources[-1].files.extend(run)
            else:
                sources.append(FileSource(list(run)))

    def _is_new(self, file: InputFile) -> bool:
        earlier = self.inputs.paths.get(file.id)
        if earlier is None:
            self.inputs.paths[file.id] = file.path
            return True
        if os.path.realpath(earlier) != os.path.realpath(file.path):
            raise InputError(f"{earlier} and {file.path} would both get the id {file.id}")
        self.repeated.append(file.id)
        return False
