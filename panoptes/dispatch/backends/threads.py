"""The embedded engine: calls are made on threads of this process, and there is no server."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

from panoptes.core.errors import PanoptesError
from panoptes.core.records import Failure
from panoptes.dispatch.executor import Executor
from panoptes.dispatch.limits.pool import LocalStore
from panoptes.dispatch.outbox import SPOOL_AFTER_S, Outbox, deliver
from panoptes.dispatch.tasks import BackendStatus, Demand, Result, ResultBatch, Task, divide_slots
from panoptes.dispatch.tuning import allow_many_connections
from panoptes.providers.client import Providers
from panoptes.study.logs.writer import LogWriter


class Threads:
    """A backend with up to `slots[provider]` threads for each provider, started as needed."""

    is_batch = False

    def __init__(
        self, providers: Providers, writer: LogWriter, study: str, slots: Mapping[str, int]
    ) -> None:
        self._writer = writer
        self._study = study
        self._slots = slots
        self._trouble: str | None = None
        self._store = LocalStore()
        self.outbox = Outbox(self._write)
        self._executor = Executor(providers, self._store, self.outbox)
        self._queues = {provider: SimpleQueue[Task | None]() for provider in slots}
        self._threads: dict[str, list[Thread]] = {provider: [] for provider in slots}

    def submit(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._store.valid.add(task.id)
            self._queues[task.call.model.provider].put(task)
        for provider, threads in self._threads.items():
            wanted = min(self._slots[provider] - len(threads), self._queues[provider].qsize())
            for _ in range(wanted):
                # Daemons, so that a second Ctrl-C need not wait for their calls.
                threads.append(Thread(target=self._work, args=(provider,), daemon=True))
                threads[-1].start()

    def withdraw(self, task_ids: list[str]) -> None:
        self._store.valid.difference_update(task_ids)

    forget = withdraw

    def record(self, failure: Failure) -> None:
        self.outbox.send(self._study, Result(failure.log, failure=failure), lambda: None)

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        slots = {frozenset([provider]): count for provider, count in self._slots.items()}
        return BackendStatus(
            slots=divide_slots(slots, demands),
            activity={name: now for (_, name), now in self._executor.activity().items()},
            ended=dict.fromkeys(self._executor.take_returned(), "unused"),
            trouble=self._trouble,
        )

    def stop_calling(self) -> None:
        self._executor.closing = True
        for provider, threads in self._threads.items():
            for _ in threads:
                self._queues[provider].put(None)

    def close(self) -> None:
        self.stop_calling()
        for threads in self._threads.values():
            for thread in threads:
                thread.join()
        self.outbox.close(0 if self._trouble else SPOOL_AFTER_S)

    def _work(self, provider: str) -> None:
        while task := self._queues[provider].get():
            self._executor.work(task)

    def _write(self, batch: ResultBatch) -> bool:
        try:
            deliver(self._writer, batch)
            self.outbox.confirm(batch.id)
        except (PanoptesError, OSError) as error:
            self._trouble = str(error)
            self._executor.closing = True
        return True


@contextmanager
def threads(
    providers: Providers, writer: LogWriter, study: str, slots: Mapping[str, int]
) -> Iterator[Threads]:
    allow_many_connections()
    backend = Threads(providers, writer, study, slots)
    try:
        yield backend
    except KeyboardInterrupt:
        backend.stop_calling()
        backend.outbox.abandon()
        raise
    except BaseException:
        backend.close()
        raise
    backend.close()
