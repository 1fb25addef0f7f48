"""`shoal.benchmark` on real networks. A sleep gives lower bounds, which hold under any load."""

import runpy
from importlib.util import find_spec

import numpy as np
import pytest
from pytest import approx

import shoal
from shoal import demo
from shoal.bench import sweep
from shoal.bench.options import InputOptions
from shoal.bench.workload import make_workload
from shoal.graph.builder import Builder
from shoal.graph.ops import Add

from support.cluster import as_model, chain, plugin
from support.jobs import save_digits
from support.needs import ROOT, require

NAP = 5  # ms
HERE = {"in_process": True, "warmup": 0}


@pytest.fixture(params=["in process", "on actors"])
def where(request, tmp_path):
    if request.param == "on actors":
        request.getfixturevalue("embedded_ray")
    return {"in_process": request.param == "in process", "warmup": 0, "plugin_dirs": [tmp_path]}


def sleeper(folder, **more):
    plugin(folder, "Sleeper", running=f"time.sleep({NAP / 1000})", **more)


@pytest.mark.parametrize(
    "scenario",
    [
        {"batch_size": 4},
        {"concurrency": 3},
        {"scenario": "single-stream"},
        {"scenario": "server", "rate": 300},
    ],
    ids=["offline", "concurrent", "single-stream", "server"],
)
def test_no_scenario_reports_more_than_a_sleeper_can_do(tmp_path, where, scenario):
    sleeper(tmp_path)
    result = shoal.benchmark(chain(), backends="Sleeper", iterations=12, **where, **scenario)
    (device,), latency = result.devices, result.latency_ms
    assert (result.items, device.items, device.share, device.backend) == (12, 12, 1, "Sleeper")
    assert result.items_per_second == approx(12 / result.seconds)
    assert result.items_per_second <= 1000 / NAP
    assert NAP <= latency.min <= latency.p50 <= latency.p90 <= latency.p99 <= latency.max
    assert NAP <= device.compute_ms <= 1000 / result.items_per_second
    assert device.batch_size <= scenario.get("batch_size", 12)
    assert (device.transfer_ms > 0) != where["in_process"]
    actors = 0 if where["in_process"] else device.peak_memory_bytes
    assert result.peak_memory_bytes == result.driver_peak_memory_bytes + actors
    assert device.peak_memory_bytes > 20e6


def test_compiling_and_warming_up_stay_out_of_the_steady_state(tmp_path):
    plugin(tmp_path, "Slow", compiling="time.sleep(0.1)", running="open('calls', 'a').write('.')")
    options = {"in_process": True, "plugin_dirs": [tmp_path], "warmup": 0.01, "batch_size": 2}
    result = shoal.benchmark(chain(), backends="Slow", iterations=6, **options)
    assert result.startup_seconds.compile >= 0.1
    assert (result.items, result.devices[0].items, result.devices[0].batch_size) == (6, 6, 2)
    assert len((tmp_path / "calls").read_text()) >= 6 + 2


def test_a_server_reports_its_highest_rate_that_passed(tmp_path):
    sleeper(tmp_path)
    options = {"backends": "Sleeper", "plugin_dirs": [tmp_path], "scenario": "server", **HERE}
    loose = shoal.benchmark(chain(), max_p99=60_000, iterations=3, **options)
    assert loose.met_bound and len(loose.trials) > 3
    assert loose.latency_ms.p99 == max(loose.trials, key=lambda trial: trial.rate).p99_ms
    assert not shoal.benchmark(chain(), max_p99=NAP / 2, iterations=3, **options).met_bound


def test_the_profile_has_each_layer_with_its_backend(tmp_path, where):
    sleeper(tmp_path, supports="node.name == 'n1'")
    result = shoal.benchmark(
        chain(3), backends="Sleeper,CpuRef", iterations=2, profile=True, **where
    )
    found = [(layer.nodes, layer.backend, layer.operations) for layer in result.layers]
    assert found == [(("n0",), "CpuRef", 128), (("n1",), "Sleeper", 128), (("n2",), "CpuRef", 128)]
    assert result.layers[1].ms >= NAP
    assert result.layers[1].gflops == approx(128 / result.layers[1].ms / 1e6)
    assert [device.share for device in result.devices] == [1, 1]


