"""Who compiles, and who waits for whom, with the test in the place of Ray and of time."""

from collections import Counter
from dataclasses import replace

import pytest

import shoal
from shoal.backends.cpu_acc import backend
from shoal.backends.cpu_acc.runtime import code_cache
from shoal.backends.host import code_transfer
from shoal.cluster.driver.code_sharing import WAIT_SECONDS, Phase
from shoal.cluster.protocol.state import Board

from support.cluster import assert_same, chain, numbered
from support.fake_ray import FakeCluster

MODEL = chain(2, 256, rows=64)
ITEM = numbered(4, 256)[3].repeat(64, 0)


def serving(net):
    return {lane.stages[0].board for lane in net._deployment.reconciler.lanes}


class Boards(FakeCluster):
    def __init__(self, folder, patch):
        super().__init__((), (), lane_timeout=1e9)
        self.folder, self.patch = folder, patch
        self.kernels, self.failing, self.current = Counter(), set(), None
        compile_object = code_cache.compile_object

        def counted(*arguments):
            assert self.current not in self.failing, "LLVM failed"
            self.kernels[self.current] += 1
            return compile_object(*arguments)

        patch.setattr(code_cache, "compile_object", counted)

    def add(self, *names):
        for name in names:
            self.patch.setenv("SHOAL_CACHE_DIR", str(self.folder / name))
            self._publish(boards=(*self.view.boards, Board(name, self.node)))
            self.start(name, "CpuAcc")
        self.patch.setenv("SHOAL_CACHE_DIR", str(self.folder / "driver"))

    def open(self, model=MODEL):
        return self.prepare(model, ["CpuAcc"])

    def run(self, hung=lambda board, method: False):
        """Until no calls are left but those that hang."""
        self.loop.run_until_idle()
        while True:
            names = [(method.handle.advert.board, method.name) for method, *_ in self.calls]
            ready = [all(a.done() for a in c[1] if hasattr(a, "done")) for c in self.calls]
            names = [name for name, is_ready in zip(names, ready, strict=True) if is_ready]
            if (at := next((i for i, n in enumerate(names) if not hung(*n)), None)) is None:
                return
            self.current = names[at][0]
            self.run_call(at)
            self.loop.run_until_idle()

    def assert_serves(self, net, boards, **options):
        assert serving(net) == {*boards}
        result = net.submit(ITEM)
        self.run(**options)
        assert_same([result.result(0)], [shoal.compile(MODEL, ["CpuRef"]).run(ITEM)])


@pytest.fixture
def boards(tmp_path, monkeypatch):
    # With no measured speeds, equal boards all stay in the plan.
    monkeypatch.setattr("shoal.cluster.worker.actor._measure", lambda *_: None)
    with Boards(tmp_path, monkeypatch) as boards:
        yield boards


def warm(boards, name):
    boards.add(name)
    net = boards.open()
    boards.run()
    net._deployment.close(shoal.ClusterError("closed"))
    boards.kernels.clear()


def test_each_kind_of_board_compiles_once(boards, monkeypatch):
    boards.add("a", "b")
    (group,) = backend.choose_groups(1)
    other = group._replace(core=replace(group.core, cache_bytes=123 << 10))
    monkeypatch.setattr(backend, "choose_groups", lambda _: [other])
    boards.add("c", "d")
    net = boards.open()
    boards.run()
    assert boards.kernels.keys() == {"a", "c"}
    boards.assert_serves(net, "abcd")


def test_the_next_board_compiles_when_the_first_fails(boards):
    boards.add("a", "b", "c")
    boards.failing.add("a")
    net = boards.open()
    boards.run()
    assert boards.kernels.keys() == {"b"}
    boards.assert_serves(net, "bc")


def test_the_next_board_compiles_when_the_first_hangs(boards):
    def hung(board, method):
        return (board, method) == ("a", "load")

    boards.add("a", "b", "c")
    net = boards.open()
    boards.run(hung)
    assert not boards.kernels
    boards.loop.time += WAIT_SECONDS[Phase.LOADING]
    boards.run(hung)
    assert boards.kernels.keys() == {"b"}
    boards.assert_serves(net, "bc", hung=hung)


def test_a_board_with_the_code_waits_for_no_other(boards):
    def hung(board, method):
        return board == "a" and method not in ("offer", "room")

    warm(boards, "b")
    boards.add("a", "c")
    net = boards.open()
    boards.run(hung)
    assert not boards.kernels
    boards.assert_serves(net, "bc", hung=hung)


def test_a_cold_board_waits_to_hear_whether_another_has_the_code(boards):
    warm(boards, "b")
    boards.add("a")
    net = boards.open()
    boards.run(lambda *call: call == ("b", "lacks_code"))
    boards.run()
    assert not boards.kernels
    boards.assert_serves(net, "ab")


@pytest.mark.parametrize(
    ("method", "phase"), [("lacks_code", Phase.CHECKING), ("read_code", Phase.RECEIVING)]
)
def test_a_board_compiles_when_the_one_with_the_code_does_not_answer(boards, method, phase):
    warm(boards, "b")
    boards.add("a")
    net = boards.open()
    boards.run(lambda *call: call == ("b", method))
    assert not boards.kernels
    boards.loop.time += WAIT_SECONDS[phase]
    boards.run(lambda *call: call == ("b", method))
    assert boards.kernels.keys() == {"a"}
    assert "a" in serving(net)


def test_a_board_compiles_when_the_sender_dies(boards):
    warm(boards, "b")
    boards.add("a")
    net = boards.open()
    boards.run(lambda _, method: method == "read_code")
    boards.handles["b", "CpuAcc"].is_dead = True
    boards.run()
    assert boards.kernels.keys() == {"a"}
    assert "a" in serving(net)


def test_weights_beyond_the_limit_are_packed_by_the_receiver(boards, monkeypatch):
    monkeypatch.setattr(code_transfer, "MOST_BYTES", MODEL.graph.weight_bytes // 4)
    boards.add("a", "b")
    net = boards.open()
    boards.run(lambda *call: call == ("b", "load"))
    sent = sum(path.stat().st_size for path in (boards.folder / "b/cpu").iterdir())
    boards.run()
    assert sent < MODEL.graph.weight_bytes // 2
    assert boards.kernels.keys() == {"a"}
    boards.assert_serves(net, "ab")


def test_a_board_that_is_sent_only_its_part_shares_code_too(boards, monkeypatch):
    boards.add("a")
    monkeypatch.setenv("SHOAL_MEMORY_LIMIT", str(MODEL.graph.weight_bytes * 19 // 10))
    boards.add("b")
    net = boards.open()
    boards.run()
    assert boards.kernels.keys() == {"a"}
    boards.assert_serves(net, "ab")


def test_a_dynamic_model_waits_for_no_board(boards):
    boards.add("a", "b")
    net = boards.open(chain(2, 256, rows=None))
    boards.run(lambda *call: call == ("a", "load"))
    assert serving(net) == {"b"}


def test_a_closed_network_is_not_loaded_on_boards_that_waited(boards):
    boards.add("a", "b")
    net = boards.open()
    boards.run(lambda _, method: method == "load")
    net._deployment.close(shoal.ClusterError("closed"))
    boards.run()
    assert not any(handle.real._programs for handle in boards.handles.values())
