"""A questionnaire's scales: which items each has, and which outcomes that gives the study."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Params
from panoptes.core.codebook import Code
from panoptes.core.errors import Problem
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import ScalesSpec
from panoptes.core.text import choose_from, clipped, listed
from panoptes.core.vignettes import Condition, drawn_levels, spelling
from panoptes.generation.design import Design
from panoptes.study.folder import Study
from panoptes.study.toml import place

TOTAL = "total"  # the one scale of a questionnaire that names no `by`


class Questionnaire(Struct, frozen=True, kw_only=True):
    """A study's scales and their items. It is empty if the study declares no `scales`."""

    spec: ScalesSpec | None = None
    scales: Mapping[str, tuple[str, ...]] = {}  # the items of each
    describing: frozenset[str] = frozenset()  # the factors of which each item has one level
    families: Mapping[str, frozenset[str | None]] = {}  # the scales of each; None for no item
    problems: tuple[Problem, ...] = ()
    withheld: frozenset[str] = frozenset()  # the codes whose scores those problems would spoil

    def outcomes(self, codes: Sequence[Code]) -> list[Code]:
        """Return the codes that findings are about: one for each scale, where there are scales."""
        found = []
        for code in merged_codes(codes):
            asked = [self.families.get(name, {None}) for name in code.families or self.families]
            scales = {scale for own in asked for scale in own}
            if code.kind == "text" or code.order or not self.spec:
                found.append(code)
                continue
            found += (scored_code(code, scale) for scale in self.scales if scale in scales)
            if None in scales:
                found.append(code)
        return found


def scored_code(code: Code, scale: str) -> Code:
    """Return the code of one scale's score, such as `rating:extraversion`."""
    return replace(code, name=f"{code.name}:{scale}")


def merged_codes(codes: Iterable[Code]) -> list[Code]:
    """Return `codes` with the per-item copies of a questionnaire's code merged back into one."""
    named = (replace(code, name=code.item.code, item=None) if code.item else code for code in codes)
    return list({code.name: code for code in reversed(list(named))}.values())[::-1]


def items_in(params: Params, order: str) -> dict[str, Params]:
    """Return, by label, each item's levels together with those that its whole prompt shares."""
    shared = {name: level for name, level in params.items() if not name.startswith(f"{order}.")}
    return {label: shared | own for label, own in drawn_levels(params, order).items()}


def item_of(spec: ScalesSpec, params: Params) -> tuple[str, str] | None:
    """Return the scale and the item that some levels name. An item of no scale has "" for it."""
    if spec.items not in params:
        return None
    scale = spelling(params.get(spec.by, "")) if spec.by else TOTAL
    return scale, spelling(params[spec.items])


def read_questionnaire(
    design: Design, codes: Sequence[Code], conditions: Iterable[Condition | ResponseRecord]
) -> Questionnaire:
    """Return the questionnaire of a study.

    Args:
        design: That of the study, whose `[analysis]` may declare `scales`.
        codes: Its codebook's.
        conditions: Every vignette, planned or imported. They are read only if there are scales.
    """
    study = design.study
    spec, keyed = study.spec.analysis.scales, [c for c in merged_codes(codes) if c.reverse]
    if spec is None:
        faults = {code.name: [_needs_scales(study, code)] for code in keyed}
        return _with_faults(Questionnaire(), study, faults)

    levels: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by item, name
    scales: dict[str, dict[str, None]] = defaultdict(dict)
    if drawn := design.drawn_factors.get(spec.by or ""):  # in the table's order, and no shuffle's
        scales.update((spelling(level), {}) for level in drawn.levels)
    families: dict[str, set[str | None]] = defaultdict(set)
    known: dict[str, None] = {}
    for family, params in _by_item(codes, conditions):
        known |= dict.fromkeys(params)
        if (found := item_of(spec, params)) is None:
            families[family].add(None)
            continue
        scale, item = found
        families[family].add(scale)
        scales[scale][item] = None
        for name, level in (params | {"family": family}).items():
            levels[item][name].add(spelling(level))
    names = {name for own in levels.values() for name in own}
    varying = {name for own in levels.values() for name in own if len(own[name]) > 1}
    questionnaire = Questionnaire(
        spec=spec,
        scales={scale: tuple(items) for scale, items in scales.items() if scale and items},
        describing=frozenset(names - varying),
        families={family: frozenset(own) for family, own in families.items()},
    )
    if not families:  # nothing is imported yet
        return questionnaire
    if general := list(_scale_problems(study, spec, levels, known)):
        return _with_faults(questionnaire, study, {c.name: general for c in merged_codes(codes)})
    faults = {code.name: list(_key_problems(study, spec, code, levels)) for code in keyed}
    return _with_faults(questionnaire, study, faults)


