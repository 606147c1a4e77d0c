"""Injected faults: which requests each one strikes, and the broken reply that it gives."""

import asyncio
from collections.abc import Container, Iterable, Mapping
from random import Random
from typing import cast, get_args

import msgspec
from aiohttp import web

from panoptes.simulator.exchange import Prompt, Rejection, Vendor
from panoptes.simulator.settings import ErrorKind, Fault, FreeKind, LossKind, PaidKind, Stage

ERRORS = frozenset(get_args(ErrorKind))
FREE = frozenset(get_args(FreeKind))
PAID = frozenset(get_args(PaidKind))
LOSSES = frozenset(get_args(LossKind))

Headers = Mapping[str, str] | None
_PAGE = "<html><head><title>Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"


class ArmedFault:
    """A fault to inject, with counts of the requests that it has matched and affected."""

    def __init__(self, fault: Fault, seed: str) -> None:
        self.fault = fault
        self._random = Random(seed)
        self._met = 0
        self._struck = 0

    def strikes(self, question: Prompt | None) -> bool:
        """Return whether to inject the fault into this request, and update the counts."""
        fault = self.fault
        if fault.model is not None and not (question and question.model == fault.model):
            return False
        if fault.marker is not None and not (question and question.mentions(fault.marker)):
            return False
        self._met += 1
        if self._met <= fault.after or self._struck == fault.count:
            return False
        is_struck = self._random.random() < fault.rate
        self._struck += is_struck
        return is_struck


def arm_faults(faults: Iterable[Fault], seed: object) -> list[ArmedFault]:
    """Return an `ArmedFault` for each fault, each with its own seeded random numbers."""
    return [ArmedFault(fault, f"{seed}/{index}") for index, fault in enumerate(faults)]


def first_to_strike(
    armed: Iterable[ArmedFault], stage: Stage, kinds: Container[str], question: Prompt | None
) -> Fault | None:
    """Return the first fault of this stage and these kinds to inject into the request, if any."""
    for each in armed:
        if each.fault.at == stage and each.fault.kind in kinds and each.strikes(question):
            return each.fault
    return None


def rejection(fault: Fault, vendor: Vendor, model: str = "") -> Rejection:
    """Return the error that a fault gives. One that has no error of its own gives a 500."""
    kind = cast(ErrorKind, fault.kind) if fault.kind in ERRORS else "server_error"
    return Rejection(
        vendor,
        kind,
        fault.message,
        model=model,
        status=fault.status,
        code=fault.code,
        wait=fault.wait,
    )


def json_reply(value: object, headers: Headers = None, status: int = 200) -> web.Response:
    """Return an HTTP response whose body is `value` as JSON."""
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")


def error_reply(error: Rejection, headers: Headers = None) -> web.Response:
    """Return the HTTP response for a rejected request."""
    return json_reply(error.body(), {**(headers or {}), **error.retry_headers()}, error.status)


async def broken_reply(
    request: web.Request, fault: Fault, vendor: Vendor, whole: bytes = b""
) -> web.Response:
    """Return what the fault sends in place of the body `whole`, or hang, or cut the connection."""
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
    """Return the body of an error that is sent with a success status."""
    if vendor == "anthropic":
        return Rejection(vendor, "overloaded", fault.message, code=fault.code).body()
    # A gateway's way: the status that it met upstream is the code.
    code = fault.code or fault.status or 502
    return {"error": {"code": code, "message": fault.message or "Provider returned error"}}
