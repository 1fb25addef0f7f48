"""The cluster's token, and the private folder in which a machine stores it."""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Self

from shoal.backends.files import write_private
from shoal.graph.errors import ClusterError, InputError

TOKEN_VARIABLE = "SHOAL_TOKEN"
TLS_MARK = "tls-"


def home() -> Path:
    if chosen := os.environ.get("SHOAL_HOME"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "shoal"


def private_folder(*parts: str) -> Path:
    for folder in (home(), home().joinpath(*parts)):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class Token(str):
    """A cluster's secret. It also says whether the cluster uses TLS."""

    __slots__ = ()

    @classmethod
    def new(cls, tls: bool = False) -> Self:
        return cls(TLS_MARK * tls + secrets.token_hex(32))

    @classmethod
    def parse(cls, data: bytes, origin: object) -> Self:
        text = data.decode("utf-8-sig", "replace").strip()
        if not re.fullmatch(r"[!-~]{16,256}", text):
            raise InputError(f"{origin} holds no token: copy the head's file `token` as it is")
        return cls(text)

    @classmethod
    def stored(cls) -> Self | None:
        if given := os.environ.get(TOKEN_VARIABLE):
            return cls.parse(os.fsencode(given), TOKEN_VARIABLE)
        try:
            return cls.parse(cls.path().read_bytes(), cls.path())
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ClusterError(f"cannot read {cls.path()}: {error.strerror}") from error

    @staticmethod
    def path() -> Path:
        return home() / "token"

    @property
    def is_for_tls(self) -> bool:
        return self.startswith(TLS_MARK)

    @property
    def with_tls(self) -> "Token":
        return self if self.is_for_tls else Token(TLS_MARK + self)

    @property
    def choices(self) -> list["Token"]:
        """A head may have turned TLS on since it gave this out. None is followed to turn it off."""
        return list(dict.fromkeys([self, self.with_tls]))

    @property
    def fingerprint(self) -> str:
        """Identifies a token without revealing it."""
        return hashlib.sha256(self.encode()).hexdigest()[:8]

    def save(self) -> None:
        private_folder()
        write_private(self.path(), f"{self}\n".encode(), durable=True)

    def __repr__(self) -> str:
        return f"<token {self.fingerprint}>"
