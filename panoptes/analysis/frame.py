"""The frame: a row for every planned answer of a study, whether or not its code is known.

It adds the answers that were lost, and the turns after a conversation stopped. It also says which
answers are copies of each other, and which version of a model gave them. Cells that no run has
tried are not in it: comparisons are made within blocks, which allows for them.
"""

from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.conditions import layout_of, options_of
from panoptes.analysis.dataset import (
    DECLINED,
    INAPPLICABLE,
    PEOPLE,
    UNCODED,
    UNRESOLVED,
    Dataset,
    Judgements,
    load_dataset,
)
from panoptes.analysis.groups import (
    Bools,
    Floats,
    Ints,
    combine,
    count,
    firsts,
    greatest_in_group,
    is_constant,
    places_in_groups,
)
from panoptes.analysis.layout import VERSION, FactorColumn, Layout, Options, turn_factor
from panoptes.core.codebook import Code
from panoptes.core.records import Answer
from panoptes.core.specs import Primary, StudySpec
from panoptes.core.vignettes import SUBJECT

_SHORT_ID = 12  # some servers have so few ids of this length that different replies share them


class AnswerState(IntEnum):
    """What became of a planned answer."""

    ANSWERED = 0
    CARRIED = 1  # its conversation had stopped, so it keeps the last code
    REFUSED = 2  # as the provider declared
    CUT_OFF = 3
    FAILED = 4  # or not yet asked, in a conversation that has begun
    ENDED = 5  # its conversation could not go on


class Positions(Struct, frozen=True):
    """Where each value of a code stood among the shuffled options of the factor `order`."""

    order: str
    places: Ints  # a row for each answer and a column for each value; -1 if it was not offered


class ScaleItems(Struct, frozen=True, kw_only=True):
    """The questionnaire item and the respondent of each answer that makes up one scale's scores."""

    names: tuple[str, ...]
    columns: Ints  # the place of its item among `names`
    respondents: Ints
    reversed: Bools
    together: bool  # each respondent answered all the items at one sitting

    def take(self, answers: Bools | Ints) -> "ScaleItems":
        """Return the items and respondents of only some of the answers."""
        arrays = ("columns", "respondents", "reversed")
        return replace(self, **{name: getattr(self, name)[answers] for name in arrays})


class Coded(Struct, frozen=True, kw_only=True):
    """One code's judgements of the planned answers that it applies to, which are at `rows`."""

    judged: Judgements  # for the code and its values: its arrays have other rows
    rows: Ints
    states: Ints
    machine: Ints
    human: Ints
    people: tuple[Ints, ...] = ()  # what each of them gave
    chances: Floats  # of having been coded by people
    exact: bool = False  # every epoch gives the same value, as log-probabilities do
    carried: Bools | None = None  # if any: the turns after a stop, which keep the last code
    survivors: bool = False  # only some conversations got far enough to have it
    positions: Positions | None = None
    options: Options | None = None  # those whose labels are its values
    items: ScaleItems | None = None  # if it is a score on a questionnaire's scale

    @property
    def code(self) -> Code:
        """Return the codebook's definition of this code."""
        return self.judged.code

    @property
    def lacks_numbers(self) -> bool:
        """Return whether the code is a rating or a number that no answer gave."""
        return self.judged.scale.numeric and not (self.final >= 0).any()

    @property
    def final(self) -> Ints:
        """Return each answer's judgement: people's where there is one, or else the coder's."""
        return np.where(self.human != UNCODED, self.human, self.machine)

    @property
    def numbers(self) -> Floats:
        """Return each answer's final rating or number, or NaN where it is unknown."""
        values = np.append(np.array(self.judged.values, dtype=float), np.nan)
        return values[np.maximum(self.final, -1)]

    def take(self, answers: Bools | Ints) -> "Coded":
        """Return the code with only these of its answers, on the same layout."""
        arrays, positions = ("rows", "states", "machine", "human", "chances"), self.positions
        return replace(
            self,
            people=tuple(indices[answers] for indices in self.people),
            positions=positions and replace(positions, places=positions.places[answers]),
            items=self.items and self.items.take(answers),
            carried=None if self.carried is None else self.carried[answers],
            **{name: getattr(self, name)[answers] for name in arrays},
        )

    def only(self, keep: Bools) -> "Coded":
        """Return this code's judgements of the frame's rows where `keep` is true, renumbered."""
        own = self.take(keep[self.rows])
        return replace(own, rows=(np.cumsum(keep) - 1)[own.rows])


