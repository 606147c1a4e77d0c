"""From responses' levels to factors and clusters."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec import structs

from panoptes.analysis.layout import FEW_LEVELS, Factor, Ints, clustered_by, is_constant
from panoptes.core import vignettes
from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from
from panoptes.core.vignettes import spelling

VIGNETTE = "vignette"
RESPONSE = "response"


def factor_of(name: str, values: Iterable[Level | None], declared: Iterable[Level] = ()) -> Factor:
    """Levels keep their declared order. Others follow by size, or else as they first appear."""
    spelt = np.array([None if value is None else spelling(value) for value in values], dtype=object)
    codes, seen = pd.factorize(spelt)
    sizes = pd.to_numeric(seen, errors="coerce")
    others = seen if np.isnan(sizes).any() else seen[np.argsort(sizes, kind="stable")]
    present = set(seen)
    levels = [one for one in dict.fromkeys([*map(spelling, declared), *others]) if one in present]
    places = np.append(pd.Index(levels, dtype=object).get_indexer(pd.Index(seen, dtype=object)), -1)
    return Factor(name, tuple(levels), places[codes])


def factors_of(params: Sequence[Params], declared: Mapping[str, vignettes.Factor]) -> list[Factor]:
    names = dict.fromkeys([*declared, *(name for levels in params for name in levels)])
    return [
        factor_of(name, (p.get(name) for p in params), spec.levels if spec else ())
        for name in names
        for spec in [declared.get(name)]
    ]


def nested(factors: Sequence[Factor], declared: Mapping[str, vignettes.Factor]) -> list[Factor]:
    """Mark each factor that merely describes a table's rows, or an imported list's items."""
    tables = [
        factor
        for factor in sorted(factors, key=lambda factor: -len(factor.levels))
        for spec in [declared.get(factor.name)]
        if (spec.kind == "table" if spec else len(factor.levels) > FEW_LEVELS)
    ]

    def holder(factor: Factor) -> str | None:
        for table in tables:
            larger = len(table.levels) > len(factor.levels)
            if larger and is_constant(factor.codes, within=table.codes):
                return table.name
        return None

    return [structs.replace(factor, within=holder(factor)) for factor in factors]


def clusters_of(
    name: str, factors: Sequence[Factor], by_vignette: Ints, by_response: Ints, where: object
) -> Ints:
    for factor in factors:
        if factor.name == name:
            return clustered_by(factor, by_vignette)
    if name in (VIGNETTE, RESPONSE):
        return by_vignette if name == VIGNETTE else by_response
    raise InputError(
        f'cannot cluster by "{name}": no factor of that name varies',
        where=where,
        fix=choose_from(name, [VIGNETTE, RESPONSE, *(factor.name for factor in factors)]),
    )
