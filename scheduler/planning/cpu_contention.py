"""Treats a board's cores as one resource, and leaves out the lanes that would waste it.

A lane cannot be held to a rate, since it pulls its work. So it either runs or does not, and those
that run divide the cores as the kernel's scheduler would.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shoal.backends.host.advert import Advert
from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.offers import Candidate

LOSS = 0.02  # the least that is worth giving up a lane for
BUSY = 0.8  # the share of the cores from which lanes slow each other
HOST_SHARE = 0.25  # of a host-driven device's time that its driver takes, until that is measured


class _Demand(NamedTuple):
    """One lane's on one board. Times are for each item."""

    lane: Lane
    rate: float  # if the cores were free
    cores: float  # the seconds for which it keeps all of them busy
    delay: float  # the share by which it slows when they are not free, as its device waits for them


def without_contention(
    lanes: Sequence[Lane], candidates: Sequence[Candidate], costs: CostModel
) -> list[Lane]:
    adverts = {candidate.actor: candidate.advert for candidate in candidates}
    boards: dict[str, list[Lane]] = defaultdict(list)
    for lane in lanes:
        for board in {stage.board for stage in lane.stages}:
            boards[board].append(lane)
    dropped: set[Lane] = set()
    for board, sharing in sorted(boards.items()):
        if len(sharing := [lane for lane in sharing if lane not in dropped]) < 2:
            continue
        # Every lane runs the same hooks, so one that is not measured will spend what others do.
        measured = (costs.cpu_seconds(s) for t in sharing for s in t.stages if s.board == board)
        hooks = max((seconds.hooks for seconds in measured if seconds), default=0.0)
        demands = [_demand(lane, board, hooks, adverts, costs) for lane in sharing]
        allowed = {lane: _hooks_rate(lane, costs) for lane in sharing}
        least = min(allowed.values())  # for a lane whose hooks have not been timed
        allowed |= {lane: least for lane, rate in allowed.items() if rate == math.inf}
        if sum(d.cores * min(d.rate, allowed[d.lane]) for d in demands) < BUSY:
            continue
        # The most wasteful go first. One may pay to leave out only along with others.
        demands.sort(key=lambda demand: demand.cores)
        rates = [_total_rate(demands[:count]) for count in range(1, len(demands) + 1)]
        kept = max(count for count, rate in enumerate(rates, 1) if rate >= (1 - LOSS) * max(rates))
        dropped.update(demand.lane for demand in demands[kept:])
    return [lane for lane in lanes if lane not in dropped]


def _demand(
    lane: Lane, board: str, hooks: float, adverts: Mapping[str, Advert], costs: CostModel
) -> _Demand:
    rate, cores, waiting = lane.rate, 0.0, 0.0
    for stage in (stage for stage in lane.stages if stage.board == board):
        advert, measured = adverts[stage.actor], costs.cpu_seconds(stage)
        is_computing = advert.device_type == "cpu" and advert.is_built_in
        threads = min(advert.threads / advert.cores, 1.0)
        # Calibration underrates a GPU, so nothing is held against one that has not been timed.
        is_driven = advert.host_driven and costs.meter(stage).batches > 0
        guess = threads if is_computing else HOST_SHARE * is_driven / advert.cores
        own = measured.device if measured else guess * stage.seconds
        cores += own + (measured.hooks if measured else hooks * (stage is lane.stages[0]))
        if not is_computing:
            waiting = max(waiting, min(own * advert.cores, stage.seconds) / advert.concurrency)
        elif len(lane.stages) == 1 and own:  # its measured pace is that on crowded cores
            rate *= lane.seconds * threads / own
    return _Demand(lane, rate, cores, waiting / lane.seconds)


def _hooks_rate(lane: Lane, costs: CostModel) -> float:
    """The most that its hooks allow. They may wait for other things than the cores."""
    meters = [costs.hook_meter(stage.actor) for stage in lane.stages]
    return min((lane.depth / meter.each for meter in meters if meter.batches), default=math.inf)


def _total_rate(demands: Sequence[_Demand]) -> float:
    """Each lane gets an equal part of the cores, and what others leave of theirs."""
    is_crowded = len(demands) > 1 and sum(d.rate * d.cores for d in demands) > 1
    wanted = [(d.rate / (1 + is_crowded * d.delay), d.cores) for d in demands]
    total, left = 0.0, 1.0
    for served, (rate, cores) in enumerate(sorted(wanted, key=lambda pair: pair[0] * pair[1])):
        share = min(rate * cores, left / (len(wanted) - served))
        total += share / cores if cores else rate
        left -= share
    return total
