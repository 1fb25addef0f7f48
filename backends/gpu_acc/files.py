"""The files that users name for the program cache and the tuner. They can only save time."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from shoal.backends.files import write_private

log = logging.getLogger(__name__)

Content = TypeVar("Content")


def read(path: Path, parse: Callable[[bytes], Content]) -> Content | None:
    """None if it does not exist, and with a notice if it cannot be read or parsed."""
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        log.warning("%s is damaged or unreadable, and is not used: %s", path, error)
        return None


def write(path: Path, data: bytes) -> None:
    try:
        write_private(path, data)
    except OSError as error:
        log.warning("%s cannot be saved: %s", path, error)
