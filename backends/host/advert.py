"""What a backend on a board tells the scheduler about itself."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from shoal.backends.host.code_transfer import code_kind
from shoal.backends.host.device import Device
from shoal.backends.host.failures import describe
from shoal.backends.host.resources import machine_memory, usable_cores

POWER_CLASSES = {"accelerator": 1, "cpu": 2, "gpu": 3}


class Room(NamedTuple):
    """The bytes that an actor has for one network."""

    device: float  # for weights, under the backend's own limit
    board: float  # for weights, under the board's
    free: float = math.inf  # for weights and working memory, on the board

    def spare(self, on_device: int, on_board: int, working: int) -> float:
        """For more weights, beside these. It is negative if they do not fit."""
        return min(self.device - on_device, self.board - on_board, self.free - on_board - working)


@dataclass(frozen=True)
class Advert:
    backend: str
    board: str
    device_type: str = "accelerator"
    description: str = ""
    threads: int = 1  # items that it works on side by side within one batch
    concurrency: int = 1  # batches that it works on at once
    memory: int | None = None  # bytes, if the device has a limit of its own
    board_memory: int | None = None
    cores: int = 1  # of its board
    power_class: int = 1
    fp16: bool = False
    # Work each second, as `graph.work` counts it. None until the backend has run something.
    speed: float | None = None
    is_built_in: bool = True
    last_resort: bool = False
    host_driven: bool = False
    whole_only: bool = False
    takes_models: bool = False
    reads_files: bool = False
    code_kind: str | None = None  # boards with the same one can use each other's compiled code
    room_left: Room | None = None  # by other networks and programs, once the actor has been asked

    @property
    def room(self) -> Room:
        return self.room_left or Room(self.memory or math.inf, self.board_memory or math.inf)


def advertise(device: Device, board: str, speed: float | None) -> Advert:
    backend = device.backend
    try:
        description = str(backend.describe())
    except Exception as error:
        description = f"describe() raised {describe(error)}"
    return Advert(
        backend=str(device.id),
        board=board,
        device_type=backend.device_type,
        description=description,
        threads=max(1, backend.batch_width),
        concurrency=1 if device.is_built_in else max(1, backend.concurrency),
        memory=backend.memory,
        board_memory=board_memory(),
        cores=usable_cores(),
        power_class=backend.power_class or POWER_CLASSES.get(backend.device_type, 1),
        fp16=backend.fp16,
        speed=speed,
        is_built_in=device.is_built_in,
        last_resort=backend.last_resort,
        host_driven=backend.host_driven,
        whole_only=not device.takes_parts,
        takes_models=device.takes_models,
        reads_files=device.reads_files,
        code_kind=code_kind(device),
    )


def board_memory() -> int:
    """The most bytes of weights that this board takes, for all networks together."""
    return int(os.environ.get("SHOAL_MEMORY_LIMIT") or machine_memory())
