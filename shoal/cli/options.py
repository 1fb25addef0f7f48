"""Arguments and options that several commands share."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from shoal.graph.errors import ClusterError


def names(ctx: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    if given := text.replace(",", " ").split():
        return given
    raise click.BadParameter("name at least one backend")


def _numbers(
    ctx: click.Context, parameter: click.Parameter, text: str | None
) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in text.replace(",", " ").split()]
    except ValueError as error:
        raise click.BadParameter(f"{text!r} is not a number, or three joined by commas") from error


def _shapes(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> list[int] | dict[str, list[int]] | None:
    shapes = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        try:
            shapes[name] = [int(size) for size in re.split("[,x]", sizes.strip("[]() "))]
        except ValueError as error:
            raise click.BadParameter(f"{text!r} is not like 1,128 or NAME=1,128") from error
    if len(shapes) < len(texts) or ("" in shapes and len(shapes) > 1):
        raise click.BadParameter("an input is given more than one shape")
    return shapes.get("", shapes) or None


def host_and_port(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """An empty one too is refused: it is a script's unset variable, not a wish to run here."""
    if text is not None:
        from shoal.cluster.auth.address import Address

        try:
            Address.parse(text)
        except ClusterError as error:
            raise click.BadParameter(str(error)) from error
    return text


def _any_head(ctx: click.Context, parameter: click.Parameter, address: str | None) -> str | None:
    from shoal.cluster.daemon.pidfile import running

    address = host_and_port(ctx, parameter, address)
    return address or next((board.head for board in reversed(running())), None)


def _head(ctx: click.Context, parameter: click.Parameter, address: str | None) -> str:
    if known := _any_head(ctx, parameter, address):
        return known
    raise click.ClickException("this machine is in no cluster: give --address, or start one")


model = click.argument("model", type=click.Path(path_type=Path))

backends = click.option(
    "--backends",
    metavar="A,B",
    callback=names,
    help="The backends to use, in order of preference.  [default: all, by measured cost]",
)

address = click.option(
    "--address",
    metavar="HOST:PORT",
    callback=host_and_port,
    help="Use this running cluster, not an embedded one.",
)

cluster = click.option(
    "--address",
    metavar="HOST:PORT",
    callback=_head,
    help="The cluster's head.  [default: that of the cluster which this machine is in]",
)

any_cluster = click.option(
    "--address",
    metavar="HOST:PORT",
    callback=_any_head,
    help="The cluster's head.  [default: that of the cluster which this machine is in, if any]",
)

in_process = click.option("--in-process", is_flag=True, help="Run in this process, without Ray.")

plugin_dirs = click.option(
    "--plugin-dir",
    "plugin_dirs",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Load the backend plug-ins in this folder. May be repeated.",
)

threads = click.option(
    "--threads", type=int, metavar="N", help="For each backend.  [default: one for each core]"
)

fp16 = click.option(
    "--fp16", is_flag=True, help="Let CpuAcc and GpuAcc use half precision where the device has it."
)

preference = click.option(
    "--preference",
    type=click.Choice(["throughput", "latency", "low_power"]),
    help="What the scheduler aims for.",
)

mean = click.option(
    "--mean", metavar="M[,M,M]", callback=_numbers, help="Subtract this from each pixel."
)

std = click.option("--std", metavar="S[,S,S]", callback=_numbers, help="Then divide by this.")

inputs = click.option(
    "--inputs",
    metavar="INPUT",
    multiple=True,
    help="Real photos or arrays, as `shoal run` takes them.  [default: random values]",
)

shape = click.option(
    "--shape",
    metavar="[NAME=]1,128",
    multiple=True,
    callback=_shapes,
    help="The shape of a dynamic input, or with no name of them all. May be repeated.",
)

seed = click.option("--seed", type=int, metavar="N", default=0, help="Of whatever is random.")

trace = click.option("--trace", metavar="FILE", help="Write a timeline that Perfetto opens.")

json = click.option(
    "--json",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Write it all as JSON; with no FILE, to standard output in place of the tables.",
)


def start_ray_early(flags: Mapping[str, Any]) -> None:
    """Starts the embedded Ray, if the flags need one, while the command does its own imports."""
    if not (flags["address"] or flags["in_process"]):
        from shoal.cluster.ray_runtime.prestart import prestarted_node

        click.get_current_context().with_resource(prestarted_node())
