import re
from collections import Counter
from types import SimpleNamespace

from panoptes.coding.rule_coder import OptionReader
from panoptes.coding.rules import RuleReader
from panoptes.coding.values import fold, plain
from panoptes.core.answers import read_answer
from panoptes.core.vignettes import Option
from tests.coding.generated_answers import QUESTIONS, generate
from tests.coding.studies import record_of


def reader_of(question):
    if question.code.order:
        options = tuple(Option(label, text, text) for label, text in question.words.items())
        shown = SimpleNamespace(of=lambda *_: options, labels=lambda *_: set(question.words))
        return OptionReader(shown, question.code, question.rule, "the rule")
    reader = RuleReader(None, question.code, question.rule, "the rule")
    if question.words:  # as an order would show them
        shown = tuple(Option(label, label, text) for label, text in question.words.items())
        reader._options = lambda vignette_id: shown
    return reader


def is_as_if_on_purpose(answer, record, value):
    """Whether a cut left the very words of an answer that was cut short on purpose.

    No reader can tell "A" from the start of "A loss", or "Answer: B." from the start of
    "Answer: B. Wait, no."
    """
    text = read_answer(record).text.strip()
    (only, *more) = value if isinstance(value, tuple) else (value,)
    is_bare = not more and fold(text) == fold(str(only))
    is_bare |= answer.question == "drawn" and text.split()[-1] == only  # the C of "Candidate A"
    is_before_the_turn = value == answer.opens_with and not re.search(r" (or|if) |Wait, no", text)
    return answer.stop_reason != "end" and (is_bare or is_before_the_turn)


def outcomes(count, seed):
    readers = {name: reader_of(question) for name, question in QUESTIONS.items()}
    for answer in generate(count, seed):
        record = record_of(answer.text, stop_reason=answer.stop_reason)
        value = readers[answer.question](record)
        if value is None:
            yield "missed" if answer.is_plain else "left", answer, None
        elif plain(value) == answer.value:
            yield "read" if answer.is_plain else "read from its opening", answer, value
        elif is_as_if_on_purpose(answer, record, plain(value)):
            yield "as if on purpose", answer, value
        else:
            yield "wrong", answer, value


def test_no_code_of_20_000_is_wrong_and_nearly_all_plain_answers_are_read():
    found = list(outcomes(20_000, seed=1))
    assert [(answer, value) for kind, answer, value in found if kind == "wrong"] == []
    for name in QUESTIONS:
        counts = Counter(kind for kind, answer, _ in found if answer.question == name)
        assert counts["read"] >= 0.95 * (counts["read"] + counts["missed"]) > 500, name
    assert sum(kind == "read from its opening" for kind, _, _ in found) > 300
