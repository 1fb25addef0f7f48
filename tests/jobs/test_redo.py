import socket

import numpy as np
import pytest

import shoal
from shoal import demo

from support.cluster import plugin


@pytest.mark.parametrize("name", ["Bad", "bad", f"{socket.gethostname()}/Bad"])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_only_the_rows_of_that_backend_run_again(tmp_path, name, suffix):
    def run(results, backend, **options):
        where = {"in_process": True, "backends": [backend], "plugin_dirs": [tmp_path / "plugins"]}
        items, results = tmp_path / "x.npy", tmp_path / f"{results}{suffix}"
        return shoal.run_job(demo.MODEL, items, results, top_k=3, **where, **options)

    (tmp_path / "plugins").mkdir()
    plugin(tmp_path / "plugins", "Bad", running="arrays = [0 * x for x in arrays]")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(-128, 128, (9, 8, 8, 1), np.int8))
    right = run("right", "CpuRef").results.read_text()
    run("mixed", "CpuRef", limit=2)
    run("mixed", "Bad", limit=6)
    assert run("mixed", "CpuRef").results.read_text() != right
    assert run("mixed", "CpuRef", redo=["ad", "elsewhere/Bad"]).ran == 0
    summary = run("mixed", "CpuRef", redo=name)
    assert (summary.ran, summary.results.read_text()) == (4, right)
    assert f"redoing 4 rows made by {name}" in summary.notices
    assert run("mixed", "CpuRef", redo=name).ran == 0
