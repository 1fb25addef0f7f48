"""Real boards on loopback, each with a cache of its own, compile a model once between them."""

import os
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.machines import Host, free_address
from support.needs import ROOT

pytestmark = pytest.mark.slow

# In each board's processes. Once an actor is calibrated, it counts the kernels that LLVM compiles.
# The first process to compile one while the file `fatal` is there takes that file and dies.
SITECUSTOMIZE = """
import os, sys, threading
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

def count_kernels():
    from shoal.backends.cpu_acc.runtime import code_cache
    compile_object, lock = code_cache.compile_object, threading.Lock()
    home = Path(os.environ["SHOAL_HOME"])

    def counted(*arguments):
        with lock, suppress(FileNotFoundError):
            (home.parents[1] / "fatal").rename(home / "died")
            os._exit(1)
        (home / "kernels" / os.urandom(8).hex()).touch()
        return compile_object(*arguments)

    code_cache.compile_object = counted

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "shoal.backends.host.calibration":
            spec = PathFinder.find_spec(name, path)
            self.loader, spec.loader = spec.loader, self
            return spec

    def create_module(self, spec):
        pass

    def exec_module(self, module):
        self.loader.exec_module(module)
        calibrated_speed = module.calibrated_speed

        def calibrate_then_count(*arguments):
            speed = calibrated_speed(*arguments)
            count_kernels()
            return speed

        module.calibrated_speed = calibrate_then_count
        module.rehearse = lambda *_: None  # so that no timing can leave a board out of the plan

sys.meta_path.insert(0, Finder())
"""
DRIVER = """
import sys
import shoal
from support.cluster import assert_same, chain, eventually, numbered

address, *boards = sys.argv[1:]
model = chain(1, 256, rows=64)  # one node, so that no plan can have other stages
items = [item.repeat(64, 0) for item in numbered(8, 256)]
expected = list(shoal.compile(model, ["CpuRef"]).map(items))

with shoal.Runtime(address) as runtime:
    eventually(lambda: len(runtime._controller.view.boards) == 2)
    net = runtime.prepare(model, ["CpuAcc"])
    print("prepared", flush=True)
    reconciler = net._deployment.reconciler
    eventually(lambda: {lane.stages[0].board for lane in reconciler.lanes} == {*boards})
    assert_same(list(net.map(items)), expected)
    net.close()
    for board in boards:  # alone, so that only its own cache can serve it
        with runtime.prepare(model, ["CpuAcc"], boards=[board]) as net:
            assert_same(list(net.map(items)), expected)
            assert net.stats().items_by_backend == {"CpuAcc": len(items)}
            assert net.stats().items_by_board == {board: len(items)}
"""


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.address, self.boards = folder, free_address(), {}
        (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)

    def add(self, name):
        board = self.boards[name] = Host(self.folder / name)
        board.environment |= {
            "SHOAL_CACHE_DIR": str(self.folder / name / "cache"),
            "PYTHONPATH": os.pathsep.join(map(str, (self.folder, ROOT, ROOT / "tests"))),
        }
        token = self.boards["head"].home / "token"
        joining = "join", self.address, "--token-file", token
        command = ("up", "--address", self.address) if name == "head" else joining
        board.shoal("cluster", *command, "--name", name)
        self.callback(board.shoal, "cluster", "down")
        (board.home / "kernels").mkdir()

    def driver(self, *boards):
        """It ends once these boards have loaded the model, and each has run it correctly."""
        return self.boards["head"].start(sys.executable, "-c", DRIVER, self.address, *boards)

    def kernels(self):
        """How many each board has compiled, if any."""
        return Counter(name for name, b in self.boards.items() for _ in b.home.glob("kernels/*"))


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        cluster.add("head")
        cluster.add("one")
        yield cluster


def assert_succeeds(driver):
    _, errors = driver.communicate()
    assert driver.returncode == 0, errors


def test_one_board_compiles_for_the_others_and_for_one_that_joins_later(cluster):
    with cluster.driver("head", "one", "late") as driver:
        assert driver.stdout.readline() == "prepared\n", driver.stderr.read()
        compiled = cluster.kernels()
        cluster.add("late")
        assert_succeeds(driver)
    assert len(compiled) == 1
    assert cluster.kernels() == compiled


def test_another_board_compiles_when_the_first_dies(cluster):
    (cluster.folder / "fatal").touch()
    assert_succeeds(cluster.driver("head", "one"))
    (survivor,) = (name for name, b in cluster.boards.items() if not (b.home / "died").exists())
    assert cluster.kernels().keys() == {survivor}
