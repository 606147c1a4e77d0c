"""What passes between the feeder, the callers and the writer. `docs/protocol.md` says why."""

from secrets import token_hex
from typing import Literal, Protocol

from msgspec import Struct

from panoptes.core.calls import Call, LogName
from panoptes.core.records import LOG_VERSION, Failure, ResponseRecord

Binding = Literal["requests", "tokens", "concurrency", "workers", "budget"]


class Ticket(Struct, frozen=True, omit_defaults=True):
    """Leave to buy one cell, once. A cell that needs another try gets another ticket."""

    id: str  # from `new_ticket_id`
    run_id: str
    lane: str
    call: Call
    answers: tuple[str, ...] = ()  # to the turns that are already logged
    attempts: int = 0  # made at the next turn under earlier tickets
    losses: int = 0  # of which so many may have been billed

    @property
    def study(self) -> str:
        return self.id.partition(".")[0]


def new_ticket_id(study: str, cell: str, run_id: str) -> str:
    return f"{study}.{cell}.{token_hex(4)}{run_id[-6:]}"


def is_of_run(ticket_id: str, run_id: str) -> bool:
    return ticket_id.endswith(run_id[-6:])


def cell_of(ticket_id: str) -> str:
    return ticket_id.partition(".")[2].rpartition(".")[0]


class Entry(Struct, frozen=True, omit_defaults=True):
    """An answer or a failure on its way to a log."""

    log: LogName
    record: ResponseRecord | None = None
    failure: Failure | None = None


class Parcel(Struct, frozen=True):
    """Entries that travel, and are confirmed, together. Also the form of a spool file."""

    id: str
    study: str
    entries: list[Entry]
    v: int = LOG_VERSION


class Confirmation(Struct, frozen=True):
    """The writer's word that a parcel is on disk."""

    parcel_id: str
    duplicates: set[str]  # response ids for which another answer had come first


class Activity(Struct):
    """What the callers are doing for one lane. The counts only grow during a run."""

    waiting: int = 0
    calling: int = 0
    retries: int = 0
    refused: int = 0
    binds: Binding | None = None  # what last made a call wait, if one did lately

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(
            self.waiting + other.waiting,
            self.calling + other.calling,
            self.retries + other.retries,
            self.refused + other.refused,
            self.binds or other.binds,
        )


class Team(Struct, frozen=True):
    """Callers who serve the same providers, and how many calls they can make for us at once."""

    providers: frozenset[str]
    slots: int


Fate = Literal[
    "unused",  # nothing was bought with it beyond what the log shows
    "unread",  # it left the queue, and no worker ever claimed it
    "killed",  # its worker claimed it and fell silent
    "unknown",  # Redis lost it
]


class Survey(Struct, frozen=True):
    """What a crew knows now."""

    teams: list[Team] = []
    activity: dict[str, Activity] = {}
    ended: dict[str, Fate] = {}  # tickets that will bring nothing more
    elsewhere: frozenset[str] = frozenset()  # cells that callers hold under other tickets
    notices: tuple[str, ...] = ()
    in_touch: bool = True
    trouble: str | None = None  # why the writer cannot write


class Crew(Protocol):
    """Whoever makes the calls and logs them: threads here, or a fleet."""

    def issue(self, tickets: list[Ticket]) -> None: ...

    def withdraw(self, ticket_ids: list[str]) -> None:
        """Allow no further call under these tickets. Calls under way still land."""

    def forget(self, ticket_ids: list[str]) -> None:
        """These tickets' outcomes are in the log."""

    def record(self, failure: Failure) -> None: ...

    def survey(self) -> Survey: ...
