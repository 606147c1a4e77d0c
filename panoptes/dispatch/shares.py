"""Dividing things between lanes, so that no model holds up another."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from panoptes.core.models import ModelSpec
from panoptes.dispatch.tickets import Team

USUAL_SLOTS = 200
MAX_SLOTS = 1000  # of one process, unless the user asks for more


def slots_for(models: Iterable[ModelSpec]) -> dict[str, int]:
    """How many calls to allow at once, by provider: a few more than a stated limit lets through."""
    slots: Counter[str] = Counter()
    for model in models:
        stated = model.limits.concurrency
        slots[model.provider] += stated + stated // 10 + 2 if stated else USUAL_SLOTS
    return slots


def divide(amount: int, demands: Mapping[str, int]) -> dict[str, int]:
    """Equal shares, with what one lane does not need going to the others."""
    shares: dict[str, int] = {}
    for name in sorted(demands, key=demands.__getitem__):
        shares[name] = min(demands[name], amount // (len(demands) - len(shares)))
        amount -= shares[name]
    return shares


def divide_slots(
    teams: Sequence[Team], demands: Mapping[str, int], providers: Mapping[str, str]
) -> dict[str, int]:
    """Each lane's share of the callers' slots. A lane that no team serves is left out."""
    shares: dict[str, int] = {}
    for team in sorted(teams, key=lambda team: len(team.providers)):
        unmet = {
            name: demand - shares.get(name, 0)
            for name, demand in demands.items()
            if providers[name] in team.providers
        }
        for name, share in divide(team.slots, unmet).items():
            shares[name] = shares.get(name, 0) + share
    return shares
