"""A run's figures for Prometheus, by model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from panoptes.core.errors import InputError
from panoptes.core.records import Receipt
from panoptes.dispatch.progress import STATES, Answered, Event, ModelProgress, Progress

_LATENCIES = (0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600)


_BY_MODEL: dict[str, tuple[str, Callable[[ModelProgress], float | None]]] = {
    "planned": ("Cells planned", attrgetter("planned")),
    "done": ("Cells done", attrgetter("done")),
    "failed_total": ("Cells given up on, that have no answer yet", attrgetter("failed")),
    "backlog": ("Cells neither done nor failed", lambda m: m.planned - m.done - m.failed),
    "in_flight": ("Cells queued or being called", attrgetter("in_flight")),
    "model_cost_usd": ("Cost of the model's current answers", attrgetter("cost_usd")),
}
_OF_THE_STUDY = {
    "cost_usd": "Cost of all that was ever bought",
    "reserved_usd": "What may have been spent besides",
    "budget_usd": "The cap in force",
}


class Metrics(Collector):
    """A Prometheus collector for a run, fed by its answers and its latest `Progress`."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._calls = Counter("panoptes_calls", "Answers logged", ["model"], registry=registry)
        self._tokens = Counter(
            "panoptes_tokens", "Tokens in logged answers", ["model", "kind"], registry=registry
        )
        self._latency = Histogram(
            "panoptes_latency_seconds",
            "Time from request to answer",
            ["model"],
            buckets=_LATENCIES,
            registry=registry,
        )
        self._progress: Progress | None = None
        registry.register(self)

    def __call__(self, event: Event) -> None:
        """Count a logged answer, or keep the latest progress for the next scrape."""
        if isinstance(event, Answered):
            self._answered(event.name, event.receipt)
        else:
            self._progress = event

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of the run's latest progress, when Prometheus scrapes."""
        if (progress := self._progress) is None:
            return
        for name, (text, read) in _BY_MODEL.items():
            yield _by_model(GaugeMetricFamily, name, text, read, progress)
        for name, text in (("retries", "Attempts made again"), ("refused", "Attempts given a 429")):
            yield _by_model(CounterMetricFamily, name, text, attrgetter(name), progress)
        for name, text in _OF_THE_STUDY.items():
            if (value := getattr(progress, name)) is not None:
                yield GaugeMetricFamily(f"panoptes_{name}", text, value)
        states = GaugeMetricFamily("panoptes_state", "1 for the run's state", labels=["state"])
        for state in STATES:
            states.add_metric([state], state == progress.state)
        yield states

    def _answered(self, name: str, receipt: Receipt) -> None:
        """Add an answer to its model's counts of calls and tokens, and to its latencies."""
        self._calls.labels(name).inc()
        self._latency.labels(name).observe(receipt.latency_s or 0)
        if receipt.usage:
            self._tokens.labels(name, "input").inc(receipt.usage.input_tokens)
            self._tokens.labels(name, "output").inc(receipt.usage.output_tokens)


def _by_model(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    text: str,
    read: Callable[[ModelProgress], float | None],
    progress: Progress,
) -> Metric:
    """Return a metric with a value for each model. An unknown value is left out."""
    family = kind(f"panoptes_{name}", text, labels=["model"])
    for model, figures in progress.models.items():
        if (value := read(figures)) is not None:
            family.add_metric([model], value)
    return family


@contextmanager
def serving(port: int, host: str) -> Iterator[Metrics]:
    """Serve Prometheus metrics on a port, and yield the listener that feeds them."""
    metrics = Metrics()
    try:
        server, _ = start_http_server(port, addr=host, registry=metrics.registry)
    except OSError as error:
        cause = f"cannot serve metrics here ({error.strerror})"
        raise InputError(cause, where=f"{host}:{port}", fix="Choose another port.") from None
    try:
        yield metrics
    finally:
        server.shutdown()
        server.server_close()
