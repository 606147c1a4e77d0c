"""Python's cycle collector, set for a process of our own. A library call leaves it alone."""

import atexit
import gc


def collect_rarely() -> None:
    """What imports make never dies, and searching it is a quarter of a short command's time."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
