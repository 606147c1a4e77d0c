"""A Celery or kombu that has changed its internals is refused, and not half used."""

import subprocess
import sys

SCRIPT = """
from kombu.transport import redis
del redis.Channel._brpop_read
from workers.app import make_app
make_app("redis://127.0.0.1:1/0")
"""


def test_a_missing_internal_is_named():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert "this Celery or kombu has no _brpop_read" in done.stderr
