"""The embedded engine: the callers are threads of this process, and there is no server."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Lock, Thread

from panoptes.core.errors import PanoptesError
from panoptes.core.records import Failure
from panoptes.dispatch.caller import Caller
from panoptes.dispatch.courier import SPOOL_AFTER_S, Courier
from panoptes.dispatch.delivery import deliver
from panoptes.dispatch.limits.charges import (
    Amounts,
    Report,
    Wait,
    WithdrawnError,
    per_minute,
    pool_of,
)
from panoptes.dispatch.limits.pool import Pool
from panoptes.dispatch.tickets import Entry, Parcel, Survey, Team, Ticket
from panoptes.dispatch.tuning import allow_many_connections
from panoptes.study.logs.writer import LogWriter


class LocalGate:
    def __init__(self) -> None:
        self.valid: set[str] = set()
        self._pools: dict[str, Pool] = {}
        self._lock = Lock()

    def admit(self, ticket: Ticket, charge: Amounts) -> Wait | None:
        self.check(ticket)
        limits = ticket.call.model.limits
        with self._lock:
            return self._pool(ticket).take(
                time.monotonic(), ticket.id, per_minute(limits), limits.concurrency or 0, charge
            )

    def report(self, ticket: Ticket, report: Report) -> None:
        stated = per_minute(ticket.call.model.limits)
        with self._lock:
            self._pool(ticket).settle(time.monotonic(), ticket.id, stated, report)

    def check(self, ticket: Ticket) -> None:
        if ticket.id not in self.valid:
            raise WithdrawnError

    def _pool(self, ticket: Ticket) -> Pool:
        name = pool_of(ticket.call.model)
        if name not in self._pools:
            self._pools[name] = Pool(time.monotonic())
        return self._pools[name]


class Threads:
    """A crew with up to `slots[provider]` threads for each provider, started as needed."""

    def __init__(self, writer: LogWriter, study: str, slots: Mapping[str, int]) -> None:
        self._writer = writer
        self._study = study
        self._slots = slots
        self._trouble: str | None = None
        self._gate = LocalGate()
        self.courier = Courier(self._write)
        self._caller = Caller(self._gate, self.courier)
        self._queues = {provider: SimpleQueue[Ticket | None]() for provider in slots}
        self._threads: dict[str, list[Thread]] = {provider: [] for provider in slots}

    def issue(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._gate.valid.add(ticket.id)
            self._queues[ticket.call.model.provider].put(ticket)
        for provider, threads in self._threads.items():
            wanted = min(self._slots[provider] - len(threads), self._queues[provider].qsize())
            for _ in range(wanted):
                # Daemons, so that a second Ctrl-C need not wait for their calls.
                threads.append(Thread(target=self._work, args=(provider,), daemon=True))
                threads[-1].start()

    def withdraw(self, ticket_ids: list[str]) -> None:
        self._gate.valid.difference_update(ticket_ids)

    forget = withdraw

    def record(self, failure: Failure) -> None:
        self.courier.send(self._study, Entry(failure.log, failure=failure), lambda _: None)

    def survey(self) -> Survey:
        return Survey(
            teams=[Team(frozenset([provider]), slots) for provider, slots in self._slots.items()],
            activity={lane: now for (_, lane), now in self._caller.activity().items()},
            ended=dict.fromkeys(self._caller.take_returned(), "unused"),
            trouble=self._trouble,
        )

    def stop_calling(self) -> None:
        self._caller.closing = True
        for provider, threads in self._threads.items():
            for _ in threads:
                self._queues[provider].put(None)

    def close(self) -> None:
        self.stop_calling()
        for threads in self._threads.values():
            for thread in threads:
                thread.join()
        self.courier.close(0 if self._trouble else SPOOL_AFTER_S)

    def _work(self, provider: str) -> None:
        while ticket := self._queues[provider].get():
            self._caller.work(ticket)

    def _write(self, parcel: Parcel) -> bool:
        try:
            self.courier.confirm(deliver(self._writer, parcel))
        except (PanoptesError, OSError) as error:
            self._trouble = str(error)
            self._caller.closing = True
        return True


@contextmanager
def threads(writer: LogWriter, study: str, slots: Mapping[str, int]) -> Iterator[Threads]:
    allow_many_connections()
    crew = Threads(writer, study, slots)
    try:
        yield crew
    except KeyboardInterrupt:
        crew.stop_calling()
        crew.courier.abandon()
        raise
    except BaseException:
        crew.close()
        raise
    crew.close()
