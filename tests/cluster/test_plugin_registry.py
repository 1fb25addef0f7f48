"""Who holds which id, with no Ray."""

import pytest

from shoal import BackendError
from shoal.backends.host.plugins import Plugin
from shoal.cluster.controller.plugin_registry import Owner, PluginRegistry
from shoal.cluster.protocol.state import BackendSettings, Seat, SeatState

FILE = Owner("driver", "npu.py")


def offer(registry, source, owner=FILE, earlier=()):
    return registry.offer(Plugin("npu.py", source), BackendSettings(), owner, earlier)


def report(registry, entry, ids, *states):
    entry.ids = ids
    entry.seats = [Seat(f"board{n}", "", "", state, "why") for n, state in enumerate(states)]
    registry.admit()


def admitted(registry, source, owner=FILE):
    entry = offer(registry, source, owner)
    report(registry, entry, ("Npu",), SeatState.READY)
    assert entry.is_admitted
    return entry


def test_the_first_ready_board_admits_it_without_waiting_for_the_rest():
    registry = PluginRegistry()
    entry = offer(registry, b"1")
    report(registry, entry, ("Npu",), SeatState.READY, SeatState.STARTING)
    assert entry.is_admitted
    assert not entry.is_settled


def test_one_that_no_board_has_waits_for_a_board_that_does():
    registry = PluginRegistry()
    entry = offer(registry, b"1")
    report(registry, entry, ("Npu",), SeatState.ABSENT)
    assert entry.error == "no board could load npu.py (board0: why)"
    report(registry, entry, ("Npu",), SeatState.ABSENT, SeatState.READY)
    assert entry.is_admitted


@pytest.mark.parametrize("taken", ["npu", "CPUACC"])
def test_an_id_that_is_taken_is_refused_in_any_case(taken):
    registry = PluginRegistry()
    first = admitted(registry, b"1")
    second = offer(registry, b"2", Owner("driver", "other.py"))
    report(registry, second, ("Free", taken), SeatState.READY)
    assert "is taken" in second.error
    assert registry.entries == [first]


def test_the_first_in_name_order_has_the_id_even_if_it_is_slower():
    registry = PluginRegistry()
    first = offer(registry, b"1")
    second = offer(registry, b"2", Owner("driver", "other.py"), [first])
    report(registry, first, (), SeatState.STARTING)
    report(registry, second, ("Npu",), SeatState.READY)
    assert not second.is_admitted
    report(registry, first, ("Npu",), SeatState.READY)
    assert registry.entries == [first]


def test_a_file_serves_until_a_version_that_works_takes_its_place():
    registry = PluginRegistry()
    old, broken = admitted(registry, b"1"), offer(registry, b"2")
    report(registry, broken, (), SeatState.ABSENT)
    assert registry.entries == [old, broken]
    renamed = offer(registry, b"3")
    assert registry.entries == [old, renamed]
    report(registry, renamed, ("Other",), SeatState.READY)
    assert registry.entries == [renamed]


def test_drivers_share_an_equal_plugin_until_the_last_has_gone():
    registry = PluginRegistry()
    entry = admitted(registry, b"1")
    assert offer(registry, b"1", Owner("second", "npu.py")) is entry
    registry.remove_owners(FILE.__eq__)
    assert registry.entries == [entry]
    registry.remove_owners(lambda owner: owner.lease == "second")
    assert not registry.entries


def test_only_a_plugin_can_be_unplugged():
    registry = PluginRegistry()
    admitted(registry, b"1")
    with pytest.raises(BackendError, match="built in"):
        registry.remove("cpuref")
    with pytest.raises(BackendError, match="did you mean Npu"):
        registry.remove("Npuu")
    registry.remove("npu")
    assert not registry.entries
