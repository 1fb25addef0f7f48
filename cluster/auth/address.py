"""A head's address, and whether anything answers there."""

import os
import socket
from ipaddress import ip_address
from typing import NamedTuple, Self

from shoal.graph.errors import ClusterError

LOOPBACK = "127.0.0.1"
PORT = 7465
CONNECT_SECONDS = 2.0


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        host, colon, port = text.partition(":")
        if not host or (colon and not (port.isdecimal() and 0 < int(port) < 65536)):
            raise ClusterError(f"a cluster's address is HOST:PORT, with IPv4, not {text!r}")
        return cls(host, int(port) if colon else PORT)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return self.resolved().host == LOOPBACK

    def resolved(self) -> Self:
        """Ray listens on every interface for any address but 127.0.0.1, even for 127.0.1.1."""
        try:
            ip = socket.gethostbyname(self.host)
        except (OSError, UnicodeError) as error:
            raise ClusterError(f"cannot find the host {self.host}: {error}") from error
        if ip_address(ip).is_unspecified:
            raise ClusterError(f"give the address by which boards reach the head, not {ip}")
        return self._replace(host=LOOPBACK if ip_address(ip).is_loopback else ip)

    def connect(self) -> socket.socket:
        """Ray would try a dead address for most of a minute."""
        try:
            return socket.create_connection(self.resolved(), CONNECT_SECONDS)
        except OSError as error:
            raise ClusterError(
                f"no cluster answers at {self} ({error.strerror or error}): check the address, "
                "and that `shoal cluster up --address` was given it on the head"
            ) from error

    def check_free(self) -> None:
        try:
            socket.create_server(self).close()
        except OSError as error:
            raise ClusterError(
                f"cannot listen on {self}: {os.strerror(error.errno or 0)}; "
                "give --address one of this machine's addresses and a free port"
            ) from error
