"""Ray answers a call that finds it unconnected by starting itself, unless it is told not to."""

import os
import subprocess
import sys

from support.needs import ROOT

SCRIPT = """
import gc, os, pytest, ray  # Ray first: it has read its environment before Shoal sets it
import shoal
from support.cluster import chain, numbered

runtime = shoal.Runtime()
ray.init = lambda *_, **__: os._exit(9)  # so that no bare start can happen, on any thread
net, other = (runtime.prepare(chain(), ["CpuRef"]) for _ in "12")
buffer, (item,) = runtime.allocate((1, 8)), numbered(1)
(seat,) = net._deployment.seats.values()
(stage,) = net.plan.lanes[0].stages
ray.shutdown()

def all_are_refused():
    for call in (
        lambda: net.run(item),
        lambda: list(other.map([item])),
        lambda: list(net.map([item], preprocess=abs)),
        lambda: net.call_with_device(stage, print),
        lambda: runtime.prepare(chain()),
        lambda: runtime.allocate((1, 8)),
        lambda: runtime.supported_operations(chain()),
        lambda: runtime.unplug("Npu"),
        runtime.capabilities,
        buffer.read,
    ):
        with pytest.raises(shoal.ClusterError):
            call()

all_are_refused()
runtime.close()
all_are_refused()
for call in (lambda: ray.put(1), lambda: ray.kill(seat.actor), seat.actor.echo.remote):
    with pytest.raises(Exception):
        call()
del net, other, buffer, seat
gc.collect()
print("done")
"""


def test_no_late_call_starts_a_ray():
    variables = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    variables["PYTHONPATH"] = str(ROOT / "tests")
    command = [sys.executable, "-c", SCRIPT]
    said = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (said.returncode, said.stdout) == (0, "done\n"), said.stderr
    assert "Traceback" not in said.stderr
