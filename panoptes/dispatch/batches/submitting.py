"""One round of submissions. Each batch is in the journal, and in the budget, before it is sent."""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from math import inf

from msgspec.structs import replace

from panoptes.core.calls import Call, Job
from panoptes.core.records import BatchIntent
from panoptes.core.spelling import counted
from panoptes.dispatch.batches.journal import Order
from panoptes.dispatch.batches.lanes import BatchLane
from panoptes.dispatch.batches.packing import Crate, due
from panoptes.dispatch.batches.tending import Tender
from panoptes.dispatch.books import Books
from panoptes.dispatch.ledger import demand_prices, reserved_usd, worst_cases
from panoptes.dispatch.turns import request_for
from panoptes.providers.batches import batch_client_for
from panoptes.providers.endpoints import endpoint_for
from panoptes.providers.errors import CallError

log = logging.getLogger("panoptes")


class Round:
    def __init__(self, job: Job, books: Books, tender: Tender, run_id: str) -> None:
        self.starved = False  # the budget did not cover all that was due
        self.again = False  # a batch was turned down, and another round may do better
        self.wait_s = 0.0
        self._job = job
        self._books = books.catch_up()
        self._tender = tender
        self._run_id = run_id
        self._crates: dict[BatchLane, Crate] = {}
        self._resting: set[BatchLane] = set()  # until the next round
        committed = sum(books.cost_by_run.values()) + reserved_usd(books)
        self._free = inf if job.budget_usd is None else job.budget_usd - committed

    def submit(self, lanes: Sequence[BatchLane], interrupted: Callable[[], bool]) -> None:
        for lane, call in due(lanes, self._books, self._tender.journal.held()):
            if interrupted() or len(self._resting) == len(lanes):
                break
            if not (lane.stopped or lane in self._resting):
                self._pack(lane, call)
        for lane in list(self._crates):
            if not interrupted():
                self._send(lane)

    def _pack(self, lane: BatchLane, call: Call) -> None:
        if self._open_batches(lane) >= lane.most_open:
            self._resting.add(lane)
            return
        answers = self._books.answers(call)
        worst = worst_cases(call, answers, self._books.prices, batch=True)
        if not worst and self._free < inf:
            demand_prices([lane.lane], self._books.prices)
        # Later turns are reserved too, so that the budget does not end in half a conversation.
        cell_usd = sum(worst.values())
        if not (worst or self._free == inf) or (
            cell_usd and (self.starved or cell_usd > self._free)
        ):
            self.starved = True
            self._resting.add(lane)
            return
        turn = call.turns[len(answers)].response_id
        order = Order(
            response_id=turn, turn=len(answers), worst_usd=worst.get(turn, 0.0), call=call
        )
        request = request_for(call, answers)
        try:
            while not self._crate(lane).add(order, request, cell_usd, lane.most_requests):
                self._send(lane)
                if lane in self._resting or self._open_batches(lane) >= lane.most_open:
                    self._resting.add(lane)
                    return
        except CallError as error:
            lane.failed.add(turn)
            lane.note(error, 1, stops=error.action != "fail_cell")
            return
        self._free -= cell_usd
        lane.asked(call)

    def _crate(self, lane: BatchLane) -> Crate:
        if lane not in self._crates:
            self._crates[lane] = Crate(batch_client_for(lane.lane.model))
        return self._crates[lane]

    def _send(self, lane: BatchLane) -> None:
        crate, journal = self._crates.pop(lane), self._tender.journal
        if lane.stopped or not crate.lines:
            return
        batch = None
        try:
            batch = journal.intend(self._intent(lane, crate), crate.orders)
            journal.submitted(batch, crate.client.submit(crate.token, crate.lines))
        except CallError as error:
            self._resting.add(lane)
            self.again, self.wait_s = True, max(self.wait_s, error.wait_s or 0)
            if error.maybe_billed:
                return  # it stays open, and is looked for
            if batch:
                self._tender.turn_down(batch, error)
            lane.refused(error, len(crate.lines), self._open_batches(lane))
        else:
            requests = counted(len(crate.lines), "request")
            log.info("%s: submitted %s, %s", lane.lane.name, batch.id, requests)

    def _intent(self, lane: BatchLane, crate: Crate) -> BatchIntent:
        model = lane.lane.model
        return BatchIntent(
            token=crate.token,
            run_id=f"{self._run_id}.{crate.token}",
            at=datetime.now(UTC),
            name=lane.lane.name,
            model=replace(model, price=self._job.prices.get(model.model, model.price)),
            log=lane.lane.log,
            requests=len(crate.lines),
            worst_usd=crate.worst_usd,
            server=endpoint_for(model.provider).origin,
            after=crate.client.newest(),
        )

    def _open_batches(self, lane: BatchLane) -> int:
        return sum(batch.intent.name == lane.lane.name for batch in self._tender.journal.open)
