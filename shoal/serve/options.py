"""What a server listens on, and how much it takes. Each field is the flag of the same name."""

import math
from dataclasses import dataclass
from pathlib import Path

from shoal.api.arguments import check_count, check_hook_timeout
from shoal.backends.host.hook_pool import HOOK_TIMEOUT
from shoal.graph.errors import InputError


@dataclass(frozen=True)
class ServeOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    frigate: str | None = None
    api_key_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    max_queue: int = 256
    max_body: float = 64  # MiB
    hook_timeout: float = HOOK_TIMEOUT

    def __post_init__(self) -> None:
        check_count(self.max_queue, "--max-queue")
        check_hook_timeout(self.hook_timeout, "--hook-timeout")
        if not 0 < self.max_body < math.inf:
            raise InputError(f"--max-body must be a positive number of MiB, not {self.max_body}")
        if self.tls_key and not self.tls_cert:
            raise InputError("--tls-key needs --tls-cert")

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body * 2**20)