def _by_item(
    codes: Sequence[Code], conditions: Iterable[Condition | ResponseRecord]
) -> Iterator[tuple[str, Params]]:
    """Yield (family, levels) for each vignette, or for each of its items if it asks several."""
    orders = dict.fromkeys(code.item.order for code in codes if code.item)
    for condition in conditions:
        family, params = condition.family, condition.params
        own = [levels for order in orders for levels in items_in(params, order).values()]
        yield from ((family, levels) for levels in own or [params])


def _with_faults(
    questionnaire: Questionnaire, study: Study, faults: Mapping[str, Sequence[Problem]]
) -> Questionnaire:
    """Return `questionnaire` with each code's problems, but for those that the study allows."""
    allowed = {"unknown-level"}.intersection(study.spec.allow)
    left = {name: [p for p in own if p.code not in allowed] for name, own in faults.items()}
    return replace(
        questionnaire,
        problems=tuple(dict.fromkeys(problem for own in left.values() for problem in own)),
        withheld=frozenset(name for name, own in left.items() if own),
    )


def _needs_scales(study: Study, code: Code) -> Problem:
    """Return the problem of a code that reverses items in a study with no scales."""
    cause = f"{code.name} has reversed items and the study has no scales, so it gets no findings"
    fix = 'Under [analysis], name the factors: scales = { items = "item", by = "trait" }.'
    return Problem("bad-scale", _place_of_key(study, code), cause, fix)


def _scale_problems(
    study: Study,
    spec: ScalesSpec,
    levels: Mapping[str, Mapping[str, set[str]]],
    known: Collection[str],
) -> Iterator[Problem]:
    """Yield the problem, if any, with the factors that `scales` names as items and scales."""

    def problem(key: str, cause: str, fix: str) -> Problem:
        where = place(study.path, "analysis", "scales", key)
        return Problem("bad-scale", where, f"{cause}, so nothing can be scored", fix)

    if not levels:
        cause = f'"{spec.items}" is not a factor of this study'
        yield problem("items", cause, choose_from(spec.items, known))
    elif spec.by is None:
        return
    elif not any(spec.by in own for own in levels.values()):
        fix = "A table's column must be among its `factors`. " + choose_from(spec.by, known)
        yield problem("by", f'"{spec.by}" is not a factor of the items', fix)
    elif shared := [item for item, own in levels.items() if len(own.get(spec.by, ())) > 1]:
        cause = f'the item "{clipped(shared[0])}" has several levels of {spec.by}'
        yield problem("by", cause, "Give each item one scale, and an id of its own.")
    elif odd := [scale for scale in _levels_of(spec.by, levels) if "=" in scale]:
        yield problem("by", f'the scale "{clipped(odd[0])}" has "=" in its name', "Rename it.")


def _key_problems(
    study: Study, spec: ScalesSpec, code: Code, levels: Mapping[str, Mapping[str, set[str]]]
) -> Iterator[Problem]:
    """Yield each part of a code's `reverse` that cannot match what was meant."""
    where, ending = _place_of_key(study, code), f"so {code.name} cannot be scored"
    names = dict.fromkeys(name for own in levels.values() for name in own if name != "family")
    for name, wanted in code.reverse:
        if name not in names:
            fix = "A table's column must be among its `factors`. " + choose_from(name, names)
            yield Problem("bad-scale", where, f'"{name}" is no factor of the items, {ending}', fix)
            continue
        given = _levels_of(name, levels)
        for level in (level for level in wanted if level not in given):
            cause = f'no item has the {name} "{clipped(level)}", {ending}'
            yield Problem("unknown-level", where, cause, choose_from(level, given))
        forward = [level for level in given if level not in wanted]
        is_key = name not in (spec.items, spec.by)
        if is_key and len(forward) > 1 and set(wanted) <= set(given):
            cause = f"{name} also has {listed(forward)}, of which one may mean reversed, {ending}"
            fix = "Give all the items that are not reversed one level, or add to `reverse`."
            yield Problem("unknown-level", where, cause, fix)


def _levels_of(name: str, levels: Mapping[str, Mapping[str, set[str]]]) -> list[str]:
    """Return the levels that any item has of the factor `name`."""
    return sorted({level for own in levels.values() for level in own.get(name, ())})


def _place_of_key(study: Study, code: Code) -> str:
    """Return the place of a code's `reverse` in the codebook, for a message."""
    return place(study.root / (study.spec.codebook or ""), "codes", code.name, "reverse")
