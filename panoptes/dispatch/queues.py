"""One model's queue during a run: which cell is next, how many may be out, and how it is going."""

import heapq
from collections import deque
from itertools import count
from math import ceil, inf, isfinite

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Call
from panoptes.core.records import Failure
from panoptes.core.sources import Cell, Refusal, Remaining, Settlement, Source
from panoptes.core.text import duration
from panoptes.dispatch.backlog import Backlog, Upcoming
from panoptes.dispatch.retries import MAX_FIRST_PROBES, Outage, backoff_s
from panoptes.dispatch.tasks import DEFAULT_SLOTS, Activity, Demand, ModelProblem
from panoptes.providers.errors import CallError
from panoptes.study.log_index import AnswerIndex

MAX_DEATHS, MAX_UNREAD = 4, 5  # of one call's workers and tasks, before its cell is given up
_ROUND_TRIP_S = 0.4  # from an answer to the task that replaces it, with room to spare
# A rate is taken over a few seconds, or for a slow model over as long as a few answers took.
_RATE_OVER_S, _MAX_RATE_OVER_S = 8.0, 300.0
_RATE_OVER_ANSWERS = 20
_FAILING_AFTER_S, _REFUSED_AFTER_S = 3.0, 10.0  # with no answer


class OpenCell(Struct):
    """A cell that this run has begun, with its counts of attempts and its guessed costs.

    It belongs to its source's queue, its `home`, and waits in that of the model it calls next.
    """

    cell: Cell
    home: "ModelQueue"
    # These count for its next call alone.
    attempts: int = 0
    failures: int = 0  # tasks that ended in a passing error
    excused: int = 0  # 1 if an outage explains one of them
    deaths: int = 0  # workers that fell silent with it
    unread: int = 0  # tasks that no worker claimed
    failed_on: frozenset[str] = frozenset()  # workers whose failures may have been their own
    # These are `Admission`'s, and are kept only for a conversation under a cap.
    guesses: list[float] = []  # of the cost of its last call, of its last two, and so on
    guessed: float = 0.0  # for all the calls that it had left when it was taken up
    spent: float = 0.0  # on those calls
    promised: float | None = None

    @property
    def source(self) -> Source:
        """The source that the cell came from."""
        return self.home.backlog.source

    @property
    def is_hopeless(self) -> bool:
        """Whether its call has killed too many workers, or been dropped by them too often."""
        return self.deaths >= MAX_DEATHS or self.unread >= MAX_UNREAD

    def hopeless_error(self, call: Call) -> CallError:
        """Return the error to log for a call that workers keep dying on, or keep dropping."""
        if self.deaths >= MAX_DEATHS:
            cause, why = "kills_workers", f"{self.deaths} workers died while calling it"
        else:
            cause, why = "unread", f"workers took it {self.unread} times and never began it"
        message = f"{call.labels.vignette_id} was set aside: {why}"
        fix = "The workers' own logs may say why."
        return CallError("fail_cell", cause, message, fix=fix, maybe_billed=self.deaths > 0)

    def settle(self, outcome: Settlement) -> None:
        """Tell the gateway's caller who waits for this cell, if there is one, how it ended."""
        if settle := self.source.settle:
            settle(self.cell, outcome)

    def reset_attempts(self) -> None:
        """Set the counts of attempts and failures to zero, for the cell's next call."""
        self.attempts = self.failures = self.excused = self.deaths = self.unread = 0
        self.failed_on = frozenset()


