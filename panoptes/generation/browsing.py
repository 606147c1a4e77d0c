"""Picking conversations out of a study, for a person to read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice

from msgspec import Struct

from panoptes.core.calls import Params
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.spelling import choose_from, clipped
from panoptes.core.vignettes import Condition, spelling
from panoptes.generation.answers import current_answers
from panoptes.generation.design import Design, load_design
from panoptes.study.folder import Study

Where = Mapping[str, Collection[str]]
_Key = tuple[str, str, int, bool]  # the turns of one conversation share it


class Conversation(Struct, frozen=True):
    """One cell: its prompts, and the `answers` to them so far. Before any, it has no `model`."""

    vignette_id: str
    params: Params
    system: str | None
    prompts: tuple[str, ...]
    model: str | None = None
    epoch: int | None = None
    answers: tuple[ResponseRecord, ...] = ()


class _Filter:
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
        for name, wanted in self.where.items():
            if name not in self.names:
                raise InputError(f'there is no factor "{name}"', fix=choose_from(name, self.names))
            for level in wanted:
                if level not in self.levels[name] and name not in ("epoch", "vignette"):
                    cause = f'there is no {name} "{clipped(level)}"'
                    raise InputError(cause, fix=choose_from(level, self.levels[name]))


def conversations(
    study: Study,
    where: Where,
    limit: int | None,
    *,
    answers: bool = True,
    having: Callable[[Answer], bool] | None = None,
) -> Iterator[Conversation]:
    """The first `limit` that match `where` and, if it is given, are `having` a certain answer.

    Without `answers`, or before the study has any, they are the design's prompts alone.
    """
    design = load_design(study)
    if answers:
        found = _answered(study, design, where, limit, having)
        if found or having or next(current_answers(study, design), None):
            return iter(found)
    return _unanswered(design, where, limit)


def _answered(
    study: Study,
    design: Design,
    where: Where,
    limit: int | None,
    having: Callable[[Answer], bool] | None,
) -> list[Conversation]:
    """The first matching conversations in the log, sorted by vignette, model and epoch."""
    matches = _Filter(where, design)
    matches.names |= {"model": None, "epoch": None}
    if "model" in where:
        matches.levels["model"] = dict.fromkeys(study.spec.models)
    # Any turn may be the one that picks its conversation, so that takes a pass of its own.
    picked = set(map(_key, filter(having, current_answers(study, design)))) if having else None
    cells: dict[_Key, list[ResponseRecord]] = {}
    for answer in current_answers(study, design):
        record, key = answer.record, _key(answer)
        wanted = matches(record, model=answer.name, epoch=str(record.epoch))
        if wanted and (picked is None or key in picked) and (key in cells or len(cells) != limit):
            cells.setdefault(key, []).append(record)
    matches.check()
    return [_conversation(key[1], records) for key, records in sorted(cells.items())]


def _key(answer: Answer) -> _Key:
    record = answer.record
    return record.vignette_id, answer.name, record.epoch, record.origin == "imported"


def _conversation(model: str, records: list[ResponseRecord]) -> Conversation:
    turns = tuple(sorted(records, key=lambda record: record.turn))
    first, prompts = turns[0], tuple(record.prompt for record in turns)
    return Conversation(
        first.vignette_id, first.params, first.system, prompts, model, first.epoch, turns
    )


def _unanswered(design: Design, where: Where, limit: int | None) -> Iterator[Conversation]:
    """The first `limit` matching vignettes of the design."""
    matches = _Filter({k: v for k, v in where.items() if k not in ("model", "epoch")}, design)
    matches.check()
    vignettes = (
        family.vignette(cell)
        for family in design.families
        for cell, condition in zip(family.cells, family.conditions(), strict=True)
        if matches(condition)
    )
    return (
        Conversation(v.vignette_id, v.params, v.system, v.prompts) for v in islice(vignettes, limit)
    )
