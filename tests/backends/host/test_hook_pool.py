"""The order in which hooks run, and one that overruns in native code."""

import subprocess
import sys
import threading

from shoal.backends.host.hook_pool import HookPool

from support.jobs import wait_until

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


def test_an_older_batch_s_results_do_not_wait_for_a_newer_one_s_decoding():
    pool, order, is_decoding = HookPool(1), [], threading.Event()

    def decode(at):
        is_decoding.set()
        wait_until(lambda: at or pool._queue.qsize())
        order.append(at)

    newer = threading.Thread(target=pool.apply, args=("preprocess", decode, range(3)))
    newer.start()
    is_decoding.wait()
    pool.apply("postprocess", order.append, ["older"], arrived=1.0)
    newer.join()
    pool.close()
    assert order == [0, "older", 1, 2]
