"""The HTTP side: each provider's routes, behind a token, on loopback."""

import asyncio
import json
import re
import socket
import struct
from base64 import b64encode
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from secrets import compare_digest
from threading import Thread
from zlib import crc32

import msgspec
from aiohttp import ClientError, ClientTimeout, web
from aiohttp import request as client_request
from aiohttp.typedefs import Handler
from yarl import URL

from panoptes.core.calls import ModelSpec, RawReply
from panoptes.core.errors import InputError
from panoptes.core.records import Failure, ResponseRecord
from panoptes.core.sources import Refusal, Settlement
from panoptes.gateway.calls import ClientRequest, RequestReader, Route, passed_headers, route_of
from panoptes.gateway.draws import Draw, Draws
from panoptes.providers.client import Providers
from panoptes.providers.endpoints import key_names, setting, url_names
from panoptes.providers.errors import CallError
from panoptes.providers.vendors import check_options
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
    """Send a client its answer, streaming it if asked, and finish only once it is logged."""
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
        """Send the client some whole events of a stream, and mark the draw as delivered."""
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
        """Send what is left of a reply once its call is settled: the answer, or an error."""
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
        """Send bytes, with the headers first if they have not gone yet."""
        await self._response.prepare(self._request)
        with suppress(ConnectionError):  # the handler is about to be cancelled
            await self._response.write(data)


def as_response(reply: RawReply, *, may_retry: bool = False) -> web.Response:
    """Return a reply as an HTTP response that tells the SDKs whether to retry."""
    headers = {"content-type": reply.content_type, "x-should-retry": json.dumps(may_retry)}
    return web.Response(status=reply.status, body=reply.body.encode(), headers=headers)


def own_error(status: int, kind: str, message: str) -> RawReply:
    """Return an error of the gateway's, in a shape that both SDKs read."""
    error = {"type": kind, "code": kind, "message": f"Panoptes gateway: {message}"}
    return RawReply(status, "application/json", json.dumps({"type": "error", "error": error}))


def _reply_of(outcome: Settlement) -> RawReply:
    """Return the reply for a call's outcome: the provider's own, or else an error of ours."""
    if isinstance(outcome, ResponseRecord):
        return msgspec.convert(outcome.extra["reply"], RawReply)
    if isinstance(outcome, Failure) and outcome.reply:
        return outcome.reply
    message = " ".join(filter(None, (outcome.message, outcome.fix)))
    return own_error(_STATUS_OF_CAUSE.get(outcome.cause, FAILED), outcome.cause, message)


def _as_asked(whole_events: bytes, asked: ClientRequest) -> bytes:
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


MAX_BODY_BYTES = 32 << 20

# Routes that cost money at a model's API. They go under the cap, or nowhere.
_BILLED = re.compile(
    r"(^|/)(completions|embeddings|batches|rerank|fine_tuning|audio|images/(generations|edits))(/|$)"
)
_OF_ONE_HOP = ("host", "connection", "content-length", "transfer-encoding", "keep-alive")


