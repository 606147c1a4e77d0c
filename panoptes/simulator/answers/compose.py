"""Choosing what kind of answer a request wants."""

from panoptes.simulator.answers.filler import filler
from panoptes.simulator.exchange import Question
from panoptes.simulator.settings import Settings


def compose(question: Question, settings: Settings, seed: str) -> str:
    if settings.answer is not None:
        return settings.answer
    return filler(300 if settings.answer_chars is None else settings.answer_chars, f"[{seed}] ")
