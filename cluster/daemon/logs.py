"""Keeps a board's logs within bounds. Ray rotates few of its own, and removes none."""

from contextlib import suppress
from pathlib import Path

MAX_FILE_BYTES = 4 << 20
KEPT_BYTES = 1 << 20  # of the end of a file that has grown beyond that
MAX_FOLDER_BYTES = 64 << 20
MAX_FILES = 500


def trim_file(path: Path) -> None:
    """In place, since its writer keeps it open."""
    with suppress(OSError):
        if _used_bytes(path) > MAX_FILE_BYTES:
            with path.open("r+b") as file:
                file.seek(max(path.stat().st_size - KEPT_BYTES, 0))
                end = file.read()
                file.truncate(file.seek(0))
                file.write(end)


def trim_folder(folder: Path) -> None:
    """Removes the files that were written longest ago, but none that a process has open."""
    with suppress(OSError):  # Ray has just rotated one
        files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda f: f.stat().st_mtime)
        for file in files:
            trim_file(file)
        count, size = len(files), sum(map(_used_bytes, files))
        if count <= MAX_FILES and size <= MAX_FOLDER_BYTES:
            return
        in_use = _open_files()
        for file in files:
            if (count > MAX_FILES or size > MAX_FOLDER_BYTES) and file.resolve() not in in_use:
                count, size = count - 1, size - _used_bytes(file)
                file.unlink()


def _open_files() -> set[Path]:
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is another user's
            for link in (process / "fd").iterdir():
                with suppress(OSError):
                    found.add(link.readlink())
    return found


def _used_bytes(path: Path) -> int:
    """A writer that does not append leaves a hole in a file that was trimmed."""
    return 512 * path.stat().st_blocks
