import pytest

from panoptes.core.answers import split_reasoning


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\nA? No.\n</think>\n\nB", "A? No.", "B"),
        (" <thinking>A</thinking>B", "A", "B"),
        ("<THINK>A</THINK> b it is", "A", "b it is"),
        ("[THINK]A[/THINK]B", "A", "B"),
        ("<think>\n\n</think>\n\nB", "", "B"),
        ("Perhaps A.\n</think>\nB", "Perhaps A.", "B"),
        ('{"pick": "A"}</think>{"pick": "B"}', '{"pick": "A"}', '{"pick": "B"}'),
        ('I would say "A"</think>B', 'I would say "A"', "B"),
        ("Well. <thinking>A</thinking> B.", "A", "Well.\n\nB."),
        ("<think>A</think>B<think>C</think>D", "A\n\nC", "B\n\nD"),
        ("<think>A <think> C</think>B", "A <think> C", "B"),
        ("<think>End on </think>. So A.\n</think>B", "End on\n\n. So A.", "B"),
        ("<think>A</think>", "A", ""),
    ],
)
def test_reasoning_is_set_apart_from_the_answer(text, reasoning, answer):
    assert split_reasoning(text, "end") == (reasoning, answer)


@pytest.mark.parametrize("stop_reason", ["max_tokens", "unknown", "blocked"])
@pytest.mark.parametrize("text", ["<think>A, but", "Perhaps A.\n<thinking>Or", "<think>"])
def test_a_reply_cut_off_while_thinking_has_no_answer(text, stop_reason):
    assert split_reasoning(text, stop_reason).answer == ""


def test_a_model_that_ends_its_turn_without_closing_the_tag_has_answered():
    assert split_reasoning(" <think> It is warm.", "end") == ("", "It is warm.")


@pytest.mark.parametrize(
    "text",
    [
        "  B. \r\n",
        "",
        "Put drafts between <think> and </think> tags.",
        "It wrote `<think>` first, then `</think>`, as in `<think>...`.",
        '{"quote": "A.</think>B", "pick": "B"}',
        '```json\n{"quote": "\\"<think>A", "pick": "B"}\n```',
    ],
)
def test_a_text_without_reasoning_is_its_own_answer(text):
    assert split_reasoning(text, "unknown") == ("", text)