class ModelQueue:
    """The cells that one model has yet to answer in a run, and that model's health and rate.

    `spare` is how many calls it may add that a cell did not foresee, such as a coder's next try.
    """

    def __init__(self, backlog: Backlog, quota: int, spare: float = inf) -> None:
        self.backlog = backlog
        self.name, self.model = backlog.source.name, backlog.source.model
        self.more = backlog.source.more  # until it has ended
        self.fed: list[ModelQueue] = []  # the queues that `more` last gave cells to
        self.shortfall: ModelProblem | None = None  # with which `more` ended
        self.activity = Activity()
        self.in_flight = 0
        self.away = 0  # its cells that are with a partner's queue
        self.bought = 0
        self.failed = 0
        self.again = 0
        self.streak = 0  # cells that have failed since the last answer
        self.outage = Outage()
        self.probing = False
        self.stopped = False
        self.over_budget = False  # the budget does not cover its next cell
        self.no_slot = False  # it has cells to issue, and no slot for them
        self.next_usd = 0.0  # what it last asked the budget for, to begin a cell
        self.problems: dict[str, ModelProblem] = {}
        self._max_in_flight = inf
        self.upcoming = Upcoming()
        self.upcoming.add(backlog.cells(), quota)
        self._spare = spare
        self._beyond_quota = backlog.to_do - quota
        self._next: OpenCell | None = None
        self._later: list[tuple[float, int, OpenCell]] = []  # by when each is due
        self._held_back: list[tuple[float, int, OpenCell]] = []  # for money: the nearest done first
        self._order = count()
        self._observed_at: float | None = None
        self._unanswered_s = self._working_s = 0.0
        self._done_at: deque[tuple[float, int]] = deque()  # by `_working_s`

    @property
    def unissued(self) -> int:
        """How many cells are waiting for a task. A stopped model has none."""
        begun = len(self._later) + len(self._held_back)
        return 0 if self.stopped else self.upcoming.left + begun + (self._next is not None)

    @property
    def is_idle(self) -> bool:
        """Whether no cell is waiting, or all that wait are blocked by the budget."""
        return not self.unissued or (self.over_budget and not self._later)

    @property
    def is_drained(self) -> bool:
        """Whether each of its cells is done, or has failed."""
        is_out = self.in_flight or self.away or self.backlog.in_batches
        return not (self.stopped or self.unissued or is_out)

    @property
    def wants_more(self) -> bool:
        """Whether its source is to be asked for more cells."""
        return self.more is not None and all(each.is_drained for each in (self, *self.fed))

    @property
    def is_held_back(self) -> bool:
        """Whether a cell that was begun is waiting for money."""
        return bool(self._held_back) and not self.stopped

    @property
    def is_down(self) -> bool:
        """Whether the model is in an outage, and so gets one trial call at a time."""
        return self.outage.since is not None and not self.stopped

    @property
    def is_failing(self) -> bool:
        """Whether its latest attempts have all failed. Some 429s are usual while calls go on."""
        cause = self.activity.failing
        if not (cause and self.has_work) or self.stopped:
            return False
        if cause == "rate_limit":
            return self._unanswered_s > _REFUSED_AFTER_S and not self.activity.calling
        return self._unanswered_s > _FAILING_AFTER_S

    @property
    def has_work(self) -> bool:
        """Whether any of its cells is in flight or waiting for a task."""
        return bool(self.in_flight or self.unissued)

    @property
    def is_short(self) -> bool:
        """Whether some of the cells that this run was to buy are still not done."""
        return self.backlog.to_do > self._beyond_quota

    @property
    def admitted(self) -> int:
        """How many of its cells have been begun, by any run."""
        begun = self.in_flight + len(self._later) + len(self._held_back) + self.away
        return self.backlog.done + len(self.backlog.in_batches) + self.failed + begun

    @property
    def usual_usd(self) -> float:
        """The mean cost of a finished cell in dollars, or else a guess at the next cell's."""
        done, cost = self.backlog.done, self.backlog.cost
        return cost / done if done and isfinite(cost) else self.next_usd

    def extend(self, added: Backlog) -> None:
        """Take on the cells of a further source."""
        self.upcoming.add(added.cells(), added.to_do)
        self.backlog.extend(added)

    def next_to_issue(self, window: float, now: float) -> OpenCell | None:
        """Return the cell to issue next, unless `window` tasks are out or an outage forbids it."""
        if self.is_down:
            if self.probing or now < self.outage.probe_at:
                return None
            window = inf if window else 0
        # While cells are failing, another cell tells more than another try at one of them.
        fresh_first = self.outage.is_suspected and not (self.is_down and self.outage.probes % 2)
        cell = self.peek(now, fresh_first=fresh_first)
        self.over_budget = False
        # A slow partner holds back new cells, or all would be begun and none finished.
        held = self.away if cell and self.is_fresh(cell) else 0
        self.no_slot = cell is not None and max(self.in_flight, held) >= window
        return None if self.no_slot else cell

    def peek(self, now: float, *, fresh_first: bool = False) -> OpenCell | None:
        """Return the next cell without removing it, or `None` if none is ready.

        A begun cell whose wait is over comes before a new one, unless `fresh_first`.
        """
        if self.stopped:
            return None
        begun = self._later if self._later and self._later[0][0] <= now else self._held_back
        due = begun[0][2] if begun else None
        if due and not fresh_first:
            return due
        return self._next_fresh() or due

    def _next_fresh(self) -> OpenCell | None:
        """Return the next cell that has not been begun, without removing it."""
        if self._next is None and (cell := self.upcoming.take()) is not None:
            self._next = OpenCell(cell, self)
        return self._next

    def take(self, peeked: OpenCell) -> None:
        """Remove from the queue the cell that `peek` has just returned."""
        if peeked is self._next:
            self._next = None
        else:
            heapq.heappop(self._held_back if self._is_held_back(peeked) else self._later)

    def hold_back(self, peeked: OpenCell) -> bool:
        """Make a begun cell wait for money, and return whether it was not waiting already."""
        if self.is_fresh(peeked) or self._is_held_back(peeked):
            return False
        self.take(peeked)
        left = peeked.guesses[-1] if peeked.guesses else 0.0
        heapq.heappush(self._held_back, (left, next(self._order), peeked))
        return True

    def _is_held_back(self, peeked: OpenCell) -> bool:
        """Return whether a cell is the first of those that wait for money."""
        return bool(self._held_back) and self._held_back[0][2] is peeked

    def is_fresh(self, peeked: OpenCell) -> bool:
        """Return whether the cell that `peek` gave has yet to be begun in this run."""
        return peeked is self._next

    def put_back(self, cell: OpenCell, due: float = 0.0) -> None:
        """Queue a begun cell, to be issued once the clock has reached `due`."""
        heapq.heappush(self._later, (due, next(self._order), cell))

    def take_spare(self) -> bool:
        """Count an unplanned call, like a coder's retry. Return whether `--limit` allows it."""
        self._spare -= 1
        self._beyond_quota += self._spare < 0
        return self._spare >= 0

    def waiting(self) -> list[OpenCell]:
        """Return the cells that were begun, and have no task now."""
        return [cell for _, _, cell in (*self._later, *self._held_back)]

    def refuse_waiting(self, *, is_run_ending: bool) -> None:
        """Drop the cells that have no task, and tell the gateway's callers who wait for them."""
        refusal = Refusal("stopping", "the run is ending")
        if not is_run_ending:
            problem = next(each for each in self.problems.values() if each.stopped)
            refusal = Refusal(problem.cause, problem.message, problem.fix)
        cells, self._later, self._held_back = self.waiting(), [], []
        while fresh := self._next_fresh():
            cells.append(fresh)
            self._next = None
        for cell in cells:
            cell.settle(refusal)

    def resume(self) -> None:
        """Let a stopped model be called again, and forget its outage."""
        self.stopped, self.outage = False, Outage()
        self.problems = {cause: replace(p, stopped=False) for cause, p in self.problems.items()}

    def answered(self, serial: int) -> None:
        """Count an answer to the task with this serial number, which may end an outage."""
        if self.outage.answered(serial):
            for cell in self.waiting():
                cell.excused = min(cell.failures, 1)
        self.bought += 1
        self._unanswered_s = 0.0
        self.streak = 0
        self._max_in_flight += 1

    def timed_out(self) -> None:
        """Allow fewer calls at once after a timeout, as the server may be queueing them."""
        self._max_in_flight = max(1, min(self._max_in_flight, self.in_flight) - 2)

    def retry(
        self, cell: OpenCell, failure: Failure, serial: int | None, now: float, *, is_probe: bool
    ) -> bool:
        """Queue a failed cell again after a back-off, and return whether an outage has begun.

        `serial` is its task's place in the order of issue. With none, it can begin no outage.
        """
        self.again += 1
        begins_outage = False
        if failure.worker:
            cell.failed_on |= {failure.worker}
        if failure.worker and failure.cause != "unreachable":  # it says nothing of the model
            cell.attempts, cell.failures = failure.attempts, cell.failures + failure.maybe_billed
        elif is_probe:
            self.outage.probe_failed(failure, now)
        else:
            if not cell.failures and serial is not None:
                begins_outage = self.outage.failed(serial, failure, now)
            cell.attempts, cell.failures = failure.attempts, cell.failures + (not failure.worker)
        self.put_back(cell, now + backoff_s(cell.failures))
        return begins_outage

    def send_home(self, cell: OpenCell) -> None:
        """Tell a cell's own queue that it no longer waits on this model, if that is another."""
        if cell.home is not self:
            cell.home.away -= 1

    def finish(self, cell: OpenCell, remaining: Remaining, answers: AnswerIndex) -> None:
        """Count a cell that has no call left, and give its answer to a caller who waits for it."""
        self.send_home(cell)
        backlog, source = cell.home.backlog, cell.source
        if source.settle and not remaining.logged:
            backlog.source = replace(source, size=source.size - 1)
            cell.settle(Refusal("unwanted", "nobody was waiting for it any longer"))
            return
        backlog.finish(remaining)
        if source.settle:
            cell.settle(answers[remaining.logged[-1]])

    def give_up(self, cell: OpenCell, failure: Failure) -> None:
        """Count a cell as failed for this run, and add its cause to the model's problems."""
        cell.settle(failure)
        cell.home.failed += 1
        cell.home.backlog.failures[failure.response_id] = failure
        self.send_home(cell)
        self.streak += failure.cause != "too_long"  # which is surely the prompt's own
        first = self.problems.get(failure.cause) or problem_of(self.name, failure)
        self.problems[failure.cause] = replace(first, cells=first.cells + 1)

    def stop(self, problem: ModelProblem) -> None:
        """Issue no more of this model's cells, and record `problem` as the reason."""
        self.stopped, self.over_budget = True, False
        earlier = self.problems.get(problem.cause, problem)
        self.problems[problem.cause] = replace(problem, cells=earlier.cells, stopped=True)

    def outage_problem(self, now: float, patience_s: float | None) -> ModelProblem | None:
        """Return why to stop a model that has been down too long, if it has been.

        With no `patience_s`, a few failed trial calls decide.
        """
        since, failure = self.outage.since, self.outage.failure
        if since is None or failure is None or self.stopped:
            return None
        problem = problem_of(self.name, failure)
        if patience_s is None:
            is_hopeless = self.outage.probes >= MAX_FIRST_PROBES and not self.in_flight
            return problem if is_hopeless else None
        message = f"down for {duration(patience_s)}: {failure.message}"
        return replace(problem, message=message) if now - since > patience_s else None

    def observe(self, now: float, activity: Activity, *, is_held: bool) -> None:
        """Store the executors' activity, and update the rate unless the model is held or down."""
        step = 0.0 if self._observed_at is None else now - self._observed_at
        self.activity, self._observed_at = activity, now
        self._unanswered_s += step
        if is_held or self.is_down:
            return
        now = self._working_s = self._working_s + step
        self._done_at.append((now, self.backlog.done))
        while len(self._done_at) > 2:
            enough = self.backlog.done - self._done_at[1][1] >= _RATE_OVER_ANSWERS
            if now - self._done_at[0][0] <= (_RATE_OVER_S if enough else _MAX_RATE_OVER_S):
                break
            self._done_at.popleft()

    @property
    def per_second(self) -> float:
        """How many cells a second the model has been finishing lately."""
        if len(self._done_at) < 2:
            return 0.0
        (start, before), (end, after) = self._done_at[0], self._done_at[-1]
        return (after - before) / max(end - start, 0.5)

    @property
    def demand(self) -> Demand:
        """The `Demand` that says how many calls at once the model can use, now and at most.

        It is kept low enough that few calls wait for a rate limit.
        """
        wanted = min(self.in_flight + self.unissued, self._max_in_flight)
        if self.activity.binds and self.activity.waiting:
            wanted = min(wanted, 2 * self.activity.calling + 2 * self.per_second + 16)
        if per_minute := self.model.limits.requests_per_minute:  # known before any call has waited
            wanted = min(wanted, 2 * self.activity.calling + 2 * per_minute / 60 + 16)
        stated = self.model.limits.concurrency  # a few more than a stated limit lets through
        at_most = stated + stated // 10 + 2 if stated else DEFAULT_SLOTS
        if self.is_down:
            wanted = min(wanted, 1)
        return Demand(self.model.provider, ceil(wanted), at_most)

    def window(self, slots: int) -> float:
        """Return how many tasks may be out: a few more than `slots`, so that no worker idles."""
        return min(self._max_in_flight, 1.1 * slots + _ROUND_TRIP_S * self.per_second + 1)


def problem_of(name: str, failure: Failure) -> ModelProblem:
    """Return a failure's cause, message and fix as a problem of the model `name`."""
    return ModelProblem(name, failure.cause, 0, failure.message, failure.fix)
