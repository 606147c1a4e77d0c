import pytest

from tests.coding.studies import make_study


@pytest.fixture
def study(tmp_path):
    return make_study(tmp_path / "study")
