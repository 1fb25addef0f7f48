"""Authenticates with the head node and checks its versions, or fails quickly with the cause."""

import os
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ray.exceptions import AuthenticationError, RayError

from shoal.backends.files import scratch_folder
from shoal.cluster.auth.address import Address
from shoal.cluster.auth.token import Token
from shoal.cluster.ray_runtime.node import (
    configured,
    ray_has_credentials,
)
from shoal.cluster.ray_runtime.versions import head_versions, mismatch, record_refusal
from shoal.graph.errors import ClusterError

# A client's preface in HTTP/2, which gRPC uses. A server answers with a frame of settings.
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
SETTINGS_FRAME = b"\4"
RAY_CREDENTIALS = {"RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}


class _NoAnswer(ClusterError):
    """The server is no head, or its use of TLS does not fit the token."""


@contextmanager
def using_token(token: Token, ip: str) -> Iterator[None]:
    """Makes this the token of Ray in this process, and of the nodes that it starts."""
    tls = str(int(token.is_for_tls))
    settings = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USE_TLS": tls}
    with ExitStack() as held:
        if token.is_for_tls:
            from shoal.cluster.auth.tls import issue

            settings |= issue(token, ip, held.enter_context(scratch_folder()))
            # With TLS, gRPC would complain at each exit that Ray has not shut it down.
            settings["GRPC_VERBOSITY"] = os.environ.get("GRPC_VERBOSITY", "NONE")
        held.enter_context(configured(settings))
        yield


def credentials() -> list[Token | None]:
    """What a driver may try: Shoal's token, and None for the settings of a plain Ray cluster."""
    found: list[Token | None] = [*token.choices] if (token := Token.stored()) else []
    return [None, *found] if RAY_CREDENTIALS & os.environ.keys() else [*found, None]


@contextmanager
def authenticated(
    head: Address, choices: Sequence[Token | None], board: str | None = None
) -> Iterator[tuple[str, Token | None]]:
    """Uses the first credentials that the head accepts. Yields them, after our address on its
    network. If a `board` has other versions, the head is told.
    """
    refusals = {}
    for token in choices:
        with ExitStack() as held:
            with head.connect() as connection:
                ip = connection.getsockname()[0]
                held.enter_context(using_token(token, ip) if token else configured({}))
                try:
                    versions = _handshake(connection, head, token)
                except ClusterError as refusal:
                    refusals[token] = refusal
                    continue
            _check_versions(head, versions, board)
            yield ip, token
            return
    # Shoal's token matters most, and of its forms the one that the head answered.
    raise refusals[max(refusals, key=lambda t: (bool(t), not isinstance(refusals[t], _NoAnswer)))]


def _handshake(connection: socket.socket, head: Address, token: Token | None) -> dict[str, str]:
    mine = f"this machine's token ({token.fingerprint})" if token else "Ray's own credentials"
    fix = (
        f"copy the head's file `token` to {Token.path()}. "
        "On the head, `shoal cluster status` shows its path and fingerprint"
    )
    if not ray_has_credentials():
        raise ClusterError(f"this machine has no token for {head}: {fix}")
    uses_tls = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    try:
        if not _speaks_grpc(connection, uses_tls):
            word = "with" if uses_tls else "without"
            raise _NoAnswer(
                f"{head} does not answer as a head {word} TLS for {mine}: check the port, or {fix}"
            )
        return head_versions(head)
    except (AuthenticationError, ssl.SSLCertVerificationError):
        raise ClusterError(f"the head at {head} refuses {mine}: {fix}") from None
    except RayError as error:
        raise ClusterError(f"{head} does not answer as a head: check the port") from error


def _speaks_grpc(connection: socket.socket, uses_tls: bool) -> bool:
    """Ray would keep trying a server that does not."""
    try:
        with _secured(connection) if uses_tls else connection as stream:
            stream.sendall(PREFACE)
            return stream.recv(len(PREFACE))[3:4] == SETTINGS_FRAME
    except ssl.SSLCertVerificationError:  # its certificate is from another token
        raise
    except OSError:
        return False


def _secured(connection: socket.socket) -> socket.socket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # Ray checks it, before it sends anything
    context.set_alpn_protocols(["h2"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    return context.wrap_socket(connection)


def _check_versions(head: Address, theirs: dict[str, str], board: str | None) -> None:
    if not theirs:
        raise ClusterError(f"the head at {head} is still starting: try again")
    if difference := mismatch(theirs):
        if board:
            with suppress(RayError):
                record_refusal(head, board, f"the head {mismatch(theirs, board)} there")
        raise ClusterError(f"the head at {head} {difference} here")
