"""A hook that overruns in native code is left behind, and harms nothing."""

import subprocess
import sys

STUCK = """
import cProfile, queue
from shoal.backends.host.hook_pool import HookPool

wake, fate = queue.SimpleQueue(), queue.SimpleQueue()

def hook(_):
    try:
        wake.get()
        fate.put("went on")
    except BaseException:
        fate.put("stopped")
        raise

(failure,) = HookPool(1, 0.1).apply("preprocess", hook, [0])
print(cProfile.Profile().runcall(lambda: failure.message))
wake.put(None)
print(fate.get())
"""


def test_a_profiler_runs_beside_it_and_it_stops_when_it_wakes():
    printed = subprocess.check_output([sys.executable, "-c", STUCK], text=True, timeout=60)
    assert printed == "preprocess timed out after 0.1 s\nstopped\n"
