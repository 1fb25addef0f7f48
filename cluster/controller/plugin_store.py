"""The head's record of what `shoal plug` has plugged, so that it outlasts a restart."""

import logging
from pathlib import Path

import msgpack

from shoal.backends.plugins import Plugin
from shoal.cluster.auth.token import store

log = logging.getLogger(__name__)

VERSION = 1

StoredPlugins = list[tuple[Plugin, float]]
"""Each plug-in, and the seconds in which it must start."""


def read_plugins(path: Path) -> StoredPlugins:
    try:
        record = msgpack.unpackb(path.read_bytes())
        if record["version"] != VERSION:
            raise ValueError(f"its version is {record['version']}")
        return [(Plugin(name, source), seconds) for name, source, seconds in record["plugins"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("the plug-ins in %s are left out: %s", path, error)
        return []


def write_plugins(path: Path, plugins: StoredPlugins) -> None:
    rows = [(plugin.origin, plugin.source, seconds) for plugin, seconds in plugins]
    try:
        store(path, msgpack.packb({"version": VERSION, "plugins": rows}))
    except OSError as error:
        log.warning("the plug-ins will not outlast this head: %s", error)
