"""Costs added up by run, by model and by role."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from panoptes.trajectories.index.documents import ModelSpend, Run, Spend, added_up
from panoptes.trajectories.storage.locations import Unreadable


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
