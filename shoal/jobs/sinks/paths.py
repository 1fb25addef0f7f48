"""The files that a job writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.options import FileName
from shoal.jobs.sinks.npz import is_results

SUFFIXES = (".jsonl", ".csv", ".npz")


class Paths(NamedTuple):
    results: Path
    record: Path
    log: Path  # SQLite's, while the record is open
    journal: Path  # SQLite's, while the record is made
    draft: Path  # the next whole version of the results
    masks: Path

    @classmethod
    def beside(cls, results: FileName) -> "Paths":
        path = Path(os.path.realpath(results))
        if path.suffix.lower() not in SUFFIXES:
            raise InputError(f"the results must be a .jsonl, .csv or .npz file, not {results}")
        if path.exists() and not path.is_file():
            raise InputError(f"{results} is not a regular file")
        endings = (".resume", ".resume-wal", ".resume-journal", ".draft", ".masks")
        return cls(path, *(path.with_name(path.name + ending) for ending in endings))

    @property
    def suffix(self) -> str:
        return self.results.suffix.lower()

    def own(self) -> tuple[Path, ...]:
        """What a search for inputs passes over. A file of the user's that has the results' name
        is not among them: it is found, and the job is refused."""
        if not self.results.exists():
            return self
        if self.suffix != ".npz":
            return self if self.record.exists() else self[1:]
        with self.results.open("rb") as file:
            return self if is_results(file) else self[1:]

    def files(self) -> Iterator[Path]:
        """All that the job may replace or remove."""
        yield from self
        yield from self.masks.rglob("*.png")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShoalError(f"cannot write {path}: {error.strerror}") from error
