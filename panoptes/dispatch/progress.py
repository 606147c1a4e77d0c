"""What a run tells its listeners: each answer, its progress, and at the end its summary.

`Progress` is the one record that the terminal, `status`, Prometheus and the Sweeps page all show.
"""

from collections.abc import Callable, Iterator, Sequence
from math import isnan
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from panoptes.core.calls import Limits, LogName
from panoptes.core.records import Receipt
from panoptes.core.text import duration, listed
from panoptes.dispatch.backlog import Backlog
from panoptes.dispatch.tasks import Binding, ModelProblem
from panoptes.study.log_index import LogIndex

Ending = Literal["complete", "limit", "failed", "budget", "interrupted", "batches", "imprecise"]
State = Literal["running", "waiting", "trouble", "paused", "stopping", "aborted", "silent", Ending]

_SILENT_AFTER_S = 10.0


class Wording(Struct, frozen=True):
    """The label and the advice that are shown for a run's state."""

    label: str
    advice: str = ""


STATES: dict[State, Wording] = {
    "running": Wording("Running"),
    "waiting": Wording("Waiting"),
    "trouble": Wording("In trouble"),
    "paused": Wording("Paused", "No new calls until `panoptes resume`."),
    "stopping": Wording("Stopping", "Waiting for the calls in flight."),
    "aborted": Wording("Aborted", "The run's terminal says why. Run again to continue."),
    "silent": Wording("Silent", "The run was killed, or is frozen or cut off."),
    "complete": Wording("Finished"),
    "limit": Wording(
        "Pilot finished",
        "The pilot counts toward the whole. Run again without --limit for the rest.",
    ),
    "failed": Wording("Ended with failures", "Run again to try only what is missing."),
    "budget": Wording("The budget is reached", "Raise it and run again to continue."),
    "interrupted": Wording("Stopped", "Run again to continue."),
    "batches": Wording("The rest waits in batches", "Run again with --batch to collect them."),
    "imprecise": Wording("Short of its precision", "Some effects are not as tight as was asked."),
}
BINDINGS: dict[Binding, str] = {
    "requests": "request limit",
    "tokens": "token limit",
    "concurrency": "concurrency limit",
    "workers": "worker slots",
    "budget": "budget",
    "errors": "failing calls",
    "outage": "outage",
    "fleet": "fleet trouble",
    "pause": "pause",
}


class ModelProgress(Struct, frozen=True, kw_only=True):
    """One model's counts, cost and rate. Fields from `in_flight` on come from a run, not logs."""

    model: str
    planned: int  # cells, as are the next two
    done: int
    failed: int  # that any run gave up on, and that have no answer yet
    cost_usd: float | None  # None is unknown
    in_batches: int = 0
    simulated: int = 0
    ended_early: int = 0  # conversations that are done, and never reached their last turn
    failed_by_cause: dict[str, int] = {}
    ended_early_by: dict[str, int] = {}  # by reason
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
    """A job's figures, and the state of the run that is under way, or else of the last."""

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
    state: State | None = None
    state_s: float = 0.0  # how long ago that state began
    causes: tuple[str, ...] = ()  # of its trouble or its wait, in words that quote no provider
    run_id: str | None = None
    log: LogName = "responses"  # which the run adds to
    only: tuple[str, ...] = ()  # the models that the run was limited to

    @property
    def scope(self) -> str:
        """What the run covers, such as "only gpt" or "coding". It is empty for a whole sweep."""
        if self.only:
            return f"only {listed(self.only)}"
        return "coding" if self.log == "coders" else ""

    @property
    def since(self) -> str:
        """For how long the run has been in its state, or how long ago it ended."""
        time = duration(self.state_s)
        return f"for {time}" if self.running or self.state == "silent" else f"{time} ago"


class Summary(Progress, frozen=True, kw_only=True):
    """How a run ended. `bought` counts the calls whose answers it logged."""

    ended: Ending
    bought: int = 0
    problems: tuple[ModelProblem, ...] = ()

    @property
    def complete(self) -> bool:
        """Whether every planned cell is done."""
        return self.done == self.planned


class Answered(Struct, frozen=True, gc=False):
    """An answer has reached the log."""

    name: str  # of its source
    receipt: Receipt


Event = Answered | Progress
Listener = Callable[[Event], None]


def none_if_nan(usd: float) -> float | None:
    """Return an amount, or `None` where NaN marks it as unknown."""
    return None if isnan(usd) else usd


def backlog_progress(backlog: Backlog) -> ModelProgress:
    """Return a model's counts and cost as the logs alone give them, with no rates."""
    causes = backlog.failed_by_cause
    return ModelProgress(
        model=backlog.source.model.model,
        planned=backlog.source.size,
        done=backlog.done,
        failed=causes.total(),
        failed_by_cause=dict(causes.most_common()),
        cost_usd=none_if_nan(backlog.cost),
        in_batches=len(backlog.in_batches),
        ended_early=backlog.ended_early.total(),
        ended_early_by=dict(backlog.ended_early.most_common()),
        simulated=backlog.simulated,
    )


def total_progress(
    models: dict[str, ModelProgress],
    index: LogIndex,
    budget_usd: float | None,
    notices: Sequence[str] = (),
) -> Progress:
    """Return a job's progress: the sums over its models, and the study's spending."""
    rates = [m.per_second for m in models.values() if m.per_second is not None]
    return Progress(
        planned=sum(m.planned for m in models.values()),
        done=sum(m.done for m in models.values()),
        failed=sum(m.failed for m in models.values()),
        cost_usd=index.cost_usd,
        reserved_usd=index.reserved_usd(),
        budget_usd=budget_usd,
        duplicates=index.duplicates,
        per_second=sum(rates) if rates else None,
        seconds_left=max((m.seconds_left for m in models.values() if m.seconds_left), default=None),
        models=models,
        notices=tuple(dict.fromkeys((*notices, *_simulation_notices(models)))),
    )


def concluded(progress: Progress, state: State) -> Progress:
    """Return a run's progress as it is once the run has ended in `state`, with no rates."""
    models = {
        name: replace(
            model,
            per_second=None,
            seconds_left=None,
            binds="budget" if model.binds == "budget" else None,
        )
        for name, model in progress.models.items()
    }
    over = replace(progress, running=False, paused=False, stopping=False, models=models)
    return replace(over, state=state, state_s=0.0, causes=(), per_second=None, seconds_left=None)


def aged(progress: Progress, age_s: float) -> Progress:
    """Return a progress record as it stands `age_s` later: a run not heard from is "silent"."""
    if progress.running and age_s > _SILENT_AFTER_S:
        progress = concluded(progress, "silent")
    return replace(progress, state_s=progress.state_s + max(age_s, 0))


def summarize(
    progress: Progress, ended: Ending, bought: int = 0, problems: Sequence[ModelProblem] = ()
) -> Summary:
    """Return the summary of a run that ended in this way with these figures."""
    over = asdict(concluded(progress, ended))
    return Summary(**over, ended=ended, bought=bought, problems=tuple(problems))


def _simulation_notices(models: dict[str, ModelProgress]) -> Iterator[str]:
    """Yield a warning for each real model whose logged answers came from the simulator."""
    for name, model in models.items():
        if model.simulated and not model.model.startswith("sim/"):
            yield (
                f"SIMULATED: answers logged for {name} came from the simulator, "
                f"not from {model.model}"
            )
