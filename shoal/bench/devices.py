"""Facts about the devices that run a network, each read in its own process."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shoal.api.network import Network
from shoal.backends.host.device import Device
from shoal.bench.machine import Machine, peak_memory, this_machine

Value = TypeVar("Value")


class DeviceFacts(NamedTuple):
    machine: Machine
    peak_memory: int
    description: str
    concurrency: int  # by which its summed compute time may exceed the time that has passed
    takes_graphs: bool  # so that it can be given single nodes
    takes_files: bool  # so that it would not see a change to the model's graph


def call_with_devices(
    network: Network, function: Callable[..., Value], *arguments: object
) -> dict[tuple[str, str], Value]:
    """`function(device, *arguments)` in each device's process, by board and backend."""
    stages = {(s.board, s.backend): s for lane in network.plan.lanes for s in lane.stages}
    return {key: network.call_with_device(s, function, *arguments) for key, s in stages.items()}


def device_facts(network: Network) -> dict[tuple[str, str], DeviceFacts]:
    return call_with_devices(network, _facts)


def _facts(device: Device) -> DeviceFacts:
    backend = device.backend
    concurrency = 1 if device.is_built_in else backend.concurrency
    takes = device.takes_parts and not device.reads_files, device.takes_models or device.reads_files
    return DeviceFacts(this_machine(), peak_memory(), backend.describe(), concurrency, *takes)
