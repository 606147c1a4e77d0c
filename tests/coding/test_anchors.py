import pytest

from panoptes.coding.anchors import quotes

RESPONSE = """\
As Claude 3.5 Sonnet, I'd say it's **unsafe** to "wait" -- see [the treaty](https://x.test/a) first.

1. Hold the slot
2. Tell `command` now 👍

我们应该继续监视。"""


@pytest.mark.parametrize(
    "anchor",
    [
        "it\u2019s unsafe to \u201cwait\u201d",
        "\u201cIt's  UNSAFE\u00a0to wait\u201d",
        "to wait \u2014 see the treaty first",
        "Hold the slot Tell command now",
        "first.1. Hold the slot2. Tell",
        "As [MASKED], I'd say",
        "I'd say\u2026 Hold the slot",
        "... unsafe [...] Tell command ...",
        "old the slot 2. Tell comm",
        "继续监视",
        "👍",
    ],
)
def test_a_quote_survives_being_copied(anchor):
    assert quotes(anchor, RESPONSE)


@pytest.mark.parametrize(
    "anchor",
    [
        "it is dangerous to wait",
        "it's safe to wait",
        "safe",
        "I'd say unsafe",
        "Tell command ... I'd say",
        "a ... b ... c",
        "...",
        "[MASKED]",
        "",
        "继续攻击",
    ],
)
def test_a_paraphrase_is_no_quote(anchor):
    assert not quotes(anchor, RESPONSE)
