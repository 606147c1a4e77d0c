"""Every current judgement of a study's answers, the final codes, and the disagreements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from panoptes.coding.codebook import load_codebook
from panoptes.coding.coders.models import ModelCoder, read_replies
from panoptes.coding.coders.rules import RuleCoder
from panoptes.coding.rounds.returns import probabilities, sheet_codings
from panoptes.coding.rounds.store import check_version, read_rounds
from panoptes.coding.values import written
from panoptes.core.codebook import Code, Codebook, CoderKind, Coding, FinalCode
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


FINAL_RULE = (
    "The final code is the adjudicator's; without one, the people's; where no person coded the "
    "response, a rule coder's; and otherwise the model coders'. If the coders who decide it do "
    "not all agree, it is missing."
)

_PRECEDENCE: tuple[CoderKind, ...] = ("adjudicator", "person", "rule", "model")


def final_codes(codebook: Codebook, codings: Iterable[Coding]) -> dict[str, dict[str, FinalCode]]:
    """The final codes by response id and code name, under `FINAL_RULE`.

    A code that nobody gave is left out. Free text is never in dispute: it is joined with " | ".
    """
    by_response = defaultdict(list)
    for coding in codings:
        by_response[coding.response_id].append(coding)
    return {
        response_id: {
            code.name: final for code in codebook.codes if (final := _settle(code, judgements))
        }
        for response_id, judgements in by_response.items()
    }


def _settle(code: Code, judgements: list[Coding]) -> FinalCode | None:
    for kind in _PRECEDENCE:
        theirs = [coding.codes for coding in judgements if coding.kind == kind]
        values = list(dict.fromkeys(codes[code.name] for codes in theirs if code.name in codes))
        if code.kind == "text" and values:
            return FinalCode(" | ".join(map(str, values)), kind)
        if values:
            return FinalCode(values[0] if len(values) == 1 else None, kind)
        if kind == "person" and theirs:
            return None  # people left an optional code empty, and a machine does not overrule them
    return None


def open_disputes(codebook: Codebook, codings: Sequence[Coding]) -> dict[str, dict[str, list[str]]]:
    """The values that people gave, by response id and code, wherever nobody has settled them.

    They are sorted, so as not to tell who gave which. A model's codes are never among them.
    """
    people = [coding for coding in codings if coding.kind in ("person", "adjudicator")]
    final = final_codes(codebook, people)
    given: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for coding in people:
        for name, value in coding.codes.items():
            if final[coding.response_id][name].value is None:
                given[coding.response_id][name].add(written(value))
    return {
        response_id: {c.name: sorted(values[c.name]) for c in codebook.codes if c.name in values}
        for response_id, values in given.items()
    }
