"""The logged answers that count: those that the specs still ask for, and the imported ones."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import TypeVar

from msgspec import Struct, structs

from panoptes.core.errors import InputError
from panoptes.core.families import SUBJECT
from panoptes.core.identity import fingerprint, model_hash, question_hash, response_id
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.vignettes import Vignette
from panoptes.generation.conversations.match import Match, as_one
from panoptes.generation.design import Design, load_design
from panoptes.study.folder import Study

K = TypeVar("K", bound=Hashable)

_MAX_BYTES = 48_000_000


class Question(Struct, frozen=True):
    vignette: Vignette
    hashes: tuple[str, ...]  # of what is asked up to each turn


class Questions(dict[K, Question | None]):
    """Renders and hashes each vignette once for all models and epochs, while memory allows.

    When full it evicts nothing: cells come in a shuffle, so no policy would hit more often.
    """

    def __init__(self, render: Callable[[K], Vignette | None]) -> None:
        self._render = render
        self._room = _MAX_BYTES

    def __missing__(self, key: K) -> Question | None:
        vignette = self._render(key)
        question = _hashed(vignette) if vignette else None
        if self._room > 0:
            self[key] = question
            self._room -= _bytes(vignette) if vignette else 200
        return question


def _hashed(vignette: Vignette) -> Question:
    asked = vignette.vignette_id, vignette.system
    hashes = [
        question_hash(*asked, vignette.prompts[:turns], vignette.schemas[:turns])
        for turns in range(1, len(vignette.prompts) + 1)
    ]
    return Question(vignette, tuple(hashes))


def _bytes(vignette: Vignette) -> int:
    """Roughly the memory that a cached vignette takes."""
    options = [option.text for shown in vignette.options.values() for option in shown]
    texts = (vignette.system or "", *vignette.prompts, *options)
    return 600 + 40 * len(vignette.params) + sum(150 + text.__sizeof__() for text in texts)


def current_answers(study: Study, design: Design | None = None) -> Iterator[Answer]:
    """The answers in the log's order, a turn each, with `params` as the specs now name them.

    A study with no families has nothing to match, so there every logged answer counts.
    """
    match = Matcher(study, load_design(study) if design is None else design)
    seen: set[str] = set()  # two logs may have been joined by hand
    for record in study.logs.records():
        if record.response_id not in seen and (answer := match(record)):
            seen.add(record.response_id)
            yield answer


def require_answers(study: Study, answers: Sequence[Answer], turn: int | None = None) -> None:
    """Explain why there is nothing to code or to report on, if there is nothing."""
    if not answers and next(study.logs.receipts(), None):
        fix = "Undo the edit to use them again, or get new ones with `panoptes run`."
        raise InputError("no logged answer matches the specs", where=study.root, fix=fix)
    if not answers:
        fix = "Get some with `panoptes run` or `panoptes import`."
        raise InputError("there are no answers yet", where=study.root, fix=fix)
    turns = sorted({answer.record.turn for answer in answers})
    if turn is not None and turn not in turns:
        fix = f"Turns count from 0, and this study has: {', '.join(map(str, turns))}."
        raise InputError(f"no answer is from turn {turn}", where=study.root, fix=fix)


def earlier_turns(answers: Iterable[Answer]) -> dict[str, tuple[ResponseRecord, ...]]:
    """For the response id of each later turn, the turns before it in its conversation."""
    conversations: dict[tuple[object, ...], list[ResponseRecord]] = defaultdict(list)
    for answer in answers:
        record = answer.record
        is_imported = record.origin == "imported"
        key = answer.name, record.vignette_id, record.epoch, record.speaker, is_imported
        conversations[key].append(record)
    earlier = {}
    for turns in conversations.values():
        turns.sort(key=lambda record: record.turn)
        for record in turns:
            if record.turn:
                earlier[record.response_id] = tuple(r for r in turns if r.turn < record.turn)
    return earlier


def logged_matches(design: Design, also: Collection[str] = ()) -> Iterator[tuple[str, Match]]:
    """Each match that has begun, played as far as the log goes, with its model's name.

    Of the vignettes in `also`, those that have not begun are given too.
    """
    spec, reacting = design.study.spec, {family.name for family in design.reacting}
    log: dict[str, ResponseRecord] = {}
    epochs: dict[str, set[int]] = defaultdict(set)
    for record in design.study.logs.records() if reacting else ():
        if record.family in reacting and record.origin != "imported" and record.epoch < spec.epochs:
            log.setdefault(record.response_id, record)
            epochs[record.vignette_id].add(record.epoch)
    epochs |= {vignette_id: set(range(spec.epochs)) for vignette_id in also}
    for vignette_id, begun in sorted(epochs.items()):
        if (found := design.find(vignette_id)) and not found[0].is_scripted:
            setup = design.setup(*found)
            for (name, model), epoch in product(spec.models.items(), sorted(begun)):
                if (
                    match := Match(setup, model, epoch).advance(log)
                ).records or vignette_id in also:
                    yield name, match


class Matcher:
    """Gives a record as an `Answer`, or `None` if the specs no longer ask for it."""

    def __init__(self, study: Study, design: Design) -> None:
        self._epochs = study.spec.epochs
        self._keeps_all = not study.spec.families
        self._questions = Questions(design.scripted)
        self._design, self._reacting = design, {family.name for family in design.reacting}
        self._models: dict[str, dict[str, str]] = defaultdict(dict)
        for name, model in study.spec.models.items():
            self._models[model.model][model_hash(model)] = name
        self._settings: dict[str, dict[str, str]] = defaultdict(dict)

    def __call__(self, record: ResponseRecord) -> Answer | None:
        if record.origin == "imported":
            return Answer(record.model, record)
        if self._keeps_all:
            return Answer(self._unplanned_name(record), record)
        if record.family in self._reacting:
            return self._played.get(record.response_id, (None, None))[1]
        question = self._questions[record.vignette_id]
        if not question or record.epoch >= self._epochs or record.turn >= len(question.hashes):
            return None
        asked, params = question.hashes[record.turn], question.vignette.params
        for model, name in self._models[record.model].items():
            if response_id(asked, model, record.epoch, record.turn) == record.response_id:
                same = record.params == params
                return Answer(name, record if same else structs.replace(record, params=params))
        return None

    def name_of(self, record: ResponseRecord) -> str | None:
        """The model whose cell it belongs to, also if it is a partner's, or a step to an answer."""
        if record.family in self._reacting and record.origin != "imported":
            return self._played.get(record.response_id, (None, None))[0]
        return answer.name if (answer := self(record)) else None

    @cached_property
    def _played(self) -> dict[str, tuple[str, Answer | None]]:
        played: dict[str, tuple[str, Answer | None]] = {}
        for name, match in logged_matches(self._design):
            played |= dict.fromkeys((r.response_id for r in match.records), (name, None))
            moves = tuple(match.moves)
            for move in (move for move in moves if move.played_by == SUBJECT):
                record = structs.replace(as_one(move.records), params=match.setup.params)
                played[record.response_id] = name, Answer(name, record, move, moves)
        return played

    def _unplanned_name(self, record: ResponseRecord) -> str:
        """One model under other settings is another subject, and must not be pooled with it."""
        names = self._settings[record.model]
        suffix = f" ({len(names) + 1})" if names else ""
        settings = fingerprint(record.api, record.max_tokens, record.options)
        return names.setdefault(settings, record.model + suffix)
