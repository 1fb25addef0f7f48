"""Runs a model that keeps state: one stream for each file, and several files at once.

One file's calls cannot be shared among boards, and a lane of several stages takes them one by one.
So the driver decodes and preprocesses them, and each is an ordinary item of the stream.
"""

import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import msgpack
import numpy as np

from shoal.api.items import ItemChecker
from shoal.api.network import Network, Postprocess
from shoal.backends.host.failures import Failure
from shoal.backends.host.hooks import FanOut, Hooks, Prepared
from shoal.graph.errors import ItemError
from shoal.graph.ir import Array
from shoal.scheduler.plan import Route

Step = Sequence[tuple[Any, Any]]  # items that run between two readings of the state, after tags


class File(NamedTuple):
    state: bytes | None  # None at its start
    steps: Iterator[Step]


class Done(NamedTuple):
    tag: Any
    parts: list[tuple[Any, Any]]  # each one's label, and its answer or `Failure`
    route: Route
    state: bytes  # at the end of its step


@dataclass(frozen=True)
class Streams:
    network: Network
    feedback: Mapping[str, str]
    split: FanOut
    postprocess: Postprocess
    hook_timeout: float

    def results(self, files: Iterable[File], width: int) -> Generator[Done]:
        """Each file's are in order. Those of `width` files are interleaved."""
        waiting, running = iter(files), dict[Future[list[Done]], Iterator[Step]]()
        ready = deque[File]()
        pool = ThreadPoolExecutor(width, "shoal-stream")
        try:
            while True:
                ready += islice(waiting, width - len(running) - len(ready))
                if ready:
                    state, steps = ready.popleft()
                    if step := next(steps, None):
                        running[pool.submit(self._run, state, step)] = steps
                    continue
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield from (done := future.result())
                    ready.append(File(done[-1].state, running.pop(future)))
        finally:
            pool.shutdown(wait=False)  # closing the network ends a step that still runs

    def _run(self, state: bytes | None, step: Step) -> list[Done]:
        hooks = Hooks(ItemChecker(tuple(self.split.inputs)), self.split)
        parts: list[list[tuple[Any, Any]]] = [[] for _ in step]
        sent = deque[tuple[int, int]]()  # an item, and one of its parts
        routes: list[Route] = [() for _ in step]

        def calls() -> Iterator[Prepared]:
            for at, (_, item) in enumerate(step):
                for label, made in hooks.before(item).parts:
                    parts[at].append((label, made if isinstance(made, Failure) else None))
                    if not isinstance(made, Failure):
                        sent.append((at, len(parts[at]) - 1))
                        yield made

        first = _unpacked(state) if state else self._first_state()
        with self.network.stream(self.feedback, state=first) as stream:
            answers = stream.map(
                calls(), "return", preprocess=_unchanged, postprocess=self.postprocess,
                hook_timeout=self.hook_timeout, with_routes=True,
            )  # fmt: skip
            for answer, route in answers:
                at, part = sent.popleft()
                parts[at][part] = parts[at][part][0], answer
                routes[at] = routes[at] if isinstance(answer, ItemError) else route
            after = _packed(stream.state)
        return [Done(tag, parts[at], routes[at], after) for at, (tag, _) in enumerate(step)]

    def _first_state(self) -> dict[str, Array]:
        """A stream supplies the zeros of a fixed shape. An open dimension is a batch of one."""
        fed = (t for t in self.network.model.inputs if t.name in self.feedback.values())
        return {
            t.name: np.zeros([d or 1 for d in t.shape], t.dtype) for t in fed if not t.is_static
        }


def _unchanged(prepared: Prepared) -> Prepared:
    """Only `preprocess` can hand `postprocess` a context."""
    return prepared


def _packed(state: Mapping[str, Array]) -> bytes:
    files = {name: io.BytesIO() for name in state}
    for name, file in files.items():
        np.save(file, state[name])
    return bytes(msgpack.packb({name: file.getvalue() for name, file in files.items()}))


def _unpacked(data: bytes) -> dict[str, Array]:
    return {name: np.load(io.BytesIO(npy)) for name, npy in msgpack.unpackb(data).items()}
