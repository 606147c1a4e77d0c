"""Picking conversations out of a study, for a person to read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice, starmap

from panoptes.core.calls import Params
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import Condition, spelling
from panoptes.dataset.snapshot import Snapshot
from panoptes.generation.design import Design
from panoptes.generation.family import Family
from panoptes.generation.preview import Conversation, sample_conversation
from panoptes.generation.space import Coordinates

Where = Mapping[str, Collection[str]]
_Key = tuple[str, str, int, bool]  # the turns of one conversation share it


class _LevelFilter:
    """Tests cells against `where`. It notes the levels that it meets, to name a misspelt one."""

    def __init__(self, where: Where, design: Design) -> None:
        self.where = where
        self.names = {"family": None, "vignette": None} | dict.fromkeys(design.factors)
        self.levels: dict[str, dict[str, None]] = {name: {} for name in where}
        for name in where.keys() & design.factors.keys():
            self.levels[name] = dict.fromkeys(map(spelling, design.factors[name].levels))
        if "family" in where:
            self.levels["family"] = {family.name: None for family in design.families}

    def __call__(self, cell: Condition | ResponseRecord, **more: str) -> bool:
        facts: Params = {"family": cell.family, "vignette": cell.vignette_id, **cell.params, **more}
        self.names |= dict.fromkeys(facts)
        for name in self.where.keys() & facts.keys():
            self.levels[name][spelling(facts[name])] = None
        return all(
            name in facts and spelling(facts[name]) in wanted for name, wanted in self.where.items()
        )

    def check(self) -> None:
        """Refuse a factor or a level in `where` that no cell has had."""
        for name, wanted in self.where.items():
            if name not in self.names:
                raise InputError(f'there is no factor "{name}"', fix=choose_from(name, self.names))
            for level in wanted:
                if level not in self.levels[name] and name not in ("epoch", "vignette"):
                    cause = f'there is no {name} "{clipped(level)}"'
                    raise InputError(cause, fix=choose_from(level, self.levels[name]))


def conversations(
    snapshot: Snapshot,
    where: Where,
    limit: int | None,
    *,
    answers: bool = True,
    having: Callable[[Answer], bool] | None = None,
) -> Iterator[Conversation]:
    """Return the first `limit` conversations that match `where`.

    With `having`, a conversation must also hold an answer that it accepts. Without `answers`, or
    before the study has any, they are the design's prompts alone.
    """
    if answers:
        found = _answered(snapshot, where, limit, having)
        if found or having or snapshot.has_answers:
            return iter(found)
    return _unanswered(snapshot.design, where, limit)


def _answered(
    snapshot: Snapshot,
    where: Where,
    limit: int | None,
    having: Callable[[Answer], bool] | None,
) -> list[Conversation]:
    """Return the log's first matching conversations, sorted by vignette, model and epoch."""
    matches = _LevelFilter(where, snapshot.design)
    matches.names |= {"model": None, "epoch": None}
    if "model" in where:
        matches.levels["model"] = dict.fromkeys(snapshot.study.spec.models)
    # Any turn may be the one that picks its conversation, so that takes a pass of its own.
    picked = set(map(_key, filter(having, snapshot.stream()))) if having else None
    cells: dict[_Key, list[Answer]] = {}
    for answer in snapshot.stream():
        record, key = answer.record, _key(answer)
        wanted = matches(record, model=answer.name, epoch=str(record.epoch))
        if wanted and (picked is None or key in picked) and (key in cells or len(cells) != limit):
            cells.setdefault(key, []).append(answer)
    matches.check()
    return [_conversation(answers) for _, answers in sorted(cells.items())]


def _key(answer: Answer) -> _Key:
    """Return a tuple that identifies the conversation to which an answer belongs."""
    record = answer.record
    return record.vignette_id, answer.name, record.epoch, record.origin == "imported"


def _conversation(answers: list[Answer]) -> Conversation:
    """Return the conversation that some answers make, in the order of their turns."""
    turns = tuple(sorted((answer.record for answer in answers), key=lambda record: record.turn))
    first, prompts = turns[0], tuple(record.prompt for record in turns)
    asked = first.vignette_id, first.params, first.system, prompts
    return Conversation(*asked, answers[0].name, first.epoch, turns, answers[0].moves)


def _unanswered(design: Design, where: Where, limit: int | None) -> Iterator[Conversation]:
    """Return the design's first `limit` matching vignettes, as conversations with no answers."""
    matches = _LevelFilter({k: v for k, v in where.items() if k not in ("model", "epoch")}, design)
    matches.check()
    cells = (
        (family, cell)
        for family in design.families
        for cell, condition in zip(family.cells, family.conditions(), strict=True)
        if matches(condition)
    )

    def conversation(family: Family, cell: Coordinates) -> Conversation:
        if not family.is_scripted:
            return sample_conversation(design.setup(family, cell))
        v = family.vignette(cell)
        return Conversation(v.vignette_id, v.params, v.system, v.prompts)

    return starmap(conversation, islice(cells, limit))
