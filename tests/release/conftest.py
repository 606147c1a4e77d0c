import pytest

from tests.support.studies import stored_study


@pytest.fixture
def stored(request, tmp_path):
    """A copy of what an earlier release wrote: the folder that the test's module names `STORED`."""
    return stored_study(request.module.STORED, tmp_path)
