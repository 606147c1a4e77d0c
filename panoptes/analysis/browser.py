"""The answers that the page carries, for its browser. They are bounded, so it can be mailed."""

from typing import Any

import numpy as np

from panoptes.analysis.dataset import Dataset
from panoptes.analysis.marks import UNCODED, UNRESOLVED, Marks
from panoptes.coding.values import written

MAX_ANSWERS = 2000
MAX_BYTES = 4_000_000
_LONGEST = 6000


def browsable(data: Dataset) -> dict[str, Any]:
    """All the answers or, if they are too many or too long, a seeded random sample."""
    prompts: dict[str, int] = {}
    chosen, room = {}, MAX_BYTES
    for row in np.random.default_rng(0).permutation(len(data.answers))[:MAX_ANSWERS].tolist():
        record = data.answers[row].record
        text = _cut(record.response)
        prompt = _cut(
            f"[system] {record.system}\n\n{record.prompt}" if record.system else record.prompt
        )
        room -= len(text.encode()) + (0 if prompt in prompts else len(prompt.encode()))
        if room < 0:
            break
        chosen[row] = text, prompts.setdefault(prompt, len(prompts))
    factors = (data.layout.model, *data.layout.factors)
    return {
        "total": len(data.answers),
        "fields": [
            *(f.name for f in factors),
            *(m.code.name for m in data.measured),
            "stop reason",
        ],
        "conditions": len(factors),
        "prompts": list(prompts),
        "answers": [
            {
                "id": record.response_id,
                "title": f"{record.vignette_id}, epoch {record.epoch}",
                "text": text,
                "prompt": prompt,
                "values": [
                    *([f.levels[f.codes[row]]] if f.codes[row] >= 0 else [] for f in factors),
                    *(_final(marks, row) for marks in data.measured),
                    [record.stop_reason],
                ],
                "coders": [line for marks in data.codes if (line := _coders(marks, row))],
            }
            for row, (text, prompt) in sorted(chosen.items())
            for record in [data.answers[row].record]
        ],
    }


def _cut(text: str) -> str:
    rest = len(text) - _LONGEST
    return text if rest <= 0 else f"{text[:_LONGEST]}\n[{rest:,} more characters are in the log]"


def _final(marks: Marks, row: int) -> list[str]:
    index = marks.final[row]
    if index in (UNCODED, UNRESOLVED):
        return ["(uncoded)" if index == UNCODED else "(unresolved)"]
    value = marks.values[index]
    return list(value) if isinstance(value, tuple) and value else [written(value)]


def _coders(marks: Marks, row: int) -> str:
    given = [
        f"{coder.name}{'' if coder.kind == 'person' else f' ({coder.kind})'} "
        + written(marks.values[indices[row]])[:200]
        for coder, indices in marks.by_coder.items()
        if indices[row] >= 0
    ]
    return f"{marks.code.name}: {', '.join(given)}" if given else ""
