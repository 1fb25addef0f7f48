import threading

from shoal.backends.host.batch import BatchData
from shoal.cluster.worker import priorities


def enters(turns, driver, priority):
    """An event that is set when such a batch may start."""
    entered = threading.Event()

    def run():
        with turns.turn(driver, priority, BatchData(1)):
            entered.set()

    threading.Thread(target=run, daemon=True).start()
    return entered


def test_a_batch_waits_only_for_more_urgent_ones_of_other_drivers(monkeypatch):
    monkeypatch.setattr(priorities, "MAX_WAIT", 600)
    turns = priorities.DriverPriorities()
    with turns.turn("urgent", 2, BatchData(1)):
        held = enters(turns, "long", 1)
        assert enters(turns, "urgent", 2).wait(30)
        assert enters(turns, "other", 2).wait(30)
        assert not held.wait(0.2)
    assert held.wait(30)
    with turns.turn("long", 2, BatchData(1)):
        assert enters(turns, "long", 0).wait(30)


def test_no_driver_starves_and_the_wait_counts_against_deadlines(monkeypatch):
    monkeypatch.setattr(priorities, "MAX_WAIT", 0.1)
    turns, batch = priorities.DriverPriorities(), BatchData(1)
    batch.seconds_left = {0: 0.05}
    with turns.turn("urgent", 2, BatchData(1)), turns.turn("long", 0, batch):
        assert batch.seconds_left[0] < 0
