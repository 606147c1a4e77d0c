import pytest
from click.testing import CliRunner

from panoptes.api.imports import import_responses
from panoptes.cli.main import main


@pytest.fixture
def command():
    """Run `panoptes` in this process, and check its exit code."""

    def run(*args, code=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def bring(tmp_path):
    """Save `text` as a file, and import it into the folder `study`."""

    def run(text, name="answers.csv", **options):
        (tmp_path / name).write_bytes(text.encode())
        return import_responses(tmp_path / "study", tmp_path / name, **options)

    return run
