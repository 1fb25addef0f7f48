import shlex
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from shoal.cli import options
from shoal.cli.commands import run

# The flags of `shoal run` that decide what a file's row holds.
ROW_FLAGS = [
    *("task", "decoder", "top_k", "labels", "softmax", "sigmoid", "min_score", "iou", "classes"),
    *("max_boxes", "output", "resize", "crop_fraction", "mean", "std", "bgr"),
    *("preprocess", "postprocess"),
]
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _flags_of_run(names: list[str]) -> list[click.Parameter]:
    return [parameter for parameter in run.command.params if parameter.name in names]


def _own_flags(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, dict[str, Any]]:
    parser = click.Command("--flags", params=_flags_of_run(ROW_FLAGS), add_help_option=False)
    flags = {}
    for text in texts:
        name, equals, words = text.partition("=")
        if not equals or name in flags:
            raise click.BadParameter("give NAME=FLAGS, once for each model")
        try:
            flags[name] = parser.make_context(name, shlex.split(words)).params
        except (ValueError, click.UsageError) as error:
            cause = error.format_message() if isinstance(error, click.UsageError) else error
            raise click.BadParameter(f"{name}: {cause}") from error
    return flags


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    help="Listen here. Beyond loopback it needs an API key.  [default: 127.0.0.1]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="0 takes any free one.  [default: 8000]",
)
@click.option(
    "--frigate",
    metavar="ENDPOINT",
    help="Also be Frigate's zmq detector, as at tcp://127.0.0.1:5555. It has no authentication.",
)
@click.option(
    "--api-key-file",
    type=FILE,
    metavar="FILE",
    help="Holds the key that HTTP clients must give.  [default: $SHOAL_API_KEY, if that is set]",
)
@click.option("--tls-cert", type=FILE, metavar="FILE", help="Speak HTTPS, with this certificate.")
@click.option("--tls-key", type=FILE, metavar="FILE", help="Its key, unless that file holds both.")
@click.option(
    "--max-queue",
    type=int,
    default=256,
    metavar="N",
    help="The most unanswered requests for each model.  [default: 256]",
)
@click.option(
    "--max-body", type=float, default=64, metavar="MIB", help="The largest request.  [default: 64]"
)
@options.backends
@options.preference
@options.threads
@options.fp16
@options.address
@options.plugin_dirs
@click.option(
    "--flags",
    "own_flags",
    metavar="NAME=FLAGS",
    multiple=True,
    callback=_own_flags,
    help="Give one model its own flags, in place of those from --task to --postprocess below.",
)
def command(models: tuple[str, ...], own_flags: dict[str, dict[str, Any]], **flags: Any) -> None:
    """Serve models over HTTP, in the Open Inference Protocol, and to Frigate.

    A model's name is its file's stem. POST tensors to /v2/models/NAME/infer, or a file to
    /v2/models/NAME/run for the row that `shoal run` would write. SIGTERM and Ctrl-C stop the
    server once it has answered the requests that it took.
    """
    options.start_ray_early(flags | {"in_process": False})
    from shoal.extras import import_extra

    import_extra("shoal.serve.server", "serve", "shoal serve")
    from shoal.api.opening import NetworkOptions
    from shoal.cli.display import remark, say
    from shoal.jobs.options import JobOptions
    from shoal.serve.models import load_models
    from shoal.serve.options import ServeOptions
    from shoal.serve.server import Server

    shared = JobOptions(**{name: flags.pop(name) for name in ROW_FLAGS})
    own = {name: JobOptions(**given) for name, given in own_flags.items()}
    serving = ServeOptions(**{field.name: flags.pop(field.name) for field in fields(ServeOptions)})
    with closing(Server(serving, remark)) as server:
        server.run(load_models(models, shared, own, remark), NetworkOptions(**flags), say)


command.params += _flags_of_run([*ROW_FLAGS, "hook_timeout"])
