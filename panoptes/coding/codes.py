"""The one table of a study's codes, the final codes, and the disagreements.

A judgement is kept by response, the text that was read, code, the code's definition, and coder. It
counts while that text is the answer and that definition is the codebook's, whatever else changes.
Each is parsed afresh from its original: a returned sheet, an import, a logged reply or the answer.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.codebook import AMBIGUOUS_TURN, turn_ambiguity
from panoptes.coding.imported import IMPORTED, imported_codings, read_imported
from panoptes.coding.model_coder import CoderLine, ModelCoder
from panoptes.coding.rendering import Renderer
from panoptes.coding.returns import SentRound
from panoptes.coding.rounds import KeyRow, checked_rounds, coded_shares
from panoptes.coding.rule_coder import RuleCoder
from panoptes.coding.sheet_reader import CodedRow, CodedSheet
from panoptes.coding.values import plain, written
from panoptes.core.codebook import (
    NOTHING_APPLIES,
    UNCODABLE,
    Code,
    Codebook,
    CoderKind,
    Coding,
    FinalCode,
    Place,
    Value,
    place_of,
)
from panoptes.core.records import Answer
from panoptes.core.text import counted, listed
from panoptes.study.folder import Study

FINAL_RULE = (
    "The final code is the adjudicator's; without one, the people's; where no person coded the "
    "response, a rule coder's; and otherwise the model coders'. If the coders who decide it do "
    "not all agree, it is missing."
)

_PRECEDENCE: tuple[CoderKind, ...] = ("adjudicator", "person", "rule", "model")


class _StoredRow(Struct, frozen=True, gc=False):
    """One row of a returned sheet, or of an import, which has no round and no key."""

    coding: Coding
    sent: SentRound | None = None
    row: KeyRow | None = None

    def is_of(self, answer: Answer) -> bool:
        """Return whether the row was coded from this very answer, and not another with its id."""
        return not (self.sent and self.row) or self.sent.showed(self.row, answer)


class CodeTable:
    """Every coder's judgements of one study's answers. `lines` yields the model coders' log."""

    def __init__(
        self,
        study: Study,
        codebook: Codebook,
        renderer: Renderer,
        lines: Callable[[], Iterable[CoderLine]],
    ) -> None:
        self.study, self.codebook, self.renderer = study, codebook, renderer
        self.rounds = checked_rounds(study, codebook)
        self.sent = [SentRound(study, round_, renderer) for round_ in self.rounds]
        self.imports = read_imported(study)
        self._lines = lines
        self._asked_of = cache(self._asked_in)
        self.model_coder = cache(self._model_coder)
        self.rule_coder = cache(lambda name: RuleCoder(renderer.options, name, codebook))
        now = codebook.definitions().items()
        self._current = {
            round_.name: frozenset(name for name, _ in now & round_.codebook.definitions().items())
            for round_ in self.rounds
        }

    def of(self, answer: Answer) -> list[Coding]:
        """Return every coder's judgements of an answer, with only the codes that count."""
        if not (asked := self.asked_of(answer)):
            return []
        found = self.stored(answer)
        for name, spec in self.study.spec.coders.items():
            if spec.rules:
                coding = self.rule_coder(name).coding(answer)
            else:
                coding = self.model_coder(name).standing(answer).coding
            if coding and self._withheld:
                coding = _with_only_codes(coding, asked)
            if coding and coding.codes and not (coding.simulated and self._has_real_model):
                found.append(coding)
        return found

    def stored(self, answer: Answer) -> list[Coding]:
        """Return an answer's codings from sheets and imports, with each coder's latest values."""
        if not (rows := self._stored.get(answer.record.response_id)):
            return []
        settled: set[tuple[str, CoderKind, str]] = set()
        found = []
        for stored in (one for one in reversed(rows) if one.is_of(answer)):
            coding = stored.coding
            whose = "" if coding.kind == "adjudicator" else coding.coder  # a code has one ruling
            counting = self._codes_that_count(stored, answer)
            names = [name for name in counting if (whose, coding.kind, name) not in settled]
            settled.update((whose, coding.kind, name) for name in names)
            if names:
                found.append(_with_only_codes(coding, names))
        return found[::-1]

    def asked_of(self, answer: Answer) -> tuple[str, ...]:
        """Return the names of the codes that apply to an answer."""
        return self._asked_of(place_of(answer))

    def current_codes(self, sent: SentRound) -> frozenset[str]:
        """Return the codes of a round that are still defined as they were when it went out."""
        return self._current[sent.round.name]

    @cached_property
    def in_use(self) -> list[SentRound]:
        """The rounds of coding sheets that asked for some code whose definition is unchanged.

        Simulated rounds drop out once a real person's sheet is back.
        """
        current = [sent for sent in self.sent if self.current_codes(sent)]
        real = [sent for sent in current if not sent.round.simulated]
        return real if any(s.round.kind == "person" and s.has_returns for s in real) else current

    @cached_property
    def _has_real_model(self) -> bool:
        """Whether a real model has coded, after which simulated ones no longer count."""
        names = (name for name, spec in self.study.spec.coders.items() if spec.model)
        return any(self.model_coder(name).has_real_replies for name in names)

    @cached_property
    def _withheld(self) -> set[str]:
        """The names of the codes whose `turn` is a different question in different conversations.

        They apply to no answer.
        """
        design, codes = self.renderer.design, self.codebook.codes
        if AMBIGUOUS_TURN in self.study.spec.allow:
            return set()
        return {code.name for code in codes if turn_ambiguity(design, code.turn, code.families)}

    def notes(self) -> list[Coding]:
        """Return the notes that people wrote on responses which they left uncoded."""
        return [
            _coding(sheet, CodedRow(blind_id, {}, {}, note))
            for _, sheet in self._returned()
            for blind_id, note in sheet.notes.items()
        ]

    def unused(self, answers: Iterable[Answer]) -> list[str]:
        """Return sentences that say which stored codes of `answers` cannot be used, and why.

        A code that has been given again since is not among them.
        """
        lost: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        kept = self._stored.keys() | self._outdated.keys()
        for answer in (answer for answer in answers if answer.record.response_id in kept):
            for coder, source, name, cause in self._unused(answer):
                lost[f"{coder} ({source})", cause][name] += 1
        return [
            f"{counted(names.total(), 'code')} of {listed(names)} from {who} "
            f"cannot be used: {cause}."
            for (who, cause), names in lost.items()
        ]

    def probabilities(
        self, answers: Sequence[Answer], codings: Sequence[Coding]
    ) -> dict[str | None, dict[str, float]]:
        """Return each answer's chance of being coded by a person, by code name and response id.

        The key `None` has the chance for any code. `codings` are those of all the `answers`. The
        chance is 0 where nobody could have been asked.
        """
        people = [coding for coding in codings if coding.kind == "person"]
        shares = cache(lambda populations, coded: coded_shares(populations, answers, coded))
        found: dict[str | None, dict[str, float]] = {}
        for code in (None, *self.codebook.codes):
            coded = frozenset(c.response_id for c in people if not code or code.name in c.codes)
            populations = tuple(self._populations(code, answers, codings)) if coded else ()
            found[code.name if code else None] = shares(populations, coded)
        return found

    def _populations(
        self, code: Code | None, answers: Sequence[Answer], codings: Sequence[Coding]
    ) -> Iterator[frozenset[str]]:
        """Yield the sets of response ids that decide an answer's chance of being coded by people.

        Examples are those that a round could have drawn, and those that an import coded. With no
        `code`, they are for any code.
        """
        drawn = [sent for sent in self.in_use if sent.round.kind == "person"]
        drawn = [sent for sent in drawn if not code or code.name in self.current_codes(sent)]
        # A round that repeats another inherits its chances, which earlier rounds had shaped.
        inherited = max((sent.round.recodes or 0 for sent in drawn), default=0)
        drawn += [
            sent
            for sent in self.sent
            if sent.round.number <= inherited and sent.round.kind == "person"
        ]
        yield from (sent.population for sent in drawn)
        for one in (one for one in self.imports if one.kind == "person"):
            names = one.current_codes(self.codebook, self.rounds)
            names &= {code.name} if code else names
            yield frozenset(key for key, cells in one.cells.items() if not names.isdisjoint(cells))
        if code and code.is_limited:
            yield frozenset(a.record.response_id for a in answers if code.applies_to(place_of(a)))
        if code and (rules := {sent.round.uncoded_by for sent in drawn} - {None}):
            read = (c for c in codings if c.coder in rules and code.name in c.codes)
            yield frozenset(coding.response_id for coding in read)

    def _asked_in(self, place: Place) -> tuple[str, ...]:
        """Return the names of the codes that apply at one family and turn."""
        return tuple(name for name in self.codebook.asked_of(place) if name not in self._withheld)

    def _model_coder(self, name: str) -> ModelCoder:
        """Return the study's model coder of this name, with its logged replies."""
        spec = self.study.spec.coders[name]
        return ModelCoder(name, spec, self.codebook, self.renderer, self._lines())

    def _codes_that_count(self, stored: _StoredRow, answer: Answer) -> list[str]:
        """Return the codes of a row that apply to its answer, and have not been redefined."""
        names = [name for name in self.asked_of(answer) if name in stored.coding.codes]
        return [n for n in names if n in self.current_codes(stored.sent)] if stored.sent else names

    def _returned(self) -> Iterator[tuple[SentRound, CodedSheet]]:
        """Yield each coder's sheet with its round, for the rounds in use that have any back."""
        return ((sent, sheet) for sent in self.in_use if sent.has_returns for sheet in sent.sheets)

    @cached_property
    def _stored(self) -> dict[str, list[_StoredRow]]:
        """The rows of imports and then of sheets, from first to last, by response id."""
        found = defaultdict(list)
        for coding in imported_codings(self.imports, self.codebook, self.rounds):
            found[coding.response_id].append(_StoredRow(coding))
        for sent, sheet in self._returned():
            for row in sheet.rows.values():
                entry = sheet.key[row.blind_id]
                found[entry.response_id].append(_StoredRow(_coding(sheet, row), sent, entry))
        return found

    @cached_property
    def _outdated(self) -> dict[str, list[tuple[str, str, str]]]:
        """The stored judgements whose code has since been redefined, by response id.

        Each is the coder, the name of the round or import, and the code's name.
        """
        found: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
        for one in self.imports:
            current = one.current_codes(self.codebook, self.rounds)
            for response_id, cells in one.cells.items():
                names = {name for name, cell in cells.items() if cell and name not in current}
                found[response_id] += [(one.coder, IMPORTED, name) for name in sorted(names)]
        for sent in self.sent:
            names = {code.name for code in sent.round.codebook.codes} - self.current_codes(sent)
            if names and sent.has_returns and not sent.round.simulated:
                for sheet in sent.sheets:
                    for row in sheet.rows.values():
                        given = ((sheet.coder, sent.round.name, n) for n in row.codes if n in names)
                        found[sheet.key[row.blind_id].response_id] += given
        return found

    def _unused(self, answer: Answer) -> list[tuple[str, str, str, str]]:
        """Return (coder, round, code name, reason) for each unusable stored code of an answer."""
        response_id = answer.record.response_id
        redefined = f"the code or the instructions have changed in codebook {self.codebook.version}"
        lost = [(*one, redefined) for one in self._outdated.get(response_id, ())]
        for stored in self._stored.get(response_id, ()):
            if not stored.is_of(answer):
                who, cause = stored.coding, "the answer that counts is not the text that was read"
                lost += [(who.coder, str(who.round), name, cause) for name in who.codes]
        if not lost:
            return []
        given = {name for coding in self.stored(answer) for name in coding.codes}
        return [one for one in lost if one[2] in self.asked_of(answer) and one[2] not in given]


