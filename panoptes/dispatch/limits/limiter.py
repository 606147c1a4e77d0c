"""A caller's side of the limits: wait for a turn before an attempt, and settle after it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import islice
from threading import Event, Lock

from panoptes.core.exchange import ModelResponse, Usage
from panoptes.dispatch.limits.charges import (
    NOTHING,
    Amounts,
    Gate,
    Report,
    Wait,
    charged,
    per_minute,
    pool_of,
    reserved,
)
from panoptes.dispatch.retries import is_quota
from panoptes.dispatch.tickets import Ticket
from panoptes.providers.errors import CallError

NAP_S = 0.5  # no sleep is longer, so that a withdrawal is noticed
_LOOK_UP_S = 1.0  # how often a call far back in a line asks whether it is still wanted
_UNHINTED_PAUSE_S = 0.5
_MEMORY = 0.1  # the weight of the latest answer in a model's usual usage


def _kind(ticket: Ticket) -> tuple[str, str]:
    """Calls whose usage is alike."""
    return ticket.study, ticket.lane


class Limiter:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._lock = Lock()
        self._lines: defaultdict[str, deque[Event]] = defaultdict(deque)
        self._last_wait: dict[str, Wait] = {}
        self._usual: dict[tuple[str, str], tuple[float, ...]] = {}

    def wait_turn(
        self, ticket: Ticket, prompt_tokens: int, on_wait: Callable[[Wait | None], None]
    ) -> Amounts:
        """Block until the gate admits an attempt, and return its charge.

        Calls that must wait stand in line, and only the first asks the gate again. One that is
        let through at once wakes two more: a line that moved by one for each round trip to Redis
        would outlast the limit that formed it, and become a limit itself.
        """
        pool = pool_of(ticket.call.model)
        line = self._lines[pool]
        if not line:
            charge = self._charge(ticket, prompt_tokens)
            if self._gate.admit(ticket, charge) is None:
                return charge
        turn = Event()
        with self._lock:
            line.append(turn)
            if len(line) == 1:
                turn.set()
        at_once = refused = False
        try:
            while True:
                while not turn.wait(_LOOK_UP_S):  # those ahead may be another study's, and slow
                    on_wait(self._last_wait.get(pool))
                    self._gate.check(ticket)
                on_wait(None)
                charge = self._charge(ticket, prompt_tokens)
                if (wait := self._gate.admit(ticket, charge)) is None:
                    at_once = not refused
                    return charge
                refused, self._last_wait[pool] = True, wait
                on_wait(wait)
                with self._lock:
                    if line[0] is not turn:
                        turn.clear()
                        continue
                time.sleep(min(wait.seconds, NAP_S))
        finally:
            with self._lock:
                line.remove(turn)
                asleep = (other for other in line if not other.is_set())
                for other in islice(asleep, 2) if at_once else islice(line, 1):
                    other.set()

    def answered(
        self, ticket: Ticket, prompt_tokens: int, charge: Amounts, response: ModelResponse
    ) -> None:
        correction = NOTHING
        if usage := response.usage:
            self._remember(ticket, prompt_tokens, usage)
            due = charged(ticket.call.model, usage, charge)
            correction = (0, due[1] - charge[1], due[2] - charge[2], due[3] - charge[3])
        self._gate.report(ticket, Report(correction, per_minute(response.limits)))

    def failed(self, ticket: Ticket, charge: Amounts, error: CallError) -> None:
        unwritten = 0 if error.maybe_billed else charge[2]
        # A quota stops its model. As a pause it would hold the pool's others, and the next run.
        pauses = error.action == "slow_down" and not is_quota(error)
        pause_s = (error.wait_s or _UNHINTED_PAUSE_S) if pauses else 0
        report = Report((0, 0, -unwritten, 0), per_minute(error.limits), pause_s)
        self._gate.report(ticket, report)

    def _charge(self, ticket: Ticket, prompt_tokens: int) -> Amounts:
        usual = None
        if means := self._usual.get(_kind(ticket)):
            scale, output, cached = means
            usual = Usage(int(prompt_tokens * scale), int(output), int(prompt_tokens * cached))
        return reserved(ticket.call.model, prompt_tokens, usual)

    def _remember(self, ticket: Ticket, prompt_tokens: int, usage: Usage) -> None:
        size = max(prompt_tokens, 1)
        latest = (usage.input_tokens / size, usage.output_tokens, usage.cache_read_tokens / size)
        means = self._usual.get(_kind(ticket), latest)
        self._usual[_kind(ticket)] = tuple(
            mean + _MEMORY * (new - mean) for mean, new in zip(means, latest, strict=True)
        )
