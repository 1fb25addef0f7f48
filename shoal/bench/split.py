"""Where a run's time went, for each backend on each board, and what limited the rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shoal.api.opening import NetworkOptions
from shoal.bench.conditions import DRIVER
from shoal.bench.devices import DeviceFacts
from shoal.scheduler.stats import BackendStats, Stats

SATURATED = 0.9  # a device that is so busy is waiting for no link and no driver
STRAINED = 0.7  # under a set rate of arrivals, nothing less busy than this is a bottleneck


@dataclass(frozen=True)
class DeviceUse:
    """One backend on one board. Its times are its batches', divided by their items."""

    board: str
    backend: str
    description: str
    items: int
    share: float  # of all items; each stage of a pipeline has the same ones
    busy: float  # the part of the run in which it computed
    batch_size: float
    queue_ms: float
    transfer_ms: float
    compute_ms: float
    decode_ms: float
    peak_memory_bytes: int | None  # of its process; None if it has left the plan


@dataclass(frozen=True)
class Bottleneck:
    kind: Literal["device", "decoding", "link", "cores", "driver", "none"]
    where: str
    load: float  # the seconds that it took in each second of the run

    def __str__(self) -> str:
        words = {
            "device": "the device {}, which computed",
            "decoding": "decoding on {}, which went on",
            "link": "the link to {}, which batches were on",
            "cores": "the cores of {}, which batches waited for",
            "driver": "the driver, whose {} went on",
            "none": "none at this rate: the busiest part was in use",
        }
        return f"{words[self.kind].format(self.where)} {min(self.load, 1):.0%} of the time"


def device_use(
    before: Stats, after: Stats, seconds: float, devices: Mapping[tuple[str, str], DeviceFacts]
) -> list[DeviceUse]:
    earlier = {(old.board, old.backend): old for old in before.backends}
    uses = []
    for new in after.backends:
        device = new.board, new.backend
        old, facts = earlier.get(device, BackendStats(*device)), devices.get(device)
        if not (items := new.items - old.items):
            continue
        compute, each = new.compute - old.compute, 1e3 / items
        use = DeviceUse(
            *device,
            description=facts.description if facts else "",
            items=items,
            share=items / (after.items - before.items),
            busy=min(compute / seconds / (facts.concurrency if facts else 1), 1.0),
            batch_size=items / (new.batches - old.batches),
            queue_ms=(new.queue - old.queue) * each,
            transfer_ms=(new.transfer - old.transfer) * each,
            compute_ms=compute * each,
            decode_ms=(new.hooks - old.hooks) * each,
            peak_memory_bytes=facts.peak_memory if facts else None,
        )
        uses.append(use)
    return uses


def bottleneck(
    uses: Sequence[DeviceUse],
    seconds: float,
    cpu_seconds: float,
    core_waits: Mapping[tuple[str, str], float],
    options: NetworkOptions,
    *,
    is_paced: bool,
) -> Bottleneck:
    """Whatever took the most time. `cpu_seconds` are the driver's.

    `core_waits` are the seconds that each process waited for a core. A batch that is at no stage
    may be waiting for one at either end, so only the rest of that time is travel.
    """
    most = max((use.items for use in uses), default=0)
    suspects = []
    for use in (use for use in uses if 2 * use.items >= most):  # a slow board is always busy
        where, scale = f"{use.board}/{use.backend}", use.items / seconds / 1e3
        waits = {
            use.board: core_waits.get((use.board, use.backend), 0.0) / seconds,
            DRIVER[0]: core_waits.get(DRIVER, 0.0) * use.share / seconds,
        }
        waiting = min(sum(waits.values()), use.transfer_ms * scale)
        travel = use.transfer_ms * scale - waiting
        suspects += [
            Bottleneck("device", where, use.busy),
            Bottleneck("decoding", where, use.decode_ms * scale),
            Bottleneck("cores", max(waits, key=waits.__getitem__), waiting),
            Bottleneck("link", use.board, travel)
            if options.address
            else Bottleneck("driver", f"calls to {where}", travel),
        ]
    driving = cpu_seconds / seconds
    if options.in_process:  # the devices' CPU time is the driver's too, so take what they leave
        driving = 0.0 if is_paced else 1 - sum(suspect.load for suspect in suspects)
    suspects.append(Bottleneck("driver", "own work", driving))
    if any(suspect.kind == "device" and suspect.load >= SATURATED for suspect in suspects):
        suspects = [suspect for suspect in suspects if suspect.kind in ("device", "decoding")]
    worst = max(suspects, key=lambda suspect: suspect.load)
    return Bottleneck("none", "", worst.load) if is_paced and worst.load < STRAINED else worst
