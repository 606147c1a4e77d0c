import pytest

from panoptes.core.vignettes import drawn_levels, drawn_name, drawn_parts


@pytest.mark.parametrize("label", ["A", "1.", "1.a"])
def test_a_planned_label_may_have_dots(label):
    params = {"order": "fixed", drawn_name("order", label, "job"): "cook"}
    assert drawn_levels(params, "order") == {label: {"job": "cook"}}


def test_an_imported_factor_may_be_a_path_into_json():
    name = drawn_name("order", "A", "profile.job")
    assert drawn_parts(name).factor == "profile.job"
    assert drawn_levels({name: "cook"}, "order") == {"A": {"profile.job": "cook"}}
