import pytest

from panoptes.api.studies import import_responses
from tests.generation.conftest import command as command


@pytest.fixture
def bring(tmp_path):
    """Save `text` as a file, and import it into the folder `study`."""

    def run(text, name="answers.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return import_responses(tmp_path / "study", tmp_path / name, **options)

    return run
