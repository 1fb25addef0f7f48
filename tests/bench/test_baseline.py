import json
from dataclasses import replace
from pathlib import Path

import pytest

import shoal
from shoal.bench.baseline import Baseline
from shoal.bench.figures import Latency, TimeWindow
from shoal.bench.files import as_document

from support.cluster import chain


@pytest.fixture(scope="module")
def real():
    return shoal.benchmark(chain(), backends="CpuRef", in_process=True, iterations=1, warmup=0)


def run(real, rate=100, ms=10, wobble=0.0, **fields):
    """Its windows are by turns that part above and below the whole."""
    factors = [1 + wobble, 1 - wobble] * 5
    windows = [TimeWindow(rate * factor, Latency(*[ms * factor] * 6)) for factor in factors]
    latency = Latency(*[ms] * 6)
    return replace(real, items_per_second=rate, latency_ms=latency, windows=windows, **fields)


def baseline(document, scenario="offline", point=None):
    Path("old.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return Baseline(Path("old.json"), scenario, [point or {}], tolerance=0.05)


def regressions(old, new):
    changes = baseline(as_document([old]), old.scenario).changes(new)
    return [change.metric for change in changes if change.is_regression]


@pytest.mark.parametrize(
    ("rate", "wobble", "fails"),
    [(300, 0, False), (96, 0, False), (90, 0, True), (90, 0.1, False), (80, 0.1, True)],
)
def test_only_a_slowdown_beyond_the_noise_is_a_regression(real, rate, wobble, fails):
    found = regressions(run(real, wobble=wobble), run(real, rate, wobble=wobble))
    assert found == ["items_per_second"] * fails


def test_no_noise_excuses_a_collapse(real):
    assert regressions(run(real, wobble=0.9), run(real, 10, wobble=0.9))


@pytest.mark.parametrize(
    ("scenario", "rate", "expected"),
    [
        ("offline", None, ["items_per_second"]),
        ("single-stream", None, ["items_per_second", "p90"]),
        ("server", None, ["items_per_second"]),
        ("server", 50, ["p99"]),
    ],
)
def test_each_scenario_is_judged_by_its_own_figures(real, scenario, rate, expected):
    fields = {"scenario": scenario, "settings": real.settings | {"rate": rate}}
    assert regressions(run(real, **fields), run(real, 50, 20, **fields)) == expected


def test_other_differences_are_named(real):
    old = baseline(as_document([real]))
    assert old.differences(real) == []
    other = replace(real, sha256="", settings=real.settings | {"threads": 9})
    assert old.differences(other) == ["model", "threads"]


@pytest.mark.parametrize(
    ("changes", "point", "cause"),
    [
        ({"scenario": "server"}, None, "server scenario, not offline"),
        ({"version": 99}, None, "version 99"),
        ({"items_per_second": 0}, None, "is not what"),
        ({"latency_ms": None}, None, "is not what"),
        ({}, {"threads": 2}, "has no run with"),
    ],
)
def test_a_baseline_that_cannot_be_compared_is_refused(real, changes, point, cause):
    with pytest.raises(shoal.InputError, match=cause):
        baseline(as_document([real]) | changes, point=point)
