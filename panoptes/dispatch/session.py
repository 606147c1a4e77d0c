"""One run, from its first ticket to its summary."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from panoptes.core.calls import Job
from panoptes.core.errors import PanoptesError
from panoptes.dispatch.books import Books
from panoptes.dispatch.feeder import Feeder
from panoptes.dispatch.ledger import Ledger
from panoptes.dispatch.progress import Ending, Progress, Summary, post_live, summarize, total

TICK_S = 0.05
_REPORT_EVERY_S = 0.5
_ALONE_FOR_S = 10.0  # how long an interrupted run waits for a broker or a writer that is down
_STOPPING = "stopping: no new calls; waiting for those in flight. Ctrl-C again leaves at once"


class Session:
    def __init__(self, job: Job, feeder: Feeder, books: Books, ledger: Ledger) -> None:
        self._job = job
        self._feeder = feeder
        self._books = books
        self._ledger = ledger

    def feed(self, interrupted: threading.Event, watch: Callable[[Progress], None]) -> None:
        feeder = self._feeder
        reported = heard = time.monotonic()
        try:
            while True:
                if interrupted.is_set():
                    feeder.drain()
                feeder.step()
                now = time.monotonic()
                heard = now if feeder.survey.in_touch or not feeder.draining else heard
                if feeder.finished:
                    return
                if now - heard > _ALONE_FOR_S:
                    raise KeyboardInterrupt  # calls are still out, as after a second Ctrl-C
                if now - reported > _REPORT_EVERY_S:
                    reported, progress = now, self.progress()
                    post_live(self._books.logs, progress)
                    watch(progress)
                time.sleep(TICK_S)
        finally:
            feeder.drain()
            post_live(self._books.logs, None)

    def close(self) -> None:
        """Settle the budget, once the crew has logged all that it will."""
        with suppress(PanoptesError):  # the last reservation then stands, which is safe
            self._feeder.read_logs()
            self._ledger.close()

    def progress(self) -> Progress:
        feeder = self._feeder
        stopping = [_STOPPING] if feeder.draining and not feeder.finished else []
        return total(
            {lane.name: lane.progress() for lane in feeder.lanes},
            cost_usd=self._books.cost_usd,
            reserved_usd=self._ledger.reserved_usd,
            budget_usd=self._job.budget_usd,
            duplicates=self._books.duplicates,
            running=True,
            notices=[] if feeder.finished else [*feeder.survey.notices, *feeder.notices, *stopping],
        )

    def summary(self, *, interrupted: bool) -> Summary:
        lanes, progress = self._feeder.lanes, self.progress()
        problems = [problem for lane in lanes for problem in lane.problems.values()]
        endings: dict[Ending, bool] = {
            "complete": progress.done == progress.planned,
            "interrupted": interrupted,
            "budget": any(lane.starved for lane in lanes),
            "failed": bool(problems) or any(lane.is_short for lane in lanes),
            "limit": any(lane.backlog.to_do for lane in lanes),
            "batches": True,
        }
        ended = next(ending for ending, holds in endings.items() if holds)
        return summarize(progress, ended, sum(lane.bought for lane in lanes), problems)


@contextmanager
def interruptions() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into an event, and the second into KeyboardInterrupt."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    on_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if on_main else []
    if on_main and sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)  # a closed terminal, unless under nohup
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield interrupted
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
