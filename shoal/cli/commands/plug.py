from pathlib import Path

import click

from shoal.cli import options


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--replace", is_flag=True, help="Swap it for the plug-in that has its id.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="How long a board may take to start it.  [default: 30]",
)
@options.cluster
def command(file: Path, replace: bool, timeout: float | None, address: str) -> None:
    """Plug a backend into a running cluster, until `shoal unplug`."""
    from shoal.backends.host.plugins import Plugin
    from shoal.cli.display import print_table
    from shoal.cluster.driver.status import controller_at
    from shoal.cluster.protocol.state import START_SECONDS

    plugin = Plugin.read(file)
    with controller_at(address) as controller:
        seats = controller.plug(plugin, replace, timeout or START_SECONDS, persistent=True)
    rows = [(seat.board, seat.backend, seat.state, seat.reason) for seat in seats]
    print_table(("board", "backend", "state", "reason"), sorted(rows))
