"""What the study remembers of its batches. All of it is on disk before a provider hears of one."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from panoptes.core.calls import Call
from panoptes.core.errors import InputError
from panoptes.core.records import (
    BatchClosed,
    BatchIntent,
    BatchOutcome,
    BatchSubmitted,
    Reservation,
    SpendLine,
)
from panoptes.core.sources import Job
from panoptes.study.files import NotWritableError, append_lines, replacing
from panoptes.study.log_reader import Tail
from panoptes.study.logs import Logs


class Order(Struct, frozen=True, kw_only=True):
    """One request of a batch, saved so that its answer can be logged even if the specs change."""

    v: int = 2
    response_id: str
    worst_usd: float
    call: Call


def _decode_order(line: bytes) -> Order:
    """Decode one line of a batch's saved requests, in the current format or in version 1."""
    fields = msgspec.json.decode(line, type=dict[str, Any])
    if fields.get("v") == 1:  # it held the whole cell, and the number of the turn
        cell, turn = fields["call"], fields["turn"]
        asked = cell["turns"][turn]
        fields["call"] = cell | {
            "id": asked["response_id"],
            "messages": [{"role": "user", "parts": [asked["prompt"]]}],
            "schema": asked.get("schema"),
            "labels": cell | {"turn": turn},
            "last_id": cell["turns"][-1]["response_id"],
        }
    return msgspec.convert(fields, Order)


class _OrderId(Struct, gc=False):
    """The response id in a line of a batch's saved requests, read without the rest of the line."""

    response_id: str


class JournaledBatch(Struct):
    """A batch as `spend.jsonl` records it: its planned submission, its id, and how it ended."""

    intent: BatchIntent
    id: str | None = None  # None until the provider is known to have it
    closed: BatchClosed | None = None

    @property
    def label(self) -> str:
        """The provider's id for the batch, or the id that we gave it while that is unknown."""
        return self.id or self.intent.token


class Journal:
    """The batches in `spend.jsonl`. Only the holder of the `run` lock may change them."""

    def __init__(self, logs: Logs) -> None:
        self.logs = logs
        self.batches: dict[str, JournaledBatch] = {}
        for line in Tail[SpendLine](logs.path("spend"), SpendLine).read():
            self._apply(line)

    @property
    def open(self) -> list[JournaledBatch]:
        """The batches that have not been collected or otherwise closed."""
        return [batch for batch in self.batches.values() if not batch.closed]

    def held(self, batches: list[JournaledBatch] | None = None) -> set[str]:
        """Return the ids of the calls that wait in these batches, or in all open ones."""
        decode = msgspec.json.Decoder(_OrderId).decode
        held: set[str] = set()
        for batch in batches or self.open:
            try:
                held.update(decode(line).response_id for line in self._order_lines(batch))
            except (FileNotFoundError, ValueError):
                # A reader with no lock may find that the batch has been collected meanwhile.
                if not Journal(self.logs).batches[batch.intent.token].closed:
                    raise self._damaged_error(batch) from None
        return held

    def orders(self, batch: JournaledBatch) -> list[Order]:
        """Return the requests that a batch holds. Raise `InputError` if their file is damaged."""
        try:
            return list(map(_decode_order, self._order_lines(batch)))
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            raise self._damaged_error(batch) from None

    def intend(self, intent: BatchIntent, orders: list[Order]) -> JournaledBatch:
        """Save a batch's requests and reserved cost before it is sent, and return the batch."""
        path = self._orders_path(intent.token)
        try:
            with replacing(path, within=self.logs.folder) as scratch, scratch.open("wb") as file:
                file.writelines(msgspec.json.encode(order) + b"\n" for order in orders)
        except OSError as error:
            raise NotWritableError(path, error) from None
        ceiling = Reservation(run_id=intent.run_id, at=intent.at, ceiling_usd=intent.worst_usd)
        self._write(intent, ceiling)
        return self.batches[intent.token]

    def submitted(self, batch: JournaledBatch, batch_id: str) -> None:
        """Record the id that the provider gave a batch."""
        self._write(BatchSubmitted(token=batch.intent.token, at=_now(), batch_id=batch_id))

    def close(
        self,
        batch: JournaledBatch,
        outcome: BatchOutcome,
        answered: int = 0,
        spent_usd: float = 0.0,
    ) -> None:
        """Record how a batch ended, which frees its cells and the money it cannot have cost."""
        token, now = batch.intent.token, _now()
        self._write(
            Reservation(run_id=batch.intent.run_id, at=now, ceiling_usd=spent_usd, settled=True),
            BatchClosed(token=token, at=now, outcome=outcome, answered=answered),
        )
        if outcome != "abandoned":  # those orders are the only key to answers that may turn up
            self._orders_path(token).unlink(missing_ok=True)

    def _write(self, *lines: SpendLine) -> None:
        """Append lines to `spend.jsonl`, and apply them to the batches in memory."""
        append_lines(self.logs.path("spend"), lines)
        for line in lines:
            self._apply(line)

    def _apply(self, line: SpendLine) -> None:
        """Update the batches in memory by one line of `spend.jsonl`."""
        match line:
            case BatchIntent():
                self.batches[line.token] = JournaledBatch(line)
            case BatchSubmitted() if line.token in self.batches:
                self.batches[line.token].id = line.batch_id
            case BatchClosed() if line.token in self.batches:
                self.batches[line.token].closed = line

    def _order_lines(self, batch: JournaledBatch) -> Iterator[bytes]:
        """Yield the lines of a batch's file of requests. Raise `ValueError` if some are missing."""
        count = 0
        with self._orders_path(batch.intent.token).open("rb") as file:
            for line in file:
                count += 1
                yield line
        if count != batch.intent.requests:
            raise ValueError

    def _orders_path(self, token: str) -> Path:
        """Return the file that holds the requests of the batch with this token."""
        return self.logs.folder / "batches" / f"{token}.jsonl"

    def _damaged_error(self, batch: JournaledBatch) -> InputError:
        """Return the error for a batch whose file of requests is missing or damaged."""
        return InputError(
            f"this file says what the batch {batch.label} holds, and is missing or damaged",
            where=self._orders_path(batch.intent.token),
            fix="Restore it from a copy, or give the batch up with "
            f"`panoptes batches cancel {self.logs.root} {batch.label} --abandon`.",
        )


def source_of(batch: JournaledBatch, job: Job) -> str | None:
    """Return the name of the job's source that made a batch, or that calls the same model."""
    intent = batch.intent
    sources = [source for source in job.sources if source.log == intent.log]
    named = (source.name for source in sources if source.name == intent.name)
    alike = (source.name for source in sources if source.model.model == intent.model.model)
    return next(named, None) or next(alike, None)


def _now() -> datetime:
    """Return the present time, in UTC."""
    return datetime.now(UTC)
