"""The state of the driver's machine and of each board during a run, and the warnings from it."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shoal.api.network import Network
from shoal.backends.host.device import Device
from shoal.bench.cpu_use import CpuUse, core_wait, cores_of_others, read_cpu_use
from shoal.bench.devices import call_with_devices
from shoal.bench.machine import system_file
from shoal.bench.throttling import Throttling, read_throttling, throttling_causes

DRIVER = ("the driver's machine", "")  # in the place of a board and a backend
BUSY_CORES = 0.4  # one program that competes with a benchmark for a single core gets half of it

Process = tuple[str, str]


class Reading(NamedTuple):
    boot_id: str  # the same for processes that share a machine
    throttling: Throttling
    cpu: CpuUse


def read_conditions(network: Network, with_ray: bool) -> dict[Process, Reading]:
    return call_with_devices(network, _read, with_ray) | {DRIVER: _read(None, with_ray)}


def _read(_: Device | None, with_ray: bool) -> Reading:
    boot_id = system_file("proc/sys/kernel/random/boot_id")
    return Reading(boot_id, read_throttling(), read_cpu_use(with_ray))


class Conditions:
    """Between two readings. A device that joined or left in between is not covered."""

    def __init__(self, before: Mapping[Process, Reading], after: Mapping[Process, Reading]) -> None:
        self._readings = {key: (before[key], new) for key, new in after.items() if key in before}

    def core_waits(self) -> dict[Process, float]:
        return {key: core_wait(old.cpu, new.cpu) for key, (old, new) in self._readings.items()}

    def warnings(self) -> Iterator[str]:
        machines: dict[str, list[Process]] = {}
        for process, (_, new) in self._readings.items():
            machines.setdefault(new.boot_id or process[0], []).append(process)
        for processes in machines.values():
            name, pairs = processes[0][0], [self._readings[process] for process in processes]
            others = cores_of_others([(old.cpu, new.cpu) for old, new in pairs])
            if others >= BUSY_CORES:
                yield f"{name} was busy: other programs used {others:.1f} of its cores"
            causes = (c for a, b in pairs for c in throttling_causes(a.throttling, b.throttling))
            yield from (f"{name} was throttled: {cause}" for cause in dict.fromkeys(causes))
