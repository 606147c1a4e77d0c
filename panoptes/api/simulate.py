"""A stand-in provider, for trying a study or a fleet at no cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from panoptes.dispatch.tuning import room_for_connections
from panoptes.simulator.control import Simulator


@contextmanager
def simulate(*, host: str = "127.0.0.1", port: int = 0, **settings: Any) -> Iterator[Simulator]:
    """Serve the simulator while the block runs, by default on a free loopback port.

    `settings` give its latency, limits, price and faults; `models={"name": {...}}` gives them
    for one model. The handle has its `url`, changes its settings and reads its ledger.
    """
    from panoptes.simulator.server import running

    room_for_connections()  # raises the limit on open files
    with running(host=host, port=port, **settings) as url:
        yield Simulator(url)
