"""What a job will cost, and how long it will take, without calling anything."""

from collections.abc import Collection, Iterable, Sequence
from math import nan
from statistics import fmean

from msgspec import Struct
from msgspec.structs import astuple, replace

from panoptes.core.calls import ModelSpec, Usage
from panoptes.core.records import Receipt, ResponseRecord
from panoptes.core.sources import Cell, Job
from panoptes.dispatch import limiter
from panoptes.dispatch.backlog import Backlog, Upcoming
from panoptes.dispatch.budget import worst_case
from panoptes.dispatch.caching import CachePlanner
from panoptes.dispatch.progress import none_if_nan
from panoptes.study.log_index import LogIndex

_SAMPLE = 200


class ModelEstimate(Struct, frozen=True, kw_only=True):
    """What one model's cells will cost, and how long they will take."""

    model: str
    done: int
    to_do: int  # cells
    calls: int
    expected_usd: float | None
    worst_usd: float | None  # if every answer uses all of `max_tokens`
    seconds: float | None  # at the stated limits
    measured: bool  # the token counts are the log's. If not, an answer is half of `max_tokens`


class Estimate(Struct, frozen=True, kw_only=True):
    """What a run will cost and how long it will take, in all and by model. `None` is unknown."""

    to_do: int
    done: int
    expected_usd: float | None
    worst_usd: float | None
    seconds: float | None
    spent_usd: float | None
    reserved_usd: float
    budget_usd: float | None
    models: dict[str, ModelEstimate]


class _Load(Struct):
    """The calls, input tokens and worst cost that some cells add up to."""

    calls: float = 0
    tokens: float = 0
    cache_reads: float = 0
    cache_writes: float = 0
    worst: float = 0
    partners_usd: float = 0  # expected of the calls that go to other models
    partner_calls: float = 0


def estimate(
    job: Job,
    index: LogIndex,
    work: Sequence[tuple[Backlog, int, Iterable[Cell]]],
    *,
    batch: bool = False,
) -> Estimate:
    """Return a job's expected cost, worst cost and duration.

    `work` has, for each source, how many cells to buy and all of them or a fair sample.
    """
    models: dict[str, ModelEstimate] = {}
    pools: dict[str, list[str]] = {}
    for backlog, cells, sample in work:
        if not (source := backlog.source).size:
            continue
        load = _load_of(backlog, sample, cells, index, batch)
        usage, latency_s = _logged_means(backlog, index)
        size = load.tokens / load.calls if load.calls else 0
        usual = usage or Usage(int(size), source.model.max_tokens // 2)
        if load.cache_reads:  # whatever the log shows, since a pilot has few calls to share with
            share = usual.input_tokens / load.tokens
            read, written = int(load.cache_reads * share), int(load.cache_writes * share)
            usual = replace(usual, cache_read_tokens=read, cache_write_tokens=written)
        each = index.prices.quote(source.model, usual, batch=batch)
        expected = nan if each is None else min(each * load.calls + load.partners_usd, load.worst)
        models[source.name] = ModelEstimate(
            model=source.model.model,
            done=backlog.done,
            to_do=cells,
            calls=round(load.calls + load.partner_calls),
            expected_usd=none_if_nan(expected) if cells else 0.0,
            worst_usd=none_if_nan(load.worst),
            seconds=None if batch else _seconds_for(backlog, load.calls, size, usual, latency_s),
            measured=usage is not None,
        )
        pools.setdefault(limiter.pool_of(source.model), []).append(source.name)
    durations = [_sum_if_known(models[name].seconds for name in names) for names in pools.values()]
    return Estimate(
        to_do=sum(model.to_do for model in models.values()),
        done=sum(model.done for model in models.values()),
        expected_usd=_sum_if_known(model.expected_usd for model in models.values()),
        worst_usd=_sum_if_known(model.worst_usd for model in models.values()),
        seconds=None if None in durations else max(filter(None, durations), default=0.0),
        spent_usd=index.cost_usd,
        reserved_usd=index.reserved_usd(),
        budget_usd=job.budget_usd,
        models=models,
    )


def _load_of(
    backlog: Backlog, cells: Iterable[Cell], count: int, index: LogIndex, batch: bool
) -> _Load:
    """Return the calls, tokens and worst cost of `count` cells, scaled up from `cells`."""
    load, upcoming, log = _Load(), Upcoming(), index.answers[backlog.source.log]
    upcoming.add(iter(cells), count)
    planner = CachePlanner(backlog.source, upcoming, log, clock=lambda: 0.0)
    while (cell := upcoming.take()) is not None:
        for request, usage in planner.expected(cell.remaining(log)):
            usage = Usage(usage.input_tokens) if batch else usage
            worst = worst_case(request, index.prices, batch=batch)
            load.worst += nan if worst is None else worst
            if request.model == backlog.source.model:
                load.calls += 1
                load.tokens += usage.input_tokens
                load.cache_reads += usage.cache_read_tokens
                load.cache_writes += usage.cache_write_tokens
            else:
                usage = replace(usage, output_tokens=request.model.max_tokens // 2)
                each = index.prices.quote(request.model, usage, batch=batch)
                load.partner_calls += 1
                load.partners_usd += nan if each is None else each
    scale = count / upcoming.taken if upcoming.taken else 0
    return _Load(*(amount * scale for amount in astuple(load)))


def _logged_means(backlog: Backlog, index: LogIndex) -> tuple[Usage | None, float | None]:
    """Return the mean token counts and latency of a source's logged answers."""
    records = list(map(index.answers[backlog.source.log].record, backlog.lines[:_SAMPLE]))
    records = [record for record in records if not (record.context and record.context.subject)]
    return mean_usage_and_latency(records)


def mean_usage_and_latency(
    answers: Collection[Receipt | ResponseRecord],
) -> tuple[Usage | None, float | None]:
    """Return the mean token counts and the mean seconds of some answers, each where it is known."""
    usages = [astuple(each.usage) for each in answers if each.usage]
    latencies = [each.latency_s for each in answers if each.latency_s]
    usage = Usage(*(round(fmean(counts)) for counts in zip(*usages, strict=True)))
    return usage if usages else None, fmean(latencies) if latencies else None


def _seconds_for(
    backlog: Backlog, calls: float, size: float, usual: Usage, latency_s: float | None
) -> float | None:
    """Return how long so many calls take at a model's stated limits, if it states any."""
    if not calls:
        return 0.0
    each = seconds_per_call(backlog.source.model, size, usual, latency_s)
    return None if each is None else calls * each


def seconds_per_call(
    model: ModelSpec, size: float, usual: Usage, latency_s: float | None
) -> float | None:
    """Return the seconds between calls at a model's tightest limit, for `size` input tokens."""
    charge = limiter.charge_of(model, replace(usual, input_tokens=round(size)), "use")
    limits = zip(charge, limiter.per_minute(model.limits), strict=True)
    each = [60 * amount / limit for amount, limit in limits if limit]
    if latency_s and model.limits.concurrency:
        each.append(latency_s / model.limits.concurrency)
    return max(each, default=None)


def _sum_if_known(amounts: Iterable[float | None]) -> float | None:
    """Return the sum, or `None` if any amount is `None`."""
    return none_if_nan(sum(nan if amount is None else amount for amount in amounts))
