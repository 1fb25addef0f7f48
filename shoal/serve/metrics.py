"""What `/metrics` tells Prometheus."""

from collections.abc import Iterator, Mapping
from functools import cache

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shoal.serve.models import ServedModel

BUCKETS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]  # 1 ms to 50 s
PHASES = ("queue", "transfer", "compute", "hooks")


class Metrics(Collector):
    media_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, models: Mapping[str, ServedModel]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._models, registry = models, CollectorRegistry()
        self._registry = registry
        requests = Counter(
            "shoal_requests", "Requests that ended.", ["model", "kind", "status"], registry=registry
        )
        seconds = Histogram(
            "shoal_request_seconds",
            "From a successful request's arrival to its answer.",
            ["model", "kind"],
            registry=registry,
            buckets=BUCKETS,
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        self.denied = Counter(
            "shoal_denied_requests", "Without the key, or from a web page.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, model: str, kind: str, status: int, seconds: float) -> None:
        self._requests(model, kind, int(status)).inc()
        if status == 200:
            self._seconds(model, kind).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        model, device = ["model"], ["model", "board", "backend"]
        requests = GaugeMetricFamily("shoal_queue_requests", "Not answered yet.", labels=model)
        nbytes = GaugeMetricFamily("shoal_queue_bytes", "Of those requests.", labels=model)
        reissued = CounterMetricFamily("shoal_reissued_items", "Sent again.", labels=model)
        up = GaugeMetricFamily("shoal_backend_up", "Whether the model can use it.", labels=device)
        items = CounterMetricFamily("shoal_backend_items", "Items that it ran.", labels=device)
        batches = CounterMetricFamily("shoal_backend_batches", "Their batches.", labels=device)
        seconds = CounterMetricFamily(
            "shoal_backend_seconds", "Where their time went.", labels=[*device, "phase"]
        )
        for name, served in self._models.items():
            stats, usable = served.network.stats(), served.network.backends
            requests.add_metric([name], served.queue.requests)
            nbytes.add_metric([name], served.queue.nbytes)
            reissued.add_metric([name], stats.reissued)
            for actor in sorted({*usable, *(f"{b.board}/{b.backend}" for b in stats.backends)}):
                up.add_metric([name, *actor.rsplit("/", 1)], actor in usable)
            for backend in stats.backends:
                labels = [name, backend.board, backend.backend]
                items.add_metric(labels, backend.items)
                batches.add_metric(labels, backend.batches)
                for phase in PHASES:
                    seconds.add_metric([*labels, phase], getattr(backend, phase))
        yield from (requests, nbytes, reissued, up, items, batches, seconds)
