"""What commands write for programs to read, to a file or, for `-`, to standard output."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from shoal.destinations import STANDARD_OUTPUT, check_writable


def check_outputs(paths: Sequence[str | Path | None]) -> bool:
    """Says whether standard output is left for people."""
    if paths.count(STANDARD_OUTPUT) > 1:
        raise click.UsageError("only one file can go to standard output")
    check_writable(only_files(paths))
    return STANDARD_OUTPUT not in paths


def only_files(paths: Sequence[str | Path | None]) -> list[str | Path]:
    return [path for path in paths if path is not None and path != STANDARD_OUTPUT]


def write(path: str, text: str) -> None:
    if path == STANDARD_OUTPUT:
        click.echo(text, nl=False)
    else:
        Path(path).write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: str, document: Mapping[str, Any]) -> None:
    write(path, json.dumps(_finite(document), indent=2) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no infinity, so that becomes null."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
