"""What a coder, whether a person or a model, is shown of an answer."""

from collections.abc import Iterator, Sequence

from panoptes.coding.anchors import quotes
from panoptes.coding.masking import masker
from panoptes.core.codebook import Codebook
from panoptes.core.coders import Show
from panoptes.core.records import Answer, ResponseRecord
from panoptes.generation.answers import earlier_turns
from panoptes.generation.design import load_design
from panoptes.study.folder import Study

_MOST_INSPECTED = 200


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


def unseen_options(study: Study, answers: Sequence[Answer], show: Show) -> Iterator[str]:
    """A warning where "B" stands for different options, and coders cannot see for which."""
    if show == "prompt" or not any(family.orders for _, family in study.families()):
        return
    design = load_design(study)
    for answer in answers[:: len(answers) // _MOST_INSPECTED + 1]:
        vignette = design.find(answer.record.vignette_id)
        for order, options in vignette.options.items() if vignette else ():
            if not any(quotes(option.text, answer.record.response) for option in options):
                yield (
                    f"{order} moves the options around, and some responses do not repeat the one "
                    "they chose. Coders cannot tell what a letter stood for without the prompt."
                )
                return


def _exchange(record: ResponseRecord) -> str:
    return f"Question: {record.prompt.rstrip()}\n\nAnswer: {record.response.rstrip()}"
