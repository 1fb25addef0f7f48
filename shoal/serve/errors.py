"""The HTTP status of each way in which a request can fail."""

from http import HTTPStatus

from shoal.graph.errors import (
    BackendError,
    ClusterError,
    DeadlineExceeded,
    InputError,
    ItemError,
    ShoalError,
)
from shoal.wording import shortened

MAX_MESSAGE = 1000  # characters; a message may quote the request


class Refused(ShoalError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HungUp(Refused):
    def __init__(self) -> None:
        super().__init__(499, "the client hung up")  # nginx's status; only the metrics show it


def status_of(error: ShoalError) -> int:
    match error:
        case Refused():
            return error.status
        case DeadlineExceeded():
            return HTTPStatus.GATEWAY_TIMEOUT
        case ClusterError():
            return HTTPStatus.SERVICE_UNAVAILABLE
        case InputError() | ItemError() if not isinstance(error, BackendError):
            return HTTPStatus.BAD_REQUEST
    return HTTPStatus.INTERNAL_SERVER_ERROR


def error_body(error: ShoalError) -> dict[str, str]:
    return {"error": shortened(str(error), MAX_MESSAGE)}
