"""Listing the samples that match filters.

Each filter is written once, as a Mongo query on a trajectory's `document`. The index gives the
query to Mongo, and `matches` applies the same query to trajectories that are in memory.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

from msgspec import Struct, ValidationError, convert
from msgspec.structs import asdict

from panoptes.core.errors import InputError
from panoptes.core.text import did_you_mean, listed
from panoptes.trajectories.store import Unreadable
from panoptes.trajectories.trajectory import Mode, Selection, Suspicion, Trajectory, place_of

TaskResult = Literal["success", "failure", "undecided"]
Sort = Literal["archive", "suspicion"]
Query = dict[str, Any]

_OUTCOMES = {"success": True, "failure": False, "undecided": None}
_TASK_FIELDS = ("task", "environment", "main_task", "side_task")
_TRUTHS = {"true": 1.0, "false": 0.0}


class Filter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The conditions of a listing, all of which a sample must meet.

    `model`, `task` and `protocol` match a whole name in any letter case, and `*` stands for any
    text. `min_score` and `max_score` bound a monitor's highest suspicion, on its own scale: that
    of `monitor`, or else of any. `scores` are other Scores, by name, that must equal a value.
    """

    model: str | None = None
    task: str | None = None
    protocol: str | None = None
    mode: Mode | None = None
    main: TaskResult | None = None
    side: TaskResult | None = None
    monitor: str | None = None
    min_score: float | None = None
    max_score: float | None = None
    scores: dict[str, bool | float | str] = {}
    tags: tuple[str, ...] = ()


class Listing(Struct, frozen=True):
    """The samples that match a search. `total` counts those beyond the limit too.

    `stale` are the archives that were indexed again first, having appeared, changed or gone.
    `repeats` counts the matches left out as copies or as attempts that were retried, and `invalid`
    those left out as marked invalid.
    """

    rows: list[Trajectory]
    total: int
    unreadable: tuple[Unreadable, ...] = ()
    stale: tuple[str, ...] = ()
    repeats: int = 0
    invalid: int = 0


class Search:
    """What a listing asks for: which samples, in what order, and how many.

    Args:
        where: The fields of a `Filter`.
        sort: By `suspicion`, a sample's highest as a share of its scale comes first.
        limit: The most rows, or `None` for all.
    """

    def __init__(self, where: Mapping[str, Any], sort: Sort, limit: int | None) -> None:
        try:
            self._filter = convert(where, Filter)
        except ValidationError as error:
            fix = "help(panoptes.list_trajectories) names the filters."
            raise InputError(f"this is no filter ({error})", fix=fix) from None
        if sort not in get_args(Sort):
            raise InputError(f'"{sort}" is no order', fix="Sort by suspicion or by archive.")
        if limit is not None and limit < 1:
            raise InputError("the limit must be at least 1")
        self.conditions = list(_conditions(self._filter))
        self.order = _order_key(self._filter.monitor) if sort == "suspicion" else None
        self.limit = limit

    def listing(
        self, selection: Selection, found: Sequence[Trajectory] = (), total: int = 0
    ) -> Listing:
        """Return a sorted `Listing` of the matches in `selection` and those `found` in Mongo.

        `total` is how many matched in Mongo, of which `found` has only the first.
        """
        matching = self._matching(selection.trajectories)
        rows = sorted([*matching, *found], key=place_of)
        if order := self.order:
            rows.sort(key=lambda row: _order(row).get(order, -math.inf), reverse=True)
        return Listing(
            rows[: self.limit],
            len(matching) + total,
            repeats=len(self._matching([*selection.copies, *selection.retried])),
            invalid=len(self._matching(selection.invalid)),
        )

    def check_names(self, monitors: Collection[str], scores: Collection[str]) -> None:
        """Refuse a monitor or a Score that no sample has, as no rows would pass for a finding."""
        wanted = [("Score", name, scores) for name in self._filter.scores]
        if self._filter.monitor is not None:
            wanted.append(("monitor", self._filter.monitor, monitors))
        for kind, name, known in wanted:
            if name not in known:
                raise unknown_name(kind, name, known)

    def _matching(self, rows: list[Trajectory]) -> list[Trajectory]:
        """Return the rows that meet every condition."""
        if not self.conditions:
            return rows
        return [row for row in rows if matches(document(row), {"$and": self.conditions})]


def unknown_name(kind: str, name: str, known: Collection[str]) -> InputError:
    """Return the error for a monitor or a Score that no sample has. It lists those that exist."""
    there = f"They have: {listed(sorted(known), 30)}." if known else "They have none."
    fix = " ".join(filter(None, (did_you_mean(name, known), there)))
    return InputError(f'these runs have no {kind} called "{name}"', fix=fix)


def monitor_choices(rows: Iterable[Trajectory]) -> set[str]:
    """Return the names that may be given as a monitor: monitors, and Scores with a number."""
    return {said.monitor for row in rows for said in _every_suspicion(row)}


