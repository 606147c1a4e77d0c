"""What a run tells its listeners: each answer, its progress, and at the end its summary."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import isnan
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from panoptes.core.models import Limits
from panoptes.core.records import Receipt
from panoptes.core.sources import Job
from panoptes.dispatch.log_index import Backlog, LogIndex
from panoptes.dispatch.tasks import Binding, Problem
from panoptes.study.logs.locks import owner
from panoptes.study.logs.reader import Logs

Ending = Literal["complete", "limit", "failed", "budget", "interrupted", "batches", "imprecise"]


class ModelProgress(Struct, frozen=True, kw_only=True):
    """`planned`, `done` and `failed` count cells. The fields from `in_flight` on are a run's."""

    model: str
    planned: int
    done: int
    failed: int
    cost_usd: float | None  # None is unknown
    in_batches: int = 0
    simulated: int = 0
    ended_early: int = 0  # conversations that are done, and never reached their last turn
    failed_by_cause: dict[str, int] = {}  # as the logs have it: also earlier runs', until mended
    ended_early_by: dict[str, int] = {}  # the same, by reason
    in_flight: int = 0
    bought: int = 0
    retries: int = 0
    refused: int = 0
    per_second: float | None = None
    seconds_left: float | None = None
    binds: Binding | None = None
    limits: Limits | None = None  # those in force: the lower of the spec's and the provider's
    stopped_by: str | None = None  # the cause for which its other cells were not tried


class Progress(Struct, frozen=True, kw_only=True):
    planned: int
    done: int
    failed: int
    cost_usd: float | None  # of all that was ever bought: also coders, duplicates and old prompts
    reserved_usd: float = 0.0  # what may have been spent besides
    budget_usd: float | None = None
    duplicates: int = 0
    superseded: int = 0  # logged answers that the specs no longer ask for; `status` counts them
    running: bool = False
    paused: bool = False
    stopping: bool = False
    per_second: float | None = None
    seconds_left: float | None = None
    models: dict[str, ModelProgress]
    notices: tuple[str, ...] = ()


class Summary(Progress, frozen=True, kw_only=True):
    """How a run ended. `bought` counts the calls whose answers it logged."""

    ended: Ending
    bought: int = 0
    problems: tuple[Problem, ...] = ()

    @property
    def complete(self) -> bool:
        return self.done == self.planned


class Answered(Struct, frozen=True, gc=False):
    """An answer has reached the log."""

    name: str  # of its source
    receipt: Receipt


Event = Answered | Progress
Listener = Callable[[Event], None]


def known(usd: float) -> float | None:
    return None if isnan(usd) else usd


def at_rest(backlog: Backlog) -> ModelProgress:
    causes = backlog.failed_by_cause
    return ModelProgress(
        model=backlog.source.model.model,
        planned=backlog.source.size,
        done=backlog.done,
        failed=causes.total(),
        failed_by_cause=dict(causes.most_common()),
        cost_usd=known(backlog.cost),
        in_batches=len(backlog.in_batches),
        ended_early=backlog.ended_early.total(),
        ended_early_by=dict(backlog.ended_early.most_common()),
        simulated=backlog.simulated,
    )


def total(
    models: dict[str, ModelProgress],
    index: LogIndex,
    reserved_usd: float,
    budget_usd: float | None,
    notices: Sequence[str] = (),
) -> Progress:
    rates = [m.per_second for m in models.values() if m.per_second is not None]
    return Progress(
        planned=sum(m.planned for m in models.values()),
        done=sum(m.done for m in models.values()),
        failed=sum(m.failed for m in models.values()),
        cost_usd=index.cost_usd,
        reserved_usd=reserved_usd,
        budget_usd=budget_usd,
        duplicates=index.duplicates,
        per_second=sum(rates) if rates else None,
        seconds_left=max((m.seconds_left for m in models.values() if m.seconds_left), default=None),
        models=models,
        notices=tuple(dict.fromkeys((*notices, *_stand_ins(models)))),
    )


def logged_progress(
    job: Job, index: LogIndex, backlogs: Sequence[Backlog], live: Progress | None = None
) -> Progress:
    """The logs give the counts, and a `live` run its rates and the budget in force."""
    models = {
        backlog.source.name: at_rest(backlog)
        for backlog in backlogs
        if not backlog.source.is_partner
    }
    if live is None:
        return total(models, index, index.reserved_usd(), job.budget_usd)
    for name, now in live.models.items():
        if (logged := models.get(name)) and logged.model == now.model:
            counts = ["planned", "done", "in_batches", "cost_usd", "simulated"]
            counts += ["ended_early", "ended_early_by"]
            models[name] = replace(now, **{count: getattr(logged, count) for count in counts})
    progress = total(models, index, index.reserved_usd(), live.budget_usd, live.notices)
    return replace(progress, running=True, paused=live.paused, stopping=live.stopping)


def summarize(
    progress: Progress, ended: Ending, bought: int = 0, problems: Sequence[Problem] = ()
) -> Summary:
    over = replace(progress, running=False, paused=False, stopping=False, seconds_left=None)
    return Summary(**asdict(over), ended=ended, bought=bought, problems=tuple(problems))


def post_live(logs: Logs, event: Event) -> None:
    """A listener that leaves a run's figures where `status` finds them."""
    path = logs.root / "derived" / "live.json"
    with suppress(OSError):  # nothing depends on the file
        if isinstance(event, Summary):
            path.unlink(missing_ok=True)
        elif isinstance(event, Progress):
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".new").write_bytes(msgspec.json.encode(event))
            path.with_suffix(".new").replace(path)


def read_live(logs: Logs) -> Progress | None:
    with suppress(OSError, msgspec.DecodeError):
        if owner(logs, "run"):
            content = (logs.root / "derived" / "live.json").read_bytes()
            return msgspec.json.decode(content, type=Progress)
    return None


def _stand_ins(models: dict[str, ModelProgress]) -> Iterator[str]:
    for name, model in models.items():
        if model.simulated and not model.model.startswith("sim/"):
            yield (
                f"SIMULATED: answers logged for {name} came from the simulator, "
                f"not from {model.model}"
            )
