"""One lane during a run: which cell is next, how many may be out, and how it is going."""

import heapq
from collections import deque
from collections.abc import Iterator
from math import ceil, inf

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Call
from panoptes.core.records import Failure, Receipt
from panoptes.dispatch.backlog import Backlog
from panoptes.dispatch.progress import ModelProgress, Problem, at_rest
from panoptes.dispatch.tickets import Activity, Binding

_ROUND_TRIP_S = 0.4  # from an answer to the ticket that replaces it, with room to spare
# A rate is taken over a few seconds, or for a slow model over as long as a few answers took.
_RATE_OVER_S, _RATE_AT_MAX_S = 8.0, 300.0
_RATE_OVER_ANSWERS = 20


class Cell(Struct):
    call: Call
    attempts: int = 0
    losses: int = 0
    strikes: int = 0  # workers that fell silent with it
    unread: int = 0  # tickets that no worker claimed


class LaneRun:
    """`quota` is how many of the backlog's `calls` this run is to buy."""

    def __init__(self, backlog: Backlog, calls: Iterator[Call], quota: int) -> None:
        self.backlog = backlog
        self.name, self.model = backlog.lane.name, backlog.lane.model
        self.activity = Activity()
        self.out = 0
        self.most_out = inf
        self.bought = 0
        self.failed = 0
        self.again = 0
        self.streak = 0  # cells that failed despite retries, since the last answer
        self.stopped = False
        self.starved = False  # the budget does not cover its next cell
        self.crowded = False  # it has cells to issue, and no slot for them
        self.problems: dict[str, Problem] = {}
        self._calls = calls
        self._fresh = quota
        self._spared = backlog.to_do - quota
        self._next: Cell | None = None
        self._later: list[tuple[float, int, Cell]] = []
        self._done_at: deque[tuple[float, int]] = deque()

    @property
    def unissued(self) -> int:
        return 0 if self.stopped else self._fresh + len(self._later) + (self._next is not None)

    @property
    def is_short(self) -> bool:
        """Whether some of its quota is not in the log."""
        return self.backlog.to_do > self._spared

    @property
    def passed(self) -> int:
        """Cells that need no more of the budget."""
        return self.backlog.done + self.backlog.in_batches + self.failed + self.out

    def peek(self, now: float) -> Cell | None:
        """The cell to issue next. One that is due for another try comes before a fresh one."""
        if self._next is None and self._later and self._later[0][0] <= now:
            self._next = heapq.heappop(self._later)[2]
        if self._next is None and self._fresh:
            call = next(self._calls, None)
            self._fresh = self._fresh - 1 if call else 0
            self._next = Cell(call) if call else None
        return None if self.stopped else self._next

    def take(self) -> None:
        self._next = None

    def put_back(self, cell: Cell, due: float) -> None:
        heapq.heappush(self._later, (due, id(cell), cell))

    def answered(self, receipt: Receipt, cost: float) -> None:
        self.bought += 1
        self.streak = 0
        self.most_out += 1
        self.backlog.cost += cost
        self.backlog.simulated += receipt.origin == "simulated"

    def timed_out(self) -> None:
        """The server may be queueing our calls: have fewer out, until answers come."""
        self.most_out = max(1, min(self.most_out, self.out) - 2)

    def give_up(self, failure: Failure) -> None:
        self.failed += 1
        first = self.problems.get(failure.cause) or Problem(
            self.name, failure.cause, 0, failure.message, failure.fix
        )
        self.problems[failure.cause] = replace(first, cells=first.cells + 1)

    def stop(self, failure: Failure) -> None:
        self.stopped = True
        cells = self.problems[failure.cause].cells if failure.cause in self.problems else 0
        self.problems[failure.cause] = Problem(
            self.name, failure.cause, cells, failure.message, failure.fix, stopped=True
        )

    def observe(self, now: float, activity: Activity) -> None:
        self.activity = activity
        self._done_at.append((now, self.backlog.done))
        while len(self._done_at) > 2:
            enough = self.backlog.done - self._done_at[1][1] >= _RATE_OVER_ANSWERS
            if now - self._done_at[0][0] <= (_RATE_OVER_S if enough else _RATE_AT_MAX_S):
                break
            self._done_at.popleft()

    @property
    def per_second(self) -> float:
        if len(self._done_at) < 2:
            return 0.0
        (start, before), (end, after) = self._done_at[0], self._done_at[-1]
        return (after - before) / max(end - start, 0.5)

    @property
    def demand(self) -> int:
        """The slots it can use. Calls that would only wait for a limit are kept to a few."""
        wanted = min(self.out + self.unissued, self.most_out)
        if self.activity.binds and self.activity.waiting:
            wanted = min(wanted, 2 * self.activity.calling + 2 * self.per_second + 16)
        return ceil(wanted)

    def window(self, slots: int) -> float:
        """How many tickets may be out: enough that a slot that comes free finds one queued."""
        return min(self.most_out, 1.1 * slots + _ROUND_TRIP_S * self.per_second + 1)

    def progress(self) -> ModelProgress:
        left, rate = self.out + self.unissued, self.per_second
        binds: Binding | None = self.activity.binds or ("workers" if self.crowded else None)
        return replace(
            at_rest(self.backlog),
            failed=self.failed,
            in_flight=self.out,
            bought=self.bought,
            retries=self.activity.retries + self.again,
            refused=self.activity.refused,
            per_second=rate,
            seconds_left=left / rate if rate else None,
            binds="budget" if self.starved else binds if left else None,
        )
