from panoptes.core.text import usd


def test_a_cost_never_rounds_to_free():
    amounts = (None, 0, 0.00004, 0.0123, 1234.5)
    assert list(map(usd, amounts)) == ["unknown", "$0.00", "<$0.0001", "$0.0123", "$1,234.50"]
