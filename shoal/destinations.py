"""Checks, before any work starts, that its outputs can be written and replace no input."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from shoal.backends.host.plugins import plugin_files
from shoal.graph.errors import InputError
from shoal.graph.model import Model

FileName = str | os.PathLike[str]

STANDARD_OUTPUT = "-"  # in place of a file's name


def check_writable(outputs: Iterable[FileName | None]) -> None:
    """It changes no file."""
    paths = [Path(path) for path in outputs if path is not None]
    check_distinct(paths)
    for path in paths:
        try:
            if path.is_file() or path.is_dir():
                path.open("ab").close()
            elif not path.exists():  # a pipe or a device is not opened twice
                tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error


def check_distinct(outputs: Iterable[FileName | None]) -> None:
    taken = set()
    for path in filter(None, outputs):
        key = _identity(path) or os.path.realpath(path)
        if key in taken:
            raise InputError(f"cannot write {path}: it is given for something else too")
        taken.add(key)


def check_inputs_survive(
    outputs: Iterable[FileName | None], inputs: Iterable[FileName | None]
) -> None:
    """Refuses an output that is, under any name, an input or a module that Python has loaded."""
    existing = {key: path for path in filter(None, outputs) if (key := _identity(path))}
    if not existing:
        return
    modules = (
        getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
    )
    for path in filter(None, chain(inputs, modules)):
        if (key := _identity(path)) in existing:
            raise InputError(f"cannot write {existing[key]}: it would replace the input {path}")


def network_files(model: Model, plugin_dirs: FileName | Iterable[FileName]) -> Iterator[Path]:
    """The files that are read to run a model."""
    yield from model.files
    for folder in [plugin_dirs] if isinstance(plugin_dirs, str | os.PathLike) else plugin_dirs:
        yield from plugin_files(folder)


def _identity(path: FileName) -> tuple[int, int] | None:
    """The same for every link to a regular file and every spelling of its name."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a job may have a million inputs
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
