"""A `DeviceSpec` that follows a cluster."""

from collections.abc import Iterable

from shoal.backends.identity import BackendId, DeviceSpec
from shoal.cluster.driver.controller_client import ControllerClient
from shoal.cluster.protocol.state import Seat, SeatState
from shoal.graph.errors import BackendError


class LiveDeviceSpec(DeviceSpec):
    """What the boards offer at the moment of asking. A backend that is restarting still counts."""

    def __init__(self, controller: ControllerClient, board: str | None = None) -> None:
        self._controller, self._board = controller, board

    def on(self, board: str) -> "LiveDeviceSpec":
        """The same, for one board."""
        return LiveDeviceSpec(self._controller, board)

    @property
    def supported_backends(self) -> frozenset[BackendId]:
        return frozenset(BackendId(seat.backend) for seat in self._seats())

    @property
    def dynamic_backends(self) -> frozenset[BackendId]:
        return frozenset(BackendId(seat.backend) for seat in self._seats() if seat.plugin)

    def add_supported_backends(self, backends: Iterable[str], dynamic: bool = False) -> None:
        raise BackendError("a cluster supports what its boards offer: use `plug` to add a backend")

    def clear_dynamic_backends(self) -> None:
        """Unplugs every plug-in of the cluster, from every board."""
        self._controller.unplug(None)

    def _seats(self) -> list[Seat]:
        return [
            seat
            for seat in self._controller.current().seats
            if seat.state in (SeatState.READY, SeatState.RESTARTING)
            and self._board in (None, seat.board)
        ]
