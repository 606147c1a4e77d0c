"""A fleet, as its feeder sees it."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from secrets import token_hex

from msgspec.structs import replace
from redis import Redis, RedisError

from panoptes.core.records import Failure
from panoptes.dispatch.fleet import broker
from panoptes.dispatch.fleet.leases import Leases
from panoptes.dispatch.fleet.messages import call_message, read_beats, task_id_of, write_message
from panoptes.dispatch.fleet.roster import Roster
from panoptes.dispatch.tickets import Entry, Fate, Parcel, Survey, Ticket, cell_of, is_of_run

_SURVEY_EVERY_S = 0.2
_TAKE_BACK = """
local claims = {}
for i, ticket in ipairs(ARGV) do
  claims[i] = redis.call("HGET", KEYS[1], ticket) or ""
  redis.call("HDEL", KEYS[1], ticket)
end
return claims
"""
# Stands for the tickets of a killed run, until their workers have had the time to name them.
_UNNAMED = "?"


class Fleet:
    """`tend` keeps this machine's share of the fleet alive."""

    def __init__(
        self,
        url: str,
        *,
        roster: Roster,
        tend: Callable[[], None],
        after_crash: bool,
    ) -> None:
        self._redis: Redis = broker.connect(url)
        self._roster = roster
        self._take_back = self._redis.register_script(_TAKE_BACK)
        self._study = roster.study
        self._key = broker.tickets_key(roster.study)
        self._tend = tend
        self._leases = Leases()
        self._leases.renew([_UNNAMED] if after_crash else [])
        self._ours: dict[str, str] = {}  # each ticket's provider
        self._claimed: set[str] = set()
        self._to_withdraw: list[str] = []
        self._to_delete: list[str] = []
        self._ended: dict[str, Fate] = {}
        self._last = Survey()
        self._at = 0.0
        self._revoked = False

    def issue(self, tickets: list[Ticket]) -> None:
        messages: defaultdict[str, list[bytes]] = defaultdict(list)
        for ticket in tickets:
            self._ours[ticket.id] = provider = ticket.call.model.provider
            messages[provider].append(call_message(ticket))
        self._leases.renew(ticket.id for ticket in tickets)
        with suppress(RedisError):  # never sent twice: if it did not arrive, its lease lapses
            pipe = self._redis.pipeline()
            pipe.hset(self._key, mapping={ticket.id: "queued" for ticket in tickets})
            pipe.pexpire(self._key, int(broker.LEASE_S * 1000))
            for provider, batch in messages.items():
                pipe.lpush(broker.call_queue(provider), *batch)
            pipe.execute()

    def withdraw(self, ticket_ids: list[str]) -> None:
        self._to_withdraw += ticket_ids
        self._at = min(self._at, time.monotonic() - _SURVEY_EVERY_S)

    def forget(self, ticket_ids: list[str]) -> None:
        for ticket_id in ticket_ids:
            self._ours.pop(ticket_id, None)
        self._claimed.difference_update(ticket_ids)
        self._leases.drop(ticket_ids)
        self._to_delete += ticket_ids

    def record(self, failure: Failure) -> None:
        parcel = Parcel(token_hex(8), self._study, [Entry(failure.log, failure=failure)])
        with suppress(RedisError):  # the summary still names it, and nothing was bought
            self._redis.lpush(broker.write_queue(self._study), write_message(parcel, None))

    def survey(self) -> Survey:
        if (elapsed := time.monotonic() - self._at) >= _SURVEY_EVERY_S:
            self._at += elapsed
            self._tend()
            try:
                self._last = self._look(elapsed)
            except RedisError as error:
                self._leases.restart()
                notices = self._roster.no_broker(error)
                self._last = replace(self._last, teams=[], notices=notices, in_touch=False)
        ended, self._ended = self._ended, {}
        return replace(self._last, ended=ended)

    def close(self) -> None:
        with suppress(RedisError):
            self._redis.delete(self._key)
        self._redis.close()

    def _look(self, elapsed: float) -> Survey:
        writer = self._keep_tickets()
        beats, strangers = read_beats(self._redis)
        for beat in beats:
            self._leases.renew(filter(self._matters, beat.held))
            self._ended |= {ticket: "unused" for ticket in beat.returned if ticket in self._ours}
        if writer is None:
            self._leases.restart()
        self._leases.advance(elapsed)
        self._end_lapsed()
        others = [ticket for ticket in self._leases if ticket not in self._ours]
        ready = writer is not None and _UNNAMED not in others
        return Survey(
            teams=self._roster.teams(beats) if ready else [],
            activity=self._roster.activity(beats),
            elsewhere=frozenset(map(cell_of, others)),
            notices=self._roster.notices(beats, strangers, has_writer=writer is not None),
            in_touch=writer is not None,
            trouble=writer.decode() if writer else None,
        )

    def _matters(self, ticket_id: str) -> bool:
        """Ours, or an earlier run's. A beat may still list a ticket that we have seen land."""
        if is_of_run(ticket_id, self._roster.run_id):
            return ticket_id in self._ours
        return ticket_id.startswith(f"{self._study}.")

    def _keep_tickets(self) -> bytes | None:
        """Keep our tickets valid for another lease, and return the writer's beat."""
        if self._to_withdraw:
            claims = self._take_back([self._key], self._to_withdraw)
            for ticket, claim in zip(self._to_withdraw, claims, strict=True):
                if claim == b"queued":
                    self._ended[ticket] = "unused"
                elif claim:
                    self._claimed.add(ticket)
            self._to_withdraw = []
        pipe = self._redis.pipeline(transaction=False)
        if not self._revoked:
            pipe.delete(self._key)  # an earlier run's
        if self._to_delete:
            pipe.hdel(self._key, *self._to_delete)
        pipe.hset(
            self._key, "run", self._roster.run_id
        )  # fails if Redis is full, as workers' beats do
        pipe.pexpire(self._key, int(broker.LEASE_S * 1000))
        pipe.get(broker.writer_key(self._study))
        writer: bytes | None = pipe.execute()[-1]
        self._revoked, self._to_delete = True, []
        return writer

    def _end_lapsed(self) -> None:
        lapsed = self._leases.lapsed()
        self._leases.drop(ticket for ticket in lapsed if ticket not in self._ours)
        lapsed = [ticket for ticket in lapsed if ticket in self._ours]
        if not lapsed:
            return
        queued = self._queued({self._ours[ticket] for ticket in lapsed})
        self._leases.renew(queued.intersection(lapsed))
        lapsed = [ticket for ticket in lapsed if ticket not in queued]
        for ticket, claim in zip(lapsed, self._take_back([self._key], lapsed), strict=True):
            claimed = claim or ticket in self._claimed
            fate: Fate = "unread" if claim == b"queued" else "killed" if claimed else "unknown"
            self._ended.setdefault(ticket, fate)

    def _queued(self, providers: set[str]) -> set[str]:
        queues = (self._redis.lrange(broker.call_queue(name), 0, -1) for name in providers)
        return {task_id_of(message) for queue in queues for message in queue}
