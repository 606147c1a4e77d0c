"""What passes between the scheduler, a backend and the writer."""

from collections.abc import Mapping
from secrets import token_hex
from typing import Literal, Protocol

from msgspec import Struct

from panoptes.core.calls import Call, Limits, LogName
from panoptes.core.records import LOG_VERSION, Failure, ResponseRecord

DEFAULT_SLOTS = 200  # calls at once, for a model that states no concurrency
MAX_SLOTS = 1000  # of one process, unless the user asks for more
STALL_S = 30.0  # a run that has made no progress for so long says what it is waiting for

ModelKey = tuple[str, str]  # a run's id and a source's name
Binding = Literal[
    "requests", "tokens", "concurrency", "workers", "budget", "errors", "outage", "fleet", "pause"
]


class Task(Struct, frozen=True, omit_defaults=True):
    """Permission to pay for one call, once. A retry after a possible payment gets a new task."""

    id: str  # from `new_task_id`
    run_id: str
    name: str  # of its source
    call: Call
    attempts: int = 0  # made at this call under earlier tasks
    failures: int = 0  # how many of those tasks count against its cell
    probe: bool = False  # its model is down: make one attempt, and hold nothing against the cell
    worst_usd: float = 0.0  # the most that the call can cost
    failed_on: frozenset[str] = frozenset()  # workers whose failure at this call did not count
    trusts_server: bool = False  # not to cut the prompt, whatever its token count says

    @property
    def study(self) -> str:
        """The key of the study that the task belongs to."""
        return self.id.partition(".")[0]


def new_task_id(study: str, call_id: str, run_id: str) -> str:
    """Return a unique task id, from which its study, its call and its run can be read."""
    return f"{study}.{call_id}.{token_hex(4)}{run_tag(run_id)}"


def run_tag(run_id: str) -> str:
    """Return the part of a run's id with which the ids of its tasks end."""
    return run_id[-6:]


def call_of(task_id: str) -> str:
    """Return the id of the call that a task is for."""
    return task_id.partition(".")[2].rpartition(".")[0]


class CallResult(Struct, frozen=True, omit_defaults=True):
    """An answer or a failure on its way to a log."""

    log: LogName
    record: ResponseRecord | None = None
    failure: Failure | None = None
    task_id: str | None = None
    worker: str | None = None

    @property
    def run_id(self) -> str:
        """The id of the run that made the call."""
        line = self.record or self.failure
        return line.run_id if line else ""


class Destination(Struct, frozen=True):
    """The study folders that may log a batch of results: those with records of all its runs."""

    study: str  # the key of the folder in which it was bought
    runs: frozenset[str]
    logged_by: tuple[str, ...] = ()  # the keys of moved or copied folders that have it already

    def includes(self, study: str, runs: frozenset[str]) -> bool:
        """Return whether a batch may go to the folder that has this key and these runs' records."""
        return self.runs <= runs and study not in self.logged_by


class ResultBatch(Struct, frozen=True):
    """Results that travel, and are confirmed, together. Also the form of a spool file."""

    id: str
    study: str
    entries: list[CallResult]
    v: int = LOG_VERSION

    @property
    def runs(self) -> frozenset[str]:
        """The ids of the runs whose results the batch holds."""
        return frozenset(result.run_id for result in self.entries)


class ModelProblem(Struct, frozen=True):
    """The cells of one model that failed for one cause."""

    name: str
    cause: str
    cells: int
    message: str
    fix: str | None = None
    stopped: bool = False  # the model's other cells were not tried


class Activity(Struct):
    """Counts of one model's calls by stage, and of its retries and 429s so far in the run."""

    waiting: int = 0
    calling: int = 0
    retries: int = 0
    refused: int = 0
    binds: Binding | None = None  # what last made a call wait, if one did lately
    limits: Limits | None = None  # as the provider last stated them
    failing: str | None = None  # the cause, if the latest attempts have all failed
    resting: int = 0  # between two attempts
    unlogged: int = 0  # results on their way to the log

    def __add__(self, other: "Activity") -> "Activity":
        """Return two executors' activity for one model, combined."""
        return Activity(
            self.waiting + other.waiting,
            self.calling + other.calling,
            self.retries + other.retries,
            self.refused + other.refused,
            self.binds or other.binds,
            self.limits or other.limits,
            self.failing or other.failing,
            self.resting + other.resting,
            self.unlogged + other.unlogged,
        )


Fate = Literal[
    "unused",  # nothing was bought with it beyond what the log shows
    "unread",  # it left the queue, and no worker ever claimed it
    "killed",  # its worker claimed it and fell silent
    "unknown",  # it may have been called, and nobody can say
]


class Demand(Struct, frozen=True):
    """How many calls at once a model could use."""

    provider: str
    slots: int  # now
    at_most: int  # by its spec


class BackendStatus(Struct, frozen=True):
    """A backend's current capacity, activity, ended tasks and faults.

    Each model is keyed by the name of its source.
    """

    slots: dict[str, int] = {}  # each model's share; one that is left out gets no task
    activity: dict[str, Activity] = {}
    ended: dict[str, Fate] = {}  # tasks that will bring nothing more
    elsewhere: frozenset[str] = frozenset()  # calls being made under an earlier run's tasks
    stopped: tuple[ModelProblem, ...] = ()  # models that it cannot go on with
    notices: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()  # of any trouble, in words that quote no provider
    waiting_for: str | None = None  # what must happen before it can take a task
    in_touch: bool = True
    trouble: str | None = None  # why the writer cannot write
    wait: bool | None = None  # whether the run should stay; by default, while tasks are in flight


class Backend(Protocol):
    """Whatever makes the calls and has them logged: threads, a Celery fleet or batches."""

    # Batches cost less, record their own reservations, and outlive the run.
    is_batch: bool

    def submit(self, tasks: list[Task]) -> None:
        """Have these tasks' calls made. An empty list means that no more are ready for now."""

    def withdraw(self, task_ids: list[str]) -> None:
        """Allow no further attempt under these tasks. Calls under way are still logged."""

    def forget(self, task_ids: list[str]) -> None:
        """Drop all that is kept about these tasks, as the scheduler has finished with them."""

    def record(self, failure: Failure) -> None:
        """Log a failure that the scheduler has decided on."""

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        """Return each model's slots and activity, the tasks that ended, and any trouble."""


def divide(amount: int, demands: Mapping[str, int]) -> dict[str, int]:
    """Split `amount` equally among names, giving what one does not need to the others."""
    shares: dict[str, int] = {}
    for name in sorted(demands, key=demands.__getitem__):
        shares[name] = min(demands[name], amount // (len(demands) - len(shares)))
        amount -= shares[name]
    return shares


def divide_slots(
    slots: Mapping[frozenset[str], int], demands: Mapping[str, Demand]
) -> dict[str, int]:
    """Share the workers' capacity among models, and return each one's number of calls at once.

    `slots` gives that capacity for each set of providers that some workers serve.
    """
    shares: dict[str, int] = {}
    for providers in sorted(slots, key=len):
        unmet = {
            name: demand.slots - shares.get(name, 0)
            for name, demand in demands.items()
            if demand.provider in providers
        }
        for name, share in divide(slots[providers], unmet).items():
            shares[name] = shares.get(name, 0) + share
    return shares