def test_the_profile_uses_a_program_s_own_and_only_when_asked(tmp_path):
    path = plugin(tmp_path, "Fusing")
    profile = "lambda *_: open('asked', 'w') and [(['n0', 'n1'], 0.002), (['n2'], 1), (['n2'], 2)]"
    path.write_text(path.read_text().replace("return run", f"run.profile = {profile}; return run"))
    options = {"backends": "Fusing", "plugin_dirs": [tmp_path], "iterations": 1, **HERE}
    assert shoal.benchmark(chain(3), **options).layers == ()
    assert not (tmp_path / "asked").exists()
    layers = shoal.benchmark(chain(3), profile=True, **options).layers
    assert [(layer.nodes, layer.ms) for layer in layers] == [(("n0", "n1"), 2), (("n2",), 3000)]


@pytest.mark.parametrize("backend", ["CpuAcc", "LiteRt"])
def test_the_profile_of_a_dynamic_or_real_model_covers_its_products(backend):
    model = shoal.load(demo.MODEL) if backend == "LiteRt" else chain(2, rows=None)
    layers = shoal.benchmark(model, backends=backend, iterations=2, profile=True, **HERE).layers
    profiled = [name for layer in layers for name in layer.nodes]
    assert profiled == [node.name for node in model.graph.nodes]
    assert all(layer.backend == backend and layer.gflops > 0 for layer in layers)


def test_photos_are_decoded_in_the_timed_part_only_offline():
    save_digits("in/a.png", "in/b.png")
    options = {"backends": "CpuRef", "inputs": "in", "iterations": 5, **HERE}
    offline = shoal.benchmark(demo.MODEL, **options)
    single = shoal.benchmark(demo.MODEL, scenario="single-stream", **options)
    assert offline.settings["inputs"] == "real"
    assert offline.devices[0].decode_ms > single.devices[0].decode_ms == 0


def pair(shape, dtype=np.float32):
    builder = Builder()
    a, b = (builder.input(name, shape, dtype) for name in "ab")
    return as_model(builder.finish({"y": builder.apply(Add(), a, b)}))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2, 5), [(2, 5), (2, 5)]), ({"a": [5], "b": [3, 5]}, [(1, 5), (3, 5)])],
)
def test_dynamic_inputs_take_the_shapes_given(shape, expected):
    options = {"backends": "CpuRef", "iterations": 1, **HERE}
    result = shoal.benchmark(pair((None, None)), shape=shape, **options)
    assert list(result.settings["shapes"].values()) == expected


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (None, "--shape a=1,128"),
        ({"a": [1, 4], "b": [1, 5]}, "cannot take inputs of shape"),
        ((1, 0), "does not fit"),
        ((1, 1 << 40), "bytes in one tensor"),
    ],
)
def test_shapes_that_cannot_work_are_refused(shape, cause):
    with pytest.raises(shoal.ShoalError, match=cause):
        shoal.benchmark(pair((None, None)), shape=shape)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.int64])
def test_random_inputs_follow_the_seed(dtype):
    model = pair((1, 64), dtype)
    first, again, other = (
        np.array(make_workload(model, InputOptions(seed=s)).items) for s in (1, 1, 2)
    )
    assert first.dtype == dtype
    assert (first == again).all() and (first != other).any() and (first[0] != first[1]).any()


def test_a_sweep_over_more_boards_than_there_are_is_refused_before_its_first_run(embedded_ray):
    with pytest.raises(shoal.InputError, match="--boards is 2, but the cluster has 1"):
        next(sweep(chain(), {"boards": [1, 2]}, backends="CpuRef"))


def test_a_sweep_runs_on_actors(embedded_ray):
    values = {"boards": [1], "batch_size": [1, 2]}
    results = list(sweep(chain(), values, backends="CpuRef", iterations=8, warmup=0))
    assert [result.point for result in results] == [{"boards": 1, "batch_size": n} for n in (1, 2)]
    assert results[0].devices[0].batch_size == 1
    assert results[1].devices[0].batch_size <= 2


@pytest.mark.parametrize("scenario", ["Offline", "SingleStream", "Server"])
def test_the_real_loadgen_drives_shoal(embedded_ray, capsys, tmp_path, scenario):
    require(find_spec("mlperf_loadgen"), "mlcommons-loadgen is not installed")
    main = runpy.run_path(str(ROOT / "examples" / "loadgen.py"))["main"]
    brief = ["--seconds", "0.1", "--queries", "20", "--backends", "CpuRef"]
    main([str(demo.MODEL), "--scenario", scenario, *brief])
    printed = capsys.readouterr().out
    assert f"Scenario : {scenario}" in printed
    assert "99.00 percentile latency" in printed
    assert int(printed.split()[-2]) >= 20
