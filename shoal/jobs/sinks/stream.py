"""A job's rows as JSON Lines on standard output. No record is kept, so nothing resumes."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Self

from shoal.graph.errors import InputError, ShoalError
from shoal.jobs.sinks.folders import Folder
from shoal.jobs.sinks.formats import JsonLines
from shoal.jobs.sinks.sink import Saved, Sink


class Stream(Sink):
    def __init__(self, count: int, folders: Sequence[Folder]) -> None:
        if folders:
            raise InputError("masks are kept beside the results, so they need a file, not -o -")
        super().__init__(count, JsonLines())
        self._out = sys.stdout
        self._redirect = redirect_stdout(sys.stderr)  # what a hook prints is no row

    def __enter__(self) -> Self:
        self._redirect.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._redirect.__exit__(None, None, None)

    def start(self) -> None:
        self._out.flush()

    def save(self, entries: Saved) -> None:
        data = b"".join(row for _, entry in entries for row in entry.rows)
        try:
            if hasattr(self._out, "buffer"):  # UTF-8 in any locale
                self._out.buffer.write(data)
            else:  # a notebook's
                self._out.write(data.decode())
            self._out.flush()
        except OSError as error:
            raise ShoalError(f"cannot write standard output: {error.strerror}") from error
        super().save(entries)
