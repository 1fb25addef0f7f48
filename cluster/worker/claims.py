"""The memory that networks have claimed on a board, in one file that all its actors share.

The kernel's own figure will not do: it counts mapped weights as available, since it can drop them,
and knows nothing of a stage that is still on its way.
"""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack

from shoal.backends.host.advert import Advert, Room
from shoal.backends.host.resources import available_memory
from shoal.backends.weight_store import weight_store
from shoal.cluster.protocol.payloads import Claim

# Of the available memory. The rest is for compiling, and for other programs. A claim may take
# more than a plan, so that a small change between the two does not undo the plan.
PLANNED_SHARE, CLAIMED_SHARE = 0.9, 0.95


Entry = tuple[int, str, str, Claim]  # the actor's process and backend, and the program's key


class Claims:
    """Those of one actor. Keys are a driver, a network and a stage: `lease/1/0/`."""

    def __init__(self, path: Path, advert: Advert) -> None:
        self._path, self._advert = path, advert
        self._store = weight_store()
        self._own: dict[str, Claim] = {}
        self._actor = os.getpid(), advert.backend
        self._maps_weights = advert.is_built_in and advert.device_type == "cpu"
        with self._entries():  # drops those of an earlier process with this id
            pass

    def room(self, network: str, blobs: Mapping[str, int]) -> Room:
        """For a network with these blobs. What it has claimed itself counts as free."""
        with self._entries() as entries:
            return self._room(entries, network, blobs, PLANNED_SHARE)

    def add(self, network: str, key: str, claim: Claim) -> Room | None:
        """If it does not fit, the room that there is."""
        if not self._maps_weights:
            claim = claim._replace(blobs={})
        with self._entries() as entries:
            room = self._room(entries, network, claim.blobs, CLAIMED_SHARE)
            if room.spare(claim.weights, claim.weights, claim.working) < 0:
                return self._room(entries, network, claim.blobs, PLANNED_SHARE)
            self._own[key] = claim
            return None

    def loaded(self, key: str) -> None:
        if not self._maps_weights:
            with self._entries():
                if claim := self._own.get(key):
                    self._own[key] = claim._replace(is_allocated=True)

    def release(self, prefix: str) -> None:
        if any(key.startswith(prefix) for key in list(self._own)):
            with self._entries():
                self._own = {k: claim for k, claim in self._own.items() if not k.startswith(prefix)}

    def _room(
        self, entries: list[Entry], network: str, blobs: Mapping[str, int], share: float
    ) -> Room:
        # A backend that maps its weights holds them once, for all the networks that have them.
        counted = {(self._advert.backend, digest) for digest in blobs if self._maps_weights}
        on_board = on_device = unallocated = 0
        working: dict[tuple[int, str], int] = defaultdict(int)
        for pid, backend, key, claim in entries:
            if key.startswith(network):
                continue
            shared = sum(n for digest, n in claim.blobs.items() if (backend, digest) in counted)
            counted.update((backend, digest) for digest in claim.blobs)
            weights = max(claim.weights - shared, 0)
            on_board += weights
            on_device += weights * ((pid, backend) == self._actor)
            unallocated += weights * (not claim.is_allocated)
            turn = pid, key.partition("/")[0]  # a driver's networks take turns on an actor
            working[turn] = max(working[turn], claim.working)
        whole = self._advert.room
        free = share * available_memory() - unallocated - sum(working.values())
        # Weights exist twice, as sent and as packed. What no disk can hold of that stays in memory.
        free = min(free, (free + max(self._store.disk_room() - 2 * on_board, 0)) / 2)
        return Room(whole.device - on_device, whole.board - on_board, max(free, 0))

    @contextmanager
    def _entries(self) -> Iterator[list[Entry]]:
        """Of all live actors. Meanwhile no other may claim, and then this one's are written."""
        with self._path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            others = [
                (pid, backend, key, Claim(*claim))
                for pid, backend, key, claim in _parsed(file.read())
                if (pid, backend) != self._actor and Path(f"/proc/{pid}").exists()
            ]
            yield others + self._own_entries()
            with suppress(OSError):  # on a full disk, each actor knows only its own
                file.truncate(0)
                file.write(msgpack.packb(others + self._own_entries()))

    def _own_entries(self) -> list[Entry]:
        return [(*self._actor, key, claim) for key, claim in self._own.items()]


def _parsed(data: bytes) -> list[Entry]:
    try:
        return list(msgpack.unpackb(data))
    except ValueError:  # it is new, or was cut short
        return []
