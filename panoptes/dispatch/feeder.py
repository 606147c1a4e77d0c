"""The feeder issues tickets, and learns from the logs what became of them."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from secrets import token_hex

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import PanoptesError
from panoptes.core.records import Failure, Receipt
from panoptes.dispatch.allowance import Allowance
from panoptes.dispatch.books import Books
from panoptes.dispatch.lanes import Cell, LaneRun
from panoptes.dispatch.ledger import Ledger, worst_cases
from panoptes.dispatch.retries import MAX_LOSSES, backoff_s
from panoptes.dispatch.shares import divide_slots
from panoptes.dispatch.tickets import Activity, Crew, Fate, Survey, Ticket, cell_of, new_ticket_id

SUSPECT_AT = 2  # strikes, after which a cell runs apart from other suspects
MAX_STRIKES = 4
MAX_UNREAD = 5
MAX_IN_A_ROW = 20  # cells that fail despite retries before their model is stopped
_FEED_FOR_S = 0.25  # a slow plan must not keep the feeder from its other duties


class _Flight(Struct):
    ticket: Ticket
    cell: Cell
    lane: LaneRun
    reserved: dict[str, float]  # by the response id of each turn that is left


class Feeder:
    def __init__(
        self,
        crew: Crew,
        lanes: Sequence[LaneRun],
        books: Books,
        ledger: Ledger,
        study: str,
        run_id: str,
        on_answer: Callable[[str, Receipt], None] | None = None,
    ) -> None:
        self.lanes = lanes
        self.survey = Survey()
        self.draining = False
        self.notices: list[str] = []
        self._crew = crew
        self._books = books
        self._ledger = ledger
        self._allowance = Allowance(ledger, lanes)
        self._study = study
        self._run_id = run_id
        self._on_answer = on_answer
        self._flights: dict[str, _Flight] = {}  # by cell
        self._turns: dict[str, _Flight] = {}  # by response id
        self._landed: list[str] = []

    @property
    def finished(self) -> bool:
        if self._flights:
            return False
        return self.draining or all(lane.starved or not lane.unissued for lane in self.lanes)

    def step(self) -> None:
        # In this order: what a survey says has ended, the logs that are read after it explain.
        self.survey = self._crew.survey()
        self.read_logs()
        for ticket_id, fate in self.survey.ended.items():
            flight = self._flights.get(cell_of(ticket_id))
            if flight and flight.ticket.id == ticket_id:
                self._ended(flight, fate)
        self._crew.forget(self._landed)
        self._landed = []
        if self.survey.trouble:
            raise PanoptesError(self.survey.trouble)
        now = time.monotonic()
        for lane in self.lanes:
            lane.observe(now, self.survey.activity.get(lane.name) or Activity())
        if not self.draining and (tickets := self._fill_windows(now)):
            self._ledger.commit()
            self._crew.issue(tickets)

    def drain(self) -> None:
        """Issue nothing more, and let the calls under way land."""
        if not self.draining:
            self.draining = True
            self._crew.withdraw([flight.ticket.id for flight in self._flights.values()])

    def read_logs(self) -> None:
        for receipt, cost in self._books.new_answers():
            self._answered(receipt, cost)
        for failure, cost in self._books.new_failures():
            if failure.run_id == self._run_id:
                self._failed(failure, cost)

    def _fill_windows(self, now: float) -> list[Ticket]:
        slots = divide_slots(
            self.survey.teams,
            {lane.name: lane.demand for lane in self.lanes},
            {lane.name: lane.model.provider for lane in self.lanes},
        )
        windows = {
            name: lane.window(slots[name]) for lane in self.lanes if (name := lane.name) in slots
        }
        tickets: list[Ticket] = []
        turn = list(self.lanes)
        while turn and time.monotonic() < now + _FEED_FOR_S:
            turn = [
                lane for lane in turn if self._feed(lane, windows.get(lane.name, 0), now, tickets)
            ]
        return tickets

    def _feed(self, lane: LaneRun, window: float, now: float, tickets: list[Ticket]) -> bool:
        """Deal with the lane's next cell, and say whether it could take another."""
        cell = lane.peek(now)
        lane.starved = False
        lane.crowded = cell is not None and lane.out >= window
        if cell is None:
            return False
        call = cell.call
        if self._books.has(call):
            lane.take()
            lane.backlog.done += 1
            return True
        if lane.crowded:
            return False
        if self._must_wait(cell):
            lane.take()
            lane.put_back(cell, now + 0.5)
            return True
        answers = self._books.answers(call)
        worst = worst_cases(call, answers, self._books.prices)
        if not self._allowance.allows(lane, sum(worst.values()), alone=not self._flights):
            lane.starved = True
            return False
        lane.take()
        tickets.append(self._launch(lane, cell, answers, worst))
        return True

    def _must_wait(self, cell: Cell) -> bool:
        if cell.call.id in self._flights or cell.call.id in self.survey.elsewhere:
            return True
        return cell.strikes >= SUSPECT_AT and any(
            flight.cell.strikes >= SUSPECT_AT for flight in self._flights.values()
        )

    def _launch(
        self, lane: LaneRun, cell: Cell, answers: tuple[str, ...], worst: dict[str, float]
    ) -> Ticket:
        call = cell.call
        ticket_id = new_ticket_id(self._study, call.id, self._run_id)
        ticket = Ticket(
            ticket_id, self._run_id, lane.name, call, answers, cell.attempts, cell.losses
        )
        left = [turn.response_id for turn in call.turns[len(answers) :]]
        flight = _Flight(ticket, cell, lane, {turn: worst.get(turn, 0.0) for turn in left})
        self._ledger.reserve(sum(worst.values()))
        self._flights[call.id] = flight
        self._turns.update(dict.fromkeys(left, flight))
        lane.out += 1
        return ticket

    def _answered(self, receipt: Receipt, cost: float) -> None:
        flight = self._turns.get(receipt.response_id)
        if receipt.run_id != self._run_id:
            if flight:  # a late answer from an earlier run: ours would be a duplicate
                self._crew.withdraw([flight.ticket.id])
            return
        self._ledger.settle(self._release(flight, receipt.response_id), cost)
        if flight is None:
            return
        lane, call = flight.lane, flight.cell.call
        lane.answered(receipt, cost)
        flight.cell.attempts = flight.cell.losses = 0
        if self._on_answer:
            self._on_answer(lane.name, receipt)
        if receipt.response_id == call.id:
            self._land(flight)
            lane.backlog.done += 1
            self._books.forget(call)

    def _failed(self, failure: Failure, cost: float) -> None:
        if failure.duplicate:
            flight = self._turns.get(failure.response_id)
            self._ledger.settle(self._release(flight, failure.response_id), cost)
            if flight and failure.response_id == flight.cell.call.id:
                self._land(flight)  # the log has its answer: another ticket would pay again
                flight.lane.backlog.done += 1
            return
        flight = self._flights.get(failure.cell_id)
        if flight is None or flight.ticket.id != failure.ticket:
            return
        lane, cell = flight.lane, flight.cell
        if failure.maybe_billed:
            self._ledger.lose(self._release(flight, failure.response_id))
        if failure.cause == "timeout":
            lane.timed_out()
        self._land(flight)
        if failure.outcome == "again":
            cell.attempts, cell.losses = failure.attempts, cell.losses + 1
            lane.again += 1
            lane.put_back(cell, time.monotonic() + backoff_s(cell.losses))
        else:
            self._give_up(lane, failure)

    def _give_up(self, lane: LaneRun, failure: Failure) -> None:
        lane.give_up(failure)
        lane.streak += failure.attempts >= MAX_LOSSES
        if failure.outcome == "provider_stopped":
            provider = lane.model.provider
            self._stop([each for each in self.lanes if each.model.provider == provider], failure)
        elif failure.outcome == "model_stopped":
            self._stop([lane], failure)
        elif lane.streak >= MAX_IN_A_ROW:
            message = f"{MAX_IN_A_ROW} cells in a row failed: {failure.message}"
            self._stop([lane], replace(failure, message=message))

    def _stop(self, lanes: list[LaneRun], failure: Failure) -> None:
        if lanes := [lane for lane in lanes if not lane.stopped]:
            self.notices.append(
                f"stopped {', '.join(lane.name for lane in lanes)}: {failure.message}"
            )
            for lane in lanes:
                lane.stop(failure)
            self._crew.withdraw([f.ticket.id for f in self._flights.values() if f.lane in lanes])

    def _ended(self, flight: _Flight, fate: Fate) -> None:
        lane, cell = flight.lane, flight.cell
        if fate in ("killed", "unknown") and flight.reserved:
            self._ledger.lose(self._release(flight, next(iter(flight.reserved))))
        self._land(flight)
        cell.strikes += fate == "killed"
        cell.unread += fate == "unread"
        if cell.strikes >= MAX_STRIKES or cell.unread >= MAX_UNREAD:
            failure = _set_aside(flight)
            self._crew.record(failure)
            lane.give_up(failure)
        else:
            lane.put_back(cell, 0)

    def _release(self, flight: _Flight | None, response_id: str) -> float:
        """Take one turn off a flight, and return what was reserved for it."""
        if flight is None or response_id not in flight.reserved:
            return 0.0
        del self._turns[response_id]
        return flight.reserved.pop(response_id)

    def _land(self, flight: _Flight) -> None:
        for response_id in list(flight.reserved):
            self._ledger.settle(self._release(flight, response_id))
        del self._flights[flight.cell.call.id]
        self._landed.append(flight.ticket.id)
        flight.lane.out -= 1


def _set_aside(flight: _Flight) -> Failure:
    cell, call = flight.cell, flight.cell.call
    if cell.strikes >= MAX_STRIKES:
        cause, message = "kills_workers", f"{cell.strikes} workers died while calling it"
    else:
        cause, message = "unread", f"workers took it {cell.unread} times and never began it"
    return Failure(
        failure_id=token_hex(8),
        response_id=call.id,
        cell_id=call.id,
        log=call.log,
        vignette_id=call.vignette_id,
        model=call.model.model,
        outcome="failed",
        cause=cause,
        message=f"{call.vignette_id} was set aside: {message}",
        fix="The workers' own logs may say why.",
        maybe_billed=cell.strikes > 0,
        attempts=cell.strikes + cell.unread,
        run_id=flight.ticket.run_id,
        ticket=flight.ticket.id,
        run_at=datetime.now(UTC),
    )
