"""Shows benchmarks."""

from collections.abc import Iterator, Sequence

from shoal.bench import Benchmark
from shoal.bench.baseline import RATE, Baseline
from shoal.bench.layers import LayerTime
from shoal.bench.result import title
from shoal.cli.display import print_table, remark, say
from shoal.wording import count, number, shortened, shown, size, words

PERCENTILES = ("p50", "p90", "p99", "max")


def print_progress(result: Benchmark, done: int, total: int) -> None:
    remark(f"{done} of {total}: {_point(result)}{number(result.items_per_second)} items/s")


def print_results(results: Sequence[Benchmark]) -> None:
    if results[0].point:
        _print_sweep(results)
    else:
        _print_run(results[0])
    for result in results:
        if result.layers:
            say("")
            say(f"{_point(result)}each layer's median time")
            _print_layers(result.layers)


def print_warnings(results: Sequence[Benchmark], has_tables: bool) -> None:
    """They go with the tables, so that a report saved from standard output keeps them."""
    lines = []
    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        runs = [result for result in results if warning in result.warnings]
        points = [""] if len(runs) == len(results) else map(_point, runs)
        lines += [f"warning: {point}{warning}" for point in points]
    if lines and has_tables:
        say("")
    for line in lines:
        (say if has_tables else remark)(line)


def print_verdict(
    results: Sequence[Benchmark], baseline: Baseline | None, has_tables: bool
) -> bool:
    """Says whether all the runs kept to their bounds and to the baseline."""
    failures = [
        f"{_point(result)}p99 was over {result.settings['max_p99']:g} ms at every rate tried"
        for result in results
        if not result.met_bound
    ]
    if baseline:
        failures += [line for one in results for line in _regressions(one, baseline, has_tables)]
    for failure in failures:
        remark(failure)
    return not failures


def _regressions(result: Benchmark, baseline: Baseline, has_tables: bool) -> Iterator[str]:
    if differences := baseline.differences(result):
        remark(f"{_point(result)}the baseline differs in {', '.join(map(words, differences))}")
    for change in baseline.changes(result):
        unit = "items/s" if change.metric == RATE else f"ms at {change.metric}"
        text = (
            f"{_point(result)}{number(change.new)} {unit} against the baseline's "
            f"{number(change.old)} ({change.new / change.old - 1:+.1%}; "
            f"it may be {change.allowed:.1%} slower)"
        )
        if change.is_regression:
            yield f"regression: {text}"
        elif has_tables:
            say(text)


def _print_run(result: Benchmark) -> None:
    spread, startup = result.spread, result.startup_seconds
    shapes = ", ".join(str(list(shape)) for shape in result.settings["shapes"].values())
    say(f"{result.model}: {result.scenario}, {result.settings['inputs']} inputs {shapes}")
    say("")
    ray = f"Ray {startup.start:.2f} s, " if startup.start else ""
    actors = result.peak_memory_bytes - result.driver_peak_memory_bytes
    latencies = ", ".join(f"{p} {number(getattr(result.latency_ms, p))} ms" for p in PERCENTILES)
    lines = {
        "throughput": f"{number(result.items_per_second)} items/s ± {_deviation(result)} "
        f"({number(spread.min)} to {number(spread.max)} in {count(len(result.windows), 'window')})",
        "latency": latencies + _latency_note(result),
        "measured": f"{count(result.items, 'item')} in {result.seconds:.2f} s",
        "start-up": f"load {startup.load:.2f} s, {ray}compile {startup.compile:.2f} s, "
        f"first item {number(startup.first_item * 1e3)} ms",
        "peak memory": size(result.peak_memory_bytes)
        + (f", of which {size(actors)} in actors" if actors else ""),
        "bottleneck": str(result.bottleneck),
    }
    for name, text in lines.items():
        say(f"{name:<13}{text}")
    say("")
    figures = ("share", "busy", "batch", "decode", "queue", "transfer", "compute")
    rows = [
        (
            *(use.board, use.backend, f"{use.share:.0%}", f"{use.busy:.0%}"),
            f"{use.batch_size:.1f}",
            *(f"{ms:.3f}" for ms in (use.decode_ms, use.queue_ms, use.transfer_ms, use.compute_ms)),
            "ms for each item" * (at == 0),
        )
        for at, use in enumerate(result.devices)
    ]
    print_table(("board", "backend", *figures, ""), rows, figures)
    if result.trials and result.settings["max_p99"]:
        say("")
        trials = [
            (number(trial.rate), number(trial.p99_ms), "yes" if trial.passed else "no")
            for trial in sorted(result.trials, key=lambda trial: trial.rate)
        ]
        header = ("arrivals/s", "p99 ms", f"within {result.settings['max_p99']:g} ms")
        print_table(header, trials, header[:2])


def _latency_note(result: Benchmark) -> str:
    if result.scenario != "offline":
        return ""
    if concurrency := result.settings["concurrency"]:
        return f" ({concurrency} in flight)"
    return " (of whole batches; see --scenario single-stream)"


def _print_sweep(results: Sequence[Benchmark]) -> None:
    say(title(results))
    say("")
    figures = ("items/s", "±", *(f"{name} ms" for name in PERCENTILES), "memory")
    rows = [
        (
            *map(shown, result.point.values()),
            number(result.items_per_second),
            _deviation(result),
            *(number(getattr(result.latency_ms, name)) for name in PERCENTILES),
            size(result.peak_memory_bytes),
            result.bottleneck.kind,
        )
        for result in results
    ]
    print_table((*map(words, results[0].point), *figures, "bottleneck"), rows, figures)


def _print_layers(layers: Sequence[LayerTime]) -> None:
    kinds: dict[tuple[str, str], list[LayerTime]] = {}
    for layer in layers:
        kinds.setdefault((next(iter(layer.operators), ""), layer.backend), []).append(layer)
    total = sum(layer.ms for layer in layers)

    def figures(some: Sequence[LayerTime]) -> tuple[str, ...]:
        ms, operations = sum(one.ms for one in some), sum(one.operations for one in some)
        rate = number(operations / ms / 1e6) if operations and ms else ""
        return f"{ms:.3f}", f"{ms / total if total else 0:.1%}", rate

    titles = ("ms", "share", "GFLOP/s")
    rows = [
        (
            shortened("+".join(layer.operators), 24),
            layer.backend,
            *figures([layer]),
            shortened(next(iter(layer.nodes), ""), 48),
        )
        for layer in layers
    ]
    print_table(("operator", "backend", *titles, "node"), rows, titles)
    say("")
    slowest = sorted(kinds.items(), key=lambda kind: -sum(layer.ms for layer in kind[1]))
    sums = [(*kind, *figures(some), len(some)) for kind, some in [*slowest, (("all", ""), layers)]]
    print_table(("operator", "backend", *titles, "layers"), sums, (*titles, "layers"))


def _deviation(result: Benchmark) -> str:
    return f"{result.spread.stdev / result.items_per_second:.1%}"


def _point(result: Benchmark) -> str:
    values = ", ".join(f"{words(name)} {shown(value)}" for name, value in result.point.items())
    return f"{values}: " if values else ""
