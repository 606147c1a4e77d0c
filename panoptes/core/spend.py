"""The lines of `spend.jsonl`: money that was committed before it was spent."""

from datetime import datetime

from msgspec import Struct

from panoptes.core.records import LOG_VERSION


class Reservation(Struct, frozen=True, kw_only=True, tag_field="kind", tag="reservation"):
    """The most that one run has spent in all. A run's later line replaces its earlier ones."""

    v: int = LOG_VERSION
    run_id: str
    at: datetime
    ceiling_usd: float
    settled: bool = False  # the run ended in order, and reserves no more than it may have spent
    lost_attempts: int = 0


SpendLine = Reservation
