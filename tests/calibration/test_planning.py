"""A short run of `planning.py`."""

import pytest

from tests.calibration import planning
from tests.calibration.atlas_designs import DESIGNS

pytestmark = pytest.mark.calibration


@pytest.mark.parametrize("words", ["2x6, 10 epochs", "40 items x 2 x 2 orders"])
def test_predicted_power_is_near_the_simulated(words):
    design = next(design for design in DESIGNS if words in design.name)
    _, predicted, simulated = planning.powers(design, 500)
    assert predicted == pytest.approx(simulated, abs=0.05)


def test_stopping_keeps_the_coverage_at_under_half_the_calls():
    coverage, calls = planning.stopped(0.1, 0.9, 0.05, 100)
    assert (coverage >= 0.93, calls <= 0.5) == (True, True)
