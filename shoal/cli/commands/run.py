import gc
import shlex
import sys
from contextlib import nullcontext, redirect_stdout
from functools import cache
from typing import Any

import click

from shoal.cli import options
from shoal.cli.status import Status


def _then_options(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> dict[str, Any] | None:
    """Those of this command's flags that the text gives."""
    if text is None:
        return None
    flags = [flag for flag in context.command.params if not flag.required]
    parser = click.Command("--then-options", params=flags, add_help_option=False)
    try:
        parsed = parser.make_context("--then-options", shlex.split(text))
    except (ValueError, click.UsageError) as error:
        cause = error.format_message() if isinstance(error, click.UsageError) else str(error)
        raise click.BadParameter(cause) from error
    typed = click.core.ParameterSource.COMMANDLINE
    return {n: v for n, v in parsed.params.items() if parsed.get_parameter_source(n) is typed}


@click.command()
@options.model
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "-o",
    "--results",
    metavar="RESULTS",
    required=True,
    help="A .jsonl, .csv, .parquet, .npz or .npy file; - for standard output; or as --format says.",
)
@click.option("--column", metavar="NAME", help="Read the INPUTs as tables, and run this column.")
@click.option("--id-column", metavar="NAME", help="The rows' ids.  [default: their numbers]")
@click.option(
    "--column-type",
    type=click.Choice(["text", "path", "file", "array"]),
    help="What the column holds.  [default: what its cells and the model show]",
)
@click.option(
    "--format",
    type=click.Choice(["coco", "yolo", "megadetector"]),
    help="Write boxes for another tool: RESULTS is a .json file, or a folder for yolo.",
)
@click.option("--draw", metavar="DIR", help="Write each photo with its boxes, masks or points.")
@click.option(
    "--crops", metavar="DIR", help="Write what each box holds, in a folder for each class."
)
@click.option("--then", metavar="MODEL", help="Run this model on what each box holds.")
@click.option(
    "--then-options",
    metavar="'FLAGS'",
    callback=_then_options,
    help="The second model's own flags, such as --labels, --mean, --std and --backends.",
)
@click.option(
    "--sample-rate", type=int, metavar="HZ", help="The model's rate.  [default: what it says]"
)
@click.option(
    "--window", type=float, metavar="SECONDS", help="Of sound, where the model takes any length."
)
@click.option(
    "--hop",
    type=float,
    metavar="SECONDS",
    help="From one window of sound to the next.  [default: a window]",
)
@click.option(
    "--every", type=float, metavar="SECONDS", help="Take a video's frames only this often."
)
@click.option(
    "--task",
    type=click.Choice(["auto", "classify", "detect", "segment", "pose", "obb", "embed", "raw"]),
    default="auto",
    help="What a row holds.  [default: auto, the model's own]",
)
@click.option(
    "--decoder",
    type=click.Choice(["yolov5", "yolov8", "end2end", "rtdetr", "yolox", "none"]),
    help="How to feed and read a detector that does not say; none ignores what a model says.",
)
@click.option("--top-k", type=int, metavar="K", help="Give each item's best K classes.")
@click.option("--labels", metavar="FILE", help="Names of the classes.  [default: the model's]")
@click.option(
    "--truth",
    metavar="FILE",
    help="Report accuracy against a table of classes, or mAP against COCO annotations.",
)
@click.option("--softmax", is_flag=True, help="Turn the scores into probabilities.")
@click.option("--sigmoid", is_flag=True, help="Likewise, for many labels at once.")
@click.option(
    "--min-score",
    type=float,
    metavar="S",
    help="Drop weaker boxes or classes.  [default: for boxes the family's, or 0.5]",
)
@click.option(
    "--iou",
    type=float,
    metavar="F",
    help="Drop a box that overlaps a better one by more.  [default: the family's]",
)
@click.option("--classes", metavar="A,B", help="Keep only the boxes of these names or numbers.")
@click.option(
    "--max-boxes",
    type=int,
    metavar="N",
    help="Keep each photo's best N boxes.  [default: the family's]",
)
@click.option("--output", metavar="NAME", multiple=True, help="Use only this output of the model.")
@click.option(
    "--resize",
    type=click.Choice(["crop", "stretch", "letterbox"]),
    help="How photos get the model's size.  "
    "[default: the family's; or crop for a classifier, else stretch]",
)
@click.option(
    "--crop-fraction", type=float, metavar="F", help="What a crop keeps.  [default: 0.875]"
)
@options.mean
@options.std
@click.option("--bgr", is_flag=True, help="Give the model blue, green, red.")
@click.option("--preprocess", metavar="FILE.py:FUNCTION", help="Make the model's inputs yourself.")
@click.option("--postprocess", metavar="FILE.py:FUNCTION", help="Make the rows yourself.")
@click.option(
    "--hook-timeout",
    type=float,
    default=60.0,
    metavar="SECONDS",
    help="Fail an item whose decoding or hook takes longer.  [default: 60]",
)
@click.option("--limit", type=int, metavar="N", help="Stop after the first N items.")
@click.option("--retry-failed", is_flag=True, help="Run the items that failed before again.")
@click.option(
    "--keep-rows",
    is_flag=True,
    help="Keep the good rows although a hook changed or an INPUT moved, and run the rest.",
)
@click.option("--prune", is_flag=True, help="Drop the rows whose inputs are gone.")
@click.option(
    "--redo", metavar="BACKEND", multiple=True, help="Run again the rows that this backend made."
)
@click.option("--overwrite", is_flag=True, help="Start over, replacing the results.")
@click.option("--detach", is_flag=True, help="Print the job's id, and run it in the background.")
@click.option(
    "--priority",
    type=click.Choice(["low", "medium", "high"]),
    default="medium",
    help="Beside other jobs on the cluster.  [default: medium]",
)
@options.trace
@options.backends
@options.fp16
@options.address
@options.in_process
@options.plugin_dirs
def command(detach: bool, **flags: Any) -> Status:
    """Run a model over photos, sound, video, text or arrays, as a job that resumes.

    MODEL is a .tflite or .onnx file, a Hugging Face or timm folder, or hf:OWNER/NAME to download.

    An INPUT is a folder, a file, a quoted glob, a .txt list of files, or a .npy or .npz file
    whose axis 0 is items. A recording gives a row for each window, and a video for each frame.
    For a text model, each line of a .txt file is an item. With --column,
    an INPUT is a CSV, JSON Lines or Parquet table. Run the same command again to continue, or to
    pick up new files.

    Exit status: 0 all done, 1 the job failed, 2 bad usage, 3 some items failed, 130 interrupted.
    """
    streams = flags["results"] == "-"
    if detach and streams:
        raise click.UsageError("--detach needs results in a file, not -o -")
    if detach:
        return _detach(flags)
    options.start_ray_early(flags)
    from shoal.backends.host.resources import reuse_large_blocks
    from shoal.cli.display import remark
    from shoal.cli.report import ProgressLine, print_summary
    from shoal.jobs import Progress, run_job

    reuse_large_blocks()
    is_shared = streams and sys.stdout.isatty()  # a progress line would tear the rows
    freeze = cache(gc.freeze)  # all that is loaded, since rows cause many full collections
    with nullcontext() if is_shared else ProgressLine(resumes=not streams) as line:

        def report(progress: Progress) -> None:
            freeze()
            if line:
                line(progress)

        try:
            summary = run_job(notify=remark, progress=report, **flags)
        finally:
            gc.unfreeze()
    with redirect_stdout(sys.stderr) if streams else nullcontext():
        return print_summary(summary)


def _detach(flags: dict[str, Any]) -> Status:
    from shoal.cli.detach import start
    from shoal.cli.display import remark, say
    from shoal.jobs.detached import log_path

    id = start(flags).id
    say(id)
    remark(f"`shoal jobs watch {id}` follows the job. Its log is {log_path(id)}.")
    return Status.DONE
