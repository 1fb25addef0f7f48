"""An input that gives many rows travels as numbered pieces, and resumes by them."""

import io
import os
from collections.abc import Callable, Container, Iterator
from typing import IO, Any, NamedTuple

from shoal.graph.errors import InputError
from shoal.jobs.sources.items import Item, check_is_file

CUTTING = 2  # the version of where files are cut, which a job's record keeps

Cutter = Callable[[IO[bytes]], Iterator[Callable[[], Any]]]
"""Yields what makes each piece. An InputError says that the file breaks off after them."""


class Piece(NamedTuple):
    number: int
    content: Any  # or the InputError that ends the file
    is_last: bool
    share: float  # of the file that has been read


def pieces(item: Item, cut: Cutter, finished: Container[int]) -> Iterator[Piece]:
    """Those that are not finished. It raises InputError if the file cannot be read."""
    try:
        with _open(item) as file:
            size = file.seek(0, io.SEEK_END)
            if not size:
                raise InputError("the file is empty")
            makers = _with_error(cut(file))
            number, following = 0, next(makers, None)
            while (make := following) is not None:
                following = next(makers, None)
                if number not in finished:
                    content = make if isinstance(make, InputError) else make()
                    yield Piece(number, content, following is None, file.tell() / size)
                number += 1
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from error


def _open(item: Item) -> IO[bytes]:
    if item.path is None:
        return io.BytesIO(item.read())
    check_is_file(item.path, os.stat(item.path))  # noqa: PTH116
    return open(item.path, "rb")  # noqa: PTH123


def _with_error(makers: Iterator[Callable[[], Any]]) -> Iterator[Callable[[], Any] | InputError]:
    try:
        yield from makers
    except InputError as error:
        yield InputError(str(error))