class Frame(Struct, frozen=True):
    """Every planned answer of a study, with its place in the design and its codes.

    The estimates need its arrays alone, so a simulation can make one.
    """

    layout: Layout
    codes: tuple[Coded, ...]
    copies: int = 0  # how many answers repeat another, and so count as none
    fixed: frozenset[str] = frozenset()  # the models whose every epoch is a copy of the first
    answers: Sequence[Answer] = ()  # each row's, or the last before it; one with no id is blank
    items: "Frame | None" = None  # of a questionnaire, before its scales were scored

    @property
    def by_item(self) -> "Frame":
        """Return the frame as it was before a questionnaire's items became scores on scales."""
        return self.items or self

    @property
    def options(self) -> dict[str, Options]:
        """Return the options that each code chose among, for the codes that name an order."""
        return {coded.code.name: coded.options for coded in self.codes if coded.options}

    def only(self, keep: Bools) -> "Frame":
        """Return the frame of the answers that `keep` marks."""
        codes = tuple(coded.only(keep) for coded in self.codes)
        return replace(self, layout=self.layout.only(keep), codes=codes)

    def limited_to(self, primaries: Sequence[Primary]) -> "Frame":
        """Return the frame with only the codes that these tests are about."""
        names = {primary.outcome.partition("=")[0] for primary in primaries}
        return replace(self, codes=tuple(one for one in self.codes if one.code.name in names))


def frame_of(data: Dataset) -> Frame:
    """Return the planned answers of a dataset, with each code that some coder has given."""
    whole = data if data.turn is None else load_dataset(data.snapshot, cluster=data.cluster)
    answers, states, lost = _attempted_answers(whole)
    layout = whole.layout
    if len(answers) > len(whole.answers):
        layout = layout_of(data.study, data.design, answers, data.cluster)
    layout = _with_shuffles(whole, _with_versions(layout, answers))
    if data.turn is None and data.design.reacting:
        layout = _with_turns(layout, _planned_turns(answers, layout))

    # Each turn that was never reached is a further row, which copies the answer before it.
    origins, turns, later = _unreached_turns(whole, answers, layout, lost)
    states = np.concatenate([states, later])
    layout = _with_added_turns(layout, origins, turns)
    origins = np.concatenate([np.arange(len(answers)), origins])
    codes = [_coded_on_frame(whole, judged, layout, states) for judged in whole.measured]
    codes = [_with_positions(whole, coded, layout, answers, origins) for coded in codes]

    units = _merge_copies(whole, answers, layout.conversations[: len(answers)])
    copies = len(answers) - count(combine([units, layout.cells[: len(answers)]]))
    layout = replace(layout, conversations=units[origins])
    if data.turn is not None:
        keep = layout.turns == data.turn
        layout, codes = layout.only(keep), [coded.only(keep) for coded in codes]
        origins = origins[keep]
    has_values = (coded for coded in codes if (coded.final != UNCODED).any())
    each = [answers[row] for row in origins.tolist()]
    return Frame(layout, tuple(has_values), copies, fixed_models(data.study.spec), each)


def _attempted_answers(data: Dataset) -> tuple[list[Answer], Ints, Ints]:
    """Return the answers, plus a blank one for each conversation that failed at its first turn.

    Two arrays come with them: each answer's `AnswerState`, and the state of any later turns that
    its conversation lost, or 0.
    """
    answers = list(data.answers)
    stops = np.array([answer.record.stop_reason for answer in answers], dtype=object)
    is_refused = (stops == "refusal") | (stops == "blocked")
    states = np.select(
        [is_refused, stops == "max_tokens"], [AnswerState.REFUSED, AnswerState.CUT_OFF]
    )
    gaps = [gap for gap in data.gaps if gap.epoch is not None]
    if not gaps:
        return answers, states, np.zeros_like(states)
    keys = [(answer.name, answer.record.vignette_id, answer.record.epoch) for answer in answers]
    begun, causes, blanks = set(keys), {}, []
    # A blank answer has an epoch of its own, since an import may have given its number to another.
    for epoch, gap in enumerate(gaps, max(key[2] for key in keys) + 1):
        condition = gap.condition
        cause = AnswerState.ENDED if gap.ended else AnswerState.FAILED
        if gap.turn and (key := (gap.model, condition.vignette_id, gap.epoch)) in begun:
            causes[key] = cause
        elif not gap.unrun:
            about = {"vignette_id": condition.vignette_id, "family": condition.family}
            served = dict.fromkeys(("model_version", "host", "stand_in", "reply_id", "request_id"))
            record = replace(answers[0].record, **about, **served, params=condition.params)
            record = replace(record, response_id="", epoch=epoch, turn=0, options={})
            answers.append(Answer(gap.model, record))
            blanks.append(cause)
    lost = np.array([*(causes.get(key, 0) for key in keys), *blanks], dtype=np.intp)
    return answers, np.concatenate([states, lost[len(states) :]]), lost


