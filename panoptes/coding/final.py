"""One code for each response, out of many coders' judgements."""

from collections import defaultdict
from collections.abc import Iterable

from panoptes.core.codebook import Code, Codebook
from panoptes.core.codings import CoderKind, Coding, FinalCode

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
