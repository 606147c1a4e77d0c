"""How a call fails, and what the engine does about it."""

from typing import Literal

from panoptes.core.models import Limits

Action = Literal[
    "retry",
    "slow_down",  # a rate limit: pause the pool, then retry
    "fail_cell",
    "stop_model",  # an unknown model or a refused option: no other cell would do better
    "stop_provider",  # a bad key or no credit
]


class CallError(Exception):
    """A call that brought no answer. Its text never holds a key.

    `cause` is a short, stable word by which failures are grouped; a server that could not be
    reached at all is `unreachable`.
    """

    def __init__(
        self,
        action: Action,
        cause: str,
        message: str,
        *,
        fix: str | None = None,
        status: int | None = None,
        wait_s: float | None = None,
        maybe_billed: bool = False,
        limits: Limits | None = None,
    ) -> None:
        super().__init__(message)
        self.action = action
        self.cause = cause
        self.fix = fix
        self.status = status
        self.wait_s = wait_s
        self.maybe_billed = maybe_billed
        self.limits = limits
