import json
import re
import shlex
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from shoal.cli import options

if TYPE_CHECKING:
    from shoal.cluster.daemon.service import BoardConfig


def _name(ctx: click.Context, parameter: click.Parameter, name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise click.BadParameter("use letters, digits, dots, hyphens and underscores")
    return name


name = click.option(
    "--name", default=socket.gethostname, callback=_name, help="This board.  [default: host name]"
)
foreground = click.option("--foreground", is_flag=True, help="Stay attached, as a service does.")


@click.group()
def command() -> None:
    """Start, join, look at or leave a cluster of boards."""


@command.command()
@click.option(
    "--address",
    metavar="HOST[:PORT]",
    default="127.0.0.1",
    callback=options.host_and_port,
    help="This machine, as the boards reach it.  [default: loopback, port 7465]",
)
@click.option(
    "--tls/--no-tls", default=None, help="Encrypt all traffic.  [default: yes, except on loopback]"
)
@name
@options.plugin_dirs
@foreground
def up(
    address: str, tls: bool | None, name: str, plugin_dirs: Sequence[Path], foreground: bool
) -> None:
    """Start a head, which is a board too, and print the line to run on each other board."""
    from shoal.cluster.auth.address import Address
    from shoal.cluster.auth.token import Token
    from shoal.cluster.daemon.service import BoardConfig

    head, token = Address.parse(address), Token.stored()
    if token is None or tls not in (None, token.is_for_tls):
        token = Token.new(bool(tls))
    if tls is None and not head.is_loopback:
        token = token.with_tls
    fetch = shlex.join(["ssh", head.host, "cat", shlex.quote(str(Token.path()))])

    def announce() -> None:
        click.echo(f"The head is up at {head}, {'with' if token.is_for_tls else 'without'} TLS.")
        click.echo(f"Whoever holds {Token.path()} can run code on every board.")
        click.echo(f"Its fingerprint, by which refusals name a token, is {token.fingerprint}.")
        if head.is_loopback:
            click.echo("Only this machine can reach it. For others, give --address. Here, run:")
            click.echo(f"  shoal cluster join {head} --name NAME")
        else:
            click.echo("On each board, run:")
            click.echo(f"  {fetch} | shoal cluster join {head} --token-file -")

    _run_service(BoardConfig(name, head, True, token, _absolute(plugin_dirs)), foreground, announce)


@command.command()
@click.argument("address", metavar="HOST:PORT", callback=options.host_and_port)
@click.option(
    "--token-file",
    type=click.File("rb"),
    help="The head's token, or - to read it from a pipe. It is kept for next time.",
)
@name
@options.plugin_dirs
@foreground
def join(
    address: str,
    token_file: BinaryIO | None,
    name: str,
    plugin_dirs: Sequence[Path],
    foreground: bool,
) -> None:
    """Join a cluster as a board, and again whenever the link or the head comes back."""
    from shoal.cluster.auth.address import Address
    from shoal.cluster.auth.token import Token
    from shoal.cluster.daemon.service import BoardConfig

    head = Address.parse(address)
    token = Token.parse(token_file.read(1024), "--token-file") if token_file else Token.stored()
    if token is None:
        raise click.UsageError(f"there is no {Token.path()}: give the head's with --token-file")
    config = BoardConfig(name, head, False, token, _absolute(plugin_dirs))
    _run_service(
        config, foreground, lambda: click.echo(f"{name} has joined the cluster at {head}.")
    )


@command.command()
@options.cluster
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def status(address: str, as_json: bool) -> None:
    """Show each board's cores, memory, temperature, load, version and backends, and the jobs."""
    from shoal.cli.display import print_table, say
    from shoal.cli.job_list import print_jobs
    from shoal.cluster.auth.token import Token
    from shoal.cluster.driver.status import cluster_status, controller_at
    from shoal.cluster.protocol.job_status import JobStatus

    with controller_at(address) as controller:
        report = cluster_status(controller)
    if as_json:
        return click.echo(json.dumps(report, indent=2))
    say(f"head: {report['address']}")
    if token := Token.stored():
        say(f"token: {Token.path()}, fingerprint {token.fingerprint}")
    header = ("board", "address", "cores", "GiB", "free", "°C", "load", "version", "backends")
    print_table(header, map(_row, report["boards"]), numbers=header[2:-2])
    for board in report["boards"]:
        for backend in board["backends"]:
            if backend["reason"]:
                say(f"{board['name']}/{backend['id']} is {backend['state']}: {backend['reason']}")
    for board in report["refused"]:
        say(f"{board['name']} was refused: {board['reason']}")
    if running := [job for fields in report["jobs"] if (job := JobStatus(**fields)).is_running]:
        print_jobs(running)
    return None


@command.command()
@click.option("--name", help="Only this board.  [default: all that this user started here]")
def down(name: str | None) -> None:
    """Let this machine finish its batches, and take it out of its cluster.

    On the head, all boards drain. The others then wait for it to come back.
    """
    from shoal.cluster.daemon.pidfile import running

    boards = [board for board in running() if name in (None, board.path.stem)]
    for board in boards:
        board.stop()
        click.echo(f"{board.path.stem} has left the cluster at {board.head}.")
    if not boards:
        click.echo(f"{name or 'This machine'} is in no cluster.")


def _absolute(folders: Sequence[Path]) -> tuple[Path, ...]:
    return tuple(folder.absolute() for folder in folders)


def _run_service(config: "BoardConfig", foreground: bool, announce: Callable[[], None]) -> None:
    from shoal.cluster.daemon.service import run_in_background, run_service

    if foreground:
        run_service(config, announce)
    else:
        run_in_background(config)
        announce()
        click.echo(f"Its log is {config.log}.")


def _row(board: dict[str, Any]) -> list[str]:
    def figure(key: str, digits: int, unit: int = 1) -> str:
        return "-" if board[key] is None else f"{board[key] / unit:.{digits}f}"

    backends = [
        backend["id"] + ("" if backend["state"] == "ready" else f" ({backend['state']})")
        for backend in board["backends"]
        if backend["state"] != "absent"
    ]
    return [
        board["name"] + " (head)" * board["is_head"],
        board["ip"],
        figure("cores", 0),
        figure("memory_bytes", 1, 1 << 30),
        figure("free_memory_bytes", 1, 1 << 30),
        figure("celsius", 0),
        figure("load", 2),
        board["shoal_version"] or "-",
        ", ".join(backends),
    ]
