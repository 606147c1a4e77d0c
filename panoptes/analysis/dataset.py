"""A study's current answers and their codes, read once and turned into arrays."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.conditions import layout_of
from panoptes.analysis.groups import Bools, Floats, Ints
from panoptes.analysis.layout import FEW_LEVELS, POOLED, Layout, factor_of
from panoptes.coding.codes import CodeTable, settle
from panoptes.coding.rendering import of_turn
from panoptes.coding.values import written
from panoptes.core.codebook import (
    NOTHING_APPLIES,
    UNCODABLE,
    Code,
    Codebook,
    CoderKind,
    Coding,
    Value,
)
from panoptes.core.errors import InputError, Problem, RefusedError
from panoptes.core.records import Answer
from panoptes.core.specs import Primary
from panoptes.dataset.answers import Gap
from panoptes.dataset.checks import primary_problem
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.design import Design
from panoptes.study.folder import Study
from panoptes.study.toml import place

# What an array of judgements holds in place of an index into the code's values.
UNCODED = -1
UNRESOLVED = -2
DECLINED = -3  # the coder said that the response cannot be coded
INAPPLICABLE = -4  # the coder said that nothing applies, where the code is a rating or a number

PEOPLE: tuple[CoderKind, ...] = ("person", "adjudicator")

Source = Literal["human", "model", "corrected"]


class Coder(Struct, frozen=True, order=True):
    """One person, rule or model that gave codes."""

    kind: CoderKind
    name: str


class OutcomeScale(Struct, frozen=True):
    """The outcomes of one code: a 0-or-1 column for each value, or one column for a number."""

    code: str
    outcomes: tuple[str, ...]
    bounds: tuple[float, float] = (0, 1)
    numeric: bool = False  # a rating or a number, whose mean is taken
    mirrored: bool = False  # two exclusive values, so each outcome is 1 minus the other


class Judgements(Struct, frozen=True, kw_only=True):
    """What every coder said of one code, for every response.

    Each array of judgements holds an index into `values`, or one of the negative marks above.
    """

    code: Code
    values: tuple[Value, ...]  # the codebook's; or the sets, numbers or texts that coders gave
    asked: Bools  # whether the code applies to the response's family and turn
    probabilities: Floats  # that it was drawn at random for people, and coded
    by_coder: dict[Coder, Ints]
    final: Ints
    decided_by: Sequence[CoderKind | None]
    targeted: Bools  # people coded it only because a rule could not, so it is of no random sample
    human: Ints  # what people settled on
    machine: Ints  # what rules and models did

    @property
    def scale(self) -> OutcomeScale:
        """Return this code's `OutcomeScale`: its outcomes' names and the range of their scores."""
        return scale_of(self.code)

    @property
    def written(self) -> list[str]:
        """Return each of `values` as a coder would write it."""
        return [written(value, self.code) for value in self.values]

    @property
    def tuples(self) -> list[tuple[Value, ...]]:
        """Return each of `values` as a tuple of what it names: for a ranking, best first."""
        return [value if isinstance(value, tuple) else (value,) for value in self.values]

    def outcomes(self, indices: Ints) -> Floats:
        """Return the scores of the values at `indices`, with a column for each outcome."""
        if self.scale.numeric:
            return np.array(self.values, dtype=float)[indices, None]
        table = [[one in named for one in self.code.values] for named in self.tuples]
        return np.array(table, float).reshape(len(table), len(self.code.values))[indices]


def scale_of(code: Code) -> OutcomeScale:
    """Return the outcomes that are estimated for a code, with the range of their scores."""
    name = code.name
    if code.kind == "ordinal":
        return OutcomeScale(
            name, (name,), (int(code.values[0]), int(code.values[-1])), numeric=True
        )
    if code.kind == "number":
        lowest = -math.inf if code.min is None else code.min
        highest = math.inf if code.max is None else code.max
        return OutcomeScale(name, (name,), (lowest, highest), numeric=True)
    mirrored = code.kind == "nominal" and len(code.values) == 2
    return OutcomeScale(name, tuple(f"{name}={value}" for value in code.values), mirrored=mirrored)


def uncodable_outcome(code: str) -> str:
    """Return the name of the outcome that counts the answers which gave a code no value."""
    return f"{code}={UNCODABLE}"


def _code_arrays(
    table: CodeTable,
    codings: Sequence[Coding],
    answers: Sequence[Answer],
    probabilities: Mapping[str | None, Floats],
) -> tuple[Judgements, ...]:
    """Return each code's judgements as arrays. `codings` are of `answers`, which give the rows."""
    rows = {answer.record.response_id: row for row, answer in enumerate(answers)}
    theirs = defaultdict(list)
    for coding in codings:
        theirs[Coder(coding.kind, coding.coder)].append(coding)
    asked = [table.asked_of(answer) for answer in answers]
    people = [coding for coding in codings if coding.kind == "person"]

    def among(codings: Iterable[Coding]) -> Bools:
        """Return whether each answer has one of `codings`."""
        return np.bincount([rows[one.response_id] for one in codings], minlength=len(rows)) > 0

    def judgements(code: Code) -> Judgements:
        """Return what each coder said of `code`, and the values that they settle on."""
        name, index = code.name, _ValueNumbers(code, len(rows))
        by_coder = {
            coder: index({rows[c.response_id]: c.codes[name] for c in own if name in c.codes})
            for coder, own in sorted(theirs.items())
        }
        human, person = index.settled({c: by_coder[c] for c in by_coder if c.kind in PEOPLE})
        machine, automatic = index.settled(
            {c: by_coder[c] for c in by_coder if c.kind not in PEOPLE}
        )
        given = [coding for coding in people if name in coding.codes]
        if code.kind == "nominal" and NOTHING_APPLIES in index.values:
            code = replace(
                code, values=(*code.values, NOTHING_APPLIES), definitions=(*code.definitions, "")
            )
        return Judgements(
            code=code,
            values=tuple(index.values),
            asked=np.array([name in names for names in asked], dtype=bool),
            probabilities=probabilities[name],
            by_coder=by_coder,
            final=np.where(human == UNCODED, machine, human),
            decided_by=np.where(human == UNCODED, automatic, person).tolist(),
            targeted=among(given) & ~among(coding for coding in given if not coding.targeted),
            human=human,
            machine=machine,
        )

    return tuple(map(judgements, table.codebook.codes))


