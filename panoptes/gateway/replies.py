"""What a client is sent: the provider's reply as it came, or an error of the gateway's own."""

import asyncio
import json
import re
import struct
from base64 import b64encode
from contextlib import suppress
from zlib import crc32

import msgspec
from aiohttp import web

from panoptes.core.calls import RawReply
from panoptes.core.records import Failure, ResponseRecord
from panoptes.core.sources import Refusal, Settlement
from panoptes.gateway.calls import Asked
from panoptes.gateway.draws import Draw
from panoptes.providers.wire import events

FAILED = 424
# Inspect and both SDKs retry every 429 and 5xx, so what is final has another status.
_STATUS_OF_CAUSE = {"budget": 402, "no_credit": 402, "stopping": 503}
_KEEP_ALIVE_S = 0.5
# These clients pass over an interim reply, which leaves the real status still to be chosen.
_TAKES_INTERIM = re.compile(r"httpx|aiohttp|/Python ")
_USAGE_ALONE = re.compile(
    rb'^data: ?\{(?=[^\n]*"choices": ?\[\])(?=[^\n]*"usage": ?\{)[^\n]*\n\r?\n', re.MULTILINE
)


async def deliver(request: web.Request, draw: Draw) -> web.StreamResponse:
    """Send a draw's reply. A stream goes as it comes, and no reply is whole before it is logged."""
    delivery = _Delivery(request, draw)
    while True:
        draw.changed.clear()
        if draw.outcome is not None:
            return await delivery.finish(draw.outcome)
        if ready := draw.stream.take():
            await delivery.write(ready)
        elif draw.stream.has_failed:
            return await delivery.break_off()
        elif not draw.asked.is_stream or (draw.stream.was_taken and not draw.stream.has_ended):
            await draw.changed.wait()  # it would have been as silent without the gateway
        else:
            try:
                async with asyncio.timeout(_KEEP_ALIVE_S):
                    await draw.changed.wait()
            except TimeoutError:
                await delivery.keep_alive()


class _Delivery:
    """One connection's reply, whose headers go out with its first bytes."""

    def __init__(self, request: web.Request, draw: Draw) -> None:
        self._request, self._draw = request, draw
        is_framed = draw.asked.route.in_frames
        kind = "application/vnd.amazon.eventstream" if is_framed else "text/event-stream"
        headers = {"content-type": kind, "x-panoptes-replayed": "false"}
        self._response = web.StreamResponse(headers=headers)

    async def write(self, whole_events: bytes) -> None:
        self._draw.is_delivered = True
        await self._send(_as_asked(whole_events, self._draw.asked))

    async def keep_alive(self) -> None:
        """Send something that the client ignores, so that its timeout starts again."""
        request = self._request
        takes_interim = _TAKES_INTERIM.search(request.headers.get("user-agent", ""))
        if takes_interim and request.transport and not self._response.prepared:
            request.transport.write(b"HTTP/1.1 102 Processing\r\n\r\n")
        else:
            is_framed = self._draw.asked.route.in_frames
            await self._send(_frame({"type": "ping"}) if is_framed else b": waiting\n\n")

    async def break_off(self) -> web.StreamResponse:
        """End a stream that failed as the provider did: with its last event, or with none."""
        stream = self._draw.stream
        await self.write(stream.take() + (stream.held if stream.has_ended else b""))
        if not stream.has_ended and self._request.transport:
            self._request.transport.close()
        return self._response

    async def finish(self, outcome: Settlement) -> web.StreamResponse:
        draw, stream = self._draw, self._draw.stream
        is_answer = isinstance(outcome, ResponseRecord)
        if stream.was_taken and not is_answer:
            return await self.break_off()
        if stream.was_taken:
            await self.write(stream.take() + stream.held)
            return self._response
        reply = _reply_of(outcome)
        is_stream = "event-stream" in reply.content_type
        if self._response.prepared:  # it was kept alive, so an error can only be an event
            line = " ".join(reply.body.split())
            await self.write(
                (reply.body if is_stream else f"event: error\ndata: {line}\n\n").encode()
            )
            return self._response
        is_stopping = isinstance(outcome, Refusal) and outcome.cause == "stopping"
        response = as_response(reply, may_retry=is_stopping)
        if is_stream:
            response.body = _as_asked(reply.body.encode(), draw.asked)
            if draw.asked.route.in_frames:
                response.headers["content-type"] = self._response.headers["content-type"]
        if isinstance(outcome, ResponseRecord):
            response.headers["x-panoptes-replayed"] = json.dumps(draw.was_logged)
            if (request_id := outcome.request_id or "").isprintable() and request_id:
                response.headers.update(dict.fromkeys(("request-id", "x-request-id"), request_id))
            await response.prepare(self._request)
            draw.is_delivered = True
            await response.write_eof()
        return response

    async def _send(self, data: bytes) -> None:
        await self._response.prepare(self._request)
        with suppress(ConnectionError):  # the handler is about to be cancelled
            await self._response.write(data)


def as_response(reply: RawReply, *, may_retry: bool = False) -> web.Response:
    headers = {"content-type": reply.content_type, "x-should-retry": json.dumps(may_retry)}
    return web.Response(status=reply.status, body=reply.body.encode(), headers=headers)


def own_error(status: int, kind: str, message: str) -> RawReply:
    """Return an error of the gateway's, in a shape that both SDKs read."""
    error = {"type": kind, "code": kind, "message": f"Panoptes gateway: {message}"}
    return RawReply(status, "application/json", json.dumps({"type": "error", "error": error}))


def _reply_of(outcome: Settlement) -> RawReply:
    if isinstance(outcome, ResponseRecord):
        return msgspec.convert(outcome.extra["reply"], RawReply)
    if isinstance(outcome, Failure) and outcome.reply:
        return outcome.reply
    message = " ".join(filter(None, (outcome.message, outcome.fix)))
    return own_error(_STATUS_OF_CAUSE.get(outcome.cause, FAILED), outcome.cause, message)


def _as_asked(whole_events: bytes, asked: Asked) -> bytes:
    """Return events in the form that the client would have had from the provider."""
    if asked.route.in_frames:
        return b"".join(map(_frame, events([whole_events])))
    # Older clients read the first choice of every chunk.
    return _USAGE_ALONE.sub(b"", whole_events) if asked.gained_usage else whole_events


def _frame(event: object) -> bytes:
    """Return an event in AWS's framing: two lengths, headers and a payload, with checksums."""
    fields = {b":message-type": b"event", b":event-type": b"chunk"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value  # 7 is a string
        for name, value in fields.items()
    )
    payload = b'{"bytes":"%b"}' % b64encode(msgspec.json.encode(event))
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", crc32(lengths)) + headers + payload
    return message + struct.pack(">I", crc32(message))
