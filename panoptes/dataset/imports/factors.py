"""Which of an import's other values are factors, and what their levels are."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import gcd

from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import Factor, is_an_id, spelling
from panoptes.dataset.imports.transcripts import comparable
from panoptes.generation.design import Design
from panoptes.generation.factors import RESERVED, check_factor_name

TAKEN = RESERVED | {"response", "prompt"}
LONGEST_LEVEL = 200  # longer text is a description, and no factor unless it is named as one

_OUTCOME_NAME = re.compile(
    r"(^|_)(correct|accura(cy|te)|scores?|label|rating|grade|judge?ment|verdict|outcome|result|"
    r"pass(ed)?|success|reward|predict(ion|ed)|parsed|extracted|refus(ed|al)|tokens|latency|cost|"
    r"logprobs?|status|error|timestamp)$"
)
_QUANTITY_NAME = re.compile(
    r"(^|_)(age|amount|budget|chance|confidence|cost|count|days?|degree|distance|dose|hours?|income|"
    r"length|level|lives|minutes?|offer|pct|percent|position|price|probability|rank|rating|round|"
    r"size|stakes?|steps?|strength|temperature|time|value|weeks?|weight|years?)(_|$)"
)
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d\d?)?")
_MOST_NUMBERED_STEPS = 12  # so few may be a scale, or the months
_MOST_UNIQUE = 20
_UNEVEN = 0.1  # of a level's share, between two levels of another factor


def named_factors(given: Sequence[str], spell: Callable[[str], str]) -> dict[str, str]:
    """Return the column of each factor by its name, from items such as `tone` and `item=id`."""
    factors: dict[str, str] = {}
    for item in given:
        name, _, column = map(spell, item.partition("="))
        if name in TAKEN:
            fix = f"Give it another name, as in --factors my_{name}={column or name}."
            raise InputError(f'"{name}" is taken, and cannot name a factor', fix=fix)
        check_factor_name(name, "--factors")
        if not name or name in factors:
            raise InputError(f'"{item}" needs a name of its own', where="--factors")
        factors[name] = column or name
    return factors


def why_no_factor(name: str, values: Sequence[str], questions: Sequence[Hashable]) -> str | None:
    """Return why a column that the user did not name may be no factor, or `None` if it is one.

    `questions` has the same item for answers to the very same question, and may be empty.
    """
    levels = set(values)
    if name in TAKEN:
        return "has a name that is taken"
    if "" in levels:
        return "is sometimes empty"
    if max(map(len, levels)) > LONGEST_LEVEL:
        return "holds long text"
    if len(levels) == len(values) > _MOST_UNIQUE:
        return "differs in every row"
    if len(levels) > 1 and _OUTCOME_NAME.search(name.lower()):
        return "is named like an outcome"
    firsts: dict[Hashable, str] = {}
    for question, value in zip(questions, values, strict=False):
        if (first := firsts.setdefault(question, value)) != value:
            return f'is both "{clipped(first)}" and "{clipped(value)}" for one and the same prompt'
    return None


def why_an_outcome(
    name: str, columns: Mapping[str, Sequence[str]], responses: Sequence[str]
) -> str | None:
    """Return why the column `name` looks like an outcome and not a factor, or `None`.

    A design crosses its factors evenly, or nests them. An outcome falls as it may.
    """
    values = columns[name]
    if len(columns) < 2 or len(set(values)) < 2:
        return None
    if 2 * len(set(responses)) <= len(responses) and determines(responses, values):
        return "follows from the response, as an outcome does"
    for other, theirs in columns.items():
        is_nested = determines(values, theirs) or determines(theirs, values)
        if not is_nested and not _is_even(values, theirs):
            return f'is unevenly spread over "{other}", as an outcome is'
    return None


def determines(causes: Sequence[Hashable], values: Sequence[Hashable]) -> bool:
    """Return whether rows that agree in `causes` always agree in `values`."""
    return len(set(zip(causes, values, strict=True))) == len(set(causes))


def _is_even(values: Sequence[str], others: Sequence[str]) -> bool:
    """Return whether a column's values have about the same shares at each level of another."""
    shares = {value: count / len(values) for value, count in Counter(values).items()}
    sizes, pairs = Counter(others), Counter(zip(values, others, strict=True))
    return all(
        abs(count - shares[value] * sizes[other]) <= max(1, _UNEVEN * sizes[other])
        for (value, other), count in pairs.items()
    )


