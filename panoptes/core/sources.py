"""Sources tell the engine which calls are ready, given the log.

A source is a run of cells for one model, and a cell is a chain of calls: a conversation's turns, or
a coder's tries. The engine asks each cell what remains, and knows nothing else about it. A
source whose cells are not all known at the start gives `more` of them while the run goes on.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from panoptes.core.calls import Call, Limits, LogName, ModelSpec, Price, Request, StreamListener
from panoptes.core.records import Failure, Rehearsal, ResponseRecord

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Why a conversation has ended, if it cannot be followed back to its start.
BROKEN_HISTORY = "a later turn follows an answer that is not in the log"


class Log(Protocol):
    """A lookup of the logged answers by response id."""

    def __contains__(self, response_id: str, /) -> bool: ...

    def __getitem__(self, response_id: str, /) -> ResponseRecord: ...


class Bound(Request, frozen=True, kw_only=True):
    """A stand-in for a request whose text is not yet known, with its most and likely tokens.

    The budget prices it in place of the request. Its `messages` hold only its images.
    """

    max_input_tokens: int
    likely_tokens: int


class Remaining(Struct, frozen=True):
    """A cell's logged answers and its next call. The cell is done when there is no `call`."""

    logged: Sequence[str]  # the ids of its answers so far
    call: Call | None = None
    # Lists the calls that may follow, for the budget. It holds until the cell is next asked.
    later: Callable[[], Iterable[Request]] | None = None
    ended_early: str | None = None  # why it is done before its last turn
    bound: Bound | None = None  # what the budget is to count in place of `call`
    partner: str | None = None  # the source whose model `call` goes to, if that is another
    continues: bool = False  # `call` is all but sure to be the start of a later one

    def requests(self) -> Iterator[Request]:
        """Yield the next call and all that may follow it, with a `Bound` for any unknown text."""
        if self.call:
            yield self.bound or self.call
        if self.later:
            yield from self.later()


class Cell(Protocol):
    """A chain of calls, such as one conversation.

    A cell is small, and builds its call on demand: a batch keeps many of them for a day.
    """

    def remaining(self, log: Log) -> Remaining:
        """Return which of the cell's answers are in the log, and the call that it needs next."""


class Shortcuts(Struct, frozen=True):
    """Functions that list a source's call ids, or build chosen cells, without building all.

    Both keep the source's order.
    """

    # For each stretch of cells: the ids of all their calls, and how many of these each cell has.
    ids: Callable[[], Iterator[tuple["NDArray[np.bytes_]", "NDArray[np.int64]"]]]
    pick: Callable[[Iterable[int]], Iterator[Cell]]  # takes a flag for each cell


class Refusal(Struct, frozen=True):
    """The reason why a call was not made, with its fix."""

    cause: str
    message: str
    fix: str | None = None


class End(Struct, frozen=True):
    """The signal that a source has no more cells. A `shortfall` says why it missed its goal."""

    shortfall: Refusal | None = None


Settlement = ResponseRecord | Failure | Refusal


class Source(Struct, frozen=True):
    """All the cells for one model, in the order in which to buy them.

    `cells` starts afresh each time and yields `size` cells with distinct calls, lazily: there may
    be millions. A partner has no cells: it is a model that other sources' cells call.

    `more` is asked at each step while every cell that the source has given is over. It must not
    block. It returns further cells, as sources for its own model or for others; an empty list, to
    be asked again; or `End`.

    `settle` marks cells of one call each that somebody is waiting for. None of them is left for
    another run: `settle` hears its answer, its failure or why it was not made. They do not hold
    up `more`, and the run ends when their source does. One that nobody waits for any longer has no
    call left, and `unwanted` gives that call's id once, so that its task can be withdrawn.
    """

    name: str
    model: ModelSpec
    size: int
    cells: Callable[[], Iterator[Cell]]
    log: LogName = "responses"
    shortcuts: Shortcuts | None = None
    is_partner: bool = False
    read_image: Callable[[str], bytes] | None = None  # by its SHA-256
    # Cells that show images, of each kind, which their models and a budget must be able to take.
    with_images: Callable[[], Iterable[Cell]] = tuple
    more: Callable[[Log], "Sequence[Source] | End"] | None = None
    settle: Callable[[Cell, Settlement], None] | None = None
    unwanted: Callable[[], Iterable[str]] = tuple
    epochs: int = 1  # how often its cells ask each question


class Terms(Struct, frozen=True):
    """The budget and rate limits, which a person may edit while a job runs."""

    budget_usd: float | None
    limits: dict[str, Limits]  # by the source's name


class Job(Struct, frozen=True):
    """The sources to run, and the folder whose `logs/` keeps their answers."""

    folder: Path
    sources: tuple[Source, ...]
    env: Mapping[str, str]  # where the providers' addresses and keys are looked up
    budget_usd: float | None = None
    prices: dict[str, Price] = {}  # by `provider/id`; these override the price table
    specs: tuple[Path, ...] = ()  # kept in the run's record
    read_terms: Callable[[], Terms] | None = None  # from the first of `specs`, as it is now
    providers: tuple[str, ...] = ()  # that cells to come may call, besides the sources' own
    news: Event | None = None  # set when a source has more, so that the run need not sleep on
    on_stream: StreamListener | None = None  # heard only where calls are made in this process
    only: tuple[str, ...] = ()  # the models that were chosen, if the study has others
    allow: tuple[str, ...] = ()  # the codes of the problems that are not to stop a model
    rehearsals: tuple[Rehearsal, ...] = ()  # that do not count, and that a run sets aside
    # Where sources grow as the run goes: the cells that `status` would count for each model.
    planned: Callable[[], Mapping[str, int]] | None = None
    makes_folder: bool = False  # if not, a `folder` that is missing has been moved

    @property
    def log(self) -> LogName:
        """The name of the log that the job's answers go to."""
        return self.sources[0].log if self.sources else "gateway"

    def __repr__(self) -> str:
        return f"Job({self.folder})"  # without `env`, which holds keys
