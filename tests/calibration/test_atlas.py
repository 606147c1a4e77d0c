"""A short run of `atlas.py`. Its bounds allow for the luck of so few studies."""

import numpy as np
import pytest

from tests.calibration.atlas import MAX_WIDTH_GAP, measure
from tests.calibration.atlas_designs import DESIGNS

pytestmark = pytest.mark.calibration

STUDIES = 100


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_intervals_cover_the_truth_and_null_studies_seldom_find_anything(design):
    found = measure(design, STUDIES)
    assert np.nanmin([found.effects, found.interactions, found.means]) >= 0.89
    assert found.false <= 0.12
    assert not found.people > 1
    if design.wide not in ("rare", "constant"):
        assert found.width == pytest.approx(1, abs=MAX_WIDTH_GAP)
