"""Where weights travel, and the memory that networks claim, with the test in the place of Ray."""

import math
from collections import Counter
from dataclasses import replace

import pytest

import shoal
from shoal.backends.host.advert import Advert, Room
from shoal.backends.weight_store import WeightStore
from shoal.cluster.driver import weight_transfer
from shoal.cluster.driver.room_watcher import LATER_SECONDS
from shoal.cluster.protocol.payloads import Claim
from shoal.cluster.protocol.state import Board
from shoal.cluster.worker import claims
from shoal.scheduler.planning.cost_model import CostModel

from support.cluster import assert_same, chain, numbered, plugin
from support.fake_ray import FakeCluster

MODEL, OTHER, ITEM = chain(6, 256), chain(5, 256), numbered(4, 256)[3]
LAYER = 4 * 256 * 256
WORKING = CostModel(MODEL.graph).memory.working(2048, Advert("", ""))


class Boards(FakeCluster):
    """Each has a cache of its own, and `free` bytes for weights."""

    def __init__(self, folder, patch):
        super().__init__((), (), lane_timeout=1e9)
        self.folder, self.patch, self.free, self.sent = folder, patch, {}, Counter()
        self.current = None
        patch.setattr("shoal.cluster.worker.actor._measure", lambda *_: None)
        patch.setattr(weight_transfer, "CHUNK_BYTES", 50_000)
        patch.setattr(claims, "available_memory", lambda: self.free[self.current])

    def add(self, name, layers=1000, sources=("CpuRef",)):
        self.set_room(name, layers)
        self.patch.setenv("SHOAL_CACHE_DIR", str(self.folder / name))
        self._publish(boards=(*self.view.boards, Board(name, self.node)))
        for source in sources:
            self.start(name, source)
        self.patch.setenv("SHOAL_CACHE_DIR", str(self.folder / "driver"))

    def set_room(self, name, layers):
        self.free[name] = (WORKING + (layers + 0.3) * LAYER) / claims.PLANNED_SHARE

    def remove(self, name):
        self.handles.pop((name, "CpuRef")).is_dead = True
        self._publish(seats=tuple(seat for seat in self.view.seats if seat.board != name))

    def run(self, order=0, until=lambda: False):
        for _ in range(3):
            self.loop.run_until_idle()
            while self.calls and not until():
                ready = [c for c in self.calls if all(a.done() for a in c[1] if hasattr(a, "done"))]
                method, arguments, _ = ready[order]
                self.current = method.handle.advert.board
                if method.name == "write_weights":
                    self.sent[self.current] += len(arguments[-1])
                self.run_call(order)
                self.loop.run_until_idle()
            self.loop.time += LATER_SECONDS

    def open(self, model=MODEL, backends=("CpuRef",), **options):
        net = self.prepare(model, backends)
        self.run(**options)
        return net

    def assert_serves(self, net, boards):
        net._deployment.ready.result(0)
        assert {s.board for lane in net.plan.lanes for s in lane.stages} == {*boards}
        result = net.submit(ITEM)
        self.run()
        assert_same([result.result(0)], [shoal.compile(net.model, ["CpuRef"]).run(ITEM)])


@pytest.fixture
def boards(tmp_path, monkeypatch):
    with Boards(tmp_path, monkeypatch) as boards:
        yield boards


def close(net):
    net._deployment.close(shoal.ClusterError("closed"))


@pytest.mark.parametrize("order", [0, -1])
def test_weights_go_once_and_only_where_they_run(boards, order):
    for name in "abc":
        boards.add(name, layers=2)
    boards.add("full", layers=0)
    net = boards.open(order=order)
    boards.assert_serves(net, "abc")
    assert boards.sent == dict.fromkeys("abc", 2 * LAYER)
    assert net.plan.unused == {"full/CpuRef": "it has room for 0.1 MB of the 1.6 MB of weights"}
    close(net)
    for name in "abc":
        boards.patch.setenv("SHOAL_CACHE_DIR", str(boards.folder / name))
        boards.start(name, "CpuRef")
    boards.assert_serves(boards.open(), "abc")
    assert boards.sent == dict.fromkeys("abc", 2 * LAYER)


def test_a_board_whose_cache_cannot_be_written_runs_all_the_same(boards):
    (boards.folder / "a").write_text("not a folder")
    boards.add("a", sources=["CpuAcc"])
    boards.assert_serves(boards.open(backends=["CpuAcc"]), "a")


def test_a_board_that_dies_in_a_transfer_holds_up_no_other(boards):
    boards.add("a"), boards.add("b")
    net = boards.open(until=lambda: boards.sent["a"] > LAYER)
    boards.remove("a")
    boards.run()
    boards.assert_serves(net, "b")


def test_a_network_closed_in_a_transfer_leaves_nothing(boards):
    boards.add("a")
    close(boards.open(until=lambda: boards.sent["a"] > LAYER))
    boards.run(order=-1)
    actor = boards.handles["a", "CpuRef"].real
    assert not actor._weights._blobs and not actor._claims._own and boards.sent["a"] < 3 * LAYER


