from collections.abc import Sequence
from pathlib import Path

import click

from shoal.cli import options


@click.command()
@options.any_cluster
@options.plugin_dirs
def command(address: str | None, plugin_dirs: Sequence[Path]) -> None:
    """List the backends of each board, and why any is absent."""
    from shoal.api.runtime import Runtime
    from shoal.cli.display import print_table

    with Runtime(address, plugin_dirs=plugin_dirs) as runtime:
        rows = [
            (
                seat.board,
                seat.backend,
                seat.plugin or "built in",
                seat.state,
                seat.reason or (seat.advert.description if seat.advert else ""),
            )
            for seat in runtime.backends
        ]
    print_table(("board", "backend", "from", "state", "device"), rows)
