"""A cluster on a clock of its own, which drives the real planner and the real dispatch core.

It models each device's queue, the driver's time for each call and item, the link out of the
driver, and the hand-overs between stages.
"""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal.backends.host.advert import POWER_CLASSES, Advert
from shoal.backends.host.cpu_time import CpuSeconds
from shoal.graph.work import work
from shoal.scheduler.dispatch.dispatcher import Deliver, Dispatcher, FailItem, Send
from shoal.scheduler.dispatch.state import PRIORITIES, ItemQueue, NetworkState, WorkItem
from shoal.scheduler.planning.cost_model import CostModel, Link
from shoal.scheduler.planning.reconciler import Load, Reconciler


@dataclass(eq=False)
class Device:
    """`seconds` is what the whole of the simulation's graph would take on it, for one item."""

    board: str
    backend: str
    seconds: float
    takes: Callable = lambda node: True
    device_type: str = "accelerator"
    concurrency: int = 1
    board_memory: int | None = None
    # Of all its board's cores, to decode an item. A busy CPU backend leaves that half of them.
    decoding: float = 0.0
    driving: float = 0.0  # of all its board's cores, for an item, if it is not the CPU's backend
    in_hooks: float = 0.0  # the seconds that it reports for an item's hooks, waiting included
    load_seconds: float = 0.0
    calibrated: float | None = None  # what `seconds` seems to be, until a stage is tried out
    is_frozen: bool = False
    computed: Counter = field(default_factory=Counter)  # how often, by item

    def __post_init__(self):
        self.name = f"{self.board}/{self.backend}"
        self.free_at = [0.0] * self.concurrency


@dataclass(eq=False, slots=True)
class Item(WorkItem):
    ended_at: float | None = None
    failure: object = None
    home: str | None = None


@dataclass(frozen=True)
class Driver:
    call_seconds: float = 1e-3
    item_seconds: float = 20e-6
    bandwidth: float = 117e6  # gigabit Ethernet
    item_bytes: int = 0
    latency: float = 0.0  # of a round trip, which keeps nothing busy


