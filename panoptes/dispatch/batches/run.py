"""A run on the batch APIs: collect what has ended, submit what is due, wait, and again."""

import logging
import threading
from collections.abc import Callable, Mapping
from math import inf

from msgspec.structs import replace

from panoptes.core.calls import Job
from panoptes.core.models import ModelSpec
from panoptes.dispatch.backlog import count
from panoptes.dispatch.batches.collecting import Harvest
from panoptes.dispatch.batches.journal import Batch, Journal, held_cells, lane_of
from panoptes.dispatch.batches.lanes import BatchLane
from panoptes.dispatch.batches.submitting import Round
from panoptes.dispatch.batches.tending import Tender, pauses
from panoptes.dispatch.books import Books
from panoptes.dispatch.progress import Ending, Progress, Summary, summarize
from panoptes.dispatch.retries import LONGEST_HINT_S
from panoptes.dispatch.session import interruptions
from panoptes.dispatch.status import standing
from panoptes.study.logs.runs import recording
from panoptes.study.logs.writer import open_writer

log = logging.getLogger("panoptes")

_SAY_WAITING_AFTER_S = 1.0

Watch = Callable[[Progress], None]
WaitsFor = Callable[[ModelSpec], bool]


def run_in_batches(
    job: Job, books: Books, quotas: Mapping[str, int] | None, waits_for: WaitsFor, watch: Watch
) -> Summary:
    """The caller holds the `run` lock. `quotas` limits the cells that each lane begins."""
    with (
        interruptions() as interrupted,
        open_writer(books.logs) as writer,
        recording(job, "batch") as run_id,
    ):
        run = _Run(job, books, Tender(Journal(books.logs), writer), run_id, quotas, interrupted)
        run.go(waits_for, watch)
        return run.summary()


class _Run:
    def __init__(
        self,
        job: Job,
        books: Books,
        tender: Tender,
        run_id: str,
        quotas: Mapping[str, int] | None,
        interrupted: threading.Event,
    ) -> None:
        self._job, self._books, self._tender = job, books, tender
        self._run_id, self._interrupted = run_id, interrupted
        held = held_cells(job)
        self._lanes = [
            BatchLane(lane, inf if quotas is None else quotas[lane.name], held)
            for lane in job.lanes
        ]
        self._is_pilot = quotas is not None
        self._starved = False

    def go(self, waits_for: WaitsFor, watch: Watch) -> None:
        is_due, is_told, pause = True, False, pauses()
        while not self._interrupted.is_set():
            least_s = 0.0
            if self._tend():
                is_due, pause = True, pauses()
            if is_due:
                is_due, least_s = self._submit()
                progress = self._progress()
            awaited = any(waits_for(batch.intent.model) for batch, _ in self._ours())
            if not (awaited or is_due or any(self._tender.in_doubt(b) for b, _ in self._ours())):
                return
            watch(progress)
            seconds = max(next(pause), least_s)
            if awaited and not is_told and seconds > _SAY_WAITING_AFTER_S:
                is_told = True
                log.info("waiting for batches, which can take a day. Ctrl-C leaves them running")
            self._interrupted.wait(seconds)

    def summary(self) -> Summary:
        for token, error in self._tender.stuck.items():
            batch = self._tender.journal.batches[token]
            if lane := self._lane_of(batch):
                lane.note(error, 0, stops=True)
        progress = self._progress()
        problems = [problem for lane in self._lanes for problem in lane.problems.values()]
        endings: dict[Ending, bool] = {
            "complete": progress.done == progress.planned,
            "batches": any(model.in_batches for model in progress.models.values()),
            "interrupted": self._interrupted.is_set(),
            "budget": self._starved,
            "failed": bool(problems) or not self._is_pilot,
            "limit": True,
        }
        ended = next(ending for ending, holds in endings.items() if holds)
        return summarize(progress, ended, sum(lane.bought for lane in self._lanes), problems)

    def _tend(self) -> bool:
        """Look at each open batch, and say whether any was closed."""
        any_closed = False
        for batch, lane in self._ours():
            if self._interrupted.is_set() or (news := self._tender.tend(batch)) is None:
                continue
            any_closed = True
            if isinstance(news, Harvest):
                lane.harvested(news)
            else:
                others = sum(other is lane for _, other in self._ours())
                lane.refused(news, batch.intent.requests, others)
        return any_closed

    def _submit(self) -> tuple[bool, float]:
        """Say whether to try again without waiting for a batch, and after how long."""
        this = Round(self._job, self._books, self._tender, self._run_id)
        this.submit(self._lanes, self._interrupted.is_set)
        self._starved = this.starved
        return this.again, min(this.wait_s, LONGEST_HINT_S)

    def _ours(self) -> list[tuple[Batch, BatchLane]]:
        return [(batch, lane) for batch in self._tender.open if (lane := self._lane_of(batch))]

    def _lane_of(self, batch: Batch) -> BatchLane | None:
        name = lane_of(batch, self._job)
        return next((each for each in self._lanes if each.lane.name == name), None)

    def _progress(self) -> Progress:
        job, books, held = self._job, self._books.catch_up(), held_cells(self._job)
        progress = standing(job, books, [count(lane, books, held) for lane in job.lanes])
        models = {
            each.lane.name: replace(progress.models[each.lane.name], bought=each.bought)
            for each in self._lanes
        }
        return replace(progress, models=models, running=True)