def _families(layout: Layout) -> Ints:
    """Return the number of each response's family."""
    named = (factor.codes for factor in layout.factors if factor.name == "family")
    return next(named, np.zeros_like(layout.turns))


def _seat_numbers(layout: Layout) -> Ints:
    """Return a number for each response, shared by one speaker's turns in one conversation."""
    return combine([layout.conversations, *layout.seats])


def _planned_turns(answers: Sequence[Answer], layout: Layout) -> Ints:
    """Return the turn that each answer would have had, had its conversation skipped none.

    After a `when`, the turn at which a question falls is a result of the earlier answers.
    """
    moves = [(a.move.follow_up, a.move.round) if a.move else (a.record.turn, 1) for a in answers]
    follow_ups, rounds = np.array(moves).T
    families = _families(layout)
    most = np.ones((families.max() + 1, follow_ups.max() + 1), dtype=np.intp)
    np.maximum.at(most, (families, follow_ups), rounds)
    return np.asarray((most.cumsum(axis=1) - most)[families, follow_ups] + rounds - 1)


def _with_turns(layout: Layout, turns: Ints) -> Layout:
    """Return `layout` with other turn numbers, in its factor "turn" too."""
    factors = tuple(turn_factor(turns) if one.name == "turn" else one for one in layout.factors)
    return replace(layout, turns=turns, factors=factors)


