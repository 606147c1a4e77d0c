"""The lines of `spend.jsonl`: money that was committed before it was spent."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from panoptes.core.calls import LogName
from panoptes.core.models import ModelSpec
from panoptes.core.records import LOG_VERSION

BatchOutcome = Literal["collected", "cancelled", "refused", "unsent", "abandoned"]


class Reservation(Struct, frozen=True, kw_only=True, tag_field="kind", tag="reservation"):
    """The most that one run has spent in all. A run's later line replaces its earlier ones."""

    v: int = LOG_VERSION
    run_id: str
    at: datetime
    ceiling_usd: float
    settled: bool = False  # the run ended in order, and reserves no more than it may have spent
    lost_attempts: int = 0


class BatchIntent(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_intent"):
    """A batch is about to be submitted. From this line on, the provider may have it."""

    v: int = LOG_VERSION
    token: str  # our name for the batch, which its requests' custom ids begin with
    run_id: str  # `<run>.<token>`: its answers and its `Reservation` have this one
    at: datetime
    name: str
    model: ModelSpec
    log: LogName
    requests: int
    worst_usd: float
    server: str
    after: str | None  # the account's latest batch until then


class BatchSubmitted(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_submitted"):
    v: int = LOG_VERSION
    token: str
    at: datetime
    batch_id: str


class BatchClosed(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_closed"):
    """Nothing more will come of a batch. Its cells that have no answer are to do again."""

    v: int = LOG_VERSION
    token: str
    at: datetime
    outcome: BatchOutcome
    answered: int = 0


SpendLine = Reservation | BatchIntent | BatchSubmitted | BatchClosed
