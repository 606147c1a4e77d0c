"""A handle on a running simulator, in this process or another."""

from contextlib import closing
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.simulator.exchange import Json, request_key


class Simulator(Struct, frozen=True):
    """A handle on a running simulator. Messages is at `url`, and OpenAI's APIs under `/v1`."""

    url: str

    def configure(self, **settings: Any) -> None:
        """Change these settings, and leave the others as they are."""
        self._ask("PATCH", "settings", settings)

    def stats(self) -> Json:
        """Return the simulator's own ledger: requests, paid calls, tokens and the bill."""
        stats: Json = self._ask("GET", "stats")
        return stats

    def paid(self) -> dict[str, int]:
        """Return how often each distinct request was paid for, by its `request_key`."""
        paid: dict[str, int] = self._ask("GET", "paid")
        return paid

    def times_paid(self, model: str, *messages: str, system: str = "") -> int:
        """Return how often the request with this model and these messages was paid for."""
        return self.paid().get(request_key(model, messages, system), 0)

    def recorded(self) -> list[Json]:
        """Return the `path`, `headers` and `body` of the latest calls, if `record` is set."""
        recorded: list[Json] = self._ask("GET", "recorded")
        return recorded

    def end_batches(self, *, expire: bool = False) -> None:
        """Complete every open batch now, or let it expire."""
        self._ask("PUT", "batches/expired" if expire else "batches/completed")

    def _ask(self, method: str, path: str, body: object = None) -> Any:
        """Send a request to a control route and return its JSON, or raise `InputError`."""
        # Not urllib, which would send this through a proxy that the environment names.
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            sent = None if body is None else msgspec.json.encode(body)
            connection.request(method, f"/control/{path}", sent)
            reply = connection.getresponse()
            value = msgspec.json.decode(reply.read())
        if reply.status != 200:
            raise InputError(value["error"])
        return value
