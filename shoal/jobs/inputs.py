"""Turns INPUT arguments into items: folders, files, globs and list files."""

import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from shoal.graph.errors import InputError
from shoal.jobs.arrays import Rows
from shoal.jobs.items import File, Files, Item, Lines, Source
from shoal.jobs.text import read_text
from shoal.wording import Notify, count, listing

PHOTO_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif"),
    *(".png", ".apng", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
)
ARRAY_SUFFIXES = (".npy", ".npz")
LIST_SUFFIXES = (".txt", ".lst", ".list")


@dataclass
class Inputs:
    """Every item of a job, in the order of its results."""

    sources: list[Source] = field(default_factory=list)
    origins: set[Path] = field(default_factory=set)  # the folders and files that ids count from

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain.from_iterable(self.sources)

    @property
    def arrays(self) -> list[Rows]:
        return [source for source in self.sources if isinstance(source, Rows)]

    @property
    def has_files(self) -> bool:
        return any(isinstance(source, Files) for source in self.sources)


def find_inputs(
    arguments: Sequence[str], *, any_file: bool, own: Sequence[Path], notify: Notify
) -> Inputs:
    """`any_file` says that the job brings its own decoding. `own` are the paths that it writes."""
    finder = Finder(several=len(arguments) > 1, any_file=any_file, own=own, notify=notify)
    for argument in arguments:
        finder.add(argument)
    skipped = f"{count(len(finder.skipped), 'hidden or other file')}: {listing(finder.skipped)}"
    if not len(finder.inputs):
        raise InputError(
            f"no photos or array rows in {listing(list(arguments))}"
            + (f" (skipped {skipped})" if finder.skipped else "")
        )
    if finder.skipped:
        notify(f"skipped {skipped}")
    if finder.repeated:
        notify(f"{count(len(finder.repeated), 'file')} given again: {listing(finder.repeated)}")
    return finder.inputs


class Finder:
    def __init__(self, several: bool, any_file: bool, own: Sequence[Path], notify: Notify) -> None:
        self.inputs = Inputs()
        self.skipped: list[str] = []
        self.repeated: list[str] = []
        self._several = several
        self._any_file = any_file
        self._own = {str(path.resolve()) for path in own}
        self._notify = notify
        self._paths: dict[str, str] = {}  # by id

    def add(self, argument: str) -> None:
        path = Path(argument)
        name = argument if self._several else path.name
        suffix = path.suffix.lower()
        if not argument or not os.path.exists(argument):  # noqa: PTH110 - never raises
            self._add_pattern(argument)
        elif str(path.resolve()) in self._own:
            raise InputError(f"{argument} is both an input and where the results go")
        elif path.is_dir():
            prefix = argument.rstrip("/") + "/" if self._several else ""
            self._add_files(path, self._choose(list(self._walk(str(path.resolve()), prefix, ()))))
        elif suffix in ARRAY_SUFFIXES or (suffix == ".txt" and self._any_file):
            if self._is_new(File.at(argument, name)):
                source = Rows if suffix in ARRAY_SUFFIXES else Lines
                self.inputs.sources.append(source(path, name if self._several else None))
                self.inputs.origins.add(path.resolve())
        elif suffix in LIST_SUFFIXES:
            self._add_list(path)
        else:
            self._add_files(path.parent, [File.at(argument, name)])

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
        files: list[File] = []
        for match in matches:
            path = Path(match)
            id = match if self._several else str(path.relative_to(root))
            if self._own.intersection(map(str, (path.resolve(), *path.resolve().parents))):
                continue
            if not path.is_dir():
                files.append(File.at(match, id))
            elif "**" not in pattern:  # which matches the files inside by itself
                files += self._walk(str(path.resolve()), id.rstrip("/") + "/", ())
        self._add_files(root, self._choose(files))

    def _add_list(self, path: Path) -> None:
        lines = read_text(path, errors="surrogateescape").split("\n")
        files = [listed_file(line, path) for line in lines if line.strip()]
        if files and not any(file.stamp for file in files):
            raise InputError(
                f"{path} is read as a list of files, and none of them exists (the first is "
                f"{files[0].id[:80]!r}); lines of text need --preprocess"
            )
        self._add_files(path, files)

    def _walk(self, folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[File]:
        """`folder` is a real path. Links are followed, unless they lead back to one `above`."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self._notify(f"warning: skipped the folder {folder}: {error.strerror}")
            return
        for entry in entries:
            id = prefix + entry.name
            if entry.path in self._own:
                continue
            if entry.name.startswith("."):
                self.skipped.append(id)
            elif not os.path.isdir(entry):  # noqa: PTH112 - never raises
                yield File.at(entry.path, id)
            elif (real := os.path.realpath(entry)) not in (*above, folder):
                yield from self._walk(real, id + "/", (*above, folder))

    def _choose(self, files: list[File]) -> list[File]:
        """The photos; failing those, the arrays; failing those, what the job's own code reads."""
        for suffixes in (PHOTO_SUFFIXES, ARRAY_SUFFIXES):
            if chosen := [file for file in files if file.id.lower().endswith(suffixes)]:
                self.skipped += [f.id for f in files if not f.id.lower().endswith(suffixes)]
                return chosen
        if self._any_file:
            return files
        self.skipped += [file.id for file in files]
        return []

    def _add_files(self, origin: Path, files: list[File]) -> None:
        self.inputs.origins.add(origin.resolve())
        for is_array, run in itertools.groupby(
            filter(self._is_new, files), lambda file: file.id.lower().endswith(ARRAY_SUFFIXES)
        ):
            if is_array:
                self.inputs.sources += [Rows(Path(file.path), file.id) for file in run]
            else:
                self.inputs.sources.append(Files(list(run)))

    def _is_new(self, file: File) -> bool:
        earlier = self._paths.get(file.id)
        if earlier is None:
            self._paths[file.id] = file.path
            return True
        if os.path.realpath(earlier) != os.path.realpath(file.path):
            raise InputError(f"{earlier} and {file.path} would both get the id {file.id}")
        self.repeated.append(file.id)
        return False


def listed_file(line: str, list_file: Path) -> File:
    """A relative path counts from the list's folder or from here, wherever the file is."""
    line = os.fsdecode(line.encode(errors="surrogateescape"))  # the locale may not be UTF-8
    tidy = line.strip().strip('"').replace("\\", "/")
    for name in dict.fromkeys((line, tidy)):
        beside, here = File.at(str(list_file.parent / name), name), File.at(name, name)
        if beside.stamp and here.stamp and not Path(beside.path).samefile(name):
            raise InputError(
                f"{list_file} names {name}, which is both beside the list and in the current "
                "folder: give its full path"
            )
        if beside.stamp or here.stamp:
            return beside if beside.stamp else here
    return beside
