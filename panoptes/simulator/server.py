"""The simulator's HTTP server: its routes, a live call from arrival to reply, and its start."""

import asyncio
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from aiohttp import web

from panoptes.core.errors import InputError
from panoptes.simulator.batches import AnthropicBatchRoutes, BatchQueue, Ending, OpenAIBatchRoutes
from panoptes.simulator.chat import CHAT
from panoptes.simulator.exchange import Completion, Json, Prompt, Rejection, SimulatedApi, new_id
from panoptes.simulator.faults import (
    ERRORS,
    FREE,
    LOSSES,
    PAID,
    broken_reply,
    error_reply,
    json_reply,
    rejection,
)
from panoptes.simulator.limits import charges
from panoptes.simulator.messages import MESSAGES
from panoptes.simulator.provider import Provider
from panoptes.simulator.responses import RESPONSES
from panoptes.simulator.settings import Fault

_BACKLOG = 4096
_KEEP_ALIVE_S = 3600
_MAX_BYTES = 300 * 2**20  # above the largest batch that either vendor takes

_FREE_AND_LIVE = FREE - {"expired"}
_SECRET_HEADERS = ("authorization", "x-api-key", "api-key", "proxy-authorization", "cookie")


@contextmanager
def running(*, host: str = "127.0.0.1", port: int = 0, **settings: Any) -> Iterator[str]:
    """Serve in a background thread, by default on a free loopback port, and yield the root URL."""
    provider = Provider(msgspec.to_builtins(settings))
    loop_of: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()
    with _listen(host, port) as listener:
        name = f"[{host}]" if ":" in host else host
        url = f"http://{name}:{listener.getsockname()[1]}"
        serving = _serve(provider, listener, loop_of, stop)
        thread = threading.Thread(target=asyncio.run, args=[serving], name="simulator", daemon=True)
        thread.start()
        loop = loop_of.result()
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise `InputError` if the address cannot be used."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise InputError(
            f"the simulator cannot listen here ({cause})",
            where=f"{host}:{port}",
            fix="Choose another host or port; port 0 takes any free one.",
        ) from None


