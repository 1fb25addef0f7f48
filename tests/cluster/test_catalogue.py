"""Who holds which id, with no Ray."""

import pytest

from shoal import BackendError
from shoal.backends.plugins import Plugin
from shoal.cluster.controller.plugin_registry import Catalogue, Owner
from shoal.cluster.protocol.state import Seat, Settings, State

FILE = Owner("driver", "npu.py")


def offer(catalogue, source, owner=FILE, behind=()):
    return catalogue.offer(Plugin("npu.py", source), Settings(), owner, behind)


def report(catalogue, entry, ids, *states):
    entry.ids = ids
    entry.seats = [Seat(f"board{n}", "", "", state, "why") for n, state in enumerate(states)]
    catalogue.judge()


def admitted(catalogue, source, owner=FILE):
    entry = offer(catalogue, source, owner)
    report(catalogue, entry, ("Npu",), State.READY)
    assert entry.is_admitted
    return entry


def test_the_first_ready_board_admits_it_without_waiting_for_the_rest():
    catalogue = Catalogue()
    entry = offer(catalogue, b"1")
    report(catalogue, entry, ("Npu",), State.READY, State.STARTING)
    assert entry.is_admitted
    assert not entry.is_settled


def test_one_that_no_board_has_waits_for_a_board_that_does():
    catalogue = Catalogue()
    entry = offer(catalogue, b"1")
    report(catalogue, entry, ("Npu",), State.ABSENT)
    assert entry.complaint == "no board could load npu.py (board0: why)"
    report(catalogue, entry, ("Npu",), State.ABSENT, State.READY)
    assert entry.is_admitted


@pytest.mark.parametrize("taken", ["npu", "CPUACC"])
def test_an_id_that_is_taken_is_refused_in_any_case(taken):
    catalogue = Catalogue()
    first = admitted(catalogue, b"1")
    second = offer(catalogue, b"2", Owner("driver", "other.py"))
    report(catalogue, second, ("Free", taken), State.READY)
    assert "is taken" in second.complaint
    assert catalogue.entries == [first]


def test_the_first_in_name_order_has_the_id_even_if_it_is_slower():
    catalogue = Catalogue()
    first = offer(catalogue, b"1")
    second = offer(catalogue, b"2", Owner("driver", "other.py"), [first])
    report(catalogue, first, (), State.STARTING)
    report(catalogue, second, ("Npu",), State.READY)
    assert not second.is_admitted
    report(catalogue, first, ("Npu",), State.READY)
    assert catalogue.entries == [first]


def test_a_file_serves_until_a_version_that_works_takes_its_place():
    catalogue = Catalogue()
    old, broken = admitted(catalogue, b"1"), offer(catalogue, b"2")
    report(catalogue, broken, (), State.ABSENT)
    assert catalogue.entries == [old, broken]
    renamed = offer(catalogue, b"3")
    assert catalogue.entries == [old, renamed]
    report(catalogue, renamed, ("Other",), State.READY)
    assert catalogue.entries == [renamed]


def test_drivers_share_an_equal_plugin_until_the_last_has_gone():
    catalogue = Catalogue()
    entry = admitted(catalogue, b"1")
    assert offer(catalogue, b"1", Owner("second", "npu.py")) is entry
    catalogue.disown(FILE.__eq__)
    assert catalogue.entries == [entry]
    catalogue.disown(lambda owner: owner.lease == "second")
    assert not catalogue.entries


def test_only_a_plugin_can_be_unplugged():
    catalogue = Catalogue()
    admitted(catalogue, b"1")
    with pytest.raises(BackendError, match="built in"):
        catalogue.remove("cpuref")
    with pytest.raises(BackendError, match="did you mean Npu"):
        catalogue.remove("Npuu")
    catalogue.remove("npu")
    assert not catalogue.entries
