from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal.cli import options
from shoal.cli.status import Status

if TYPE_CHECKING:
    from shoal.diagnosis.comparison import Comparison


@click.command()
@options.model
@click.option(
    "--backends",
    metavar="A,B",
    callback=options.names,
    help="The backends to check, each on its own.  [default: all that there are]",
)
@click.option(
    "--tolerance",
    type=float,
    metavar="T",
    help="The error allowed, as a part of a tensor's largest value.  [default: 0.001]",
)
@click.option(
    "--items", type=click.IntRange(1, 16), metavar="N", default=3, help="To try.  [default: 3]"
)
@options.shape
@options.inputs
@options.mean
@options.std
@options.seed
@options.json
@click.option("--address", metavar="HOST:PORT", help="Check the backends of this cluster.")
@click.option("--in-process", is_flag=True, help="Check those of this machine: the default.")
@options.plugin_dirs
def command(
    model: Path, tolerance: float | None, items: int, json: str | None, **flags: Any
) -> Status:
    """Check backends against CpuRef, layer by layer.

    Exit status: 0 all agree, 1 one is beyond the tolerance, 2 bad usage.
    """
    from dataclasses import asdict, replace

    import shoal
    from shoal.api.arguments import as_model
    from shoal.bench.options import BenchOptions
    from shoal.bench.workload import make_workload
    from shoal.cli.documents import check_outputs, only_files, write_json
    from shoal.destinations import check_inputs_survive
    from shoal.diagnosis.comparison import VERSION, compare

    has_tables = check_outputs([json])
    flags["in_process"] |= flags["address"] is None
    chosen = BenchOptions(**flags)
    workload = make_workload(as_model(model), chosen, may_guess=True)
    check_inputs_survive(only_files([json]), workload.files(chosen))
    found = []
    for comparison in compare(replace(workload, items=workload.items[:items]), chosen, tolerance):
        found.append(comparison)
        if has_tables:
            _print(comparison, len(workload.model.graph.nodes))
    if not any(comparison.nodes or comparison.faults for comparison in found):
        raise shoal.PlacementError("nothing was compared: no backend but CpuRef takes any node")
    if json:
        backends = [{"passed": one.passed, **asdict(one)} for one in found]
        write_json(json, {"version": VERSION, "model": workload.model.name, "backends": backends})
    return Status.DONE if all(comparison.passed for comparison in found) else Status.FAILED


def _print(comparison: "Comparison", nodes: int) -> None:
    from shoal.cli.display import print_table, say
    from shoal.wording import count

    verdict = "agrees with" if comparison.passed else "DIFFERS from"
    if comparison.nodes:
        say(f"{comparison.backend} {verdict} CpuRef; it ran {comparison.nodes} of {nodes} nodes")
        figures = ("max error", "mean error", "relative", "differing")
        rows = [
            (
                output.tensor,
                *(
                    f"{error:.3g}"
                    for error in (output.max_error, output.mean_error, output.relative)
                ),
                f"{output.differing:.1%}",
                "" if output.passed else f"beyond {output.tolerance:g}",
            )
            for output in comparison.outputs
        ]
        print_table(("output", *figures, ""), rows, figures)
    else:
        say(f"{comparison.backend} ran no node; `shoal plan` gives the reasons")
    for fault in comparison.faults:
        say(fault)
    if comparison.layers:
        first, *later = comparison.layers
        error = first.difference
        say(
            f"the first layer that diverges is {first.node!r} ({first.operator}): "
            f"max error {error.max_error:.3g}, relative {error.relative:.3g}"
            + (f"; {count(len(later), 'later layer')} too" if later else "")
        )
    elif not all(output.passed for output in comparison.outputs):
        say(
            "it runs from the model's file, so its layers cannot be seen"
            if comparison.layers is None
            else "no layer diverges alone: small errors add up, or the fault is in fused layers"
        )
    say("")
