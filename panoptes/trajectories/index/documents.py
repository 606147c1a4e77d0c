"""The index's documents, one for each run and sample, and their totals. They hold no transcript."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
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


class Costs(Struct, frozen=True):
    """Runs are named by their archive. A role is Inspect's, with what the calls were for."""

    total: Spend
    by_run: dict[str, Spend]
    by_model: dict[str, Spend]
    by_role: dict[str, Spend]
    unreadable: tuple[Unreadable, ...]


def costs_of(runs: Sequence[Run], unreadable: Sequence[Unreadable] = ()) -> Costs:
    return Costs(
        total=added_up(run.total for run in runs),
        by_run={run.archive: run.total for run in runs},
        by_model=_grouped(runs, lambda cost: cost.model),
        by_role=_grouped(runs, _role),
        unreadable=tuple(unreadable),
    )


def _role(cost: ModelSpend) -> str:
    return cost.purpose if cost.role in (None, cost.purpose) else f"{cost.purpose} ({cost.role})"


def _grouped(runs: Sequence[Run], name: Callable[[ModelSpend], str]) -> dict[str, Spend]:
    groups: dict[str, list[Spend]] = defaultdict(list)
    for run in runs:
        for cost in run.costs:
            groups[name(cost)].append(cost.spend)
    return {key: added_up(groups[key]) for key in sorted(groups)}
