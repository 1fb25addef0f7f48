"""Finds plug-ins, imports them, and checks their ids and versions."""

import hashlib
import importlib.metadata
import os
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

from shoal.backends.backend import API_VERSION, Backend
from shoal.backends.host.failures import describe
from shoal.backends.host.user_code import import_source
from shoal.graph.errors import BackendError

ENTRY_POINT_GROUP = "shoal.backends"


@dataclass(frozen=True)
class Plugin:
    """A plug-in that has not been imported: a file's source, or an installed package's class."""

    origin: str  # the file's name, or an entry point's "module:attribute"
    source: bytes | None = field(default=None, repr=False)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Plugin":
        try:
            return cls(Path(path).name, Path(path).read_bytes())
        except OSError as error:
            raise BackendError(f"cannot read the plug-in {path}: {error.strerror}") from error

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source or self.origin.encode()).hexdigest()[:16]

    def load(self) -> list[type[Backend]]:
        """Runs the plug-in's code in this process, and returns the backends that it defines."""
        try:
            found = (
                pkgutil.resolve_name(self.origin)
                if self.source is None
                else import_source(
                    ModuleType(f"shoal_plugin_{self.digest}"), self.origin, self.source
                )
            )
        except (Exception, SystemExit) as error:
            raise BackendError(f"{self.origin} failed to import: {describe(error)}") from error
        kinds = _backends_in(found) if isinstance(found, ModuleType) else [found]
        if not kinds or not all(map(_is_backend, kinds)):
            raise BackendError(f"{self.origin} defines no subclass of shoal.backends.Backend")
        # A class without an id may be a base that the others share.
        kinds = [kind for kind in kinds if kind.id != Backend.id] or kinds
        for kind in kinds:
            check_rules(kind)
        return kinds


def plugin_files(folder: str | os.PathLike[str]) -> list[Path]:
    """A folder's plug-ins, in name order. Names that start with `.` or `_` are left out."""
    try:
        paths = sorted(Path(folder).iterdir())
    except OSError as error:
        raise BackendError(f"cannot read the plug-in folder {folder}: {error.strerror}") from error
    return [path for path in paths if path.suffix == ".py" and path.name[0] not in "._"]


def installed_plugins() -> list[Plugin]:
    entry_points = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return [Plugin(entry.value) for entry in sorted(entry_points, key=lambda entry: entry.name)]


def check_rules(kind: type[Backend]) -> None:
    if not isinstance(kind.id, str) or kind.id in ("", Backend.id):
        raise BackendError(f"{kind.__name__} needs an id other than {kind.id!r}")
    match kind.api_version:
        case (major, int(minor)) if major == API_VERSION[0] and minor <= API_VERSION[1]:
            return
    raise BackendError(
        f"{kind.id} is written for API version {kind.api_version}, but Shoal has {API_VERSION}"
    )


def _is_backend(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Backend)


def _backends_in(module: ModuleType) -> list[type[Backend]]:
    defined = (value for value in vars(module).values() if _is_backend(value))
    return list(dict.fromkeys(kind for kind in defined if kind.__module__ == module.__name__))
