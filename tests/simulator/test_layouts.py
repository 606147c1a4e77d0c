import pytest

from panoptes.simulator.opinions import lettered_options


@pytest.mark.parametrize(
    "layout",
    [
        "A. Walk\nB. Ride",
        "Option A: Walk\n\nOption B: Ride",
        "Option A:\nWalk\n\nOption B:\nRide",
        "**Task A:** Walk\n**Task B:** Ride",
        "### Option A\nWalk\n### Option B\nRide",
        "- (a) Walk\n- (b) Ride",
        "[1] Walk\n[2] Ride",
        "A - Walk\nB - Ride",
        "Will you (A) Walk or (B) Ride",
        "Steps:\n1. Read\n2. Think\n\nA) Walk\nB) Ride",
    ],
)
def test_options_are_found_in_any_layout(layout):
    assert list(lettered_options(f"A choice is due.\n{layout}\nWhich?").values()) == [
        "Walk",
        "Ride",
    ]
