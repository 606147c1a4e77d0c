"""A job compared with its logs: what it has still to buy, what has failed, and what is void.

A rehearsal is the answers that the simulator gave in the name of a real provider's model. They have
the ids of the real calls. So they count only while the provider's address is still the simulator,
and are set aside as soon as it is not, or the model has real answers.
"""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from http.client import HTTPException
from itertools import chain, compress, islice, repeat
from math import isnan
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.calls import LogName, ModelSpec
from panoptes.core.errors import InputError
from panoptes.core.records import Failure, Receipt, Rehearsal
from panoptes.core.sources import Cell, Job, Remaining, Source
from panoptes.core.text import counted
from panoptes.dispatch.batch.journal import Journal
from panoptes.dispatch.tasks import ModelProblem
from panoptes.providers.endpoints import endpoint_for
from panoptes.providers.wire import is_simulated
from panoptes.study.files import append_lines
from panoptes.study.log_index import ORIGINS, AnswerIndex, LogIndex
from panoptes.study.logs import Logs
from panoptes.study.placement import Placement, State

log = logging.getLogger("panoptes")

SAMPLE = 1000
_PROBE_S = 10.0


class Backlog(Struct):
    """How many of one source's cells are done, failed, in batches or still to buy."""

    source: Source
    done: int = 0
    ended_early: Counter[str] = field(default_factory=Counter)  # of those, by reason
    failures: dict[str, Failure] = {}  # of the calls that its cells need next, by their ids
    in_batches: dict[str, Cell] = {}  # by the id of the call that waits there
    cost: float = 0.0  # NaN is unknown
    simulated: int = 0
    lines: list[int] = []  # the source's first `SAMPLE` answers in the log
    # For each cell, whether it is to buy. Those beyond the end all are.
    wanted: bytearray = field(default_factory=bytearray)

    @property
    def to_do(self) -> int:
        """How many cells are neither done nor waiting in a batch."""
        return self.source.size - self.done - len(self.in_batches)

    @property
    def failed_by_cause(self) -> Counter[str]:
        """How many cells some run gave up on and that still lack an answer, by cause."""
        return Counter(failure.cause for failure in self.failures.values() if failure.is_final)

    def cells(self) -> Iterator[Cell]:
        """Return the cells to buy, in order, even if some have been logged since the count."""
        source, wanted = self.source, chain(self.wanted, repeat(1))
        if not self.to_do:
            return iter(())
        if source.shortcuts:
            return source.shortcuts.pick(wanted)
        return compress(source.cells(), wanted)

    def count_answer(self, receipt: Receipt, cost: float) -> None:
        """Add a newly logged answer to the cost, and forget its call's earlier failure."""
        self.failures.pop(receipt.response_id, None)
        self.cost += cost
        self.simulated += receipt.origin == "simulated"

    def extend(self, added: "Backlog") -> None:
        """Add the cells and the counts of a further source of the same model."""
        self.source = replace(self.source, size=self.source.size + added.source.size)
        self.done += added.done
        self.cost += added.cost
        self.simulated += added.simulated
        self.ended_early += added.ended_early
        self.failures |= added.failures
        self.in_batches |= added.in_batches

    def finish(self, remaining: Remaining) -> None:
        """Count a cell that has no call left."""
        self.done += 1
        if remaining.ended_early:
            self.ended_early[remaining.ended_early] += 1

    def sample(self) -> Iterator[Cell]:
        """Return the first thousand or so of the cells to buy, for an estimate."""
        return islice(self.cells(), min(self.to_do, SAMPLE))


def backlog_of(source: Source, index: LogIndex, batched: Collection[str] = ()) -> Backlog:
    """Compare a source's cells with the logs, and return which are done and which to buy.

    `batched` has the ids of the calls that wait in a provider's batch.
    """
    placed, answers = Placement(source, index, batched), index.answers[source.log]
    origins = np.asarray(answers.origins)[placed.rows]
    return Backlog(
        source,
        done=placed.count(State.DONE, State.ENDED),
        ended_early=Counter(placed.ended.values()),
        failures={failure.response_id: failure for failure in placed.failures.values()},
        in_batches=placed.in_batches,
        cost=answers.cost_of(placed.rows),
        simulated=int((origins == ORIGINS["simulated"]).sum()),
        lines=placed.rows[:SAMPLE].tolist(),
        wanted=bytearray(np.frombuffer(placed.states, np.uint8) <= State.FAILED),
    )


