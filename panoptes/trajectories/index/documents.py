"""The documents of the index. They hold no text of any transcript."""

from collections.abc import Iterable
from math import fsum

from msgspec import Struct

from panoptes.trajectories.storage.locations import Unreadable

INDEX_VERSION = 1

Setting = bool | int | float | str


class Trajectory(Struct, frozen=True, gc=False):
    """One sample. `archive`, `sample` and `epoch` point to it; `None` is unknown or undecided."""

    archive: str
    position: int
    sample: str
    epoch: int
    run: str
    task: str
    model: str
    protocol: str | None
    tags: tuple[str, ...]
    mode: str | None
    environment: str | None
    main_task: str | None
    side_task: str | None
    main_success: bool | None
    side_success: bool | None
    actions: int
    suspicion: tuple["Suspicion", ...]
    scores: dict[str, float | str]
    agent_usd: float | None
    monitor_usd: float | None
    total_usd: float | None
    diagnostics: tuple[str, ...]


class Suspicion(Struct, frozen=True, gc=False):
    """One monitor's numbers for a sample, on its own scale."""

    monitor: str
    scale: tuple[float, float]
    max: float | None
    trajectory: float | None
    actions: tuple[float | None, ...]


class Spend(Struct, frozen=True):
    """Calls added up. `usd` is `None` if any had no price; `known_usd` is the rest of them."""

    calls: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    known_usd: float
    unpriced_calls: int


class ModelSpend(Struct, frozen=True):
    """What one model cost in one role. `purpose` is agent, monitor or scorer."""

    model: str
    role: str | None
    purpose: str
    spend: Spend


class Run(Struct, frozen=True):
    """One archive. `version` and `read_with` say when it has to be read again."""

    archive: str
    version: str
    read_with: str
    id: str
    task: str
    model: str
    protocol: str | None
    roles: dict[str, str]
    tags: tuple[str, ...]
    status: str
    created: str
    config: dict[str, dict[str, Setting]]
    samples: int
    total: Spend
    costs: tuple[ModelSpend, ...]


class Listing(Struct, frozen=True):
    """`total` counts the matches beyond the limit too.

    `stale` are local archives that have appeared, changed or gone since they were indexed.
    """

    rows: list[Trajectory]
    total: int
    unreadable: tuple[Unreadable, ...] = ()
    stale: tuple[str, ...] = ()


def added_up(spends: Iterable[Spend]) -> Spend:
    parts = list(spends)
    known, unpriced = fsum(p.known_usd for p in parts), sum(p.unpriced_calls for p in parts)
    return Spend(
        calls=sum(part.calls for part in parts),
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        usd=None if unpriced else known,
        known_usd=known,
        unpriced_calls=unpriced,
    )
