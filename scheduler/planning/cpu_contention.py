"""Leaves out CPU lanes that would take the cores that a board's other devices need to be fed."""

from collections import defaultdict
from collections.abc import Sequence

from shoal.scheduler.plan import Lane
from shoal.scheduler.planning.cost_model import CostModel
from shoal.scheduler.planning.offers import Candidate

HOST_SHARE = 0.2  # of a GPU's rate: below it, the board's cores do more good by feeding the GPU
FAIR_SHARE = 0.5  # of the cores: what the kernel leaves to decoding, beside a CPU lane
LOSS = 0.02  # the least that is worth giving up a lane for


def without_contention(
    lanes: Sequence[Lane], candidates: Sequence[Candidate], costs: CostModel
) -> list[Lane]:
    """Without the CPU lanes that would take more from their own board's devices than they add."""
    on_cpu = {c.actor for c in candidates if c.advert.device_type == "cpu"}
    host_driven = {c.actor for c in candidates if c.advert.host_driven}
    gpu_rate: dict[str, float] = defaultdict(float)  # these three by board
    fed_rate: dict[str, float] = defaultdict(float)
    feeding: dict[str, float] = defaultdict(float)  # the share of the cores that `fed_rate` needs
    for lane in lanes:
        is_off_cpu = not lane.actors & on_cpu
        for board, stage in {s.board: s for s in lane.stages if s.actor in host_driven}.items():
            # At its best: a CPU lane slows the GPU's, and would then seem worth keeping.
            gpu_rate[board] += lane.rate * (costs.meter(stage).slowdown if is_off_cpu else 1)
        if is_off_cpu:
            for board in {stage.board for stage in lane.stages}:
                fed_rate[board] += lane.rate
            for actor, board in {(stage.actor, stage.board) for stage in lane.stages}:
                feeding[board] += lane.rate * costs.hook_seconds(actor)

    def slows_devices(lane: Lane, board: str) -> bool:
        if lane.rate < HOST_SHARE * gpu_rate[board]:
            return True
        return lane.actors <= on_cpu and _starves(lane.rate, fed_rate[board], feeding[board])

    return [
        lane
        for lane in lanes
        if not any(
            stage.actor in on_cpu and slows_devices(lane, stage.board) for stage in lane.stages
        )
    ]


def _starves(cpu_rate: float, fed_rate: float, feeding: float) -> bool:
    """Whether the board does less with the CPU lane, which must decode its own items too."""
    if feeding <= FAIR_SHARE:
        return False
    seconds = feeding / fed_rate  # of all the cores, to decode one item
    together = FAIR_SHARE / seconds + (1 - FAIR_SHARE) / (seconds + 1 / cpu_rate)
    return together < (1 - LOSS) * min(fed_rate, 1 / seconds)