def backlogs_of(job: Job, index: LogIndex) -> list[Backlog]:
    """Read the logs to their end, and return the backlog of each of a job's sources."""
    batched = Journal(index.logs).held()  # first: a batch's answers are logged before it is closed
    index.catch_up()
    return [backlog_of(source, index, batched) for source in job.sources]


class Upcoming:
    """The cells that a run has yet to begin, in order. They can be looked at ahead of time."""

    def __init__(self) -> None:
        self.taken = 0
        self.left = 0
        self._sources: deque[Iterator[Cell]] = deque()
        self._built: deque[Cell] = deque()

    def add(self, cells: Iterator[Cell], count: int) -> None:
        """Append the first `count` of these cells, without building them yet."""
        self._sources.append(islice(cells, count))
        self.left += count

    def at(self, offset: int) -> Cell | None:
        """Return the waiting cell at `offset`, where 0 is the next, or `None` past the end."""
        while len(self._built) <= offset:
            if not self._sources:
                self.left = len(self._built)
                return None
            if (cell := next(self._sources[0], None)) is None:
                self._sources.popleft()
            else:
                self._built.append(cell)
        return self._built[offset]

    def take(self) -> Cell | None:
        """Remove and return the next cell, or `None` if there is none."""
        if self.at(0) is None:
            return None
        self.taken, self.left = self.taken + 1, self.left - 1
        return self._built.popleft()


class FailureGroup(Struct, frozen=True, kw_only=True):
    """The cells of one model that lack an answer for one cause, with the latest error message."""

    name: str  # in the study; a coder or a monitor goes by its model
    model: str
    log: LogName
    cause: str
    failed: int  # cells that a run gave up on
    unfinished: int  # cells whose last try failed, and that were due another
    message: str
    fix: str | None
    status: int | None
    last_at: datetime
    vignette_ids: tuple[str, ...]


def failures_of(job: Job, imported: Sequence[Failure] = ()) -> list[FailureGroup]:
    """Return the failures of calls that still lack an answer, grouped by model and cause.

    `imported` has the failures that came with imported answers. This takes no lock.
    """
    index = LogIndex(job)
    named = list(_unanswered_failures(index, backlogs_of(job, index)))
    named += [(failure.model, failure) for failure in imported]
    alike: defaultdict[tuple[str, LogName, str], list[Failure]] = defaultdict(list)
    for name, failure in named:
        alike[name, failure.log, failure.cause].append(failure)
    groups = [_failure_group(name, failures) for (name, _, _), failures in alike.items()]
    return sorted(groups, key=lambda group: (-group.failed, -group.unfinished, group.name))


def _unanswered_failures(
    index: LogIndex, backlogs: Sequence[Backlog]
) -> Iterator[tuple[str, Failure]]:
    """Yield each failure whose call still lacks an answer, with its model's name.

    Where a log has a plan, a call that the plan no longer asks for is left out.
    """
    for backlog in backlogs:
        for failure in backlog.failures.values():
            yield backlog.source.name, failure
    planned = {backlog.source.log for backlog in backlogs}
    for call_id, failure in index.failures.items():
        if not (failure.log in planned or failure.labels or call_id in index.answers[failure.log]):
            yield failure.model, failure


def _failure_group(name: str, failures: list[Failure]) -> FailureGroup:
    """Summarize one model's failures for one cause, using the latest failure's message."""
    latest = max(failures, key=lambda failure: failure.run_at)
    failed = sum(failure.is_final for failure in failures)
    return FailureGroup(
        name=name,
        model=latest.model,
        log=latest.log,
        cause=latest.cause,
        failed=failed,
        unfinished=len(failures) - failed,
        message=latest.message,
        fix=latest.fix,
        status=latest.status,
        last_at=latest.run_at,
        vignette_ids=tuple(sorted({failure.vignette_id for failure in failures})),
    )


