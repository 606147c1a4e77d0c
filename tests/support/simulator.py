"""The `simulator` fixture: `sim = simulator(latency=0.1)` serves until the test ends."""

import os
from contextlib import ExitStack

import pytest

from panoptes.simulator.control import Simulator


class SimulatorInTest(Simulator, frozen=True):
    key: str = "simulated-key"

    def env(self, provider="sim", api=None):
        """Point `provider` at this simulator, here and in child processes.

        Messages is served at the root URL. It is the default `api` of `anthropic` alone.
        """
        at_root = api == "messages" or (api is None and provider == "anthropic")
        prefix = provider.upper().replace("-", "_")
        variables = {
            f"{prefix}_BASE_URL": self.url if at_root else f"{self.url}/v1",
            f"{prefix}_API_KEY": self.key,
        }
        os.environ.update(variables)
        return variables


@pytest.fixture
def simulator():
    from panoptes.simulator.server import running

    with ExitStack() as stack:

        def start(**settings):
            url = stack.enter_context(running(**settings))
            return SimulatorInTest(url, settings.get("key") or "simulated-key")

        yield start


@pytest.fixture
def sim(simulator, request):
    """A running simulator: by default behind `sim/`, with short answers.

    `pytest.mark.sim("openai", "lab", latency=0.1)`, on a test or a file, gives the providers that
    it stands in for and all its settings instead.
    """
    marker = request.node.get_closest_marker("sim") or pytest.mark.sim(answer_chars=200)
    started = simulator(**marker.kwargs)
    for provider in marker.args or ["sim"]:
        started.env(provider)
    return started
