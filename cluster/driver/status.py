"""Connects to a running cluster for one command, and reads its status."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from shoal.backends.host.registry import BUILT_IN
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.protocol.host_status import HostStatus
from shoal.cluster.protocol.state import BackendSettings, Seat
from shoal.cluster.ray_runtime.connection import connected

STATUS_VERSION = 1


@contextmanager
def controller_at(address: str, timeout: float = 0.0) -> Iterator[ControllerClient]:
    with connected(address), closing(ControllerClient(BackendSettings(), timeout)) as controller:
        yield controller


def cluster_status(controller: ControllerClient) -> dict[str, Any]:
    """Plain data, for JSON. A node that Shoal did not start has no host status."""
    wanted = dict.fromkeys(BUILT_IN, False)
    controller.want(wanted)
    view = controller.wait(lambda view: view.includes(wanted))
    host_status = {node: known._asdict() for node, known in controller.ask("host_status").items()}
    boards = [
        {
            "name": board.name,
            "ip": board.ip,
            "is_head": board.is_head,
            **host_status.get(board.node, dict.fromkeys(HostStatus._fields)),
            "backends": [_backend(seat) for seat in view.seats if seat.board == board.name],
        }
        for board in sorted(view.boards, key=lambda board: (not board.is_head, board.name))
    ]
    refused = sorted(controller.ask("refused_boards").items())
    return {
        "version": STATUS_VERSION,
        "address": controller.head,
        "boards": boards,
        "refused": [{"name": name, "reason": reason} for name, reason in refused],
        "jobs": [job._asdict() for job in controller.ask("jobs")],
    }


def _backend(seat: Seat) -> dict[str, Any]:
    return {
        "id": seat.backend,
        "device": seat.device,
        "state": str(seat.state),
        "plugin": seat.plugin,
        "reason": seat.reason,
    }
