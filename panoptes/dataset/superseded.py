"""Answers that were bought and that the specs no longer ask for. They are disclosed, not lost."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from functools import cache
from typing import Literal

from msgspec import Struct

from panoptes.core.records import ResponseRecord, model_hash
from panoptes.core.text import counted, listed
from panoptes.generation.design import Design
from panoptes.study.log_index import AnswerIndex
from panoptes.study.placement import Histories, LoggedLine

Cause = Literal["reworded", "vignette", "settings", "model", "epochs", "history", "simulated"]

_CAUSES: dict[Cause, str] = {
    "reworded": "to prompts that were later reworded",
    "vignette": "to vignettes that were later removed or renamed",
    "settings": "under settings that were later changed",
    "model": "from a model that was later removed",
    "epochs": "from epochs beyond the present number",
    "history": "that follow another answer than the one that counts",
    "simulated": "from the simulator, which are never pooled with real ones",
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


def superseded_answers(
    design: Design,
    log: AnswerIndex,
    rows: Sequence[int],
    epochs: Mapping[str, int],
    stranded: Collection[int],
) -> tuple[Superseded, ...]:
    """Say why each of the log's `rows` does not count, given each model's planned `epochs`."""
    spec, find, histories = design.study.spec, cache(design.find), Histories(log)
    specs = spec.models | spec.partners
    models = {model.model for model in specs.values()}
    planned = {model_hash(model): epochs.get(name, spec.epochs) for name, model in specs.items()}
    lacking = set(stranded)
    has_real_answers = any(
        not each.isdisjoint(("live", "batch")) for each in log.origins_of.values()
    )

    def cause_of(row: int, record: ResponseRecord) -> Cause:
        if record.origin == "simulated" and has_real_answers:
            return "simulated"
        if record.model not in models:
            return "model"
        if (asked := model_hash(record.settings)) not in planned:
            return "settings"
        if not find(record.vignette_id):
            return "vignette"
        if record.epoch >= planned[asked]:
            return "epochs"
        if row in lacking or (log.versions and follows_another(row, record)):
            return "history"
        return "reworded"

    def follows_another(row: int, record: ResponseRecord) -> bool:
        earlier = histories.before(LoggedLine(log.starts[row], record))
        return any(log.starts[log.row(one.record.response_id)] != one.start for one in earlier)

    found: dict[Cause, Counter[tuple[str, date]]] = defaultdict(Counter)
    records = log.read((log.starts[row] for row in rows), ResponseRecord)
    for row, record in zip(rows, records, strict=True):
        found[cause_of(row, record)][record.model, record.run_at.date()] += 1
    return tuple(_summed(cause, found[cause]) for cause in _CAUSES if cause in found)


def _summed(cause: Cause, counts: Counter[tuple[str, date]]) -> Superseded:
    models, days = zip(*counts, strict=True)
    return Superseded(cause, counts.total(), tuple(sorted(set(models))), min(days), max(days))


def disclosure(groups: tuple[Superseded, ...]) -> str:
    """Return the sentence that `status` and the report's methods both print."""
    total = counted(sum(group.answers for group in groups), "earlier answer")
    return f"The log also holds {total}, which no estimate uses: {'; '.join(map(str, groups))}."
