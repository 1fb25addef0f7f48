from pathlib import Path
from typing import Any

import click

from shoal.cli import options
from shoal.cli.status import Status


@click.command()
@click.option(
    "--keep",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Leave the model, images and results in this new folder.",
)
@options.backends
@options.address
@options.in_process
@options.plugin_dirs
def command(keep: Path | None, **where: Any) -> Status:
    """Classify handwritten digits with a bundled model.

    It is a batch job like any other, and needs no download.
    """
    options.start_ray_early(where)
    import tempfile

    from shoal import demo
    from shoal.cli.display import remark
    from shoal.cli.report import ProgressLine, print_summary
    from shoal.jobs import run_job

    if keep and keep.exists():
        raise click.BadParameter(f"{keep} exists already", param_hint="--keep")
    with tempfile.TemporaryDirectory(prefix="shoal-demo-") as scratch:
        folder = keep or Path(scratch)
        model, photos, labels, truth = demo.lay_out(folder)
        results = folder / "top3.jsonl"
        remark(f"data: {demo.CREDIT}")
        remark(
            f"job: shoal run {model.name} {photos.name} --top-k 3 --labels {labels.name} "
            f"--truth {truth.name} -o {results.name}"
        )
        with ProgressLine() as progress:
            summary = run_job(
                model,
                photos,
                results,
                top_k=3,
                labels=labels,
                truth=truth,
                progress=progress,
                **where,
            )
        status = print_summary(summary)
    if not keep:
        remark("those files are gone now; --keep DIR leaves them to look at")
    return status
