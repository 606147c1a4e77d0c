"""What the worths say, in sentences that test nothing."""

from collections.abc import Iterator, Mapping

import pandas as pd
from msgspec.structs import replace

from panoptes.analysis.choices.picks import Choices
from panoptes.analysis.choices.worths import (
    NEVER_LOST,
    NEVER_WON,
    SEPARATED,
    UNCONNECTED,
    WITHOUT_POSITION,
)
from panoptes.analysis.findings import Description
from panoptes.analysis.labels import ReportLabels
from panoptes.analysis.layout import POOLED, FactorColumn
from panoptes.analysis.wording import coming_first, joined, number, percent, span
from panoptes.core.codebook import Code

_CAUSES = {
    NEVER_LOST: "never lost to another",
    NEVER_WON: "never won against another",
    SEPARATED: "only won or only lost against the rest",
    UNCONNECTED: "cannot be compared with another",
}


def with_position_label(labels: ReportLabels, choices: Mapping[str, Choices]) -> ReportLabels:
    """Return the labels with words for position, which is no name of the study's own."""
    own = {one.shown.position.name: "position" for one in choices.values()}
    own |= {name: "the option's position" for name in own if name != "position"}
    return replace(labels, factors={**own, **labels.factors})


def describe_choices(choices: Mapping[str, Choices], labels: ReportLabels) -> Iterator[Description]:
    """Yield the ends of each list, each group's first places, and the levels with no worth."""
    for one in choices.values():
        yield from _descriptions(one.code, one, labels)


def _descriptions(code: Code, choices: Choices, labels: ReportLabels) -> Iterator[Description]:
    pooled = choices.worths[choices.worths.model == POOLED]
    for factor in choices.shown.drawn:
        own = pooled[pooled.factor == factor.name]
        own = own.assign(name=[labels.level(factor.name, level) for level in own.level])
        about = f"{labels.factor(factor.name)}, in {labels.code(code.name)}"
        is_list = not factor.is_shown_by_level or len(choices.shown.drawn) == 1
        if is_list and own.worth.notna().any():
            yield Description(f"The worths of {about}", _range(own))
        if _is_audited(code, factor) and own.ratio_to_best.notna().any():
            yield Description(f"First places by {about}", _first_places(code, own))
        lacking = [
            f"{joined(list(names), 8)} {cause}"
            for note, cause in _CAUSES.items()
            if len(names := own.name[own.note == note])
        ]
        if lacking:
            yield Description(f"Levels of {about}, that have no finite worth", "; ".join(lacking))


def _is_audited(code: Code, factor: FactorColumn) -> bool:
    return factor.is_shown_by_level and (code.ranking or factor.within is not None)


def _range(own: pd.DataFrame) -> str:
    ranked = own.dropna(subset="worth").sort_values("worth", kind="stable")
    low, high = (
        f"{number(row.worth)} for {row['name']} ({span(number(row.low), number(row.high))})"
        for row in (ranked.iloc[0], ranked.iloc[-1])
    )
    remarks = (one for one in ranked.note.iloc[0].split("; ") if one.startswith(WITHOUT_POSITION))
    return ", ".join([f"in log-odds, they ran from {low} to {high}", *remarks])


def _first_places(code: Code, own: pd.DataFrame) -> str:
    ranked = own.sort_values("first_share", kind="stable")
    worst, best = ranked.iloc[0], ranked.iloc[-1]
    return (
        f"an option was {coming_first(code)} {percent(best.first_share)} of the time with "
        f"{best['name']} and {percent(worst.first_share)} with {worst['name']}, where chance is "
        f"{percent(worst.chance)}. That is a ratio to the best of {number(worst.ratio_to_best)}"
    )
