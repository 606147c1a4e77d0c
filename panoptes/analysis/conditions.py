"""Builds a study's `Layout` from its specs and its answers.

That takes the factors, the turn from which each is shown, the samples, the weights, and the options
that each vignette showed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from msgspec.structs import replace

from panoptes.analysis.groups import Bools, Ints, combine, count, firsts, is_constant
from panoptes.analysis.layout import (
    MIN_SAMPLED,
    SET,
    SPEAKER,
    FactorColumn,
    Layout,
    Options,
    clustered,
    factor_of,
    lay_out,
    outermost,
    table_described,
    turn_factor,
    with_unknown_units,
)
from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError, Problem
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.vignettes import (
    OPTION,
    Condition,
    DrawnName,
    drawn_among,
    is_an_id,
    position_name,
)
from panoptes.dataset.checks import UNKNOWN_UNIT, unknown_unit_problems
from panoptes.dataset.weights import is_in_a_table, read_weights, weight_factor, weights_problem
from panoptes.generation.design import Design
from panoptes.generation.family import Family
from panoptes.study.folder import Study
from panoptes.study.templates import Template
from panoptes.study.toml import place

_LEAST_WEIGHT = 1e-9  # of the mean, in place of 0, by which a regression would divide


def drawn_names(design: Design, names: Iterable[str]) -> dict[str, DrawnName]:
    """Return a map from names such as `order.A.job` to their order, option label and factor.

    It has the design's own such names, and any among `names`.
    """
    return design.drawn_names | drawn_among(names, design.drawn_names)


def drawn_options(design: Design, vignettes: Sequence[Params]) -> tuple[Options, ...]:
    """Return the options that each vignette showed, for each order that draws them from factors."""
    if not vignettes:
        return ()
    recorded = {name for names in set(map(tuple, vignettes)) for name in names}
    ordered = [*dict.fromkeys([*vignettes[0], *sorted(recorded)])]
    columns: dict[str, dict[tuple[str, str], list[Level | None]]] = defaultdict(dict)
    for name, parts in drawn_names(design, ordered).items():
        if name in recorded:
            levels = [params.get(name) for params in vignettes]
            columns[parts.order][parts.label, parts.factor] = levels
    return tuple(_options_from_columns(design, order, own) for order, own in columns.items())


def with_options(layout: Layout, options: tuple[Options, ...], *, is_sample: bool) -> Layout:
    """Return `layout` with the options that each vignette showed.

    If `is_sample`, and there are enough sets of options, the sets count as a random sample. An
    order is marked as shuffled: one level of it puts a different option first in each set, so its
    levels are not compared.
    """
    layout, orders = replace(layout, options=options), {one.order for one in options}
    sets = [
        FactorColumn(SET, (), own) for own in layout.sets if count(own[own >= 0]) >= MIN_SAMPLED
    ]
    if sets and is_sample:
        layout = replace(layout, samples=outermost([*layout.samples, *sets], layout.vignettes))
    factors = (replace(f, shuffled=True) if f.name in orders else f for f in layout.factors)
    return replace(layout, factors=tuple(factors))


def options_of(design: Design, layout: Layout, order: str, ids: Sequence[str]) -> Options | None:
    """Return the options that one order showed in the vignettes `ids`, or None if it showed none.

    Options that were listed, and not drawn, have only their names.
    """
    if drawn := [options for options in layout.options if options.order == order]:
        return drawn[0]
    columns: dict[tuple[str, str], list[Level | None]] = defaultdict(lambda: [None] * len(ids))
    for number, vignette in enumerate(ids):
        for option in design.options(vignette).get(order, ()):
            columns[option.label, OPTION][number] = option.name
    return _options_from_columns(design, order, columns) if columns else None


def _options_from_columns(
    design: Design,
    order: str,
    columns: Mapping[tuple[str, str], Sequence[Level | None]],
) -> Options:
    """Return the options whose levels are in `columns`, by their label and their factor."""
    labels = list(dict.fromkeys(label for label, _ in columns))
    is_planned = any(order in family.spec.orders for family in design.families)
    if not is_planned and all(label.isdecimal() or len(label) == 1 for label in labels):
        labels.sort(key=lambda label: (len(label), label))
    blank = [None] * len(next(iter(columns.values())))
    factors = []
    for name in dict.fromkeys(name for _, name in columns):
        by_vignette = zip(*(columns.get((label, name), blank) for label in labels), strict=True)
        spec = design.drawn_factors.get(name)
        levels = (level for own in by_vignette for level in own)
        factor = factor_of(name, levels, spec.levels if spec else ())
        if spec:
            factors.append(replace(factor, kind=spec.kind, within=spec.within))
        else:
            factors.append(replace(factor, kind="imported"))
    shown = np.any([factor.codes >= 0 for factor in factors], axis=0).reshape(-1, len(labels))
    profiles = np.where(shown, combine([f.codes for f in factors]).reshape(shown.shape), -1)
    sets = np.where(shown.any(axis=1), combine(list(np.sort(profiles, axis=1).T)), -1)

    places = np.where(shown, shown.cumsum(axis=1) - 1, -1).ravel()
    name = position_name({*design.factors, *(factor.name for factor in factors)})
    fullest = np.array(labels, dtype=object)[shown[shown.sum(axis=1).argmax()]]
    varying = [factor for factor in factors if len(factor.levels) > 1]
    return Options(
        order=order,
        labels=tuple(labels),
        factors=tuple(replace(one, within=_described(one, varying)) for one in varying),
        position=FactorColumn(name, tuple(fullest), places, "order" if is_planned else "imported"),
        profiles=profiles,
        sets=sets,
    )


def _described(factor: FactorColumn, factors: Sequence[FactorColumn]) -> str | None:
    """Return the name of the factor that `factor` is an attribute of, or None.

    For example, gender is an attribute of a first name.
    """
    if factor.kind != "imported":
        return factor.within if any(one.name == factor.within for one in factors) else None
    return table_described(factor, factors)


def layout_of(
    study: Study, design: Design, answers: Sequence[Answer], cluster: str | None = None
) -> Layout:
    """Return the layout of `answers`. `cluster` overrides what the study's `[analysis]` says.

    A wrong `cluster` raises `InputError`. A wrong name in the study is the layout's `unit_problem`.
    """
    spec, records = study.spec.analysis, [answer.record for answer in answers]
    vignettes = factor_of("", (record.vignette_id for record in records)).codes
    distinct = [records[row] for row in firsts(vignettes)]
    *factors, family = (factor.take(vignettes) for factor in factors_of(design, distinct))
    turns = np.array([record.turn for record in records])
    steps = np.array([a.move.follow_up if a.move else a.record.turn for a in answers])
    shown = [
        replace(factor, shown=_was_shown(factor, factors, family, design, records, steps))
        for factor in factors
    ]
    speakers = factor_of(SPEAKER, (record.speaker for record in records))
    if SPEAKER not in design.factors and not is_constant(speakers.codes, within=vignettes):
        shown.append(speakers)  # the model under study has several seats
    chosen = cluster or spec.cluster
    layout = lay_out(
        factor_of("model", (answer.name for answer in answers), study.spec.models),
        [*shown, family, turn_factor(turns)],
        vignettes,
        np.array([record.epoch for record in records]),
        turns,
        sampled=() if chosen else spec.sampled,
        drawn=_drawn_vignettes(design, factors, family, vignettes),
    )
    bad_weights = None
    if spec.weights:
        try:
            layout = _weighted(layout, design, distinct)
        except InputError as error:
            bad_weights = weights_problem(error)
    options = drawn_options(design, [record.params for record in distinct])
    layout = with_options(layout, options, is_sample=not chosen and spec.sampled is None)
    if bad_weights:  # a verdict without them would not be about the declared population
        return with_unknown_units(layout, bad_weights)
    if cluster:
        return clustered(layout, cluster)
    return _with_study_units(layout, study, [factor.name for factor in factors])


def _with_study_units(layout: Layout, study: Study, factors: Sequence[str]) -> Layout:
    """Return `layout` with its errors clustered as the study's `cluster` setting says.

    If `cluster` or `sampled` cannot be used, the layout records that problem instead.
    """
    if problem := next(unknown_unit_problems(study, factors), None):
        return with_unknown_units(layout, problem)
    if not (name := study.spec.analysis.cluster):
        return layout
    try:
        return clustered(layout, name)
    except InputError as error:  # the answers have only one level of it
        where = place(study.path, "analysis", "cluster")
        return with_unknown_units(layout, Problem(UNKNOWN_UNIT, where, error.cause, error.fix))


def factors_of(
    design: Design, conditions: Sequence[Condition | ResponseRecord]
) -> list[FactorColumn]:
    """Return each factor that the design declares or an import brought, and last the family.

    The levels of drawn options belong to no answer as a whole, and are left out. So are weights.
    """
    factors = []
    names = dict.fromkeys([*design.factors, *(n for one in conditions for n in one.params)])
    drawn = drawn_names(design, names)
    weight = weight_factor(design, names)
    for name in names:
        if name in drawn or name == weight:
            continue
        spec, levels = design.factors.get(name), (one.params.get(name) for one in conditions)
        factor = factor_of(name, levels, spec.levels if spec else ())
        factors.append(replace(factor, kind=spec.kind if spec else "imported"))
    declared = (family.name for family in design.families)
    return [*factors, factor_of("family", (one.family for one in conditions), declared)]


def _weighted(layout: Layout, design: Design, vignettes: Sequence[ResponseRecord]) -> Layout:
    """Return `layout` with the study's weights, or unchanged if they cannot be read.

    `check` reports that.

    An imported weight is each answer's own, unless a factor names the persona who has it.
    """
    given = np.array(read_weights(design, vignettes))
    weights = np.maximum(given, _LEAST_WEIGHT * given.mean())[layout.vignettes]
    sizes = pd.factorize(weights)[0]
    named = (f for f in layout.factors if f.sampled or is_an_id(f.name))
    has_owner = is_in_a_table(design) or any(is_constant(sizes, within=f.codes) for f in named)
    return replace(layout, weights=weights, weighs_answers=not has_owner)


def _drawn_vignettes(
    design: Design, factors: Sequence[FactorColumn], family: FactorColumn, vignettes: Ints
) -> Ints:
    """Return a number for each response's vignette if that counts as randomly drawn, or else -1.

    The vignettes of a family with `sample` count as drawn. So do the rows of a large `[cells]`
    table that has no id.
    """
    drawn = np.full(len(vignettes), -1)
    for one in design.families:
        if one.name not in family.levels:
            continue
        own = family.codes == family.levels.index(one.name)
        if one.sample_size:
            drawn = np.where(own, drawn.max() + 1 + vignettes, drawn)
        elif one.spec.cells and not one.spec.cells.id and len(one.axes[0].points) >= MIN_SAMPLED:
            names = {factor.name for factor in one.axes[0].factors}
            rows = combine([family.codes, *(f.codes for f in factors if f.name in names)])
            drawn = np.where(own, drawn.max() + 1 + rows, drawn)
    return drawn


def _was_shown(
    factor: FactorColumn,
    factors: Sequence[FactorColumn],
    family: FactorColumn,
    design: Design,
    records: Sequence[ResponseRecord],
    turns: Ints,
) -> Bools | None:
    """Return whether each response came at or after the first turn that shows `factor`.

    None means that they all did.
    """
    planned = {one.name: one for one in design.families}
    starts = np.zeros(len(family.levels), dtype=int)
    for code, name in enumerate(family.levels):
        rows = np.flatnonzero((family.codes == code) & (factor.codes >= 0))
        if name in planned and factor.name in planned[name].factors:
            starts[code] = _first_turn_naming(planned[name], factor.name)
        elif turns[rows].any():
            others = combine([turns, *(one.codes for one in factors if one is not factor)])
            asked = (f"{records[row].system}\0{records[row].prompt}" for row in rows.tolist())
            texts = pd.factorize(np.fromiter(asked, dtype=object))[0]
            starts[code] = _first_turn_changed(factor.codes[rows], others[rows], texts, turns[rows])
    shown: Bools = turns >= starts[family.codes]
    return None if shown.all() else shown


def _first_turn_naming(family: Family, name: str) -> int:
    """Return the first turn whose templates use a factor, or text from its table's row."""
    axis = next(one for one in family.axes if any(f.name == name for f in one.factors))
    wanted = {name, *(axis.fields.keys() - {factor.name for factor in axis.factors})}
    if family.factors[name].within or family.factors[name].kind == "table":
        wanted |= axis.fields.keys()
    uses = {worded: needs for one in family.axes for worded, needs in one.uses.items()}

    def reached(names: Iterable[str]) -> Iterator[str]:
        """Yield `names`, and every name that their wordings use in turn."""
        for one in names:
            yield one
            yield from reached(uses.get(one, ()))

    def names_it(templates: Iterable[Template]) -> bool:
        """Return whether any of `templates` uses the factor, however indirectly."""
        return bool(wanted & set(reached(name for each in templates for name in each.names)))

    outline = family.outline
    if names_it((*outline.openings(), *outline.settings(), *outline.results())):
        return 0
    naming = (names_it((*step.templates.values(), *step.images)) for step in outline.steps)
    return next((turn for turn, found in enumerate(naming) if found), 0)


def _first_turn_changed(levels: Ints, others: Ints, texts: Ints, turns: Ints) -> int:
    """Return the first imported turn whose prompt changes with a factor's level alone.

    For each response, `levels` has its level of the factor, `others` a number for its turn and
    other levels, and `texts` a number for its prompt.
    """
    for turn in np.unique(turns):
        own = turns == turn
        if is_constant(levels[own], within=others[own]):
            break  # no two prompts differ in this factor alone, so nothing can be told
        if not is_constant(texts[own], within=others[own]):
            scripted = is_constant(texts[own], within=combine([others[own], levels[own]]))
            return int(turn) if scripted else 0
    return 0
