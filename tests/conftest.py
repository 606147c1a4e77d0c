import os
import subprocess
import sys

import pytest
from hypothesis import settings

from panoptes.dispatch.tuning import collect_rarely

collect_rarely()

pytest_plugins = [
    "tests.support.browsers",
    "tests.support.rig",
    "tests.support.simulator",
    "tests.support.stores",
    "tests.support.studies",
]

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("seeded")

_OUTWARD = ("_API_KEY", "_BASE_URL", "_AUTH_TOKEN", "PANOPTES_BROKER", "PANOPTES_MONGO_URL")

# A test that uses one of these fixtures, itself or through another, is in that fixture's tier.
# The other tiers are set in a test's own file. pyproject.toml describes them all.
_TIER_OF_FIXTURE = {
    "rig": "fleet",
    "redis": "fleet",
    "_use_browser": "browser",
    "mongo_server": "store",
    "s3_server": "store",
    "real_model": "real_model",
    "cli": "slow",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture in _TIER_OF_FIXTURE.keys() & item.fixturenames:
            item.add_marker(_TIER_OF_FIXTURE[fixture])


@pytest.fixture(autouse=True)
def _isolated_environment(monkeypatch, tmp_path_factory):
    """No test can reach a hosted API, a developer's fleet or their spool."""
    before = dict(os.environ)
    for name in before:
        ours = name.startswith("PANOPTES_TEST_")
        if not ours and name.endswith(_OUTWARD):
            del os.environ[name]
    os.environ["PANOPTES_SPOOL"] = str(tmp_path_factory.mktemp("spool"))
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    """Make an empty folder the current one, with the user's data folder inside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture
def cli():
    """Run `panoptes` as a person would, and check its exit code."""

    def run(*args, code=0, **options):
        command = [sys.executable, "-m", "panoptes", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def real_model():
    """Opt-in: `lab/` is the server whose root URL is PANOPTES_TEST_SERVER. Gives its model."""
    if not (server := os.environ.get("PANOPTES_TEST_SERVER")):
        pytest.skip("PANOPTES_TEST_SERVER names no model server")
    os.environ["LAB_BASE_URL"] = server
    os.environ["LAB_API_KEY"] = os.environ.get("PANOPTES_TEST_KEY", "")
    return f"lab/{os.environ.get('PANOPTES_TEST_MODEL', 'smol')}"
