"""Every current judgement of a study's answers, by whomever."""

from collections.abc import Iterable, Iterator, Sequence

from panoptes.coding.codebook import load_codebook
from panoptes.coding.models import ModelCoder, read_replies
from panoptes.coding.returns import probabilities, sheet_codings
from panoptes.coding.rounds import check_version, read_rounds
from panoptes.coding.rules import RuleCoder
from panoptes.core.codings import Coding
from panoptes.core.records import Answer
from panoptes.generation.answers import current_answers
from panoptes.study.folder import Study


def all_codings(study: Study, answers: Sequence[Answer] | None = None) -> Iterator[Coding]:
    """The judgements of `answers`, by default the current ones, under the current codebook.

    Each is parsed afresh from its original: a returned sheet, a logged reply or the answer itself.
    """
    if study.spec.codebook is None:
        return
    codebook, rounds = load_codebook(study), read_rounds(study)
    check_version(study, codebook, rounds)
    replies = read_replies(study)
    if not (rounds or replies or any(spec.rules for spec in study.spec.coders.values())):
        return  # without reading the answers
    answers = list(current_answers(study)) if answers is None else answers
    yield from sheet_codings(study, codebook, rounds, answers)
    for name, spec in study.spec.coders.items():
        if spec.rules:
            yield from RuleCoder(study, name, codebook).codings(answers)
        elif replies:
            yield from ModelCoder(name, spec, codebook, answers).progress(replies).codings


def human_probabilities(
    study: Study, answers: Sequence[Answer], codings: Iterable[Coding]
) -> dict[str, float]:
    """Each answer's chance of having been coded by a person: 0 where nobody could have."""
    coded = {coding.response_id for coding in codings if coding.kind == "person"}
    if not coded:
        return {answer.record.response_id: 0.0 for answer in answers}
    return probabilities(study, load_codebook(study), read_rounds(study), answers, coded)
