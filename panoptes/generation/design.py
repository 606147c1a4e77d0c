"""A study's design: its families, taken together."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import structs

from panoptes.core.errors import InputError
from panoptes.core.vignettes import Condition, Factor, Vignette, spelling
from panoptes.generation.family import Family
from panoptes.study.folder import Study
from panoptes.study.toml import place


class Design:
    """A sequence of vignettes, each rendered when it is asked for. Imports are not part of it."""

    def __init__(self, families: Sequence[Family]) -> None:
        self.families = tuple(families)
        self.factors = _merged(families)
        self._starts = [0, *accumulate(map(len, families))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Vignette:
        family, within = self.locate(position)
        return family.vignette(family.cells[within])

    def locate(self, position: int) -> tuple[Family, int]:
        number = bisect_right(self._starts, position) - 1
        return self.families[number], position - self._starts[number]

    def spans(self) -> list[range]:
        """The positions of each family's vignettes."""
        return [range(*self._starts[n : n + 2]) for n in range(len(self.families))]

    def conditions(self) -> Iterator[Condition]:
        """Every vignette's id, family and levels. Nothing is rendered."""
        return (condition for family in self.families for condition in family.conditions())

    def vignettes(self) -> Iterator[Vignette]:
        return (vignette for family in self.families for vignette in family.vignettes())

    def find(self, vignette_id: str) -> Vignette | None:
        for family in self.families:
            if (position := family.find(vignette_id)) is not None:
                return family.vignette(family.cells[position])
        return None


def load_design(study: Study) -> Design:
    """Read the study's families. A study of imports alone has an empty design."""
    families: dict[str, Family] = {}
    for path, spec in study.families():
        if first := families.get(spec.name.casefold()):
            raise InputError(
                f'the family "{spec.name}" is also defined by {first.path}',
                where=place(path, "name"),
                fix="List each file once, and give each family a name of its own.",
            )
        families[spec.name.casefold()] = Family(spec, path, study.spec.seed)
    return Design(list(families.values()))


def require_vignettes(study: Study, design: Design) -> None:
    if not design.families:
        fix = 'List them above the first [table]: families = ["FILE.toml"].'
        raise InputError("the study has no families", where=study.path, fix=fix)
    if not len(design):
        where = design.families[0].path
        cause = "the design is empty: every cell is excluded"
        raise InputError(cause, where=where, fix="Loosen or remove an exclusion.")


def _merged(families: Sequence[Family]) -> dict[str, Factor]:
    """Factors of one name are one factor, with the levels of them all."""
    factors: dict[str, Factor] = {}
    for family in families:
        for name, factor in family.factors.items():
            if first := factors.get(name):
                levels = {spelling(level): level for level in (*first.levels, *factor.levels)}
                factors[name] = structs.replace(first, levels=tuple(levels.values()))
            else:
                factors[name] = factor
    return factors