def test_networks_share_a_board_and_one_too_many_is_refused_with_the_figures(boards):
    boards.add("a", layers=8)
    first = boards.open()
    boards.free["a"] += WORKING / claims.PLANNED_SHARE  # each is another driver's
    second = boards.open(OTHER)
    figures = r"1.3 MB of weights do not fit .* 6.3 MB to work in, .* 0.6 MB on a; 0.7 MB more is"
    with pytest.raises(shoal.PlacementError, match=figures):
        second._deployment.ready.result(0)
    assert boards.sent["a"] == 6 * LAYER
    close(second)
    boards.assert_serves(boards.open(), "a")  # the same weights are held once
    boards.assert_serves(first, "a")


def test_what_does_not_fit_goes_elsewhere_and_returns_when_there_is_room(boards):
    boards.add("a", layers=8)
    first = boards.open()
    boards.add("b")
    second = boards.open(OTHER)
    boards.assert_serves(second, "b")
    close(first)
    boards.run()
    boards.assert_serves(second, "ab")


def test_two_networks_that_were_promised_the_same_room_do_not_both_get_it(boards):
    boards.add("a", layers=8)
    nets = [boards.prepare(model, ["CpuRef"]) for model in (MODEL, OTHER)]
    boards.run()
    boards.assert_serves(nets[0], "a")
    with pytest.raises(shoal.PlacementError, match="do not fit"):
        nets[1]._deployment.ready.result(0)


def test_a_network_is_not_refused_for_one_that_was_closed_just_before(boards):
    boards.add("a", layers=8)
    close(boards.open())
    boards.assert_serves(boards.open(OTHER, order=-1), "a")


def test_a_pipeline_that_loses_a_board_says_what_is_missing_and_moves_to_a_new_one(boards, caplog):
    for name in "abc":
        boards.add(name, layers=2)
    net = boards.prepare(MODEL, ["CpuRef"])
    boards.run()
    boards.remove("b")
    result = net.submit(ITEM)
    boards.run()
    assert not result.done() and caplog.text.count("waits for memory") == 1
    assert "room for 0.6 MB on a, 0.6 MB on c; 0.4 MB more is needed" in caplog.text
    boards.add("d", layers=2)
    boards.run()
    assert result.done()
    boards.assert_serves(net, "acd")
    assert boards.sent == dict.fromkeys("abcd", 2 * LAYER)


def test_a_lack_of_memory_does_not_start_the_last_resort(boards):
    boards.add("a", layers=1, sources=["CpuAcc"])
    boards.open(backends=["CpuAcc", "CpuRef"])
    assert list(boards.view.wanted) == ["CpuAcc"]


def test_claims_count_until_they_are_allocated_or_their_actor_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "available_memory", lambda: 1000 / claims.PLANNED_SHARE)
    advert = Advert("Npu", "a", memory=500, board_memory=800, is_built_in=False)
    cpu = claims.Claims(tmp_path / "claims", replace(advert, backend="CpuAcc", memory=None))
    npu = claims.Claims(tmp_path / "claims", advert)
    assert npu.add("one/0/", "one/0/0/", Claim(300, 50, {})) is None
    assert npu.add("two/0/", "two/0/0/", Claim(300, 50, {})) == pytest.approx(Room(200, 500, 650))
    assert npu.room("one/0/", {}) == pytest.approx(Room(500, 800, 1000))
    npu.loaded("one/0/0/")
    assert cpu.room("two/0/", {}) == pytest.approx(Room(math.inf, 500, 950))
    npu._actor = 2**30, "Npu"  # no such process
    npu.room("one/0/", {})
    claims.Claims(tmp_path / "claims", advert)
    assert cpu.room("two/0/", {}) == pytest.approx(Room(math.inf, 800, 1000))


def test_a_plugin_is_shown_the_real_weights(runtime, tmp_path):
    runtime.plug(plugin(tmp_path, "Picky", supports="node.inputs[1].value.any()"))
    assert all(runtime.supported_operations(MODEL, ["Picky"]))
    with runtime.prepare(MODEL, ["Picky"]) as net:
        assert_same([net.run(ITEM)], [shoal.compile(MODEL, ["CpuRef"]).run(ITEM)])


@pytest.mark.parametrize(("disk", "room"), [(0, 500), (600, 800), (5000, 1000)])
def test_weights_that_no_disk_can_hold_count_twice(tmp_path, monkeypatch, disk, room):
    monkeypatch.setattr(claims, "available_memory", lambda: 1000 / claims.PLANNED_SHARE)
    monkeypatch.setattr(WeightStore, "disk_room", lambda _: disk)
    own = claims.Claims(tmp_path / "claims", Advert("CpuAcc", "a"))
    assert own.room("one/0/", {}).free == pytest.approx(room)
