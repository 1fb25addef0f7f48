import functools
import json
from pathlib import Path

import pytest

import shoal
from shoal import demo
from shoal.api.opening import NetworkOptions, open_network
from shoal.backends.cpu_acc import CpuAcc

from support.jobs import command

BENCH = ("bench", demo.MODEL, "--warmup", 0, "--iterations", 1)
RUN = ("run", demo.MODEL, "digits", "-o", "out.csv", "--limit", 2)


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The options of each CpuAcc that starts in this process."""
    demo.lay_out(tmp_path)
    seen, start = [], CpuAcc.__init__

    @functools.wraps(start)
    def recording(self, **options):
        seen.append(options)
        start(self, **options)

    monkeypatch.setattr(CpuAcc, "__init__", recording)
    return seen


@pytest.mark.parametrize("words", [BENCH, RUN], ids=["bench", "run"])
@pytest.mark.parametrize("flags", [(), ("--fp16",)])
def test_the_flag_reaches_cpu_acc(capsys, started, words, flags):
    assert command(capsys, *words, "--in-process", *flags)[0] == 0
    assert [options.get("fp16", False) for options in started] == [bool(flags)]


def test_a_runtime_gets_it_for_both_backends_beside_their_own_options(embedded_ray, monkeypatch):
    given, runtime = {}, shoal.Runtime

    def recording(address, **options):
        given.update(options["backend_options"])
        return runtime(address, **options)

    monkeypatch.setattr(shoal, "Runtime", recording)
    where = NetworkOptions("CpuAcc", fp16=True, backend_options={"cpuacc": {"threads": 1}})
    with open_network(shoal.load(demo.MODEL), where):
        assert given == {"cpuacc": {"fp16": True, "threads": 1}, "GpuAcc": {"fp16": True}}


def test_a_benchmark_records_it(capsys):
    command(capsys, *BENCH, "--in-process", "--fp16", "--json", "half.json")
    assert json.loads(Path("half.json").read_text())["settings"]["fp16"] is True


def test_a_job_does_not_mix_rows_of_two_precisions(capsys, started):
    assert command(capsys, *RUN, "--in-process")[0] == 0
    status, _, err = command(capsys, *RUN, "--in-process", "--fp16")
    assert status == 2
    assert "--fp16 was not set, now on" in err
