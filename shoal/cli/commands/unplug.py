import click

from shoal.cli import options


@click.command()
@click.argument("backend", metavar="ID")
@options.cluster
def command(backend: str, address: str) -> None:
    """Remove a plug-in from a running cluster.

    It finishes its batches first.
    """
    from shoal.cli.display import remark
    from shoal.cluster.driver.status import controller_at

    with controller_at(address) as controller:
        controller.unplug(backend)
    remark(f"{backend} is unplugged")
