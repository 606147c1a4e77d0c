"""The embedded engine: calls are made on threads of this process, and there is no server."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event, Lock, Thread

from panoptes.core.errors import InputError, PanoptesError
from panoptes.core.records import Failure
from panoptes.dispatch.executor import Executor
from panoptes.dispatch.limiter import LocalStore
from panoptes.dispatch.outbox import SPOOL_AFTER_S, Outbox, deliver, spool_deleted
from panoptes.dispatch.tasks import (
    MAX_SLOTS,
    BackendStatus,
    CallResult,
    Demand,
    ResultBatch,
    Task,
    divide_slots,
)
from panoptes.dispatch.tuning import room_for_connections, room_for_threads
from panoptes.providers.client import Providers
from panoptes.study.log_writer import LogWriter
from panoptes.study.logs import ImageStore


class ThreadBackend:
    """A backend with threads for each provider, started as needed.

    A provider gets `concurrency` of them, or else what its models' specs ask for, and never more
    than `room`. `news` is set whenever a result has been logged.
    """

    is_batch = False

    def __init__(
        self,
        providers: Providers,
        writer: LogWriter,
        study: str,
        concurrency: int | None,
        room: int,
        news: Event | None = None,
    ) -> None:
        self._writer, self._study = writer, study
        self._concurrency, self._room, self._news = concurrency, room, news
        self._writing = Lock()
        self._trouble: str | None = None
        self._notices: tuple[str, ...] = ()
        self._released: deque[str] = deque()
        self._ending: list[str] = []
        self._slots: dict[str, int] = {}
        self._queues: defaultdict[str, SimpleQueue[Task | None]] = defaultdict(SimpleQueue)
        self._threads: defaultdict[str, list[Thread]] = defaultdict(list)
        self._store = LocalStore()
        self.outbox = Outbox(lambda batch, *_: self._write(batch))
        images = ImageStore(writer.logs)
        self._executor = Executor(
            providers,
            self._store,
            self.outbox,
            lambda id_, _: self._released.append(id_),
            lambda _, sha256: images.read(sha256),
        )

    def submit(self, tasks: list[Task]) -> None:
        """Queue tasks for their providers, and start threads for them while there is room."""
        for task in tasks:
            self._store.valid.add(task.id)
            self._queues[task.call.model.provider].put(task)
        for provider, queue in self._queues.items():
            threads = self._threads[provider]
            for _ in range(min(self._slots[provider] - len(threads), queue.qsize())):
                # Daemons, so that a second Ctrl-C need not wait for their calls.
                thread = Thread(target=self._work, args=(queue,), daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # the system allows no more
                    if not threads:
                        raise PanoptesError("the system allows no more threads") from None
                    self._room = len(threads)
                    break
                threads.append(thread)

    def withdraw(self, task_ids: list[str]) -> None:
        """Allow no further attempt under these tasks."""
        self._store.valid.difference_update(task_ids)

    forget = withdraw

    def record(self, failure: Failure) -> None:
        """Log a failure that the scheduler has decided on."""
        self.outbox.send(self._study, CallResult(failure.log, failure=failure), lambda: None)

    def status(self, demands: Mapping[str, Demand]) -> BackendStatus:
        """Return each model's slots and activity, the tasks that ended, and any trouble."""
        # Reported a step late, so that a log which was replaced meanwhile has been restored.
        ended = self._ending
        self._ending = [self._released.popleft() for _ in range(len(self._released))]
        self._write(None)
        wanted: Counter[str] = Counter()
        for demand in demands.values():
            wanted[demand.provider] += demand.at_most
        for provider, count in wanted.items():
            slots = self._concurrency or min(count, MAX_SLOTS)
            self._slots[provider] = min(slots, self._room)
            if slots > self._room <= len(self._threads[provider]):
                self._notices = (
                    f"the system's limits (see `ulimit -a`) allow only {self._room} calls at once "
                    "for each provider",
                )
        return BackendStatus(
            slots=divide_slots({frozenset([name]): n for name, n in self._slots.items()}, demands),
            activity={name: now for (_, name), now in self._executor.activity().items()},
            ended=dict.fromkeys(ended, "unused"),
            notices=self._notices,
            trouble=self._trouble,
        )

    def stop_calling(self) -> None:
        """Begin no further attempt, and tell each thread to end after its call."""
        self._executor.closing = True
        for provider, threads in self._threads.items():
            for _ in threads:
                self._queues[provider].put(None)

    def close(self) -> None:
        """Wait for the calls in flight, and see their answers into the log or the spool."""
        self.stop_calling()
        for threads in self._threads.values():
            for thread in threads:
                thread.join()
        self.outbox.close(0 if self._trouble else SPOOL_AFTER_S)
        spool_deleted(self._writer, self._study)

    def _work(self, queue: SimpleQueue[Task | None]) -> None:
        """Run the tasks from a queue, on one thread, until it gives `None`."""
        while task := queue.get():
            self._executor.work(task)

    def _write(self, batch: ResultBatch | None) -> bool:
        """Repair a replaced log, and append `batch` if given. A failure stops all calling."""
        try:
            with self._writing:
                self._writer.restore()
                if batch:
                    deliver(self._writer, batch)
                    self.outbox.confirm(batch.id)
                    if self._news:
                        self._news.set()
        except (PanoptesError, OSError) as error:
            self._trouble = str(error)
            self._executor.closing = True
        return True


def room_for(providers: Collection[str]) -> int:
    """Return how many calls at once the system lets this process make to each provider."""
    room = min(room_for_connections(), room_for_threads()) // max(len(providers), 1)
    if room < 1:
        fix = "Raise `ulimit -n` or `ulimit -v`, or run on another machine."
        cause = "the limits on open files or address space leave no room for a call"
        raise InputError(cause, fix=fix)
    return room


@contextmanager
def closing_threads(backend: ThreadBackend) -> Iterator[ThreadBackend]:
    """Close a backend on exit, waiting for its calls unless Ctrl-C says to leave at once."""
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