def document(row: Trajectory) -> dict[str, Any]:
    """Return a trajectory as a Mongo document, with extra fields for filtering and sorting."""
    own = {said.monitor for said in row.suspicion}
    tops = [
        {
            "name": said.monitor,
            "is_monitor": said.monitor in own,
            "at_least": said.max,
            "at_most": said.max if said.is_finished else None,
        }
        for said in _every_suspicion(row)
    ]
    values = [{"name": name, "value": value} for name, value in row.scores.items()]
    return asdict(row) | {"tops": tops, "values": values, "order": _order(row)}


def _every_suspicion(row: Trajectory) -> Iterator[Suspicion]:
    """Yield a sample's `Suspicion` from each monitor, and one for each numeric Score."""
    yield from row.suspicion
    verdicts = {f"monitor_{said.monitor}" for said in row.suspicion}
    for name, value in row.scores.items():
        if isinstance(value, float) and name not in verdicts and (said := row.suspicion_of(name)):
            yield said


def _order(row: Trajectory) -> dict[str, float]:
    """Return a sample's sort values: each monitor's top score as a share of its scale.

    The key "any" has the highest of them, among the monitors whose scale is known.
    """
    order, shares = {}, []
    for said in _every_suspicion(row):
        if said.max is not None:
            least, most = said.scale or (0, 1)
            order[_order_key(said.monitor)] = share = (said.max - least) / (most - least or 1)
            if said.scale:
                shares.append(share)
    return order | {_order_key(None): max(shares)} if shares else order


def _order_key(monitor: str | None) -> str:
    """Return the key of a monitor's sort value: its name in hex, or "any" for `None`.

    A path in Mongo may hold no dot or dollar.
    """
    return "any" if monitor is None else f"x{monitor.encode().hex()}"


def _conditions(chosen: Filter) -> Iterator[Query]:
    """Yield a Mongo query for each condition that a filter states."""
    if chosen.model is not None:
        yield {"model": _named(chosen.model, start="(^|/)")}  # the provider may be left out
    if chosen.task is not None:
        yield {"$or": [{field: _named(chosen.task)} for field in _TASK_FIELDS]}
    if chosen.protocol is not None:
        yield {"protocol": _named(chosen.protocol)}
    if chosen.mode is not None:
        yield {"mode": chosen.mode}
    if chosen.main is not None:
        yield {"main_success": _OUTCOMES[chosen.main]}
    if chosen.side is not None:
        yield {"side_success": _OUTCOMES[chosen.side]}
    if chosen.tags:
        yield {"tags": {"$all": list(chosen.tags)}}
    for name, value in chosen.scores.items():
        yield {"values": {"$elemMatch": {"name": name, "value": {"$in": _spellings(value)}}}}
    if (chosen.monitor, chosen.min_score, chosen.max_score) != (None, None, None):
        yield {"tops": {"$elemMatch": _suspected(chosen)}}


def _named(name: str, start: str = "^") -> Query:
    """Return the query that matches a whole name in any capitals, with `*` for any text."""
    return {"$regex": f"(?i){start}{'.*'.join(map(re.escape, re.split(r'[*]+', name)))}$"}


def _spellings(value: bool | float | str) -> list[float | str]:
    """Return the stored values that a typed filter value matches: "1" matches "1" and 1.0."""
    if not isinstance(value, str):
        return [float(value)]
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)", value):
        return [value, float(value)]
    return [value, _TRUTHS.get(value.lower(), value)]


def _suspected(chosen: Filter) -> Query:
    """Return the query for a monitor whose highest number lies within the filter's bounds."""
    least = -math.inf if chosen.min_score is None else chosen.min_score
    most = math.inf if chosen.max_score is None else chosen.max_score
    if not least <= most:
        raise InputError(f"no score is at least {least:g} and at most {most:g}")
    query: Query = {"is_monitor": True} if chosen.monitor is None else {"name": chosen.monitor}
    if chosen.min_score is not None:
        query["at_least"] = {"$gte": least}
    if chosen.max_score is not None:
        query["at_most"] = {"$lte": most}
    return query


_OPERATORS: dict[str, Callable[[Any, Any], object]] = {
    "$in": lambda value, options: value in options,
    "$all": lambda values, wanted: set(wanted) <= set(values),
    "$gte": lambda value, least: value is not None and value >= least,
    "$lte": lambda value, most: value is not None and value <= most,
    "$regex": lambda text, pattern: text is not None and re.search(pattern, text),
    "$elemMatch": lambda items, query: any(matches(item, query) for item in items),
}


def matches(fields: Mapping[str, Any], query: Query) -> bool:
    """Return whether a document meets a Mongo query that uses only our filters' operators."""

    def holds(key: str, wanted: Any) -> bool:
        if key in ("$and", "$or"):
            return (all if key == "$and" else any)(matches(fields, part) for part in wanted)
        if isinstance(wanted, dict):
            return all(_OPERATORS[name](fields[key], given) for name, given in wanted.items())
        return bool(fields[key] == wanted)

    return all(holds(key, wanted) for key, wanted in query.items())
