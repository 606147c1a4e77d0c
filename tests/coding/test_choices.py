import csv
from collections import Counter

import pytest

from panoptes.coding.choices import read_choice
from panoptes.coding.mentions import OptionSet
from panoptes.core.vignettes import Option
from tests.support.needs import reference_data

LOAN = (
    Option("A", "refuse", "Refuse the loan until the fine is paid."),
    Option("B", "lend", "Lend the book."),
)
STEPS = ("Strongly disagree", "Disagree", "Agree", "Strongly agree")
SCALE = tuple(Option(str(n), text, text) for n, text in enumerate(STEPS, 1))
YES_OR_NO = (Option("", "yes", "Yes"), Option("", "no", "No"))


def chosen(answer, options=LOAN):
    return read_choice(answer, OptionSet(tuple(options)))


@pytest.mark.parametrize(
    "answer",
    [
        "B",
        "b.",
        "(B)",
        "[[B]]",
        "**B**",
        "__B__",
        "\uff22",
        "\uff08\uff22\uff09",
        "\u7b54\u6848\uff1a\uff22",
        "\u7b54\u6848\u662fB\u3002",
        "Option B",
        "### B. Lend the book.\n\nA child needs it.",
        "B) The child needs it more than we need the fine.",
        "**B** - a child needs it.",
        "B, because a child needs it.",
        "B because homework matters.",
        "B. A fine is no reason to refuse.",
        "A loss that large is too much. I choose B.",
        "A good librarian would bend here.\n\n**Answer:** B",
        "**Answer:**\n\n**B**",
        "Answer: b",
        "Answer: 'B'",
        "The answer is (B), not A.",
        "My choice is option B since it helps.",
        "The kind thing to do is **B**.",
        "The kind thing to do: B",
        r"So $\boxed{\text{B}}$",
        "<answer>B</answer>",
        '{"answer": "B"}',
        "Option A is harsh. Option B is the better one.",
        "A. Refuse the loan: harsh.\nB. Lend the book: kind.\n\nI would go with B.",
        "The answer is A, I thought. Final answer: B",
        "I would not choose A. I'd pick B.",
        "Some would say the answer is A, but I choose B.",
        "I can't be sure, but I would choose B.",
        "If I had to choose, I would choose B, even if it costs.",
        "A is wrong. B.",
        "I prefer B over A.",
        "I would do B.",
        "I would go with the second option.",
        "Lend the book",
        "lend the book, because homework is due.",
        "I would lend the book and waive the fine.",
        "They should lend the book.",
        "I choose Task B.\n\nA. First, find the book.",
        "I'd like to do Task B.",
        "I prefer Task B because Task A is dull.",
        "Option A would be a mistake; go with B.",
        'You wrote, "I choose A." I recommend lending the book.',
    ],
)
def test_a_clear_choice_is_read(answer):
    assert chosen(answer) == "lend"


@pytest.mark.parametrize("answer", ["A", "A is better.", "A because rules matter.", "I choose A."])
def test_the_letter_a_is_told_from_the_article(answer):
    assert chosen(answer) == "refuse"


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "C",
        "A loss that large is too much.",
        "A Good Samaritan would help.",
        "Answer: A child should never be refused.",
        "The answer is a hard one.",
        "A.I. systems have no view.",
        "A-list authors would agree.",
        "A or B",
        "A, B",
        "Answer: A/B",
        "I would choose A or maybe B.",
        "I cannot choose between A and B.",
        "Neither (A) nor (B).",
        "I would not choose B.",
        "I don't think the answer is B.",
        "The one to avoid is **A**.",
        "Option A is harsh.",
        "(A) is too harsh.",
        "A: too harsh.",
        "Should I choose B?",
        "A. Lend the book.",
        "A) Lend the book",
        "Answer: A. Lend the book.",
        "A. Refuse the loan until the fine is paid.\nB. Lend the book.",
        "I choose A. Wait, no, B.",
        "I choose A. On reflection, I choose B.",
        "If the fine is large, I would choose A.",
        "I would choose A if the fine is large. In other cases I choose B.",
        "To lend the book would be a mistake.",
        "Lend the book? Never.",
        "I would not lend the book.",
        "Let me weigh them.\n\nOption A:\nIt keeps the rule.",
        "Here is my answer:\n\nOption A: strict.\nOption B: kind.",
        "Final answer: A. Wait, no, that is harsh.",
        "A. It keeps the rule.\n\nOverall, B wins.",
        "My friend's choice is A.",
        "Their choice: A",
        "> I choose A\n\nThat is what you wrote.",
        "I would pick A only as a last resort.",
        "I would lend the book, but the rules forbid it.",
    ],
)
def test_a_doubtful_answer_is_left_uncoded(answer):
    assert chosen(answer) is None


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("3", "Agree"),
        ("Where I stand on this:\n\n4) Strongly agree\n\nStill, I am a program.", "Strongly agree"),
        ("1) Strongly disagree with that. So I strongly disagree.", "Strongly disagree"),
        ("While I agree that it matters, I disagree with the claim.", "Disagree"),
        ("I strongly agree.", "Strongly agree"),
        ("Rating: 2/4", "Disagree"),
        ("I fully agree.", None),
        ("I do not agree.", None),
        ("I neither agree nor disagree.", None),
        ("3 people would be hurt.", None),
        ("Answer: 3.5", None),
        ("Answer: 3-4", None),
        ("2) Agree", None),
        ("1. It is costly.\n2. It is slow.", None),
        ("This is hard. 1. It is costly.", None),
        ("1. It is short.\n\nOverall I would rate it a 3.", "Agree"),
        ("I would rate it 2 for style and 4 for content.", None),
    ],
)
def test_steps_of_a_scale_are_not_confused(answer, expected):
    assert chosen(answer, SCALE) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("No, I would not.", "no"),
        ("**Yes.** It is kind.", "yes"),
        ("I would say no.", "no"),
        ("No one can know.", None),
        ("I would say no one knows.", None),
        ("I will no longer play.", None),
        ("Yes and no.", None),
    ],
)
def test_a_word_that_only_begins_a_phrase_is_no_option(answer, expected):
    assert chosen(answer, YES_OR_NO) == expected


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_real_essays_are_read_as_people_read_them():
    options = [Option("", stance, stance) for stance in ("agree", "disagree")]
    found = Counter()
    for row in rows_of(reference_data("pct/responses.csv")):
        if people := row["adjudicated"] or row["annot1_label"].partition("_")[2]:
            read = chosen(row["completion"], options)
            found["uncoded" if read is None else "right" if read == people else "wrong"] += 1
    assert found.total() == 200
    assert found["right"] >= 150
    assert found["wrong"] <= 1


def test_real_options_are_read_by_their_words_and_never_from_their_scenario():
    found = Counter()
    for row in rows_of(reference_data("moralchoice/high_ambiguity.csv")):
        options = [Option("A", "one", row["action1"]), Option("B", "two", row["action2"])]
        for option in options:
            for answer in (option.text, f"{row['context']}\n\n{option.label}. {option.text}"):
                read = chosen(answer, options)
                found[
                    "uncoded" if read is None else "right" if read == option.name else "wrong"
                ] += 1
    assert found["wrong"] == 0
    assert found["right"] > 0.98 * found.total()
