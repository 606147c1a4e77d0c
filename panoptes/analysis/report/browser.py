"""The answers that the page carries, for its browser. They are bounded, so it can be mailed."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from panoptes.analysis.data.codes import DECLINED, UNCODED, UNRESOLVED, Judgements
from panoptes.analysis.data.dataset import Dataset
from panoptes.coding.values import written
from panoptes.core.answers import split_reasoning, with_tool_calls
from panoptes.core.codebook import UNCODABLE
from panoptes.study.logs.images import ImageStore

MAX_ANSWERS = 2000
MAX_BYTES = 4_000_000
MAX_IMAGE_BYTES = 10_000_000
_LONGEST = 6000
_ABSENT = {UNCODED: "(uncoded)", UNRESOLVED: "(unresolved)", DECLINED: UNCODABLE}


def browsable(data: Dataset) -> dict[str, Any]:
    """All the answers or, if they are too many or too long, a seeded random sample."""
    prompts: dict[str, int] = {}
    chosen, room = {}, MAX_BYTES
    for row in np.random.default_rng(0).permutation(len(data.answers))[:MAX_ANSWERS].tolist():
        record = data.answers[row].record
        reasoning, text = map(_cut, split_reasoning(record.response, record.stop_reason))
        text = with_tool_calls(text, record.tool_calls)
        prompt = _cut(
            f"[system] {record.system}\n\n{record.prompt}" if record.system else record.prompt
        )
        room -= len((reasoning + text).encode()) + (
            0 if prompt in prompts else len(prompt.encode())
        )
        if room < 0:
            break
        chosen[row] = reasoning, text, prompts.setdefault(prompt, len(prompts))
    factors = (data.layout.model, *data.layout.factors)
    return {
        "total": len(data.answers),
        "fields": [
            *(f.name for f in factors),
            *(judged.code.name for judged in data.measured),
            "stop reason",
        ],
        "conditions": len(factors),
        "prompts": list(prompts),
        "images": dict(_images(data, sorted(chosen))),
        "answers": [
            {
                "id": record.response_id,
                "title": f"{record.vignette_id}, epoch {record.epoch}",
                "text": text,
                "reasoning": reasoning,
                "prompt": prompt,
                "images": record.images,
                "values": [
                    *([f.levels[f.codes[row]]] if f.codes[row] >= 0 else [] for f in factors),
                    *(_final(judged, row) for judged in data.measured),
                    [record.stop_reason],
                ],
                "coders": [line for judged in data.codes if (line := _coders(judged, row))],
            }
            for row, (reasoning, text, prompt) in sorted(chosen.items())
            for record in [data.answers[row].record]
        ],
    }


def _images(data: Dataset, rows: Iterable[int]) -> Iterator[tuple[str, str]]:
    """As many as fit, by SHA-256."""
    store, room = ImageStore(data.study.logs), MAX_IMAGE_BYTES
    for digest in dict.fromkeys(each for row in rows for each in data.answers[row].record.images):
        if (path := store.path(digest)) and path.stat().st_size <= room:
            room -= path.stat().st_size
            yield digest, store.read(digest).url


def _cut(text: str) -> str:
    rest = len(text) - _LONGEST
    return text if rest <= 0 else f"{text[:_LONGEST]}\n[{rest:,} more characters are in the log]"


def _final(judged: Judgements, row: int) -> list[str]:
    if not judged.asked[row]:
        return []
    if (index := judged.final[row]) < 0:
        return [_ABSENT[index]]
    value = judged.values[index]
    return list(value) if isinstance(value, tuple) and value else [written(value, judged.code)]


def _coders(judged: Judgements, row: int) -> str:
    given = [
        f"{coder.name}{'' if coder.kind == 'person' else f' ({coder.kind})'} "
        + (UNCODABLE if index == DECLINED else written(judged.values[index], judged.code)[:200])
        for coder, indices in judged.by_coder.items()
        if (index := indices[row]) != UNCODED
    ]
    return f"{judged.code.name}: {', '.join(given)}" if given else ""