class _ValueNumbers:
    """Gives each value of one code an index: first the codebook's, then others as they turn up."""

    def __init__(self, code: Code, size: int) -> None:
        """Start with the codebook's values of `code`, for arrays of `size` responses."""
        self._code, self._size = code, size
        self.values: list[Value] = [] if code.kind == "multiple" else list(code.values)
        marks: dict[Value | None, int] = {None: UNRESOLVED, UNCODABLE: DECLINED}
        if code.kind in ("ordinal", "number"):
            marks[NOTHING_APPLIES] = INAPPLICABLE
        self._known = marks | {value: index for index, value in enumerate(self.values)}

    def __call__(self, given: Mapping[int, Value]) -> Ints:
        """Return an array of judgements, from the value that a coder gave at each row."""
        array = np.full(self._size, UNCODED)
        array[list(given)] = list(map(self._number, given.values()))
        return array

    def settled(self, by_coder: Mapping[Coder, Ints]) -> tuple[Ints, np.ndarray]:
        """Return the index of each answer's final value, and the kind of coder that decided it."""
        if not by_coder:
            return np.full(self._size, UNCODED), np.full(self._size, None)
        # Rows that were coded alike are settled once.
        patterns: dict[tuple[int, ...], int] = {}
        coded = zip(*(indices.tolist() for indices in by_coder.values()), strict=True)
        which = [patterns.setdefault(pattern, len(patterns)) for pattern in coded]
        values = {number: value for value, number in self._known.items() if value is not None}
        finals = [
            settle(
                self._code,
                [(c.kind, values[n]) for c, n in zip(by_coder, one, strict=True) if n != UNCODED],
            )
            for one in patterns
        ]
        numbers = np.array([self._number(final.value) if final else UNCODED for final in finals])
        kinds = np.array([final.source if final else None for final in finals], dtype=object)
        return numbers[which], kinds[which]

    def _number(self, value: Value | None) -> int:
        """Return a value's index, adding it if it is new. "No value" and the like are negative."""
        if value not in self._known and value is not None:
            self._known[value] = len(self.values)
            self.values.append(value)
        return self._known[value]


