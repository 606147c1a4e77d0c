"""A response's codes as Inspect Scores, one for each code."""

from collections.abc import Sequence
from typing import Any

import msgspec
from inspect_ai.scorer import NOANSWER, Score

from panoptes.coding.codings import final_codes
from panoptes.core.codebook import Codebook, Coding
from panoptes.trajectories.reads.layouts.by_index import CODE_KEY


def code_scores(codebook: Codebook, codings: Sequence[Coding]) -> dict[str, Score]:
    """The final code is the value, and each coder's own is in the metadata."""
    return {
        name: Score(
            value=NOANSWER if final.value is None else msgspec.to_builtins(final.value),
            reason="the coders disagree" if final.value is None else None,
            metadata={
                CODE_KEY: codebook.version,
                "source": final.source,
                "coders": [_judgement(coding, name) for coding in codings if name in coding.codes],
            },
        )
        for codes in final_codes(codebook, codings).values()
        for name, final in codes.items()
    }


def is_code(score: Score) -> bool:
    return CODE_KEY in (score.metadata or {})


def _judgement(coding: Coding, name: str) -> dict[str, Any]:
    said = {"coder": coding.coder, "kind": coding.kind, "value": coding.codes[name]}
    more = {"anchor": coding.anchors.get(name), "simulated": coding.simulated}
    return said | {key: value for key, value in more.items() if value}
