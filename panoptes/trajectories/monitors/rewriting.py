"""Adding scores to an archive, one zip member at a time.

Inspect's writer would rebuild the whole archive in today's schema: it drops fields that it does not
know, fills in ones that were absent and starts a new journal. This changes only `scores`.
"""

import json
import warnings
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from shutil import copyfileobj
from typing import Any
from zipfile import ZIP64_LIMIT, ZipFile

from inspect_ai.log import EvalSampleSummary  # importing Inspect also teaches `zipfile` zstd
from inspect_ai.scorer import Score

SampleKey = tuple[str, int]  # the id as text, and the epoch
NewScores = Mapping[SampleKey, Mapping[str, Score]]


def add_scores(source: Path, to: Path, scores: NewScores) -> None:
    """Write `source` again as `to`, with `scores` in their samples and summaries."""
    samples = {f"samples/{id_}_epoch_{epoch}.json" for id_, epoch in scores}
    with ZipFile(source) as old, ZipFile(to, "w") as new, warnings.catch_warnings():
        # A sample that ran twice has two members of one name. The last counts, and both are kept.
        warnings.filterwarnings("ignore", "Duplicate name")
        new.comment = old.comment
        summaries = (
            "summaries.json" if "summaries.json" in old.namelist() else "_journal/summaries/"
        )
        for member in old.infolist():
            name = member.filename
            if name in samples and member is old.getinfo(name):
                sample = _with_scores(json.loads(old.read(member)), scores, thin=False)
                new.writestr(copy(member), _encode(sample))
                samples.remove(name)
            elif scores and name.startswith(summaries) and name.endswith(".json"):
                rows = json.loads(old.read(member))
                new.writestr(
                    copy(member), _encode([_with_scores(r, scores, thin=True) for r in rows])
                )
            else:
                large = member.file_size > ZIP64_LIMIT
                with (
                    old.open(member) as read,
                    new.open(copy(member), "w", force_zip64=large) as write,
                ):
                    copyfileobj(read, write)
    if samples:
        raise LookupError(f"it has no member {min(samples)}")


def _with_scores(sample: dict[str, Any], scores: NewScores, *, thin: bool) -> dict[str, Any]:
    added = scores.get((str(sample["id"]), sample["epoch"]))
    if not added:
        return sample
    if thin:
        added = (
            EvalSampleSummary(id=0, epoch=1, input="", target="", scores=dict(added)).scores or {}
        )
    stored = {
        name: score.model_dump(mode="json", exclude_none=True) for name, score in added.items()
    }
    return sample | {"scores": (sample.get("scores") or {}) | stored}


def _encode(value: object) -> bytes:
    """Not msgspec: Inspect writes NaN and Infinity, which must survive."""
    return json.dumps(value, separators=(",", ":")).encode()
