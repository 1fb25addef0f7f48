from pathlib import Path
from typing import Any

import click

from shoal.cli import options


@click.command()
@options.model
@options.json
@click.option("--picture", metavar="FILE", type=Path, help="Draw a .svg, .png, .pdf or .dot.")
@options.shape
@options.backends
@options.threads
@options.preference
@options.address
@options.in_process
@options.plugin_dirs
def command(model: Path, json: str | None, picture: Path | None, shape: Any, **where: Any) -> None:
    """Show what runs where, and why.

    It compiles the model and tries it for a moment, so that the scheduler has real times.
    """
    from dataclasses import asdict

    from shoal.api.arguments import as_model
    from shoal.api.opening import NetworkOptions
    from shoal.bench.options import InputOptions
    from shoal.cli.documents import check_outputs, only_files, write_json
    from shoal.cli.plan_report import print_outline
    from shoal.destinations import check_inputs_survive, network_files
    from shoal.diagnosis.outline import outline
    from shoal.diagnosis.picture import check_picture, draw

    has_tables = check_outputs([json, picture])
    if picture:
        check_picture(picture)
    loaded = as_model(model)
    check_inputs_survive(only_files([json, picture]), network_files(loaded, where["plugin_dirs"]))
    found = outline(loaded, NetworkOptions(**where), InputOptions(shape=shape))
    if json:
        write_json(json, asdict(found))
    if picture:
        draw(found, picture)
    if has_tables:
        print_outline(found)