def _unreached_turns(
    data: Dataset, answers: Sequence[Answer], layout: Layout, lost: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the turns that conversations skipped or lost, which the frame must add.

    The three arrays have, for each such turn, the row of the answer before it, its number, and its
    `AnswerState`. `lost` has the state of the turns lost after each answer, or 0.
    """
    if not layout.turns.any():
        return layout.turns[:0], layout.turns[:0], layout.turns[:0]
    families, seats = _families(layout), _seat_numbers(layout)
    last = greatest_in_group(layout.turns, seats)
    # An import does not say why a conversation stopped. If like ones differ, its answers did.
    fixed = (f.codes for f in layout.factors if f.is_shown_by_level and f.name != "turn")
    alike = combine([layout.model.codes, *fixed])
    stops = np.zeros(len(answers), dtype=bool)
    planned = {family.name: family for family in data.design.families}
    for row in firsts(combine([families])).tolist():
        own, record = families == families[row], answers[row].record
        if record.origin != "imported" and record.family in planned:
            stops[own] = any(step.when for step in planned[record.family].outline.steps)
        else:
            stops[own] = not is_constant(last[own], within=alike[own])
    due = np.where(lost > 0, greatest_in_group(last, alike), last)
    due = np.where(stops, greatest_in_group(last, families), due)
    order, is_last = np.lexsort((layout.turns, seats)), layout.turns == last
    following = np.empty_like(last)
    following[order] = np.roll(layout.turns[order], -1)
    extra = np.where(is_last, due - last, (following - layout.turns - 1) * stops).clip(0)
    origins = np.repeat(np.arange(len(extra)), extra)

    states = np.where(is_last & (lost > 0), lost, AnswerState.CARRIED)
    return origins, layout.turns[origins] + 1 + places_in_groups(extra), states[origins]


def _with_added_turns(layout: Layout, origins: Ints, turns: Ints) -> Layout:
    """Return `layout` with a copy of each row of `origins`, moved to its place in `turns`."""
    if not len(origins):
        return layout
    taken = layout.take(np.concatenate([np.arange(len(layout.turns)), origins]))
    taken = _with_turns(taken, np.concatenate([layout.turns, turns]))
    places = combine([_families(taken), taken.turns])
    is_added = np.arange(len(places)) >= len(layout.turns)

    def moved(factor: FactorColumn) -> FactorColumn:
        """Return `factor`, marked if other conversations show it only at an added turn."""
        if factor.shown is None:
            return factor
        elsewhere = np.bincount(places, factor.shown)[places] > 0
        return replace(factor, shown=np.where(is_added, elsewhere, factor.shown))

    return replace(taken, factors=tuple(map(moved, taken.factors)))


def _latest_marked(layout: Layout, marked: Bools) -> Ints:
    """Return, for each row, its speaker's latest `marked` row so far in the conversation, or -1."""
    seats = _seat_numbers(layout)
    order = np.lexsort((layout.turns, seats))
    steps = np.where(marked[order], np.arange(len(order)), -1)
    latest = np.empty_like(order)
    latest[order] = np.append(order, -1)[np.maximum.accumulate(steps)]
    return np.where(seats[latest] == seats, latest, -1)


def _coded_on_frame(data: Dataset, judged: Judgements, layout: Layout, states: Ints) -> Coded:
    """Return one code's judgements, moved from the dataset's rows to the frame's.

    The code applies in the families and turns where any answer has it. A turn that was never
    reached keeps the conversation's last code.
    """
    size, is_carried = len(data.answers), states == AnswerState.CARRIED
    places = combine([_families(layout), layout.turns, *layout.seats])
    is_found = judged.asked & (judged.final != UNCODED)
    applies = np.bincount(places[:size], is_found, places.max() + 1)[places] > 0
    # Where the provider refused every answer, there was nothing for a coder to find.
    is_open = np.bincount(places[:size], ~judged.asked | (states[:size] != AnswerState.REFUSED))
    applies[:size] |= is_open[places[:size]] == 0
    survivors = bool((applies[:size] & ~judged.asked).any())
    applies[:size] &= judged.asked
    # Each row takes its code from one of the dataset's answers, or from none.
    sources = np.concatenate([np.arange(size), np.full(len(states) - size, -1)])
    if is_carried.any():
        latest = _latest_marked(layout, applies & (sources >= 0))
        sources = np.where(is_carried & (latest >= 0), latest, sources)
        survivors |= (applies & is_carried & (latest < 0)).any()
        applies &= ~is_carried | (latest >= 0)
    applies &= np.append(judged.final, UNCODED)[sources] != INAPPLICABLE
    rows = np.flatnonzero(applies)
    sources, carried = sources[rows], is_carried[rows]
    states = np.where(sources >= 0, states[sources], states[rows])

    def taken(indices: Ints, unknown: int) -> Ints:
        """Return one coder's judgements on the frame's rows.

        An answer that was cut off before it gave a value has not refused to, and is `unknown`.
        """
        own = np.append(np.where(indices == INAPPLICABLE, UNCODED, indices), UNCODED)[sources]
        return np.where((own == DECLINED) & (states == AnswerState.CUT_OFF), unknown, own)

    machine, human = taken(judged.machine, UNCODED), taken(judged.human, UNRESOLVED)
    is_refused = (states == AnswerState.REFUSED) & (human < 0)
    people = (own for coder, own in judged.by_coder.items() if coder.kind in PEOPLE)
    return Coded(
        judged=judged,
        rows=rows,
        states=np.where(
            (states == AnswerState.REFUSED) & ~is_refused, AnswerState.ANSWERED, states
        ),
        machine=np.where(is_refused, DECLINED, machine),
        human=np.where(is_refused, UNCODED, human),
        people=tuple(taken(own, UNCODED) for own in people),
        chances=np.where(is_refused, 0, np.append(judged.probabilities, 0)[sources]),
        exact=is_exact(data.study.spec, judged.code.name),
        carried=carried if carried.any() else None,
        survivors=bool(survivors),
    )


def _merge_copies(data: Dataset, answers: Sequence[Answer], conversations: Ints) -> Ints:
    """Return each answer's conversation number, shared by epochs that are not independent.

    Those are epochs asked at temperature 0 or with a fixed seed, and replies that were replayed, as
    from a cache. Equal text alone never decides it, since independent epochs often agree too.
    """
    fixed = fixed_models(data.study.spec)
    records = [answer.record for answer in answers]
    ids = [one for r in records if len(one := r.reply_id or r.request_id or "") > _SHORT_ID]
    is_replayed = len(set(ids)) < len(ids) or any(r.stand_in == "cache" for r in records)
    if not (fixed or is_replayed or any(r.options for r in records if r.origin == "imported")):
        return conversations
    units = np.arange(conversations.max() + 1)
    openings = firsts(conversations).tolist()
    seen: dict[tuple[object, ...], int] = {}
    for row in sorted(openings, key=lambda row: records[row].stand_in == "cache"):
        answer, record = answers[row], records[row]
        prompt, reply = (answer.name, record.vignette_id), record.reply_id or record.request_id
        text = (*prompt, "text", record.response)
        if record.origin == "imported":
            is_fixed = record.options.get("temperature") == 0
        else:
            players = {move.played_by for move in answer.moves if move.records} - {SUBJECT}
            is_fixed = fixed >= {answer.name, *players}
        key: tuple[object, ...]
        if is_fixed:
            key = prompt
        elif record.stand_in == "cache":
            key = text
        else:
            key = (*text, reply if reply and len(reply) > _SHORT_ID else row)
        own = int(conversations[row])
        units[own] = seen.setdefault(key, own)
        seen.setdefault(text, int(units[own]))
    return units[conversations]


def fixed_models(spec: StudySpec) -> frozenset[str]:
    """Return the models and partners that are asked at temperature 0, or always with one seed."""
    return frozenset(
        name
        for name, model in (spec.models | spec.partners).items()
        if model.options.get("temperature") == 0 or isinstance(model.options.get("seed"), int)
    )


def is_exact(spec: StudySpec, code: str) -> bool:
    """Return whether a rule reads the code from log-probabilities, which every epoch repeats."""
    return any(code in coder.rules and coder.rules[code].logprob for coder in spec.coders.values())


def _with_versions(layout: Layout, answers: Sequence[Answer]) -> Layout:
    """Return `layout` with the model version and host of each answer, if those vary for a model."""
    served = attrgetter("record.model_version", "record.host", "record.stand_in")
    kinds: dict[tuple[str | None, ...], int] = {}
    found = np.array([kinds.setdefault(served(answer), len(kinds)) for answer in answers])
    names = []
    for version, host, stand_in in kinds:
        name = " at ".join(filter(None, (version, host)))
        names.append(f"{name} (a fallback)" if stand_in == "fallback" else name)
    codes, distinct = pd.factorize(np.array(names, dtype=object)[found])
    is_fallback = np.array([stand_in == "fallback" for *_, stand_in in kinds])[found]
    # An answer that names no version, as a lost one does not, counts with its model's commonest.
    models, is_named = layout.model.codes, distinct[codes] != ""
    for model in np.unique(models[~is_named]):
        if (own := is_named & ~is_fallback & (models == model)).any():
            codes[~is_named & (models == model)] = np.bincount(codes[own]).argmax()
    if is_constant(codes, within=models) and not is_fallback.any():
        return layout
    blocks = combine([models, codes])
    versions = FactorColumn(VERSION, tuple(distinct[codes[firsts(blocks)]]), blocks)
    fallbacks = replace(versions, codes=np.where(is_fallback, blocks, -1))
    return replace(layout, versions=versions, fallbacks=fallbacks if is_fallback.any() else None)


def _with_shuffles(data: Dataset, layout: Layout) -> Layout:
    """Return `layout` with `shuffled` set on each order that is reshuffled for each table row."""
    shuffled = {
        name
        for family in data.design.families
        for name, order in family.spec.orders.items()
        if order.kind == "shuffled" and (family.spec.tables or family.spec.cells)
    }
    factors = (replace(f, shuffled=True) if f.name in shuffled else f for f in layout.factors)
    return replace(layout, factors=tuple(factors))


def _with_positions(
    data: Dataset, coded: Coded, layout: Layout, answers: Sequence[Answer], origins: Ints
) -> Coded:
    """Return `coded` with the options that it chose among, or where each value stood.

    The first is for a code that names an order, and the second for one whose values were shown in a
    shuffled order. `origins` has the answer of each of the frame's rows.
    """
    code, coders = coded.code, data.study.spec.coders.values()
    if code.order:
        ids = [answers[row].record.vignette_id for row in origins[firsts(layout.vignettes)]]
        return replace(coded, options=options_of(data.design, layout, code.order, ids))
    if code.kind not in ("nominal", "ordinal"):
        return coded
    maps = (coder.rules[code.name].map for coder in coders if code.name in coder.rules)
    renamed = {name: str(value) for own in maps for name, value in own.items()}
    values = [str(value).casefold() for value in code.values]
    for order in (factor.name for factor in layout.factors if factor.shuffled):
        vignettes = combine([layout.vignettes[coded.rows]])
        places = np.full((vignettes.max(initial=-1) + 1, len(values)), -1)
        for vignette, row in enumerate(origins[coded.rows[firsts(vignettes)]].tolist()):
            shown = data.design.options(answers[row].record.vignette_id).get(order, ())
            names = [renamed.get(one.name, one.name).casefold() for one in shown]
            if len(set(names)) == len(names) and set(names) <= set(values):
                places[vignette, [values.index(name) for name in names]] = range(len(names))
        if (places >= 0).any():
            return replace(coded, positions=Positions(order, places[vignettes]))
    return coded
