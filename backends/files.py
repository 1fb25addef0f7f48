"""Temporary folders, and files that are replaced whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits."""
    folder, owner = Path(tempfile.mkdtemp(prefix="shoal-")), os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)
