"""The files that a job writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, get_args

from shoal.destinations import STANDARD_OUTPUT, check_distinct
from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.options import FileName, FormatName
from shoal.jobs.sinks.npz import is_results

SUFFIXES = (".jsonl", ".csv", ".parquet", ".npz", ".npy")


class Paths(NamedTuple):
    results: Path
    record: Path
    log: Path  # SQLite's, while the record is open
    journal: Path  # SQLite's, while the record is made
    draft: Path  # the next whole version of the results
    masks: Path
    drawings: Path | None
    crops: Path | None
    labels: Path | None  # YOLO's
    ids: Path | None  # of the rows of a .npy file

    @classmethod
    def of(
        cls,
        results: FileName,
        format: FormatName | None,
        draw: FileName | None,
        crops: FileName | None,
    ) -> "Paths":
        path, labels = _real(results), None
        if os.fspath(results) == STANDARD_OUTPUT:
            path = Path(STANDARD_OUTPUT)
        else:
            _check_name(results, path, format)
            if format == "yolo":
                path, labels = _real(path / "boxes.jsonl"), _real(path / "labels")
        if path.exists() and not path.is_file():
            raise InputError(f"{results} is not a regular file")
        endings = (".resume", ".resume-wal", ".resume-journal", ".draft", ".masks")
        record, log, journal, draft, masks = (path.with_name(path.name + end) for end in endings)
        drawings, cut = (None if folder is None else _real(folder) for folder in (draw, crops))
        ids = path.with_name(f"{path.name}.ids.jsonl") if path.suffix.lower() == ".npy" else None
        return cls(path, record, log, journal, draft, masks, drawings, cut, labels, ids)

    @property
    def is_stream(self) -> bool:
        return self.results == Path(STANDARD_OUTPUT)

    def check_apart(self, trace: FileName | None) -> None:
        """No output is another, or lies in another's folder."""
        check_distinct([*self, trace])
        for folder, holds in self._folders():
            for path in filter(None, [*self, trace]):
                if _real(folder) in _real(path).parents:
                    raise InputError(f"cannot write {path}: its folder is for the {holds}")

    def _folders(self) -> list[tuple[Path, str]]:
        folders = ((getattr(self, name), name) for name in ("masks", "drawings", "crops", "labels"))
        return [(folder, name) for folder, name in folders if folder]

    @property
    def suffix(self) -> str:
        return ".jsonl" if self.is_stream else self.results.suffix.lower()

    def own(self) -> tuple[Path, ...]:
        """What a search for inputs passes over. A file of the user's that has the results' name
        is not among them: it is found, and the job is refused."""
        paths = tuple(filter(None, self))
        if not self.results.exists():
            return paths
        if self.suffix != ".npz":
            return paths if self.record.exists() else paths[1:]
        with self.results.open("rb") as file:
            return paths if is_results(file) else paths[1:]

    def files(self) -> Iterator[Path]:
        """All that the job may replace or remove."""
        if self.is_stream:
            yield Path("/dev/stdout")  # which the shell may have led to an input
            return
        yield from filter(None, self)
        for folder, _ in self._folders():
            yield from folder.rglob("*.png" if folder is self.masks else "*")


def _real(path: FileName) -> Path:
    return Path(os.path.realpath(path))


def _check_name(results: FileName, path: Path, format: FormatName | None) -> None:
    suffix = path.suffix.lower()
    if format is None:
        if suffix not in SUFFIXES:
            kinds = f"{', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}"
            hint = "; a .json file needs --format coco or megadetector" * (suffix == ".json")
            raise InputError(f"the results must be a {kinds} file, not {results}{hint}")
    elif format not in get_args(FormatName):
        raise InputError(f"--format must be one of {', '.join(get_args(FormatName))}")
    elif format != "yolo":
        if suffix != ".json":
            raise InputError(f"--format {format} writes a .json file, not {results}")
    elif path.is_file() or suffix in (*SUFFIXES, ".json", ".txt"):
        raise InputError(f"--format yolo writes a folder, not a file such as {results}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShoalError(f"cannot write {path}: {error.strerror}") from error
