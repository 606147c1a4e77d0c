"""What the engine is asked to do. Subjects, model coders and monitors all become these."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from panoptes.core.models import ModelSpec, Price

Level = bool | int | float | str
Params = dict[str, Level]
Schema = dict[str, Any]
LogName = Literal["responses", "coders"]


class Turn(Struct, frozen=True, omit_defaults=True):
    """One prompt, and the id under which its answer is logged."""

    response_id: str
    prompt: str
    schema: Schema | None = None


class Call(Struct, frozen=True, omit_defaults=True):
    """One cell: a conversation to have with one model, done when its last turn is logged.

    The engine copies `vignette_id`, `family`, `params` and `epoch` into the log without
    reading them.
    """

    model: ModelSpec
    turns: tuple[Turn, ...]
    vignette_id: str
    system: str | None = None
    family: str = ""
    params: Params = {}
    epoch: int = 0
    log: LogName = "responses"

    @property
    def id(self) -> str:
        return self.turns[-1].response_id


class Shortcuts(Struct, frozen=True):
    """Cheaper ways through a long lane than building every call. Both keep its order."""

    # For each run of calls: the ids of all their turns, and the calls' own ids.
    ids: Callable[[], Iterator[tuple[list[str], list[str]]]]
    pick: Callable[[Iterable[int]], Iterator[Call]]  # takes a flag for each call


class Lane(Struct, frozen=True):
    """All the calls for one model, in the order in which to buy them.

    `calls` starts afresh each time and yields `size` calls with distinct ids, lazily: a lane
    may hold millions.
    """

    name: str
    model: ModelSpec
    size: int
    calls: Callable[[], Iterator[Call]]
    log: LogName = "responses"
    shortcuts: Shortcuts | None = None


class Job(Struct, frozen=True):
    """Lanes to run, and the folder whose `logs/` keeps their answers."""

    folder: Path
    lanes: tuple[Lane, ...]
    budget_usd: float | None = None
    prices: dict[str, Price] = {}  # by `provider/id`; these override the price table
    specs: tuple[Path, ...] = ()  # kept in the run's record
