"""When to try again. Only an attempt that cannot have been billed is retried under one task."""

import random

from tenacity import RetryCallState

from panoptes.core.records import Outcome
from panoptes.providers.errors import CallError

MAX_ERRORS = 6
MAX_REFUSALS = 20  # a 429 says nothing against the cell, and the pool's pause spaces them out
MAX_LOSSES = 3  # attempts that may have been billed, and brought nothing
MAX_UNREACHED = 3  # for a server that has never answered: its address is probably wrong
LONGEST_HINT_S = 120  # a longer wait is a daily quota, which no run should sit out


def backoff_s(attempts: int) -> float:
    return min(0.5 * 2.0 ** (attempts - 1), 30) * random.uniform(0.5, 1)


class Retries:
    """Counts one call's failed attempts, and gives tenacity its `retry` and `wait`."""

    def __init__(self, *, reached: bool) -> None:
        self._reached = reached
        self._errors = 0
        self._refusals = 0

    def retry(self, state: RetryCallState) -> bool:
        error = state.outcome and state.outcome.exception()
        if not isinstance(error, CallError) or error.maybe_billed or is_quota(error):
            return False
        if error.action == "slow_down":
            self._refusals += 1
            return self._refusals < MAX_REFUSALS
        self._errors += 1
        absent = error.cause == "unreachable" and not self._reached
        return error.action == "retry" and self._errors < (MAX_UNREACHED if absent else MAX_ERRORS)

    def wait(self, state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, CallError)
        if error.action == "slow_down":
            return backoff_s(self._refusals - 3) if self._refusals > 3 else 0
        return max(error.wait_s or 0, backoff_s(self._errors))


def is_quota(error: CallError) -> bool:
    return (error.wait_s or 0) > LONGEST_HINT_S


def outcome_of(error: CallError, losses: int) -> Outcome:
    """What becomes of a cell whose task ended in `error`, after so many earlier losses."""
    if error.action == "stop_provider" or error.cause == "unreachable":
        return "provider_stopped"
    if error.action == "stop_model" or is_quota(error):
        return "model_stopped"
    if error.maybe_billed and error.action != "fail_cell" and losses + 1 < MAX_LOSSES:
        return "again"
    return "failed"
