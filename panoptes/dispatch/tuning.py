"""Settings and limits of a whole process: the garbage collector, open files and address space."""

import atexit
import gc
import sys
import threading
from contextlib import suppress
from pathlib import Path

_WANTED_FILES = (65_536, 10_240)  # macOS allows no more than the second
_OTHER_FILES = 48  # logs, locks, imports and name lookups
_STACK_BYTES = 1 << 20
_BYTES_PER_THREAD = 3 << 20  # its stack, its connection and its answer
_OTHER_BYTES = 500 << 20  # the SDKs, and the allocator's arenas
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def collect_rarely() -> None:
    """Make Python's garbage collector run less often, and not at exit.

    What imports make never dies, and searching it is a quarter of a short command's time.
    """
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Have glibc use freed memory again. Mapping each large array afresh is a tenth of a report."""
    import ctypes

    with suppress(AttributeError, TypeError):  # other systems have no `mallopt`
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def room_for_connections() -> int:
    """Raise the limit on open files, and return how many calls at once it allows."""
    try:
        import resource
    except ImportError:
        return sys.maxsize
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
        with suppress(ValueError, OSError):  # where it cannot be raised, it stays
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
            soft = max(soft, allowed)
            break
    in_use = sum(1 for _ in Path("/dev/fd").glob("*"))
    return soft - in_use - _OTHER_FILES


def room_for_threads() -> int:
    """Return how many threads fit under `ulimit -v`, and shrink their stacks if it is set."""
    try:
        import resource

        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        pages = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[0])
    except (ImportError, OSError):
        return sys.maxsize
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    import ctypes

    threading.stack_size(_STACK_BYTES)
    with suppress(AttributeError):  # glibc would reserve 64 MB for each of eight arenas a core
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)
    return (limit - pages * resource.getpagesize() - _OTHER_BYTES) // _BYTES_PER_THREAD
