"""Each code's judgements as arrays, and the scores that each source of codes gives."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from panoptes.analysis.correction import corrected
from panoptes.analysis.layout import Floats, Ints, Scale, Scores, Source
from panoptes.coding.codings import final_codes
from panoptes.core.codebook import Code, Codebook, CoderKind, Coding, FinalCode, Value

UNCODED = -1
UNRESOLVED = -2

PEOPLE: tuple[CoderKind, ...] = ("person", "adjudicator")


class Coder(Struct, frozen=True, order=True):
    kind: CoderKind
    name: str


class Marks(Struct, frozen=True):
    """One code. Each array holds, per response, an index into `values`, or one of the above."""

    code: Code
    values: tuple[Value, ...]  # the codebook's; or the sets or texts that coders gave
    by_coder: dict[Coder, Ints]
    final: Ints
    decided_by: Sequence[CoderKind | None]
    human: Ints
    machine: Ints

    @property
    def scale(self) -> Scale:
        name, values = self.code.name, self.code.values
        if self.code.kind == "ordinal":
            return Scale(name, (name,), (int(values[0]), int(values[-1])), ordinal=True)
        mirrored = self.code.kind == "nominal" and len(values) == 2
        return Scale(name, tuple(f"{name}={value}" for value in values), mirrored=mirrored)

    def outcomes(self, indices: Ints) -> Floats:
        """A row for each of `indices`, and a column for each outcome of the scale."""
        if self.code.kind == "ordinal":
            return np.array(self.values, dtype=float)[indices, None]
        sets = [value if isinstance(value, tuple) else (value,) for value in self.values]
        table = np.array([[one in chosen for one in self.code.values] for chosen in sets], float)
        return table.reshape(len(sets), len(self.code.values))[indices]

    def scores(self, source: Source, indices: Ints, weights: Floats | None = None) -> Scores:
        rows = np.flatnonzero(indices >= 0)
        kept = np.ones(len(rows)) if weights is None else weights[rows]
        return Scores(source, self.scale, rows, self.outcomes(indices[rows]), kept)


def all_marks(
    codebook: Codebook, codings: Sequence[Coding], rows: Mapping[str, int]
) -> tuple[Marks, ...]:
    """`rows` gives each response's place, by its id."""
    people = final_codes(codebook, (one for one in codings if one.kind in PEOPLE))
    machines = final_codes(codebook, (one for one in codings if one.kind not in PEOPLE))
    finals = (machines | people, people, machines)  # no machine overrules a person
    theirs = defaultdict(list)
    for coding in codings:
        theirs[coding.kind, coding.coder].append(coding)
    by_coder = {Coder(*key): theirs[key] for key in sorted(theirs)}
    return tuple(_marks(code, by_coder, finals, rows) for code in codebook.codes)


def _marks(
    code: Code,
    codings: Mapping[Coder, Sequence[Coding]],
    finals: Sequence[Mapping[str, Mapping[str, FinalCode]]],
    rows: Mapping[str, int],
) -> Marks:
    known: dict[Value, int] = {}
    if code.kind != "multiple":
        known = {value: index for index, value in enumerate(code.values)}

    def indices(given: Mapping[str, Value | None]) -> Ints:
        array = np.full(len(rows), UNCODED)
        array[[rows[response_id] for response_id in given]] = [
            UNRESOLVED if value is None else known.setdefault(value, len(known))
            for value in given.values()
        ]
        return array

    name = code.name
    by_coder = {
        coder: indices({one.response_id: one.codes[name] for one in own if name in one.codes})
        for coder, own in codings.items()
    }
    final, human, machine = (
        indices({key: codes[name].value for key, codes in settled.items() if name in codes})
        for settled in finals
    )
    kinds = {key: codes[name].source for key, codes in finals[0].items() if name in codes}
    decided_by = [kinds.get(response_id) for response_id in rows]
    return Marks(code, tuple(known), by_coder, final, decided_by, human, machine)


def sources(marks: Marks, probabilities: Floats) -> Iterator[Scores]:
    """The scores that exist for a code, the most trustworthy first."""
    weights = 1 / np.where(probabilities > 0, probabilities, 1)
    human = marks.scores("human", marks.human, weights)
    model = marks.scores("model", marks.machine)
    sampled = marks.human != UNCODED
    unchecked = (marks.machine >= 0) & ~sampled & (probabilities > 0)
    # An optional code has no value on some responses, so there is no mean over all to correct.
    if sampled.any() and unchecked.any() and not marks.code.optional:
        yield corrected(_with_disputes(marks, weights), model, probabilities > 0)
    more_by_people = sampled.sum() >= len(model.rows)
    ranked = (human, model) if more_by_people else (model, human)
    yield from (scores for scores in ranked if len(scores.rows))


def _with_disputes(marks: Marks, weights: Floats) -> Scores:
    """People's scores, averaged where they disagree: leaving those out would not be at random."""
    rows = np.flatnonzero(marks.human != UNCODED)
    settled = marks.human[rows]
    total = np.zeros((len(rows), len(marks.scale.outcomes)))
    voices = np.zeros((len(rows), 1))
    for coder, indices in marks.by_coder.items():
        if coder.kind in PEOPLE:
            given = indices[rows] >= 0
            total[given] += marks.outcomes(indices[rows][given])
            voices[given] += 1
    values = total / voices
    values[settled >= 0] = marks.outcomes(settled[settled >= 0])
    return Scores("human", marks.scale, rows, values, weights[rows])
