"""Costs added up by run, model and role, with each call counted once.

A call is in several archives where a run was copied, retried with `eval_retry`, or run again
through a gateway that replayed it. It is in none where a sample was retried, since Inspect keeps
only the last call of an attempt that failed. The header's usage counts those too, along with all
that the earlier logs of the run used.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from panoptes.core.text import counted
from panoptes.trajectories.store import Unreadable, displayed_path
from panoptes.trajectories.trajectory import (
    ArchivedRun,
    ModelSpend,
    Payment,
    Selection,
    Spend,
    added_up,
)


class Costs(Struct, frozen=True):
    """What runs cost, by archive, by model, and by Inspect's role with what its calls were for.

    `left_out` is the part of the total that no listed sample accounts for: invalid samples,
    attempts that were retried, and tokens that only a header counts.
    """

    total: Spend
    by_run: dict[str, Spend]
    by_model: dict[str, Spend]
    by_role: dict[str, Spend]
    left_out: Spend
    unreadable: tuple[Unreadable, ...]
    warnings: tuple[str, ...] = ()


def costs_of(
    runs: Sequence[ArchivedRun],
    payments: Mapping[str, Sequence[Payment]],
    selection: Selection,
    unreadable: Sequence[Unreadable] = (),
) -> Costs:
    """Return what the runs cost. A call that is in several archives goes to the earliest.

    Args:
        runs: One for each archive.
        payments: Those of each archive's samples, by archive.
        selection: Says which samples are left out. Their calls were paid for all the same.
        unreadable: The archives that could not be read, to be named in the result.
    """
    in_order = sorted(runs, key=lambda run: (run.created, run.archive))
    recorded = {
        run.archive: payments.get(run.archive) or [Payment(run.lineage, run.costs)]
        for run in in_order
    }
    paid = _once_each(recorded)
    repeated = _calls(_flat(recorded.values())) - _calls(_flat(paid.values()))
    warnings = list(_add_unrecorded(in_order, recorded, paid))
    if repeated:
        warnings.append(
            f"Counted once, under the earliest archive: {counted(repeated, 'call')} that a copy, "
            "a retry or a gateway's replay also holds."
        )
    dropped = {"", *(each.id for each in (*selection.retried, *selection.invalid))}
    listed = {each.id for each in _flat(recorded.values()) if each.trajectory not in dropped}
    everything = _costs(_flat(paid.values()))
    return Costs(
        total=_total(everything),
        by_run={run.archive: _total(_costs(paid[run.archive])) for run in runs},
        by_model=_grouped(everything, lambda cost: cost.model),
        by_role=_grouped(everything, _role),
        left_out=_total(_costs(each for each in _flat(paid.values()) if each.id not in listed)),
        unreadable=tuple(unreadable),
        warnings=tuple(warnings),
    )


def _once_each(recorded: Mapping[str, Sequence[Payment]]) -> dict[str, list[Payment]]:
    """Return the payments by archive, with each one kept in only one archive.

    That is the archive whose record has the most calls and tokens, or else the earliest.
    """
    fullest: dict[str, tuple[str, Payment]] = {}
    for archive, found in recorded.items():
        for payment in found:
            if payment.id not in fullest or _size(payment) > _size(fullest[payment.id][1]):
                fullest[payment.id] = archive, payment
    bought = {payment.reply for _, payment in fullest.values() if not _is_replay(payment)}
    paid: dict[str, list[Payment]] = {archive: [] for archive in recorded}
    for archive, payment in fullest.values():
        # A replay stands for the call itself where no archive here has that.
        if not (_is_replay(payment) and payment.reply in bought):
            paid[archive].append(payment)
            bought.add(payment.reply)
    return paid


def _add_unrecorded(
    runs: Sequence[ArchivedRun],
    recorded: Mapping[str, Sequence[Payment]],
    paid: dict[str, list[Payment]],
) -> Iterator[str]:
    """Add to `paid` the tokens that an archive's header counts and its samples do not.

    Yields a warning for each run that has such tokens.
    """
    so_far: dict[str, dict[str, Payment]] = defaultdict(dict)
    for run in runs:
        own = {payment.id: payment for payment in recorded[run.archive] if payment.in_header}
        lineage = so_far[run.lineage]
        lineage |= own
        stated, seen = _tokens(run.header), _costs(lineage.values())
        if stated <= _tokens(seen):
            continue
        # What a sample's retry was given by replay is what its failed attempt had bought.
        replays = _costs(filter(_is_replay, paid[run.archive]))
        if rest := tuple(_unrecorded(run.header, [*seen, *replays])):
            lineage[f"header/{run.id}"] = payment = Payment(f"header/{run.id}", rest)
            paid[run.archive].append(payment)
            yield (
                f"{displayed_path(run.archive)}: its header counts {stated:,} tokens, and its "
                f"samples {_tokens(seen):,}. The rest went on attempts or samples that it does "
                "not keep, and is in the totals."
            )


def _unrecorded(header: Sequence[ModelSpend], seen: Sequence[ModelSpend]) -> Iterator[ModelSpend]:
    """Yield, for each model, the spending that a header counts beyond the calls `seen`.

    It counts as one call, and has a price only where Inspect recorded the cost.
    """
    by_model = _grouped(seen, lambda cost: cost.model)
    for cost in header:
        stated, known = cost.spend, by_model.get(cost.model, added_up(()))
        sent = max(stated.input_tokens - known.input_tokens, 0)
        received = max(stated.output_tokens - known.output_tokens, 0)
        rest = 0.0 if stated.usd is None or known.usd is None else max(stated.usd - known.usd, 0)
        if sent or received:
            spend = Spend(1, sent, received, rest or None, rest, int(not rest))
            yield ModelSpend(cost.model, None, "agent", spend)


def _is_replay(payment: Payment) -> bool:
    """Return whether a payment is for a call that a gateway replayed from its log."""
    return bool(payment.reply and payment.costs[0].spend.replayed_calls)


def _flat(groups: Iterable[Sequence[Payment]]) -> list[Payment]:
    """Return the payments of several archives as one list."""
    return [payment for group in groups for payment in group]


def _costs(payments: Iterable[Payment]) -> list[ModelSpend]:
    """Return the spending of each model in these payments, as one list."""
    return [cost for payment in payments for cost in payment.costs]


def _calls(payments: Iterable[Payment]) -> int:
    """Return how many calls these payments are for."""
    return sum(cost.spend.calls for cost in _costs(payments))


def _size(payment: Payment) -> tuple[int, int]:
    """Return a payment's numbers of calls and of tokens, to compare two records of it."""
    return _calls([payment]), _tokens(payment.costs)


def _tokens(costs: Iterable[ModelSpend]) -> int:
    """Return the input and output tokens of these costs together."""
    return sum(cost.spend.input_tokens + cost.spend.output_tokens for cost in costs)


def _total(costs: Iterable[ModelSpend]) -> Spend:
    """Return the sum of these costs."""
    return added_up(cost.spend for cost in costs)


def _role(cost: ModelSpend) -> str:
    """Return the heading for a cost: its purpose, with Inspect's role if that differs."""
    return cost.purpose if cost.role in (None, cost.purpose) else f"{cost.purpose} ({cost.role})"


def _grouped(costs: Iterable[ModelSpend], name: Callable[[ModelSpend], str]) -> dict[str, Spend]:
    """Return the sum of the costs under each `name`, in alphabetical order."""
    groups: dict[str, list[ModelSpend]] = defaultdict(list)
    for cost in costs:
        groups[name(cost)].append(cost)
    return {key: _total(groups[key]) for key in sorted(groups)}