def _coding(sheet: CodedSheet, row: CodedRow) -> Coding:
    """Return one row of a returned sheet as a coding of the response behind its blind id."""
    return Coding(
        response_id=sheet.key[row.blind_id].response_id,
        coder=sheet.coder,
        kind=sheet.round.kind,
        codes={name: plain(value) for name, value in row.codes.items()},
        anchors=row.anchors,
        notes=row.notes,
        simulated=sheet.round.simulated,
        round=sheet.round.name,
        targeted=sheet.round.uncoded_by is not None,
    )


def _with_only_codes(coding: Coding, names: Collection[str]) -> Coding:
    """Return a coding without the codes and quotes that are not among `names`."""
    if all(name in names for name in coding.codes):
        return coding
    return replace(
        coding,
        codes={name: value for name, value in coding.codes.items() if name in names},
        anchors={name: text for name, text in coding.anchors.items() if name in names},
    )


def final_codes(codebook: Codebook, codings: Iterable[Coding]) -> dict[str, dict[str, FinalCode]]:
    """Return the final codes by response id and code name, as `FINAL_RULE` decides them.

    A code that nobody gave is left out. Free text is never in dispute: it is joined with " | ".
    """
    given: dict[str, dict[str, list[tuple[CoderKind, Value]]]] = {}
    for coding in codings:
        own = given.setdefault(coding.response_id, defaultdict(list))
        for name, value in coding.codes.items():
            own[name].append((coding.kind, value))
    return {
        response_id: {c.name: final for c in codebook.codes if (final := settle(c, own[c.name]))}
        for response_id, own in given.items()
    }


