"""Who may use the HTTP server: whoever has its key, or with no key the programs of this machine."""

import hmac
import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

from shoal.cluster.auth.token import TLS_MARK, Token
from shoal.graph.errors import InputError
from shoal.serve.errors import Refused
from shoal.serve.options import ServeOptions

KEY_VARIABLE = "SHOAL_API_KEY"
NEW_KEY = "`openssl rand -hex 32` makes one"
PORT = re.compile(r":\d*$")


class Access:
    def __init__(self, options: ServeOptions, address: str) -> None:
        """`address` is the one that `--host` stands for."""
        self._key = _read_key(options.api_key_file)
        self._own_names = {"localhost", options.host.lower()}
        self.is_local = is_loopback(address)
        if self._key is None and not self.is_local:
            raise InputError(
                f"other machines can reach {options.host}, so it needs an API key, in "
                f"--api-key-file or {KEY_VARIABLE}: {NEW_KEY}"
            )

    def refusal(self, headers: Mapping[str, str]) -> Refused | None:
        if self._key is None:
            return self._refusal_of_pages(headers)
        scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key):
            return None
        return Refused(HTTPStatus.UNAUTHORIZED, "give the API key: Authorization: Bearer KEY")

    def _refusal_of_pages(self, headers: Mapping[str, str]) -> Refused | None:
        """Any web page can send to loopback, and read the answer if its own name resolves there."""
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return Refused(HTTPStatus.FORBIDDEN, "with no API key, web pages are refused")
        host = PORT.sub("", headers.get("host", "localhost")).strip("[]").lower()
        if host in self._own_names or is_loopback(host):
            return None
        cause = f"with no API key, the Host must be localhost or a loopback address, not {host}"
        return Refused(HTTPStatus.FORBIDDEN, cause)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _read_key(file: Path | None) -> bytes | None:
    # Taken out of the environment, which the actors and their plug-ins would inherit.
    variable = os.environ.pop(KEY_VARIABLE, None)
    key = file.read_text("utf-8-sig", "replace") if file else variable
    if key is None:
        return None
    if not re.fullmatch(r"[!-~]{16,256}", key := key.strip()):
        wanted = "16 to 256 ASCII characters with no space"
        raise InputError(f"{file or KEY_VARIABLE} must hold a key of {wanted}: {NEW_KEY}")
    if (token := Token.stored()) and token.removeprefix(TLS_MARK) in key:
        raise InputError(
            f"the API key must not be the cluster's token, which can run code on boards: {NEW_KEY}"
        )
    return key.encode()


def tls_context(options: ServeOptions) -> ssl.SSLContext | None:
    if options.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")  # never a prompt
    except ssl.SSLError as error:
        raise InputError(
            "--tls-cert and --tls-key must be a certificate and its unencrypted key, as PEM"
        ) from error
    return context
