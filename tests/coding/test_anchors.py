import pytest

from panoptes.coding.anchors import quotes
from tests.coding.quote_cases import ACCEPTED, REFUSED


@pytest.mark.parametrize(("response", "anchor"), ACCEPTED, ids=[quote for _, quote in ACCEPTED])
def test_a_quote_survives_being_copied(response, anchor):
    assert quotes(anchor, response)


@pytest.mark.parametrize(("response", "anchor"), REFUSED, ids=[quote for _, quote in REFUSED])
def test_a_paraphrase_or_part_of_a_word_is_no_quote(response, anchor):
    assert not quotes(anchor, response)
