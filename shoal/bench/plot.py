"""Draws a benchmark: a sweep's rates and latencies, or those of one run's windows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.bench.result import Benchmark, title
from shoal.extras import import_extra
from shoal.graph.errors import InputError
from shoal.wording import count, number, shown, words

SUFFIXES = (".png", ".svg", ".pdf")
MOST_LABELS = 12
MOST_LEVEL_LABELS = 8  # more would overlap, so they are set upright
# Told apart by the colour-blind too.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#666666")
STYLE = {
    "text.parse_math": False,  # a `$` in a name is text
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "savefig.dpi": 130,
}


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"a plot is one of {', '.join(SUFFIXES)}, not {path.name}")
    import_extra("matplotlib", "plot", "--plot")


def plot(results: Sequence[Benchmark], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    first = results[0]
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, 4.2), layout="constrained")
        rate, latency = figure.subplots(1, 2)
        if first.point:
            _draw_sweep(results, rate, latency)
            if len(first.point) > 1:
                handles, labels = rate.get_legend_handles_labels()
                figure.legend(handles, labels, loc="outside lower center", ncols=4)
        else:
            _draw_windows(first, rate, latency)
        for axes in rate, latency:
            axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
            axes.yaxis.set_major_formatter("{x:,g}")
        lines = [title(results)]
        if warned := sum(bool(result.warnings) for result in results):
            runs = f"{warned} of {count(len(results), 'run')}"
            lines.append(f"warning: a machine was busy or throttled in {runs}")
        figure.suptitle("\n".join(lines), x=0.01, ha="left")
        figure.savefig(path)


def _draw_sweep(results: Sequence[Benchmark], rate: Any, latency: Any) -> None:
    """The models run along the axis, or else the option swept last. The rest make the series."""
    names = list(results[0].point)
    across = "model" if "model" in names else names[-1]
    others = [name for name in names if name != across]
    ticks = list(dict.fromkeys(shown(result.point[across]) for result in results))
    series: dict[str, list[Benchmark]] = {}
    for result in results:
        label = ", ".join(f"{words(name)} {shown(result.point[name])}" for name in others)
        series.setdefault(label.removeprefix("backends "), []).append(result)
    width = 0.8 / len(series)
    is_narrow = len(ticks) * len(series) > MOST_LEVEL_LABELS
    lettering = {"padding": 2, "fontsize": 8, "rotation": 90 if is_narrow else 0}
    for at, (label, runs) in enumerate(series.items()):
        shift, colour = (at + 0.5) * width - 0.4, COLOURS[at % len(COLOURS)]
        places = [ticks.index(shown(run.point[across])) + shift for run in runs]
        style = {"width": 0.92 * width, "color": colour}
        rates, errors = [r.items_per_second for r in runs], [r.spread.stdev for r in runs]
        medians = [run.latency_ms.p50 for run in runs]
        rate.bar(places, rates, yerr=errors, ecolor="#333333", capsize=2, label=label, **style)
        latency.bar(places, [run.latency_ms.p99 for run in runs], alpha=0.25, **style)
        latency.bar(places, medians, **style)
        if len(results) <= MOST_LABELS:
            for axes, heights in (rate, rates), (latency, medians):
                axes.bar_label(axes.containers[-1], list(map(number, heights)), **lettering)
    rate.set_title("Items each second, ± the windows' deviation", loc="left", fontsize=10)
    latency.set_title("Median latency in ms, with a pale bar up to p99", loc="left", fontsize=10)
    slant = {"rotation": 20, "ha": "right", "rotation_mode": "anchor"} if across == "model" else {}
    for axes in rate, latency:
        axes.set_xticks(range(len(ticks)), ticks, **slant)
        axes.set_xlabel(words(across))


def _draw_windows(result: Benchmark, rate: Any, latency: Any) -> None:
    step = result.seconds / len(result.windows)
    windows = {(at + 0.5) * step: window for at, window in enumerate(result.windows)}
    rate.plot(list(windows), [w.items_per_second for w in windows.values()], "o-", color=COLOURS[0])
    timed = {time: window.latency_ms for time, window in windows.items() if window.latency_ms}
    for name, colour, marker in zip(("p99", "p90", "p50"), COLOURS[2::-1], (11, 8, 4), strict=True):
        values = [getattr(figures, name) for figures in timed.values()]
        latency.plot(list(timed), values, "o-", color=colour, label=name, markersize=marker)
    latency.legend(ncols=3, loc="lower right", reverse=True)
    rate.set_title("Items each second", loc="left", fontsize=10)
    latency.set_title("Latency in ms", loc="left", fontsize=10)
    for axes in rate, latency:
        axes.set(xlabel="seconds", xlim=(0, result.seconds))
