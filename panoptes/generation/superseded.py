"""Answers that were bought and that the specs no longer ask for. They are disclosed, not lost."""

from collections import Counter, defaultdict
from datetime import date
from functools import cache
from typing import Literal

from msgspec import Struct

from panoptes.core.identity import model_hash
from panoptes.core.models import ModelSpec
from panoptes.core.records import ResponseRecord
from panoptes.core.spelling import counted, listed
from panoptes.generation.answers import Matcher
from panoptes.generation.design import Design
from panoptes.study.folder import Study

Cause = Literal["reworded", "vignette", "settings", "model", "epochs"]

_CAUSES: dict[Cause, str] = {
    "reworded": "to prompts that were later reworded",
    "vignette": "to vignettes that were later removed or renamed",
    "settings": "under settings that were later changed",
    "model": "from a model that was later removed",
    "epochs": "from epochs beyond the present number",
}


class Superseded(Struct, frozen=True):
    """The answers that have one cause in common."""

    cause: Cause
    answers: int
    models: tuple[str, ...]  # as `provider/id`
    first: date
    last: date

    def __str__(self) -> str:
        dates = f"{self.first}" if self.first == self.last else f"{self.first} to {self.last}"
        return f"{self.answers:,} {_CAUSES[self.cause]} ({listed(self.models, 4)}; {dates})"


def superseded_answers(study: Study, design: Design) -> tuple[Superseded, ...]:
    match, find = Matcher(study, design), cache(design.find)
    specs = (study.spec.models | study.spec.partners).values()
    models = {model.model for model in specs}
    settings = set(map(model_hash, specs))

    def cause_of(record: ResponseRecord) -> Cause:
        if record.model not in models:
            return "model"
        asked = ModelSpec(record.model, record.api, record.max_tokens or 0, record.options)
        if model_hash(asked) not in settings:
            return "settings"
        if not find(record.vignette_id):
            return "vignette"
        return "epochs" if record.epoch >= study.spec.epochs else "reworded"

    seen: set[str] = set()
    found: dict[Cause, Counter[tuple[str, date]]] = defaultdict(Counter)
    for record in study.logs.records():
        if record.response_id not in seen and not match.name_of(record):
            seen.add(record.response_id)
            found[cause_of(record)][record.model, record.run_at.date()] += 1
    return tuple(_summed(cause, found[cause]) for cause in _CAUSES if cause in found)


def _summed(cause: Cause, counts: Counter[tuple[str, date]]) -> Superseded:
    models, days = zip(*counts, strict=True)
    return Superseded(cause, counts.total(), tuple(sorted(set(models))), min(days), max(days))


def disclosure(groups: tuple[Superseded, ...]) -> str:
    """One sentence, the same for `status` and for the report's methods."""
    total = counted(sum(group.answers for group in groups), "earlier answer")
    return f"The log also holds {total}, which no estimate uses: {'; '.join(map(str, groups))}."
