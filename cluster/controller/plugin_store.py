"""Stores what `shoal plug` has plugged on the head, so that it survives a restart."""

import logging
from pathlib import Path

import msgpack

from shoal.backends.files import write_private
from shoal.backends.host.plugins import Plugin

log = logging.getLogger(__name__)

VERSION = 1

StoredPlugins = list[tuple[Plugin, float]]
"""Each plug-in, and the seconds in which it must start."""


UNREADABLE = OSError, ValueError, KeyError, TypeError


def read_plugins(path: Path) -> StoredPlugins:
    try:
        return _read(path)
    except UNREADABLE as error:
        log.warning("the plug-ins in %s are left out: %s", path, error)
        return []


def write_plugins(path: Path, plugins: StoredPlugins) -> None:
    rows = [(plugin.origin, plugin.source, seconds) for plugin, seconds in plugins]
    try:
        _keep_if_unreadable(path)
        write_private(path, msgpack.packb({"version": VERSION, "plugins": rows}), durable=True)
    except OSError as error:
        log.warning("the plug-ins will be lost when this head stops: %s", error)


def _read(path: Path) -> StoredPlugins:
    if not path.exists():
        return []
    record = msgpack.unpackb(path.read_bytes())
    if record["version"] != VERSION:
        raise ValueError(f"its version is {record['version']}")
    return [(Plugin(name, source), seconds) for name, source, seconds in record["plugins"]]


def _keep_if_unreadable(path: Path) -> None:
    """It may hold the only copy of a plug-in's source."""
    try:
        _read(path)
    except UNREADABLE:
        path.replace(path.with_name(f"{path.name}.unreadable"))
