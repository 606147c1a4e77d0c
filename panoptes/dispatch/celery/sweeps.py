"""The figures that each run keeps in Redis for Flower's Sweeps page.

They are numbers, names and causes. A provider's message may quote a prompt, so none is posted.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Event as Flag
from threading import Thread

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from redis import Redis, RedisError

from panoptes.core.calls import Limits, ModelSpec
from panoptes.core.records import Receipt
from panoptes.core.sources import Job
from panoptes.dispatch.celery import broker
from panoptes.dispatch.celery.broker import connect
from panoptes.dispatch.estimate import mean_usage_and_latency, seconds_per_call
from panoptes.dispatch.progress import Answered, Event, Progress, aged

SWEEPS = f"panoptes:{broker.PROTOCOL}:sweeps"
KEPT_S = 24 * 3600
MAX_SAMPLES = 160  # then every other one is dropped, so that a chart spans a run of any length
_USUAL_OVER_ANSWERS = 50


class ThroughputSample(Struct, frozen=True, array_like=True):
    """One point of a model's chart on the Sweeps page."""

    at_s: float  # since the run began
    calls: int  # answered so far
    limit: float | None  # the calls a minute that its tightest limit allowed


class Sweep(Struct, frozen=True, kw_only=True):
    """The progress and chart data of a study's latest run, for Flower's Sweeps page."""

    name: str
    place: str  # its machine and its folder
    progress: Progress
    samples: dict[str, list[ThroughputSample]]  # by model
    pools: dict[str, str]  # of the models that share their limits
    elapsed_s: float


class Throughput:
    """Chart data for one model: its answers over time, and the rate that its limits allow."""

    def __init__(self, model: ModelSpec) -> None:
        self._model = model
        self._calls = 0
        self._recent: deque[Receipt] = deque(maxlen=_USUAL_OVER_ANSWERS)
        self._samples: list[ThroughputSample] = []
        self._every_s = 1.0

    def answered(self, receipt: Receipt) -> None:
        """Count an answer, and keep it among the recent ones."""
        self._calls += 1
        self._recent.append(receipt)

    def samples(self, at_s: float, limits: Limits | None) -> list[ThroughputSample]:
        """Take a sample now, and return the chart's samples so far, which end with it."""
        now = ThroughputSample(
            round(at_s, 2), self._calls, self._calls_per_minute(limits or self._model.limits)
        )
        samples = [*self._samples, now]
        if not self._samples or at_s - self._samples[-1].at_s >= self._every_s:
            self._samples = samples
        if len(self._samples) > MAX_SAMPLES:
            self._samples, self._every_s = self._samples[::2], 2 * self._every_s
        return samples

    def _calls_per_minute(self, limits: Limits) -> float | None:
        """Return how many calls a minute these limits allow, for calls like the recent ones."""
        usual, latency_s = mean_usage_and_latency(self._recent)
        if usual is None:
            return limits.requests_per_minute
        model = replace(self._model, limits=limits)
        seconds = seconds_per_call(model, usual.input_tokens, usual, latency_s)
        return round(60 / seconds, 2) if seconds else None


class Poster:
    """Receives a run's progress events, and posts them to Redis for the Sweeps page.

    It posts from a thread, so that a slow Redis never holds up the run.
    """

    def __init__(self, redis: Redis, study: str, job: Job) -> None:
        self._redis = redis
        self._folder = Path(os.fsencode(job.folder.resolve()).decode(errors="replace"))
        self._id = f"{study}:{job.log}"  # coding a study does not replace its sweep
        self._throughputs = {source.name: Throughput(source.model) for source in job.sources}
        self._pools = {each.name: each.model.pool for each in job.sources if each.model.pool}
        self._began = time.monotonic()
        self._latest: Sweep | None = None
        self._news, self._closed = Flag(), False
        self._thread = Thread(target=self._keep_posting, name="sweep", daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        """Count a logged answer, or have the run's latest progress posted to Redis."""
        if isinstance(event, Answered):
            self._throughput(event.name, event.receipt.model).answered(event.receipt)
            return
        elapsed_s = time.monotonic() - self._began
        figures = {field: getattr(event, field) for field in Progress.__struct_fields__}
        self._latest = Sweep(
            name=self._folder.name,
            place=f"{socket.gethostname()}:{self._folder}",
            progress=replace(Progress(**figures), notices=()),
            samples={
                name: self._throughput(name, model.model).samples(elapsed_s, model.limits)
                for name, model in event.models.items()
            },
            pools=self._pools,
            elapsed_s=elapsed_s,
        )
        self._news.set()

    def _throughput(self, name: str, model: str) -> Throughput:
        """Return a model's record of answers over time, creating it at first use."""
        if name not in self._throughputs:  # a gateway learns of its models as it goes
            self._throughputs[name] = Throughput(ModelSpec(model))
        return self._throughputs[name]

    def close(self) -> None:
        """Stop the posting thread, and post the run's last figures."""
        self._closed = True
        self._news.set()
        self._thread.join()
        if self._latest:
            self._post(self._latest)

    def _keep_posting(self) -> None:
        """Post the latest figures whenever they change, until closed."""
        while not self._closed:
            self._news.wait()
            self._news.clear()
            if self._latest and not self._closed:
                self._post(self._latest)

    def _post(self, sweep: Sweep) -> None:
        """Write a run's figures to Redis for a day, ignoring any error."""
        with suppress(RedisError):
            pipe = self._redis.pipeline(transaction=False)
            pipe.set(sweep_key(self._id), msgspec.json.encode(sweep), ex=KEPT_S)
            pipe.sadd(SWEEPS, self._id)
            pipe.execute()


@contextmanager
def posting(url: str, study: str, job: Job) -> Iterator[Poster]:
    """Yield a listener that posts a run's progress to Redis for the Sweeps page."""
    with connect(url) as redis, closing(Poster(redis, study, job)) as poster:
        yield poster


def sweep_key(sweep_id: str) -> str:
    """Return the Redis key of one run's figures for the Sweeps page."""
    return f"panoptes:{broker.PROTOCOL}:sweep:{sweep_id}"


def read_sweeps(redis: Redis) -> list[Sweep]:
    """Return the progress that each recent run has posted to Redis.

    Ages come from the keys' expiry, so that no two machines' clocks are compared.
    """
    posted = broker.read_unexpired(redis, SWEEPS, sweep_key)
    pipe = redis.pipeline(transaction=False)
    for sweep_id in posted:
        pipe.pttl(sweep_key(sweep_id))
    sweeps = []
    for raw, left_ms in zip(posted.values(), pipe.execute(), strict=True):
        with suppress(msgspec.DecodeError):  # another version's
            sweep = msgspec.json.decode(raw, type=Sweep)
            sweeps.append(replace(sweep, progress=aged(sweep.progress, KEPT_S - left_ms / 1000)))
    return sweeps
