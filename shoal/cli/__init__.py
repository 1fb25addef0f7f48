"""The `shoal` command.

`commands` has each command's flags. The other modules print results and errors.
"""

import gc
import importlib
import io
import pkgutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from shoal.cli import commands
from shoal.cli.status import Status, explain
from shoal.graph.errors import ShoalError


class Commands(click.Group):
    """The modules of `shoal.cli.commands`, each imported when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        command.name = cmd_name
        return command


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="shoal", message="shoal %(version)s")
def shoal() -> None:
    """Runs .tflite and .onnx networks over a cluster of small boards."""


def invoke(arguments: Sequence[str]) -> int:
    """Runs one command line, and gives its exit status."""
    try:
        return int(shoal.main(arguments, "shoal", standalone_mode=False) or Status.DONE)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Status.BAD_USAGE
    except click.Abort:  # click's name for Ctrl-C
        status, cause = Status.INTERRUPTED, "interrupted"
    except (ShoalError, click.ClickException, OSError) as error:
        status, cause = explain(error)
    line = " ".join(part.strip() for part in cause.splitlines())
    click.echo(f"shoal: {line}".encode(errors="backslashreplace").decode(), err=True)
    return status


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` tidies up as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    status = invoke(sys.argv[1:])
    gc.freeze()  # or Python would search all that is loaded for garbage, several times, as it exits
    sys.exit(status)
