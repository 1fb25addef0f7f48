"""What a network and a stream offer, whether they run in this process or on actors."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, Self

from shoal.api.items import Outputs
from shoal.backends.host.hook_pool import HOOK_TIMEOUT
from shoal.backends.identity import BackendId
from shoal.graph.ir import Array, Tensor
from shoal.graph.model import Model
from shoal.scheduler.plan import Fallback, Plan, Stage
from shoal.scheduler.planning.reconciler import Reconciler
from shoal.scheduler.stats import Stats, StatsCollector, Trip

Errors = Literal["raise", "return"]
Preprocess = Callable[[Any], Any]
Postprocess = Callable[[Outputs, Any], Any]


class Endpoint(Protocol):
    """What takes items: a network, or one of its streams. Any number of threads may use it."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    def run(self, item: Any) -> Outputs:
        """One item's outputs, by name."""

    def submit(self, item: Any) -> Future[Outputs]:
        """Queues a copy of the item."""

    def map(
        self,
        items: Iterable[Any],
        errors: Errors = "raise",
        *,
        preprocess: Preprocess | None = None,
        postprocess: Postprocess | None = None,
        hook_timeout: float = HOOK_TIMEOUT,
        with_routes: bool = False,
    ) -> Generator[Any]:
        """Each item's outputs, lazily and in order.

        The hooks run beside the backend. `preprocess(item)` gives the model's inputs, or
        `Prepared(inputs, context)`. What `postprocess(outputs, context)` gives is the result.
        A hook that takes over `hook_timeout` seconds fails its item.
        `with_routes` pairs each result with the board and backend of each stage that made it.
        """

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream(Endpoint, Protocol):
    """Its items run in the order that they come, each from the state that the last one left."""

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by input, once the items so far have run. `stream(state=...)` goes on from it."""

    def close(self) -> None:
        """Frees the state, once the items so far have run."""


class Network(Endpoint, Protocol):
    """Its items are independent, unless the model is stateful: then they form one stream."""

    model: Model
    _reconciler: Reconciler
    _stats: StatsCollector

    def stream(
        self,
        feedback: Mapping[str, str] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        outputs: str | Sequence[str] | None = None,
    ) -> Stream:
        """Opens a stream with variables of its own.

        `feedback` is `{output: input}`. `state` has first values by input; one that no output
        feeds keeps its value. Items give the other inputs. Results have the `outputs`, or else all
        that are not fed back.
        """

    def call_with_device(self, stage: Stage, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(device, *arguments)`, called in the process that runs the stage."""

    def close(self) -> None:
        """Frees the compiled stages. Items that have no result yet fail."""

    @property
    def plan(self) -> Plan:
        """The lanes in force. It changes when backends fail, join, leave or change speed."""
        return self._reconciler.plan

    @property
    def loading(self) -> list[Stage]:
        """The plan's stages that cannot take work yet."""
        return list(self._reconciler.loading)

    @property
    def placement(self) -> list[tuple[str, BackendId]]:
        """Each node's name and backend on the fastest lane, in running order."""
        stages = [stage for lane in self.plan.lanes[:1] for stage in lane.stages]
        owners = sorted((at, stage.backend) for stage in stages for at in stage.nodes)
        return [(self.model.graph.nodes[at].name, BackendId(owner)) for at, owner in owners]

    @property
    def fallbacks(self) -> list[Fallback]:
        """Why each node that is not on its board's first backend is not."""
        return self._reconciler.fallbacks

    @property
    def backends(self) -> list[str]:
        """Those that it can use now, as BOARD/BACKEND."""
        return self._reconciler.actors

    @property
    def rejected(self) -> dict[str, str]:
        """The plug-ins that failed a check and were taken off this network, with the reasons."""
        return self._reconciler.rejected

    def stats(self) -> Stats:
        return self._stats.snapshot()

    def observe(self, observer: Callable[[Trip], None]) -> None:
        """Has each batch's times reported as it ends. The observer must not block."""
        self._stats.observers.append(observer)
