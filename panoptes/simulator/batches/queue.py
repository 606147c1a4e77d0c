"""What the two batch APIs share: a batch waits, then ends with a result for every item."""

import asyncio
import time
from collections.abc import Callable, Iterable
from random import Random
from typing import Literal

import msgspec
from aiohttp import web
from msgspec import Struct

from panoptes.simulator.apis.dialect import Dialect
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Json, Vendor
from panoptes.simulator.faults import FREE, LOSSES, PAID, rejection
from panoptes.simulator.provider import Provider
from panoptes.simulator.replies import broken_reply, error_reply, json_reply
from panoptes.simulator.settings import Stage

Ending = Literal["completed", "cancelled", "expired"]
Outcome = Literal["succeeded", "errored", "cancelled", "expired"]

WINDOW_S = 24 * 3600


class Result(Struct, frozen=True):
    custom_id: str
    outcome: Outcome
    status: int = 200
    body: Json | None = None


class Batch(Struct):
    id: str
    dialect: Dialect
    items: dict[str, bytes]  # each request's body, by its custom id
    details: Json = {}  # what only one vendor keeps
    created_at: float = msgspec.field(default_factory=time.time)
    cancelled_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    results: list[Result] = []

    def count(self, *outcomes: Outcome) -> int:
        return sum(result.outcome in outcomes for result in self.results)


class Queue:
    """One vendor's batches."""

    def __init__(self, provider: Provider, vendor: Vendor) -> None:
        self.provider = provider
        self.vendor: Vendor = vendor
        self._batches: dict[str, Batch] = {}

    def add(self, batch: Batch) -> None:
        self._batches[batch.id] = batch
        self.provider.ledger.batches += 1
        if (delay := self.provider.settings().batch_delay) is not None:
            asyncio.get_running_loop().call_later(delay, self._end, batch, "completed")

    def find(self, batch_id: str) -> Batch:
        if batch_id not in self._batches:
            raise Rejection(self.vendor, "not_found", f"No batch has the id {batch_id}.")
        return self._batches[batch_id]

    def cancel(self, batch: Batch) -> None:
        """As at the vendors, the reply says only that the batch is being cancelled."""
        batch.cancelled_at = batch.cancelled_at or time.time()
        asyncio.get_running_loop().call_soon(self._end, batch, "cancelled")

    def end_all(self, ending: Ending) -> None:
        for batch in self._batches.values():
            self._end(batch, ending)

    def page(self, after: str | None, limit: str, describe: Callable[[Batch], Json]) -> Json:
        """Newest first."""
        if not limit.isdecimal() or not 1 <= int(limit) <= 1000:
            raise Rejection(self.vendor, "bad_request", "limit must be from 1 to 1000.")
        ids = list(reversed(self._batches))
        start = ids.index(self.find(after).id) + 1 if after else 0
        shown = ids[start : start + int(limit)]
        return {
            "object": "list",
            "data": [describe(self._batches[batch_id]) for batch_id in shown],
            "has_more": start + len(shown) < len(ids),
            "first_id": shown[0] if shown else None,
            "last_id": shown[-1] if shown else None,
        }

    def route(
        self,
        method: str,
        path: str,
        act: Callable[[web.Request, bytes], Json | bytes],
        stage: Stage = "poll",
    ) -> web.RouteDef:
        """Serve `act`, behind the key and the faults of its stage. Bytes are sent as a file."""

        async def handle(request: web.Request) -> web.Response:
            raw = await _payload(request)
            try:
                self.provider.authorize(self.vendor, request.headers)
                if fault := self.provider.fault(stage, FREE, None):
                    return await broken_reply(request, fault, self.vendor)
                value = act(request, raw)
            except Rejection as error:
                return error_reply(error)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                return error_reply(Rejection(self.vendor, "bad_request", str(error)))
            body = value if isinstance(value, bytes) else msgspec.json.encode(value)
            if fault := self.provider.fault(stage, LOSSES, None):
                return await broken_reply(request, fault, self.vendor, body)
            return web.Response(body=body) if isinstance(value, bytes) else json_reply(value)

        return web.route(method, path, handle)

    def _end(self, batch: Batch, ending: Ending) -> None:
        if batch.ending:
            return
        settings = self.provider.settings()
        order = list(batch.items)
        Random(settings.seed).shuffle(order)
        share = 1 if ending == "completed" else settings.batch_progress
        reached = round(len(order) * share)
        batch.results = [self._run(batch, custom_id) for custom_id in order[:reached]]
        if ending != "completed":
            batch.results += [Result(custom_id, ending) for custom_id in order[reached:]]
        batch.ending, batch.ended_at = ending, time.time()

    def _run(self, batch: Batch, custom_id: str) -> Result:
        provider, raw = self.provider, batch.items[custom_id]
        try:
            question = batch.dialect.question(raw)
            provider.check(self.vendor, question, raw)
            if fault := provider.fault("call", FREE, question):
                if fault.kind == "expired":
                    return Result(custom_id, "expired")
                raise rejection(fault, self.vendor, question.model)
        except Rejection as error:
            return Result(custom_id, "errored", error.status, error.body())
        answer = provider.sell(
            question, provider.fault("call", PAID - LOSSES, question), batch=True
        )
        return Result(custom_id, "succeeded", body=batch.dialect.body(answer))


async def _payload(request: web.Request) -> bytes:
    """The body or, of a form, the file in it."""
    if request.content_type != "multipart/form-data":
        return await request.read()
    upload = (await request.post()).get("file")
    return upload.file.read() if isinstance(upload, web.FileField) else b""


def json_lines(lines: Iterable[Json]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)
