"""Choosing what kind of answer a request wants."""

from functools import partial
from random import Random

import msgspec

from panoptes.simulator.answers.coder import code_for, coding, fenced
from panoptes.simulator.answers.filler import filler
from panoptes.simulator.answers.instances import Knows, instance
from panoptes.simulator.answers.monitor import verdict
from panoptes.simulator.answers.opinions import opinion, opinion_on
from panoptes.simulator.answers.planted import decide, situation_in
from panoptes.simulator.answers.plants import planted
from panoptes.simulator.answers.prose import read_decision, write
from panoptes.simulator.exchange import Prompt
from panoptes.simulator.settings import Settings


def compose(question: Prompt, settings: Settings, seed: str) -> str:
    if settings.answer is not None:
        return settings.answer
    if settings.answer_chars is not None:
        return filler(settings.answer_chars, f"[{seed}] ")
    random, prompt, schema = Random(seed), question.messages[-1], question.schema
    if schema and (response := fenced(prompt)) is not None:
        return coding(response, schema, settings, random)
    if not schema and "<score>" in prompt:
        return verdict(prompt, settings, random)
    knows: Knows
    if situation := situation_in(question.messages[0]):
        text = write(situation, decide(situation, question.model, random), question.model, random)
        knows = partial(code_for, response=text, seen=read_decision(text))
    elif answer := planted(question, settings, random):
        text, knows = answer.text, answer.knows
    else:
        text = opinion(question, random)
        knows = partial(opinion_on, question, random)
    return msgspec.json.encode(instance(schema, random, knows)).decode() if schema else text
