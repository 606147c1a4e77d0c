"""Working a ticket: wait for the limits, call, retry, and hand the result to the courier.

The embedded engine runs this on threads and a worker on greenlets.
"""

import time
from collections import defaultdict
from concurrent.futures import Future
from datetime import UTC, datetime
from secrets import token_hex
from threading import Lock
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from tenacity import Retrying

from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelRequest, ModelResponse
from panoptes.core.models import ModelSpec
from panoptes.core.records import Failure
from panoptes.dispatch.courier import Courier
from panoptes.dispatch.limits.charges import Gate, Wait, WithdrawnError
from panoptes.dispatch.limits.limiter import NAP_S, Limiter
from panoptes.dispatch.retries import Patience, outcome_of
from panoptes.dispatch.tickets import Activity, Binding, Entry, Ticket
from panoptes.dispatch.turns import record_of, request_for
from panoptes.providers.client import ModelClient, client_for
from panoptes.providers.errors import CallError
from panoptes.providers.pricing import estimate_tokens

_BINDS_FOR_S = 1.5
_LANES_REMEMBERED = 200  # a worker outlives many runs
_decode_response = msgspec.json.Decoder(ModelResponse).decode

LaneKey = tuple[str, str]  # a run's id and a lane's name


class _Held(Struct):
    ticket: Ticket
    state: Literal["waiting", "calling", "resting", "sent"] = "waiting"
    attempts: int = 0


class _Tally(Struct):
    retries: int = 0
    refused: int = 0
    binds: Binding | None = None
    at: float = 0.0


class _UnconfirmedError(Exception):
    """The caller is closing in the middle of a conversation, and the writer is silent."""

    def __init__(self, confirmed: Future[bool]) -> None:
        self.confirmed = confirmed


