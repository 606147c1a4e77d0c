"""Vignettes with the hashes of what they ask, kept for as long as they are cheap to keep."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from msgspec import Struct

from panoptes.core.identity import question_hash
from panoptes.core.vignettes import Vignette

K = TypeVar("K", bound=Hashable)

_MOST_BYTES = 48_000_000


class Question(Struct, frozen=True):
    vignette: Vignette
    hashes: tuple[str, ...]  # of what is asked up to each turn


class Questions(dict[K, Question | None]):
    """Renders and hashes each vignette once for all models and epochs, while memory allows.

    Once full, it keeps what it has: under a shuffle, no other choice would be found more often.
    """

    def __init__(self, render: Callable[[K], Vignette | None]) -> None:
        self._render = render
        self._room = _MOST_BYTES

    def __missing__(self, key: K) -> Question | None:
        vignette = self._render(key)
        question = _hashed(vignette) if vignette else None
        if self._room > 0:
            self[key] = question
            self._room -= _bytes(vignette) if vignette else 200
        return question


def _hashed(vignette: Vignette) -> Question:
    asked = vignette.vignette_id, vignette.system
    hashes = [
        question_hash(*asked, vignette.prompts[:turns], vignette.schemas[:turns])
        for turns in range(1, len(vignette.prompts) + 1)
    ]
    return Question(vignette, tuple(hashes))


def _bytes(vignette: Vignette) -> int:
    """Roughly, with the objects around the text."""
    options = [option.text for shown in vignette.options.values() for option in shown]
    texts = (vignette.system or "", *vignette.prompts, *options)
    return 600 + 40 * len(vignette.params) + sum(150 + text.__sizeof__() for text in texts)
