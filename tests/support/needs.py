"""Things that tests need from the machine. A laptop skips without them; CI fails."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names, get):
    """The path of the first of `names` on PATH. `get` tells a person how to install it."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is not on PATH: {get}")


def reference_data(name):
    root = os.environ.get("PANOPTES_REFERENCE_DATA")
    if not root:
        pytest.skip("PANOPTES_REFERENCE_DATA does not name the folder of public reference data")
    return Path(root) / name


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, timeout=90):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return result