class Caller:
    """Holds each ticket from `work` until its last entry is confirmed, or it is returned."""

    def __init__(self, gate: Gate, courier: Courier, worker: str | None = None) -> None:
        self._worker = worker
        self.held: dict[str, _Held] = {}
        self.closing = False
        self._gate = gate
        self._courier = courier
        self._limiter = Limiter(gate)
        self._lock = Lock()
        self._returned: list[str] = []
        self._tallies: defaultdict[LaneKey, _Tally] = defaultdict(_Tally)
        self._reached: set[str] = set()

    def work(self, ticket: Ticket) -> None:
        held = _Held(ticket, attempts=ticket.attempts)
        if self.held.setdefault(ticket.id, held) is not held:
            return  # the same message twice
        try:
            last = self._converse(held)
        except WithdrawnError:
            self._give_back(ticket.id)
        except _UnconfirmedError as leaving:
            # Given back any sooner, the ticket's last turn would be bought again.
            leaving.confirmed.add_done_callback(lambda _: self._give_back(ticket.id))
            held.state = "sent"
        except BaseException:  # Flower can kill a task: let its lease lapse
            self._release(ticket.id)
            raise
        else:
            self._courier.send(ticket.study, last, lambda _: self._release(ticket.id))
            held.state = "sent"

    @property
    def busy(self) -> bool:
        return any(held.state != "sent" for held in self.held.copy().values())

    def take_returned(self) -> list[str]:
        with self._lock:
            returned, self._returned = self._returned, []
        return returned

    def activity(self) -> dict[LaneKey, Activity]:
        for key in list(self._tallies)[:-_LANES_REMEMBERED]:
            del self._tallies[key]
        now = time.monotonic()
        lanes: defaultdict[LaneKey, Activity] = defaultdict(Activity)
        for key, tally in self._tallies.copy().items():
            binds = tally.binds if now - tally.at < _BINDS_FOR_S else None
            lanes[key] = Activity(retries=tally.retries, refused=tally.refused, binds=binds)
        for held in self.held.copy().values():
            lane = lanes[held.ticket.run_id, held.ticket.lane]
            lane.waiting += held.state == "waiting"
            lane.calling += held.state == "calling"
        return lanes

    def _give_back(self, ticket_id: str) -> None:
        with self._lock:
            self._returned.append(ticket_id)
        self._release(ticket_id)

    def _release(self, ticket_id: str) -> None:
        del self.held[ticket_id]

    def _converse(self, held: _Held) -> Entry:
        """Ask the turns that are left, and return the entry that ends the ticket."""
        ticket, call = held.ticket, held.ticket.call
        answers = list(ticket.answers)
        while True:
            try:
                response, latency_s = self._ask(held, request_for(call, answers))
            except CallError as error:
                failure = _failure(held, len(answers), error)
                if self._worker and failure.outcome == "provider_stopped":
                    # Keys and addresses are each worker's own, and the others' may be right.
                    failure = replace(failure, message=f"{failure.message} (on {self._worker})")
                return Entry(call.log, failure=failure)
            record = record_of(
                call, len(answers), response, ticket.run_id, latency_s, held.attempts
            )
            answers.append(response.text)
            if len(answers) == len(call.turns):
                return Entry(call.log, record)
            self._see_logged(held, Entry(call.log, record))
            held.attempts = 0

    def _see_logged(self, held: _Held, entry: Entry) -> None:
        """The next turn builds on this answer, so it has to be the one that is in the log."""
        held.state = "resting"
        first: Future[bool] = Future()
        self._courier.send(held.ticket.study, entry, first.set_result)
        while True:
            try:
                if first.result(NAP_S):
                    return
                raise WithdrawnError
            except TimeoutError:
                if self.closing:
                    raise _UnconfirmedError(first) from None

    def _ask(self, held: _Held, request: ModelRequest) -> tuple[ModelResponse, float]:
        patience = Patience(reached=request.model.provider in self._reached)
        size = estimate_tokens(request)
        try:  # most calls need no second attempt, and tenacity is a twelfth of a worker's CPU
            return self._attempt(held, request, size)
        except CallError as error:
            unseen = [error]

        def attempt() -> tuple[ModelResponse, float]:
            if unseen:
                raise unseen.pop()
            return self._attempt(held, request, size)

        retrying = Retrying(
            retry=patience.retry,
            wait=patience.wait,
            sleep=lambda seconds: self._rest(held, seconds),
        )
        return retrying(attempt)

    def _attempt(
        self, held: _Held, request: ModelRequest, size: int
    ) -> tuple[ModelResponse, float]:
        ticket = held.ticket
        held.state = "waiting"
        self._waited(ticket, None)
        client = _client(request.model)  # before the claim, as the first one imports an SDK
        charge = self._limiter.wait_turn(ticket, size, lambda wait: self._waited(ticket, wait))
        held.state = "calling"
        held.attempts += 1
        started = time.monotonic()
        try:
            response = _complete(client, request)
        except CallError as error:
            self._limiter.failed(ticket, charge, error)
            self._tallies[ticket.run_id, ticket.lane].refused += error.action == "slow_down"
            raise
        latency_s = round(time.monotonic() - started, 4)
        self._reached.add(request.model.provider)
        self._limiter.answered(ticket, size, charge, response)
        return response, latency_s

    def _waited(self, ticket: Ticket, wait: Wait | None) -> None:
        if self.closing:
            raise WithdrawnError
        if wait:
            tally = self._tallies[ticket.run_id, ticket.lane]
            tally.binds, tally.at = wait.binds, time.monotonic()

    def _rest(self, held: _Held, seconds: float) -> None:
        held.state = "resting"
        self._tallies[held.ticket.run_id, held.ticket.lane].retries += 1
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self.closing:
            self._gate.check(held.ticket)
            time.sleep(min(left, NAP_S))


def _client(model: ModelSpec) -> ModelClient:
    try:
        return client_for(model)
    except InputError as error:
        raise CallError("stop_model", "not_set_up", str(error)) from None
    except Exception as error:
        raise CallError("stop_model", "client_fault", _fault(model, error)) from None


def _complete(client: ModelClient, request: ModelRequest) -> ModelResponse:
    try:
        # A third party's client could return what no reader of the log would accept.
        return _decode_response(msgspec.json.encode(client.complete(request)))
    except CallError:
        raise
    except Exception as error:
        message = _fault(request.model, error)
        raise CallError("fail_cell", "client_fault", message, maybe_billed=True) from None


def _fault(model: ModelSpec, error: Exception) -> str:
    """Only the type: the text of an exception from a third party's client may hold a key."""
    return f"the client for {model.provider} failed with {type(error).__name__}"


def _failure(held: _Held, turn: int, error: CallError) -> Failure:
    ticket, call = held.ticket, held.ticket.call
    return Failure(
        failure_id=token_hex(8),
        response_id=call.turns[turn].response_id,
        cell_id=call.id,
        log=call.log,
        vignette_id=call.vignette_id,
        model=call.model.model,
        outcome=outcome_of(error, ticket.losses),
        cause=error.cause,
        message=str(error).encode(errors="replace").decode(),
        fix=error.fix,
        status=error.status,
        maybe_billed=error.maybe_billed,
        attempts=held.attempts,
        run_id=ticket.run_id,
        ticket=ticket.id,
        run_at=datetime.now(UTC),
    )