class Simulation:
    def __init__(self, graph, devices, driver=None, lane_timeout=60.0):
        self.graph, self.driver = graph, driver or Driver()
        self.now = 0.0
        self.devices = {}
        self.dispatcher = Dispatcher(lane_timeout, self.driver.call_seconds)
        self.finished = []
        self._shares_cores = False
        self._work = [work(node) for node in graph.nodes]
        self._links, self._reconcilers, self._feeders = {}, {}, []
        self._events, self._serials = [], itertools.count()
        self._driver_free = self._link_free = 0.0
        for device in devices:
            self.join(device)

    def prepare(self, order=None, preference="throughput"):
        network = NetworkState()
        self._reconcilers[network] = Reconciler(
            CostModel(self.graph, self._links), order, preference
        )
        for device in self.devices.values():
            self._introduce(device, self._reconcilers[network])
        self._step()
        return network

    def is_ready(self, network):
        """As a job would have it."""
        return self._reconcilers[network].is_complete_but_for_gpus

    def plan(self, network):
        return self._reconcilers[network].plan

    def join(self, device):
        self.devices[device.name] = device
        self._shares_cores |= bool(device.decoding or device.driving)
        self._links[device.board] = Link(self.driver.call_seconds, self.driver.bandwidth)
        for reconciler in self._reconcilers.values():
            self._introduce(device, reconciler)

    def leave(self, device):
        del self.devices[device.name]
        for reconciler in self._reconcilers.values():
            reconciler.left(device.name)
        for batch in list(self.dispatcher.in_flight):
            if device.name in batch.lane.planned.actors:
                self.dispatcher.lost(batch, self.now)

    def submit(self, network, count=1, priority="medium", deadline=math.inf):
        items = [Item(deadline=self.now + deadline) for _ in range(count)]
        self.dispatcher.submit(ItemQueue(network, PRIORITIES[priority]), items)
        return items

    def map(self, network, count=math.inf, priority="medium"):
        """Keeps a window of items out, as an ordered stream does. Gives the list of them."""
        flow, out, items = ItemQueue(network, PRIORITIES[priority]), deque(), []

        def feed():
            while out and out[0].ended_at is not None:
                out.popleft()
            room = min(self.dispatcher.window(network, self.now) - len(out), count - len(items))
            if new := [Item(nbytes=self.driver.item_bytes) for _ in range(room)]:
                out.extend(new)
                items.extend(new)
                self.dispatcher.submit(flow, new)

        self._feeders.append(feed)
        return items

    def run(self, seconds=math.inf):
        """For so long, or until nothing is left to do. Gives the items that ended meanwhile."""
        end, before = self.now + seconds, len(self.finished)
        while True:
            self._step()
            due = min(self._events[0][0] if self._events else math.inf, self.dispatcher.next_step)
            if due > end or due == math.inf:
                self.now = self.now if end == math.inf else end
                return self.finished[before:]
            self.now = max(due, self._driver_free, self.now)
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()

    def rate(self, seconds):
        return len(self.run(seconds)) / seconds

    def _introduce(self, device, reconciler):
        is_built_in = device.backend.endswith(("Acc", "Ref"))
        advert = Advert(
            device.backend,
            device.board,
            device.device_type,
            last_resort=device.backend == "CpuRef",
            host_driven=device.backend == "GpuAcc",
            concurrency=device.concurrency,
            board_memory=device.board_memory,
            power_class=POWER_CLASSES[device.device_type],
            speed=sum(self._work) / (device.calibrated or device.seconds) if is_built_in else None,
        )
        refusals = [None if device.takes(node) else "not taken" for node in self.graph.nodes]
        reconciler.joined(device.name, advert, refusals)

    def _at(self, time, action):
        heapq.heappush(self._events, (time, next(self._serials), action))

    def _step(self):
        for network, reconciler in self._reconcilers.items():
            while reconciler.is_due(self.now):
                for instruction in reconciler.step(self.now):
                    if isinstance(instruction, Load):
                        self._load(reconciler, instruction.stage)
                why_not = reconciler.error and str(reconciler.error)
                self.dispatcher.set_lanes(network, reconciler.lanes, why_not)
        self._obey()
        for feed in self._feeders:
            feed()
        self._obey()

    def _load(self, reconciler, stage):
        device = self.devices[stage.actor]
        tried = device.calibrated and self._share(stage) * device.seconds
        if device.load_seconds:
            self._at(self.now + device.load_seconds, lambda: reconciler.loaded(stage, tried))
        else:
            reconciler.loaded(stage, tried)

    def _share(self, stage):
        return sum(self._work[node] for node in stage.nodes) / sum(self._work)

    def _cpu_seconds(self, stage, count):
        device = self.devices[stage.actor]
        own = device.seconds if device.device_type == "cpu" else device.driving
        return CpuSeconds(count * device.decoding, count * self._share(stage) * own)

    def _item_seconds(self, device, stage):
        """With decoding, which overlaps a device's work but not a CPU's."""
        seconds = self._share(stage) * device.seconds
        if not self._shares_cores:
            return seconds
        mates = (d for d in self.devices.values() if d.board == device.board and d is not device)
        busy = [mate for mate in mates if max(mate.free_at) > self.now]
        if device.device_type == "cpu":
            taken = sum((m.decoding + m.driving) / max(m.decoding, m.seconds) for m in busy)
            return (seconds + device.decoding) / max(1 - taken, 0.5)
        is_crowded = any(mate.device_type == "cpu" for mate in busy)
        return max(seconds, device.decoding * (2 if is_crowded else 1))

    def _obey(self):
        for instruction in self.dispatcher.step(self.now):
            match instruction:
                case Send(batch):
                    self._send(batch)
                case Deliver(batch, positions):
                    for at in positions:
                        self._end(batch.items[at], None, batch.lane.planned.home)
                case FailItem(_, item, failure):
                    self._end(item, failure, None)

    def _end(self, item, failure, home):
        assert item.ended_at is None
        item.ended_at, item.failure, item.home = self.now, failure, home
        self.finished.append(item)

    def _send(self, batch):
        driver, stages, count = self.driver, batch.lane.planned.stages, len(batch.items)
        busy = len(stages) * driver.call_seconds + count * driver.item_seconds
        self._driver_free = max(self._driver_free, self.now) + busy
        on_the_wire = count * driver.item_bytes / driver.bandwidth
        self._link_free = max(self._link_free, self._driver_free) + on_the_wire
        cpu = [self._cpu_seconds(stage, count) for stage in stages]
        spent, start = {}, self._link_free + driver.latency

        def arrive(at):
            device = self.devices.get(stages[at].actor)
            if device and not device.is_frozen:
                seconds = count * self._item_seconds(device, stages[at])
                done = max(device.free_at[0], self.now) + seconds
                heapq.heapreplace(device.free_at, done)
                device.computed.update(batch.items)
                # A GPU's launches need the cores too. An NPU's own time is unmoved by them.
                if device.decoding and device.device_type == "accelerator":
                    seconds = count * self._share(stages[at]) * device.seconds
                self._at(done, lambda: leave(at, seconds))

        def leave(done, seconds):
            spent[done] = seconds
            for at, stage in enumerate(stages):
                if done in stage.feeds and all(feed in spent for feed in stage.feeds):
                    is_far = any(stages[feed].board != stage.board for feed in stage.feeds)
                    moving = count * stage.received / (driver.bandwidth if is_far else 1e9)
                    self._at(self.now + driver.call_seconds + moving, lambda at=at: arrive(at))
            if len(spent) == len(stages) and batch in self.dispatcher.in_flight:
                for at, stage in enumerate(stages):
                    reconciler = self._reconcilers[batch.queue.network]
                    hooks = count * self.devices[stage.actor].in_hooks
                    reconciler.measured(stage, spent[at], count, cpu[at], hooks)
                self.dispatcher.returned(batch, {}, self.now, start - batch.sent)

        for at, stage in enumerate(stages):
            if not stage.feeds:
                self._at(start, lambda at=at: arrive(at))


def mixed_boards(count, seconds):
    """Boards of 1, 1/2, 1/4 and 1/10 of the speed at which an item takes `seconds`."""
    slowness = itertools.cycle((1, 2, 4, 10))
    return [
        Device(f"board{at}", "CpuAcc", seconds * next(slowness), device_type="cpu")
        for at in range(count)
    ]
