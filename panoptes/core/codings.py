"""Judgements of responses, once they are joined to their keys."""

from typing import Literal

from msgspec import Struct

from panoptes.core.codebook import Value

CoderKind = Literal["person", "adjudicator", "rule", "model"]


class Coding(Struct, frozen=True, kw_only=True):
    """One coder's judgement of one response. A code that they did not give is not in `codes`."""

    response_id: str
    coder: str
    kind: CoderKind
    codes: dict[str, Value]
    anchors: dict[str, str] = {}  # by the code's name
    notes: str = ""
    simulated: bool = False
    round: str | None = None  # None for model and rule coders
    # The chance that any person coded this response, over all rounds. None for models and rules.
    probability: float | None = None


class FinalCode(Struct, frozen=True, gc=False):
    """`value` is None where the coders of `source` disagree and nobody has settled it."""

    value: Value | None
    source: CoderKind
