"""Settings for a whole process: the garbage collector, and the limit on open files."""

import atexit
import gc
from contextlib import suppress


def collect_rarely() -> None:
    """What imports make never dies, and searching it is a quarter of a short command's time."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


_WANTED = (65_536, 10_240)  # macOS allows no more than the second


def allow_many_connections() -> None:
    for wanted in _WANTED:
        with suppress(ImportError, ValueError, OSError):  # where it cannot be raised, it stays
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