async def _serve(
    provider: Provider,
    listener: socket.socket,
    loop_of: Future[asyncio.AbstractEventLoop],
    stop: asyncio.Event,
) -> None:
    """Serve until `stop` is set. `loop_of` gets the event loop once it is ready, or the error."""
    try:
        runner = web.AppRunner(
            application(provider),
            access_log=None,
            handler_cancellation=True,  # a call whose client has left is no longer in flight
            keepalive_timeout=_KEEP_ALIVE_S,
            shutdown_timeout=0.01,
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    except Exception as error:
        loop_of.set_exception(error)
        return
    loop_of.set_result(asyncio.get_running_loop())
    await stop.wait()
    await runner.cleanup()


def application(provider: Provider) -> web.Application:
    """Return the web application, with the three APIs, their batches and the control routes."""
    queues = BatchQueue(provider, "anthropic"), BatchQueue(provider, "openai")
    app = web.Application(client_max_size=_MAX_BYTES)
    app.on_response_prepare.append(_add_headers)
    app.add_routes(
        [
            web.post("/v1/messages", partial(_serve_call, provider, MESSAGES)),
            web.post("/v1/chat/completions", partial(_serve_call, provider, CHAT)),
            web.post("/v1/responses", partial(_serve_call, provider, RESPONSES)),
            *AnthropicBatchRoutes(queues[0]).routes(),
            *OpenAIBatchRoutes(queues[1]).routes(),
            web.get("/", _json_handler(lambda: {"simulator": "panoptes"})),
            web.get("/control/stats", _json_handler(provider.ledger.stats)),
            web.get("/control/paid", _json_handler(lambda: provider.ledger.paid_per_request)),
            web.get("/control/recorded", _json_handler(lambda: list(provider.recorded))),
            web.patch("/control/settings", partial(_configure, provider)),
            web.put("/control/batches/completed", partial(_end_batches, queues, "completed")),
            web.put("/control/batches/expired", partial(_end_batches, queues, "expired")),
        ]
    )
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Mark a response as the simulator's, and give it a request id."""
    response.headers["x-panoptes-simulator"] = "1"
    name = "request-id" if request.path.startswith("/v1/messages") else "x-request-id"
    response.headers[name] = new_id("req_")


def _json_handler(value: Callable[[], object]) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Return a request handler that replies with `value()` as JSON."""

    async def show(_: web.Request) -> web.Response:
        return json_reply(value())

    return show


async def _end_batches(
    queues: tuple[BatchQueue, ...], ending: Ending, _: web.Request
) -> web.Response:
    """Handle the control request that completes or expires every open batch."""
    for queue in queues:
        queue.end_all(ending)
    return json_reply({})


async def _configure(provider: Provider, request: web.Request) -> web.Response:
    """Handle the control request that changes the settings."""
    try:
        provider.configure(msgspec.json.decode(await request.read(), type=Json))
    except (InputError, ValueError, RecursionError) as error:
        return json_reply({"error": str(error)}, status=400)
    return json_reply({})


async def _serve_call(
    provider: Provider, dialect: SimulatedApi, request: web.Request
) -> web.StreamResponse:
    """Handle one live call: check it, apply faults and limits, bill it, wait, and reply."""
    raw = await request.read()
    try:
        question = dialect.read_request(raw)
    except Rejection as error:
        provider.ledger.received(None)
        provider.ledger.turned_away(None, error.status)
        return error_reply(error)
    model, vendor = question.model, dialect.vendor
    settings, pool = provider.settings(model), provider.pool(model)
    provider.ledger.received(model)
    if settings.record:
        _record(provider, request, raw)

    pool.refill(settings, monotonic())
    costs = charges(vendor, question, provider.cache.look_up(question, settings)[0], settings)
    try:
        provider.authorize(vendor, request.headers, model)
        provider.check(vendor, question, raw)
        if fault := provider.fault("call", _FREE_AND_LIVE, question):
            if fault.kind in ERRORS:
                raise rejection(fault, vendor, model)
            provider.ledger.turned_away(model, None)
            return await broken_reply(request, fault, vendor)
        pool.admit(vendor, model, costs, settings)
    except Rejection as error:
        provider.ledger.turned_away(model, error.status)
        pool.count_failure(vendor)
        return error_reply(error, pool.headers(vendor) if settings.limit_headers else None)

    # From here on the call is paid for, whether or not the client stays.
    fault = provider.fault("call", PAID, question)
    reserved = costs["tokens"] if vendor == "openai" else None
    answer = provider.sell(question, fault, reserved=reserved)
    on_arrival = pool.headers(vendor) if vendor == "openai" else None
    pool.in_flight += 1
    provider.ledger.count_in_flight(model, +1)
    try:
        await provider.think(model)
        provider.cache.keep(question, settings)
        reply = await _paid_reply(request, dialect, question, answer, fault)
    finally:
        pool.in_flight -= 1
        provider.ledger.count_in_flight(model, -1)
        settings = provider.settings(model)
        pool.refill(settings, monotonic())
        pool.charge_output(vendor, answer.tokens.output)
    if settings.limit_headers:
        reply.headers.update(on_arrival or pool.headers(vendor))
    if settings.stream_seconds and reply.content_type == "text/event-stream":
        return await _send_paced(request, reply, settings.stream_seconds)
    return reply


async def _paid_reply(
    request: web.Request,
    dialect: SimulatedApi,
    question: Prompt,
    answer: Completion,
    fault: Fault | None,
) -> web.Response:
    """Return the reply to a billed call, plain or streamed, and damaged if a fault says so."""
    loss = fault if fault and fault.kind in LOSSES else None
    if loss and (loss.kind in ("drop", "hang") or not question.stream):
        whole = msgspec.json.encode(dialect.body(answer))
        return await broken_reply(request, loss, dialect.vendor, whole)
    if not question.stream:
        return json_reply(dialect.body(answer))
    events = list(dialect.events(question, answer))
    if loss:
        del events[max(1, len(events) // 2 - 1) :]
        if loss.kind == "cut_json":
            events[-1] = events[-1][:-12] + b"\n\n"
        if loss.kind == "stream_error":
            error = Rejection(dialect.vendor, "overloaded", loss.message, code=loss.code)
            events.append(dialect.error_event(error))
    return web.Response(body=b"".join(events), content_type="text/event-stream")


def _record(provider: Provider, request: web.Request, raw: bytes) -> None:
    """Keep a request's path, headers and body for `Simulator.recorded`, without its keys."""
    headers = {name.lower(): value for name, value in request.headers.items()}
    for name in _SECRET_HEADERS:
        headers.pop(name, None)
    provider.recorded.append({"path": request.path, "headers": headers, "body": msgspec.Raw(raw)})


async def _send_paced(
    request: web.Request, whole: web.Response, seconds: float
) -> web.StreamResponse:
    """Send a stream's events one by one, spread over so many seconds."""
    assert isinstance(whole.body, bytes)
    reply, events = web.StreamResponse(headers=whole.headers), whole.body.split(b"\n\n")[:-1]
    await reply.prepare(request)
    for event in events:
        await reply.write(event + b"\n\n")
        await asyncio.sleep(seconds / len(events))
    return reply
