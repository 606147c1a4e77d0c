"""One live call, from its arrival to its reply, sound or broken."""

import asyncio
from collections.abc import Mapping
from time import monotonic

import msgspec
from aiohttp import web

from panoptes.simulator.dialect import SimulatedApi
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Completion, Prompt, Vendor
from panoptes.simulator.faults import ERRORS, FREE, LOSSES, PAID, rejection
from panoptes.simulator.limits import charges
from panoptes.simulator.provider import Provider
from panoptes.simulator.settings import Fault

_FREE_AND_LIVE = FREE - {"expired"}
_SECRET_HEADERS = ("authorization", "x-api-key", "api-key", "proxy-authorization", "cookie")
Headers = Mapping[str, str] | None
_PAGE = "<html><head><title>Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"


async def call(
    provider: Provider, dialect: SimulatedApi, request: web.Request
) -> web.StreamResponse:
    raw = await request.read()
    try:
        question = dialect.question(raw)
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
        reply = await _deliver(request, dialect, question, answer, fault)
    finally:
        pool.in_flight -= 1
        provider.ledger.count_in_flight(model, -1)
        settings = provider.settings(model)
        pool.refill(settings, monotonic())
        pool.charge_output(vendor, answer.tokens.output)
    if settings.limit_headers:
        reply.headers.update(on_arrival or pool.headers(vendor))
    if settings.stream_seconds and reply.content_type == "text/event-stream":
        return await paced(request, reply, settings.stream_seconds)
    return reply


async def _deliver(
    request: web.Request,
    dialect: SimulatedApi,
    question: Prompt,
    answer: Completion,
    fault: Fault | None,
) -> web.Response:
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
    headers = {name.lower(): value for name, value in request.headers.items()}
    for name in _SECRET_HEADERS:
        headers.pop(name, None)
    provider.recorded.append({"path": request.path, "headers": headers, "body": msgspec.Raw(raw)})


def json_reply(value: object, headers: Headers = None, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_reply(error: Rejection, headers: Headers = None) -> web.Response:
    return json_reply(error.body(), {**(headers or {}), **error.hints()}, error.status)


async def paced(request: web.Request, whole: web.Response, seconds: float) -> web.StreamResponse:
    """Send a stream's events one by one, spread over so many seconds."""
    assert isinstance(whole.body, bytes)
    reply, events = web.StreamResponse(headers=whole.headers), whole.body.split(b"\n\n")[:-1]
    await reply.prepare(request)
    for event in events:
        await reply.write(event + b"\n\n")
        await asyncio.sleep(seconds / len(events))
    return reply


async def broken_reply(
    request: web.Request, fault: Fault, vendor: Vendor, whole: bytes = b""
) -> web.Response:
    """What arrives, if anything does, in place of the body `whole`."""
    match fault.kind:
        case "hang":
            await asyncio.Future()  # until the client leaves, which cancels the handler
        case "drop" | "reset":
            if request.transport:
                request.transport.abort()
            return web.Response()
        case "html":
            return web.Response(text=_PAGE, status=fault.status or 200, content_type="text/html")
        case "cut_json" | "short_stream":
            return web.Response(body=whole[: len(whole) // 2], content_type="application/json")
        case "error_in_200" | "stream_error":
            return json_reply(_error_in_200(fault, vendor))
    return error_reply(rejection(fault, vendor))


def _error_in_200(fault: Fault, vendor: Vendor) -> object:
    if vendor == "anthropic":
        return Rejection(vendor, "overloaded", fault.message, code=fault.code).body()
    # A gateway's way: the status that it met upstream is the code.
    code = fault.code or fault.status or 502
    return {"error": {"code": code, "message": fault.message or "Provider returned error"}}