def refuse_possible_ids(name: str, levels: Collection[str], where: object) -> None:
    """Raise `InputError` for many whole numbers that could as well be ids as amounts.

    The report fits a trend along amounts, and takes ids for a sample of items.
    """
    if len(levels) <= _MOST_NUMBERED_STEPS or not all(map(str.isdecimal, levels)):
        return
    if is_an_id(name) or _QUANTITY_NAME.search(name.lower()):
        return
    if gcd(*(high - low for low, high in pairwise(sorted(map(int, levels))))) > 1:
        return  # nobody numbers items in fives
    raise InputError(
        f'the {len(levels):,} numbers in "{name}" may be the ids of items, or amounts',
        where=where,
        fix=f"If they are ids, say so in the name: --factors {name}_id={name}, with any others. "
        f"If they are amounts, give --numbers {name}.",
    )


def typed_levels(
    texts: Collection[str], planned: Factor | None, logged: Collection[str]
) -> dict[str, Level]:
    """Return the level for each text, as the study already spells it: `0.50` for `0.5`.

    A level that a `planned` factor also has takes its type from there. All others are text.
    """
    typed = {spelling(level): level for level in planned.levels} if planned else {}
    others = defaultdict(list)
    for text in {*typed, *logged}.difference(texts):
        others[comparable(text)].append(text)
    levels, has_decimal_commas = {}, all(map(_DECIMAL_COMMA.fullmatch, texts))
    for text in texts:
        spelt = text
        if text.lower() in ("true", "false") and text not in typed and text.lower() in typed:
            spelt = text.lower()  # as Excel or pandas spell them
        elif text not in typed and text not in logged and len(others[comparable(text)]) == 1:
            spelt = others[comparable(text)].pop()
        elif text not in typed and text not in logged and has_decimal_commas:
            spelt = text.replace(",", ".")
        levels[text] = typed.get(spelt, spelt)
    return levels


class Descriptions:
    """Looks up the factors that a family's table gives each row, such as an item's topic."""

    def __init__(self, design: Design, family: str) -> None:
        self._rows = dict(self._tables(design, family))

    def names(self, given: Collection[str]) -> set[str]:
        """Return the names of all the factors of the tables that `given` names."""
        rows = (next(iter(self._rows[name].values())) for name in given if name in self._rows)
        return {name for params in rows for name in params}

    def add_to(self, params: Params, where: str) -> Params:
        """Return `params` plus the levels of each table row that it names, such as a topic."""
        for table, rows in self._rows.items():
            if table not in params:
                continue
            if (row := rows.get(level := spelling(params[table]))) is None:
                cause = f'the family\'s table "{table}" has no row "{clipped(level)}"'
                raise InputError(cause, where=where, fix=choose_from(level, rows))
            for name in row.keys() & params.keys():
                if spelling(row[name]) != spelling(params[name]):
                    cause = f'the family\'s table gives this {table} the {name} "{row[name]}"'
                    raise InputError(cause, where=where, fix=f"Leave {name} out of --factors.")
            params = params | row
        return params

    @staticmethod
    def _tables(design: Design, family: str) -> Iterator[tuple[str, dict[str, Params]]]:
        """Yield each of a family's tables that has factor columns, with its rows' levels."""
        axes = (axis for one in design.families if one.name == family for axis in one.axes)
        for axis in axes:
            if axis.factors[0].kind == "table" and axis.factors[1:]:
                name = axis.factors[0].name
                yield name, {spelling(point.params[name]): point.params for point in axis.points}