class Gateway:
    """The gateway's HTTP handlers. `served` are the providers whose models it calls.

    `unsure` are those of them that may be some other service, whose own routes are passed on.
    """

    def __init__(
        self,
        reader: RequestReader,
        draws: Draws,
        env: Mapping[str, str],
        token: str,
        served: Collection[str],
        unsure: Collection[str] = (),
    ) -> None:
        self._reader, self._draws, self._env, self._token = reader, draws, env, token
        self._served, self._unsure = sorted(served, key=len, reverse=True), unsure
        self._providers = Providers(env)
        # For Inspect's hook, by a call's scope and its tokens.
        self._delivered: defaultdict[tuple[str, int], list[Mapping[str, object]]] = defaultdict(
            list
        )

    def application(self) -> web.Application:
        """Return the web application with the gateway's routes."""
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_explaining])
        app.router.add_post("/delivered", self._describe_call)
        app.router.add_post("/token", self._give_token)
        app.router.add_route("*", "/{path:.*}", self._serve)
        return app

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        """Handle a request to a provider's path: relay it, forward it, pass it on or refuse it."""
        path = request.match_info["path"]
        provider = next((name for name in self._served if f"{path}/".startswith(f"{name}/")), "")
        rest = path[len(provider) :].strip("/")
        route = route_of(provider, request.method, rest)
        if provider in self._unsure and not _BILLED.search(rest):
            names_a_model = b'"model"' in await request.read()
            if not (route and (route.model_id or names_a_model)):
                return await self._pass_on(request, provider)
        self._demand_token(request)
        if not (provider and route):
            served = ", ".join(sorted(self._served))
            message = f"it serves only Messages, Chat Completions and Responses, of {served}"
            return as_response(own_error(404, "not_found_error", message))
        if route.is_free:
            return await self._forward(request, provider, route)
        return await self._relay(request, provider, route)

    async def _relay(self, request: web.Request, provider: str, route: Route) -> web.StreamResponse:
        """Hand a request for a model to the engine, and deliver its answer."""
        if self._draws.is_full:
            full = own_error(429, "rate_limit_error", "too many calls are waiting")
            return as_response(full, may_retry=True)
        asked = self._reader.read(provider, route, await request.read(), request.headers)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        async with self._draws.claim(asked, is_retry=is_retry) as draw:
            try:
                return await deliver(request, draw)
            finally:
                if asked.scope and draw.is_delivered and isinstance(draw.outcome, ResponseRecord):
                    self._note(asked.scope, draw.outcome, draw.was_logged)

    async def _forward(self, request: web.Request, provider: str, route: Route) -> web.Response:
        """Send an unbilled request straight to the provider, bypassing the engine and the log."""
        options = {"extra_headers": passed_headers(request.headers)}
        model = ModelSpec(f"{provider}/", route.api, options=options)
        check_options(model)
        content = await request.read() if request.method == "POST" else None
        try:
            session = await asyncio.to_thread(self._providers.session, model)
            reply = await asyncio.to_thread(session.forward, route.path, model, content)
        except CallError as error:
            reply = own_error(FAILED, error.cause, f"{error} {error.fix or ''}".strip())
        return as_response(reply, may_retry=reply.status == 429 or reply.status >= 500)

    async def _pass_on(self, request: web.Request, name: str) -> web.StreamResponse:
        """Send a request that is not for a model where it would have gone, with the real key."""
        key, address = setting(self._env, *key_names(name)), setting(self._env, *url_names(name))
        rest = request.raw_path.removeprefix(f"/{name}").removeprefix("/v1")
        url = URL(address.rstrip("/") + rest.replace(self._token, key), encoded=True)
        headers = {n: v.replace(self._token, key) for n, v in _end_to_end(request.headers)}
        try:
            async with client_request(
                request.method,
                url,
                headers=headers,
                data=await request.read() or None,
                allow_redirects=False,
                auto_decompress=False,
                skip_auto_headers=("accept-encoding", "content-type"),
                timeout=ClientTimeout(),
            ) as reply:
                response = web.StreamResponse(
                    status=reply.status, headers=_end_to_end(reply.headers)
                )
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
                return response
        except ClientError as error:
            message = f"{url_names(name)[0]} did not answer ({type(error).__name__})"
            return as_response(own_error(502, "unreachable", message))

    def _note(self, scope: str, record: ResponseRecord, was_logged: bool) -> None:
        """Remember a delivered call's id and cost, for Inspect's hook to ask about."""
        if usage := record.usage:
            usd = self._reader.prices.cost(record)
            call = {"id": record.response_id, "usd": usd, "replayed": was_logged}
            self._delivered[scope, usage.input_tokens + usage.output_tokens].append(call)

    async def _describe_call(self, request: web.Request) -> web.Response:
        """Reply to our Inspect hook with a delivered call's id and cost.

        The hook sees no headers, so it identifies the call by its scope and size.
        """
        self._demand_token(request)
        try:
            key = msgspec.json.decode(await request.read(), type=tuple[str, int])
        except ValueError as error:
            raise InputError(str(error)) from None
        first, *others = self._delivered.pop(key, None) or [{}]
        if others:
            self._delivered[key] = others
        return web.json_response(first)

    async def _give_token(self, request: web.Request) -> web.Response:
        """Answer Google's OAuth refresh with the gateway's token, if the request carries it."""
        if not self._is_token(str((await request.post()).get("refresh_token"))):
            raise web.HTTPUnauthorized
        return web.json_response({"access_token": self._token, "expires_in": 86_400})

    def _demand_token(self, request: web.Request) -> None:
        """Refuse a request that does not carry the gateway's token as its key."""
        given = (
            request.headers.get(name, "") for name in ("authorization", "x-api-key", "api-key")
        )
        if not any(self._is_token(value.removeprefix("Bearer ")) for value in given):
            raise web.HTTPUnauthorized

    def _is_token(self, given: str) -> bool:
        """Return whether `given` is the gateway's token, compared in constant time."""
        return compare_digest(given.encode(errors="replace"), self._token.encode())


@web.middleware
async def _explaining(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Run a handler, and turn its refusals into errors that the SDKs can show."""
    try:
        return await handler(request)
    except InputError as error:
        reply = own_error(400, "invalid_request_error", str(error))
    except web.HTTPUnauthorized:
        message = "the key must be the gateway's own token, which the program's environment has"
        reply = own_error(401, "authentication_error", message)
    except web.HTTPRequestEntityTooLarge:
        reply = own_error(413, "request_too_large", f"a body may have {MAX_BODY_BYTES >> 20} MB")
    return as_response(reply)


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the headers that a proxy passes on, without those of one connection."""
    return [(name, value) for name, value in headers.items() if name.lower() not in _OF_ONE_HOP]


def listen(port: int) -> socket.socket:
    """Return a socket that listens on loopback, or raise `InputError` if the port is taken."""
    try:
        return socket.create_server(("127.0.0.1", port), backlog=4096)
    except OSError as error:
        cause = f"the gateway cannot listen on port {port} ({error.strerror})"
        raise InputError(cause, fix="Choose another, or leave --port out.") from None


@contextmanager
def serving(gateway: Gateway, listener: socket.socket) -> Iterator[None]:
    """Serve the gateway on a thread of its own while the block runs."""
    loop = asyncio.new_event_loop()
    # Cancelling the handler of a closed connection is what frees its draw for another.
    runner = web.AppRunner(
        gateway.application(), access_log=None, handler_cancellation=True, shutdown_timeout=1
    )

    async def start() -> None:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()

    thread = Thread(target=loop.run_forever, name="gateway", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
