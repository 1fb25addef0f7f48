"""Offers this machine's installed plug-ins and watched plug-in folders to the cluster."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal.backends.host.plugins import Plugin, installed_plugins, plugin_files
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.graph.errors import BackendError, ClusterError

POLL_SECONDS = 0.3

Slots = Mapping[str, Plugin]


class PluginFolders:
    """Reads them at once, so that a bad path is refused before anything is started."""

    def __init__(self, folders: Iterable[str | os.PathLike[str]]) -> None:
        self._folders = [Path(folder).absolute() for folder in folders]
        files = [path for folder in self._folders for path in plugin_files(folder)]
        self._offered: Slots = {str(path): Plugin.read(path) for path in files}

    @contextmanager
    def watching(self, controller: ControllerClient) -> Iterator[None]:
        if slots := {**self._offered, **{plugin.origin: plugin for plugin in installed_plugins()}}:
            controller.offer(slots)
        is_over = threading.Event()
        if self._folders:
            threading.Thread(target=self._watch, args=(controller, is_over), daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _watch(self, controller: ControllerClient, is_over: threading.Event) -> None:
        """A change counts when it has been seen twice: an editor may be half way through."""
        before = self._offered
        while not is_over.wait(POLL_SECONDS):
            now, offered = self._read(), self._offered
            if now == before != offered:
                slots = [slot for slot in {**offered, **now} if now.get(slot) != offered.get(slot)]
                changes = {slot: now.get(slot) for slot in slots}
                # One that hangs as it starts must not hold up the next.
                threading.Thread(target=_offer, args=(controller, changes), daemon=True).start()
                self._offered = now
            before = now

    def _read(self) -> Slots:
        """What cannot be read, such as a folder that is gone, counts as removed."""
        slots = {}
        for folder in self._folders:
            with suppress(BackendError):
                for path in plugin_files(folder):
                    with suppress(BackendError):
                        slots[str(path)] = Plugin.read(path)
        return slots


def _offer(controller: ControllerClient, changes: Mapping[str, Plugin | None]) -> None:
    with suppress(ClusterError):  # running work reports it
        controller.offer(changes)
