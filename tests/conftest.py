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
]

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None)
settings.load_profile("seeded")

_OUTWARD = ("_API_KEY", "_BASE_URL", "_AUTH_TOKEN", "PANOPTES_BROKER", "PANOPTES_MONGO_URL")


_SLOW_FOLDERS = {"analysis", "dispatch", "fleet", "gateway", "release", "trajectories"}
_SLOW_FIXTURES = {"rig", "redis", "_use_browser", "cli"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only quick tests that need no server")


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    folder = item.path.parent.name
    is_slow = folder != "stats" and _SLOW_FOLDERS.intersection(item.nodeid.split("/"))
    return not (is_slow or _SLOW_FIXTURES.intersection(item.fixturenames))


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
