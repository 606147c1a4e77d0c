"""What a coder, whether a person or a model, is shown of an answer."""

from collections.abc import Sequence

from panoptes.coding.masking import masker
from panoptes.core.codebook import Codebook
from panoptes.core.coders import Show
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.generation.answers import earlier_turns


class Stimuli:
    def __init__(self, codebook: Codebook, answers: Sequence[Answer], show: Show) -> None:
        self.mask = masker(codebook, answers)
        self._show = show
        self._earlier = earlier_turns(answers) if show == "prompt" else {}

    def response(self, answer: Answer) -> str:
        return self.mask(answer.record.response)

    def prompt(self, answer: Answer) -> str | None:
        """The question, if coders are to see it, after any earlier turns of its conversation."""
        if self._show != "prompt":
            return None
        earlier = [_exchange(turn) for turn in self._earlier.get(answer.record.response_id, ())]
        question = f"Question: {answer.record.prompt}" if earlier else answer.record.prompt
        return self.mask("\n\n".join([*earlier, question]))


def of_turn(answers: Sequence[Answer], turn: int | None) -> Sequence[Answer]:
    """The answers to one turn, or to all."""
    return answers if turn is None else [a for a in answers if a.record.turn == turn]


def require_answers(answers: Sequence[Answer], turn: int | None, where: object) -> None:
    if not answers:
        raise InputError(
            "there are no answers to code",
            where=where,
            fix="Get some with `panoptes run` or `panoptes import`.",
        )
    turns = sorted({answer.record.turn for answer in answers})
    if turn is not None and turn not in turns:
        raise InputError(
            f"no answer is from turn {turn}",
            where=where,
            fix=f"Turns count from 0, and this study has: {', '.join(map(str, turns))}.",
        )


def _exchange(record: ResponseRecord) -> str:
    return f"Question: {record.prompt.rstrip()}\n\nAnswer: {record.response.rstrip()}"
