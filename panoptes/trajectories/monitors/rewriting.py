"""Adding scores to an archive, one zip member at a time.

Inspect's writer would rebuild the whole archive in today's schema: it drops fields that it does not
know, fills in ones that were absent and starts a new journal. This changes only `scores`.
"""

import json
import warnings
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from inspect_ai.log import EvalSampleSummary  # importing Inspect also teaches `zipfile` zstd
from inspect_ai.scorer import Score

SampleKey = tuple[str, int]  # the id as text, and the epoch
NewScores = Mapping[SampleKey, Mapping[str, Score]]


def add_scores(source: Path, to: Path, scores: NewScores) -> None:
    """Write `source` again as `to`, with `scores` in their samples and summaries."""
    with ZipFile(source) as old, ZipFile(to, "w") as new, warnings.catch_warnings():
        # A sample that ran twice has two members of one name. The last counts, and both are kept.
        warnings.filterwarnings("ignore", "Duplicate name")
        new.comment = old.comment
        ended = "summaries.json" in old.namelist()
        summaries = "summaries.json" if ended else "_journal/summaries/"
        for member in old.infolist():
            name, content = member.filename, old.read(member)
            if name.endswith(".json") and member is old.getinfo(name):
                if name.startswith("samples/"):
                    content = _in_sample(content, scores)
                elif name.startswith(summaries):
                    content = _in_summaries(content, scores)
            new.writestr(copy(member), content)


def _in_sample(content: bytes, scores: NewScores) -> bytes:
    sample = json.loads(content)
    added = scores.get(_key(sample))
    return _encode(_with_scores(sample, added)) if added else content


def _in_summaries(content: bytes, scores: NewScores) -> bytes:
    rows = json.loads(content)
    changed = [
        _with_scores(row, _thinned(scores[_key(row)])) if _key(row) in scores else row
        for row in rows
    ]
    return content if changed == rows else _encode(changed)


def _key(sample: dict[str, Any]) -> SampleKey:
    return str(sample["id"]), sample["epoch"]


def _thinned(scores: Mapping[str, Score]) -> Mapping[str, Score]:
    """As Inspect shortens them for a summary."""
    return EvalSampleSummary(id=0, epoch=1, input="", target="", scores=dict(scores)).scores or {}


def _with_scores(sample: dict[str, Any], scores: Mapping[str, Score]) -> dict[str, Any]:
    added = {name: each.model_dump(mode="json", exclude_none=True) for name, each in scores.items()}
    return sample | {"scores": (sample.get("scores") or {}) | added}


def _encode(value: object) -> bytes:
    """Not msgspec: Inspect writes NaN and Infinity, which must survive."""
    return json.dumps(value, separators=(",", ":")).encode()
