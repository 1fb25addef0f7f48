from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shoal.cli import options
from shoal.cli.status import Status

_READERS: dict[str, Callable[[str], Any]] = {
    "backends": lambda text: text.split("+"),
    "rate": float,
}


def _sweep(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, list[Any]]:
    values = {}
    for text in texts:
        name, _, listed = text.replace(" ", "").partition("=")
        name = name.replace("-", "_")
        try:
            values[name] = list(map(_READERS.get(name, int), dict.fromkeys(listed.split(","))))
        except ValueError as error:
            raise click.BadParameter(f"{text!r} is not like threads=1,2,4") from error
    if len(values) < len(texts):
        raise click.BadParameter("an option is swept twice")
    return values


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=Path)
@click.option(
    "--scenario",
    type=click.Choice(["offline", "single-stream", "server"]),
    default="offline",
    help="Flat out, one item at a time, or random arrivals.  [default: offline]",
)
@click.option("--concurrency", type=int, metavar="N", help="Offline: keep N requests in flight.")
@click.option("--rate", type=float, metavar="N", help="Server: arrivals each second.")
@click.option(
    "--max-p99", type=float, metavar="MS", help="Server: find the highest rate within this bound."
)
@click.option("--time", type=float, metavar="SECONDS", help="Measure for so long.  [default: 5]")
@click.option("--iterations", type=int, metavar="N", help="Measure so many items instead.")
@click.option(
    "--warmup", type=float, metavar="SECONDS", default=1.0, help="Before measuring.  [default: 1]"
)
@options.shape
@options.inputs
@options.mean
@options.std
@options.seed
@options.backends
@options.fp16
@options.threads
@click.option("--batch-size", type=int, metavar="N", help="Items in a call.  [default: it adapts]")
@click.option("--boards", type=int, metavar="N", help="Use only the cluster's first N boards.")
@options.preference
@options.address
@options.in_process
@options.plugin_dirs
@click.option(
    "--sweep",
    metavar="OPTION=A,B",
    multiple=True,
    callback=_sweep,
    help="Try each value of backends, threads, batch-size, boards, concurrency or rate. "
    "May be repeated.",
)
@click.option("--profile", is_flag=True, help="Afterwards, time each layer.")
@options.trace
@options.json
@click.option("--csv", metavar="[FILE]", is_flag=False, flag_value="-", help="Likewise, as CSV.")
@click.option("--plot", metavar="FILE", type=Path, help="Draw a .png, .svg or .pdf.")
@click.option(
    "--baseline", metavar="FILE", type=Path, help="Fail if slower than this earlier --json."
)
@click.option(
    "--tolerance",
    type=float,
    metavar="PERCENT",
    default=5.0,
    help="A slowdown that --baseline allows, however low the noise.  [default: 5]",
)
def command(
    models: tuple[Path, ...],
    sweep: dict[str, list[Any]],
    json: str | None,
    csv: str | None,
    plot: Path | None,
    baseline: Path | None,
    tolerance: float,
    **flags: Any,
) -> Status:
    """Measure the throughput and latency of one model, or of several in one table.

    Exit status: 0 done, 1 slower than --baseline or beyond --max-p99, 2 bad usage.
    """
    from shoal.bench import files
    from shoal.bench import plot as plotting
    from shoal.bench.baseline import Baseline
    from shoal.bench.options import check_amount
    from shoal.bench.sweeps import Sweep
    from shoal.cli import bench_report as report
    from shoal.cli.display import err, remark
    from shoal.cli.documents import check_outputs, only_files, write, write_json
    from shoal.destinations import check_inputs_survive

    outputs = [json, csv, plot, flags["trace"]]
    has_tables = check_outputs(outputs)
    check_inputs_survive(only_files(outputs), [baseline])
    check_amount("tolerance", tolerance, may_be_zero=True)
    if plot:
        plotting.check_plot(plot)
    planned = Sweep(models, sweep, flags, only_files(outputs))
    points = [run.point for run in planned.runs]
    old = Baseline(baseline, flags["scenario"], points, tolerance / 100) if baseline else None
    if err.is_interactive:
        remark(f"measuring {', '.join(model.name for model in models)}...")
    results = []
    try:
        for result in planned.results():
            results.append(result)
            if result.point:
                report.print_progress(result, len(results), len(points))
    finally:  # a sweep that is cut short keeps the runs that it has
        if results and json:
            write_json(json, files.as_document(results))
        if results and csv:
            write(csv, files.as_csv(results))
    if has_tables:
        report.print_results(results)
    report.print_warnings(results, has_tables)
    if plot:
        plotting.plot(results, plot)
    return Status.DONE if report.print_verdict(results, old, has_tables) else Status.FAILED
