"""Each call in flight is an open file, and the usual limit of 256 or 1,024 is less than we use."""

from contextlib import suppress

_WANTED = (65_536, 10_240)  # macOS allows no more than the second


def allow_many_connections() -> None:
    for wanted in _WANTED:
        with suppress(ImportError, ValueError, OSError):  # where it cannot be raised, it stays
            import resource

            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            return
