"""A run's figures for Prometheus, by model."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from panoptes.core.errors import InputError
from panoptes.core.records import Receipt
from panoptes.dispatch.events import Answered, Event, Progress

_LATENCIES = (0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"panoptes_{name}", text, ["model", *labels], registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"panoptes_{name}", text, ["model"], registry=registry)

        self._calls = counter("calls", "Answers logged")
        self._tokens = counter("tokens", "Tokens in logged answers", "kind")
        self._counts = {
            "retries": counter("retries", "Attempts that were made again"),
            "refused": counter("refused", "Attempts answered with 429"),
            "failed": counter("failed", "Cells given up on"),
        }
        self._backlog = gauge("backlog", "Cells still to do")
        self._in_flight = gauge("in_flight", "Cells queued or being called")
        self._latency = Histogram(
            "panoptes_latency_seconds",
            "Time from request to answer",
            ["model"],
            buckets=_LATENCIES,
            registry=registry,
        )
        self._counted: dict[tuple[str, str], int] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Answered):
            self._answered(event.name, event.receipt)
        else:
            self._update(event)

    def _answered(self, name: str, receipt: Receipt) -> None:
        self._calls.labels(name).inc()
        self._latency.labels(name).observe(receipt.latency_s or 0)
        if receipt.usage:
            self._tokens.labels(name, "input").inc(receipt.usage.input_tokens)
            self._tokens.labels(name, "output").inc(receipt.usage.output_tokens)

    def _update(self, progress: Progress) -> None:
        for name, model in progress.models.items():
            self._backlog.labels(name).set(model.planned - model.done - model.failed)
            self._in_flight.labels(name).set(model.in_flight)
            for field, counter in self._counts.items():
                before = self._counted.get((name, field), 0)
                self._counted[name, field] = now = max(before, getattr(model, field))
                counter.labels(name).inc(now - before)


@contextmanager
def serving(port: int, host: str) -> Iterator[Metrics]:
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