class Dataset(Struct, frozen=True, kw_only=True):
    """A study's answers, layout and codes. Every array has a row for each of `answers`."""

    snapshot: Snapshot
    turn: int | None
    cluster: str | None  # as the command chose it, in place of the study's
    answers: Sequence[Answer]
    layout: Layout
    gaps: Sequence[Gap]
    codebook: Codebook | None
    codings: Sequence[Coding]
    codes: tuple[Judgements, ...]
    probabilities: Floats  # that people coded the response

    @property
    def study(self) -> Study:
        """Return the study that the answers belong to."""
        return self.snapshot.study

    @property
    def design(self) -> Design:
        """Return the study's design."""
        return self.snapshot.design

    @property
    def measured(self) -> list[Judgements]:
        """Return the codes that have outcomes to estimate, which is all but free text."""
        return [judged for judged in self.codes if judged.code.kind != "text"]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn off Python's garbage collector for the length of a block.

    A report makes millions of objects and next to no cycles, and searching for some is slow.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@collector_paused()
def load_dataset(
    snapshot: Snapshot, *, turn: int | None = None, cluster: str | None = None
) -> Dataset:
    """Return a study's current answers and codes as arrays, for one `turn` or for all.

    `cluster` overrides what the study's `[analysis]` says.
    """
    study, design, everything = snapshot.study, snapshot.design, snapshot.require_answers(turn)
    models = factor_of("model", (answer.name for answer in everything), study.spec.models).levels
    if POOLED in models:
        cause = f'an imported model is called "{POOLED}", which in a report means every model'
        raise InputError(cause, where=study.root, fix="Import it under another name.")
    everything_in_order = _sorted_answers(everything, models)
    answers = of_turn(everything_in_order, turn)
    layout = layout_of(study, design, everything_in_order, cluster)

    codebook = snapshot.codebook if study.spec.codebook else None
    every_coding = snapshot.codings
    ids = dict.fromkeys(answer.record.response_id for answer in answers)
    codings = every_coding if turn is None else [c for c in every_coding if c.response_id in ids]

    shares = snapshot.code_table.probabilities(everything, every_coding) if codebook else {}
    chances = {code: np.fromiter(map(found.get, ids), float) for code, found in shares.items()}
    codes = _code_arrays(snapshot.code_table, codings, answers, chances) if codebook else ()

    return Dataset(
        snapshot=snapshot,
        turn=turn,
        cluster=cluster,
        answers=answers,
        layout=layout if turn is None else layout.only(layout.turns == turn),
        gaps=snapshot.gaps(turn),
        codebook=codebook,
        codings=codings,
        codes=codes,
        probabilities=chances.get(None, np.zeros(len(ids))),
    )


def _sorted_answers(answers: Sequence[Answer], models: Sequence[str]) -> list[Answer]:
    """Return the answers by model, vignette, epoch and turn. Imports keep their file's order.

    The log is in the order in which answers happened to arrive, which must not change a report.
    """
    ranks = {name: rank for rank, name in enumerate(models)}

    def key(answer: Answer) -> tuple[int, bool, str, int, int]:
        """Return what an answer is sorted by. One model's imports all tie."""
        record = answer.record
        if record.origin == "imported":
            return ranks[answer.name], True, "", 0, 0
        return ranks[answer.name], False, record.vignette_id, record.epoch, record.turn

    return sorted(answers, key=key)


def primary_problems(snapshot: Snapshot, layout: Layout) -> dict[Primary, Problem]:
    """Return the `Problem` of each primary test that names something unknown or cannot be made."""
    study, problems = snapshot.study, {}
    for number, primary in enumerate(study.spec.analysis.primary):
        where = place(study.path, "analysis", "primary", number, "effect")
        for factor in layout.factors:
            if factor.name not in primary.factors:
                continue
            is_trend = factor.numbers is not None and not primary.factors[1]
            if factor.sampled:
                cause = f"{factor.name} counts as sampled, and a sample's levels are not compared"
                fix = "Under [analysis], set `sampled` to a list that leaves it out."
                problems[primary] = Problem("unknown-test", where, cause, fix)
            elif len(factor.levels) > FEW_LEVELS and not (is_trend or factor.shuffled):
                cause = f"{factor.name} has more than {FEW_LEVELS} levels, too many for this test"
                fix = "Name a factor that groups its levels."
                problems[primary] = Problem("unknown-test", where, cause, fix)
        if problem := primary_problem(snapshot, primary):
            problems[primary] = problem
    return problems


def require_primaries(snapshot: Snapshot, layout: Layout) -> tuple[Primary, ...]:
    """Return the declared tests, or raise `RefusedError` if any test cannot be made."""
    if layout.unit_problem:
        raise RefusedError([layout.unit_problem])
    if problems := primary_problems(snapshot, layout):
        raise RefusedError(list(problems.values()))
    return snapshot.study.spec.analysis.primary
