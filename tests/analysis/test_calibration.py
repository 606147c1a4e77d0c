"""A short run of `benchmarks/calibration.py`, which holds the estimators to their real target."""

import pytest

from benchmarks.calibration import biased, coverage, plain, world


def test_intervals_cover_the_truth_on_the_small_grid():
    covered = coverage(plain(world(5)), studies=150)
    assert covered["effects, per model"] == pytest.approx(0.95, abs=0.02)


def test_corrected_intervals_cover_the_truth_where_uncorrected_ones_do_not():
    covered = coverage(biased(world(20), sample=200), studies=60)
    assert covered["corrected, all effects"] == pytest.approx(0.95, abs=0.02)
    assert covered["uncorrected, the biased factor's effect"] < 0.6
