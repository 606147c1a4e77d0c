"""How long nobody has been seen with each ticket.

The clock is the feeder's own, and it runs only while Redis and the writer both work: a worker
that cannot be heard, or cannot be relieved of its answers, is not dead.
"""

from collections.abc import Iterable, Iterator

from panoptes.dispatch.fleet.broker import LEASE_S

_LONGEST_STEP_S = 0.5  # a feeder that was itself frozen has seen nothing in that time


class Leases:
    def __init__(self) -> None:
        self._clock = 0.0
        self._seen: dict[str, float] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._seen)

    def renew(self, ticket_ids: Iterable[str]) -> None:
        self._seen.update(dict.fromkeys(ticket_ids, self._clock))

    def drop(self, ticket_ids: Iterable[str]) -> None:
        for ticket_id in ticket_ids:
            self._seen.pop(ticket_id, None)

    def restart(self) -> None:
        self.renew(list(self._seen))

    def advance(self, seconds: float) -> None:
        self._clock += min(seconds, _LONGEST_STEP_S)

    def lapsed(self) -> list[str]:
        limit = self._clock - LEASE_S / 2
        return [ticket_id for ticket_id, seen in self._seen.items() if seen < limit]