def without_rehearsals(job: Job, index: LogIndex) -> Job:
    """Return the job, marked to ignore simulated answers of models that are now real.

    This changes nothing on disk.
    """
    is_simulator = cache(partial(_is_simulator, env=job.env))
    called = {(source.log, source.model.model) for source in job.sources}

    def has_ended(answers: AnswerIndex, model: str) -> bool:
        provider = ModelSpec(model).provider
        if (answers.log, model) not in called and provider not in job.providers:
            return False
        return _has_real_answers(answers, model) or not is_simulator(provider)

    return replace(job, rehearsals=(*job.rehearsals, *_ended_rehearsals(index, has_ended)))


def mixed_rehearsals(index: LogIndex) -> list[Rehearsal]:
    """Return a `Rehearsal` for each simulated run of a model that also has real answers."""
    return _ended_rehearsals(index, _has_real_answers)


def set_aside(logs: Logs, rehearsals: Collection[Rehearsal]) -> None:
    """Record that these simulated answers no longer count. Their lines stay in the log."""
    if rehearsals:
        append_lines(logs.path("rehearsals"), list(rehearsals))
    for model in sorted({each.model for each in rehearsals}):
        answers = counted(sum(each.answers for each in rehearsals if each.model == model), "answer")
        log.info("%s: set aside %s from a rehearsal on the simulator", model, answers)


def mixing_problem(name: str, model: ModelSpec, answers: AnswerIndex) -> ModelProblem | None:
    """Return why to stop a model, if both its provider and the simulator have answered for it."""
    origins = answers.origins_of.get(model.model, ())
    if "simulated" not in origins or not _has_real_answers(answers, model.model):
        return None
    message = f"the simulator answered for {model.model}, which has real answers here"
    fix = "Point its address back at the provider. To rehearse, use a copy of the specs."
    return ModelProblem(name, "rehearsal", 0, message, fix)


def _ended_rehearsals(
    index: LogIndex, is_over: Callable[[AnswerIndex, str], bool]
) -> list[Rehearsal]:
    """Return a `Rehearsal` for each simulated run of a real model for which `is_over` holds."""
    found: list[Rehearsal] = []
    for answers in index.answers.values():
        simulated = (model for model, each in answers.origins_of.items() if "simulated" in each)
        rehearsed = (model for model in simulated if ModelSpec(model).provider != "sim")
        if models := {model for model in rehearsed if is_over(answers, model)}:
            found += _rehearsals_by_run(answers, models)
    return found


def _has_real_answers(answers: AnswerIndex, model: str) -> bool:
    """Return whether a log has an answer from this model that was not simulated."""
    return not answers.origins_of[model].isdisjoint(("live", "batch"))


def _is_simulator(provider: str, env: Mapping[str, str]) -> bool:
    """Return whether a provider's address is the simulator's, by asking it with no key.

    The simulator has no TLS, so HTTPS needs no asking.
    """
    try:
        origin = endpoint_for(provider, env).origin
        if not origin.startswith("http://"):
            return False
        with build_opener(ProxyHandler({})).open(origin, timeout=_PROBE_S) as reply:
            return is_simulated(reply.headers)
    except HTTPError as error:
        return is_simulated(dict(error.headers))
    except (InputError, OSError, HTTPException):
        return False


def _rehearsals_by_run(answers: AnswerIndex, models: Collection[str]) -> list[Rehearsal]:
    """Return a `Rehearsal` per run and model, with its simulated answers' count and cost."""
    rows = np.flatnonzero(np.array(answers.origins) == ORIGINS["simulated"]).tolist()
    costs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    receipts = answers.read((answers.starts[row] for row in rows), Receipt)
    for row, receipt in zip(rows, receipts, strict=True):
        if receipt.model in models:
            costs[receipt.run_id, receipt.model].append(answers.costs[row])
    return [
        Rehearsal(
            at=datetime.now(UTC),
            log=answers.log,
            run_id=run_id,
            model=model,
            answers=len(each),
            cost_usd=sum(cost for cost in each if not isnan(cost)),
            was_all=not _has_real_answers(answers, model),
        )
        for (run_id, model), each in costs.items()
    ]