def settle(code: Code, given: Sequence[tuple[CoderKind, Value]]) -> FinalCode | None:
    """Return one code's final value, from the highest-ranking kind of coder that gave one.

    Its `value` is None if those coders disagree. The result is None if nobody gave the code.
    """
    for kind in _PRECEDENCE:
        values = list(dict.fromkeys(value for whose, value in given if whose == kind))
        if code.kind == "text" and values:  # in an order that does not depend on the coders'
            texts = sorted(str(value) for value in values if value != UNCODABLE)
            return FinalCode(" | ".join(texts) or UNCODABLE, kind)
        if values:
            return FinalCode(values[0] if len(values) == 1 else None, kind)
    return None


def open_disputes(codebook: Codebook, codings: Sequence[Coding]) -> dict[str, dict[str, list[str]]]:
    """Return the values on which people disagree with no ruling, by response id and code.

    They are sorted, so as not to tell who gave which. A model's codes are never among them.
    """
    people = [coding for coding in codings if coding.kind in ("person", "adjudicator")]
    final = final_codes(codebook, people)
    given: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for coding in people:
        for name, value in coding.codes.items():
            if final[coding.response_id][name].value is None:
                cell = NOTHING_APPLIES if value == () else written(value)
                given[coding.response_id][name].add(cell)
    return {
        response_id: {c.name: sorted(values[c.name]) for c in codebook.codes if c.name in values}
        for response_id, values in given.items()
    }
