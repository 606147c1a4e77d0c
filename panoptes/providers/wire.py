"""Reading a reply in any of the three APIs: its JSON or event stream, its counts, its headers."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import Annotated, Any, Protocol, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import (
    Allowance,
    Api,
    BilledPass,
    Limits,
    ModelResponse,
    ModelSpec,
    Request,
    StandIn,
    ToolCall,
    Usage,
)
from panoptes.providers.endpoints import Endpoint

T = TypeVar("T")

Document = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]

MAX_BILL_USD = 10_000  # of one call; a figure beyond this is in some other unit
MAX_REPLY_BYTES = 64 << 20
MAX_STREAM_BYTES = 512 << 20  # every token comes in an envelope of its own

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode

Headers = Mapping[str, str]  # names are in lower case

_WAIT_IN_WORDS = re.compile(r"(?:try again|retry) (?:in|after) (\d[\d.hms]*(?: seconds?)?)", re.I)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|h|m|s)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_LONG_WINDOWS_S = (3600, 86_400)
_REQUESTS = (
    "anthropic-ratelimit-requests-limit",
    "x-ratelimit-limit-req-minute",  # Mistral
    "x-ratelimit-limit-minute",  # some of Hugging Face's hosts
)
_TOKENS = (
    "x-ratelimit-limit-tokens",
    "x-ratelimit-limit-project-tokens",
    "x-ratelimit-limit-tokens-minute",
    "x-ratelimitbysize-limit-minute",
)
# How LiteLLM, Cloudflare, Helicone, OpenRouter and Portkey say that the model did not answer.
_FALLBACKS_TRIED = ("x-litellm-attempted-fallbacks", "cf-aig-step", "helicone-fallback-index")
_CACHE_STATUS = (
    "cf-aig-cache-status",
    "helicone-cache",
    "x-openrouter-cache-status",
    "x-portkey-cache-status",
)


class UnusableReplyError(Exception):
    """A reply with a success status that holds no answer."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class ReportedError(Exception):
    """An error object in a reply with a success status."""

    def __init__(self, document: Document) -> None:
        self.document = document


class TokenCounts(Protocol):
    """A reply's token counts, in one API's own shape."""

    def totals(self) -> Usage | None:
        """Return the counts as a `Usage`, or `None` if they do not cover the call."""


class Dialect(Struct, frozen=True):
    """One of the three APIs: how a request is written, and how a reply is read."""

    api: Api
    route: str
    body: Callable[[Request, Endpoint, bool], Document]  # the flag asks for a stream
    read: Callable[[Document, ModelSpec], ModelResponse]
    assemble: Callable[[Iterable[Document]], Document]  # from a stream's events to a whole reply
    counts: type[TokenCounts]  # the shape of a reply's `usage` field

    def usage(self, field: object) -> Usage | None:
        """Return the token counts in a reply's `usage` field, or `None` if they are unreadable."""
        counts = convert_or_none(field, self.counts)
        return counts.totals() if counts else None

    def answer(self, document: Document, model: ModelSpec) -> ModelResponse:
        """Return the answer in a successful reply, or raise. Neither SDK checks that it has one."""
        if document.get("error") or "error" in (document.get("type"), document.get("object")):
            raise ReportedError(document)
        document = _with_valid_unicode(document)
        return replace(
            self.read(document, model),
            billed_usd=_stated_bill(document.get("usage")),
            model_version=as_text(document.get("model")),
            request_id=as_text(document.get("id")),
        )


class TokenDetails(Struct, frozen=True):
    """The breakdown of a count of input or output tokens, in either of OpenAI's APIs."""

    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    audio_tokens: Count | None = None


def cut_stream_error() -> UnusableReplyError:
    """Return the error for a stream that ended before its last event."""
    return UnusableReplyError("stream_cut", "the stream ended before the answer did")


def bounded(chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    """Yield the chunks, and raise `UnusableReplyError` once they pass `max_bytes` in all."""
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > max_bytes:
            raise UnusableReplyError("reply_too_large", f"the reply passed {max_bytes >> 20} MB")
        yield chunk


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines in the chunks, split on line feeds alone: U+2028 is part of an answer."""
    partial: list[bytes] = []
    for chunk in chunks:
        *ended, rest = chunk.split(b"\n")
        for end in ended:
            yield b"".join([*partial, end]).removesuffix(b"\r")
            partial.clear()
        partial.append(rest)
    if last := b"".join(partial):
        yield last


def events(chunks: Iterable[bytes]) -> Iterator[Document]:
    """Yield the JSON of each server-sent event. OpenAI's closing `[DONE]` has the type "done"."""
    data: list[bytes] = []
    for line in lines(chain(chunks, [b"\n\n"])):
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif not line and (event := b"\n".join(data).strip()):
            data.clear()
            yield {"type": "done"} if event == b"[DONE]" else parse(event)


def parse(content: bytes) -> Document:
    """Return the JSON object in `content`, or raise `UnusableReplyError` if it is not one."""
    try:
        try:
            document = _decode(content)
        except ValueError:  # half a character, or -Infinity in logprobs: still a paid answer
            document = json.loads(content.decode(errors="replace"))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        # Cut between words: half of an echoed key would not be recognised and scrubbed.
        start = content if len(content) < 4096 else content[:4096].rpartition(b" ")[0]
        text = start.decode(errors="replace") or f"({len(content):,} bytes)"
        raise UnusableReplyError("bad_reply", f"the reply is not a whole JSON object: {text}")
    return document


def _with_valid_unicode(document: Document) -> Document:
    """Return `document` with U+FFFD for any half of a character, which UTF-8 cannot hold."""
    try:
        _encode(document)
    except UnicodeEncodeError:
        text = json.dumps(document, ensure_ascii=False)
        document = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return document


def convert_reply(value: object, kind: type[T]) -> T:
    """Return a reply's JSON as a `kind`, or raise `UnusableReplyError` if it does not fit."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UnusableReplyError("bad_reply", f"the reply is not an answer: {error}") from None


def convert_or_none(value: object, kind: type[T]) -> T | None:
    """Return `value` as a `kind`, or `None`: unreadable token counts must not lose an answer."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def usage_of(
    inputs: int, outputs: int, read: int | None, written: int | None, reasoning: int | None
) -> Usage | None:
    """Return a `Usage` whose parts fit in its totals, or `None` if the server sent only zeros."""
    read, written, reasoning = read or 0, written or 0, reasoning or 0
    if not inputs and not outputs:
        return None
    written = min(written, max(inputs - read, 0))  # OpenRouter may list tokens as both
    return Usage(max(inputs, read), max(outputs, reasoning), read, written, reasoning)


def itemised(*charges: BilledPass) -> tuple[BilledPass, ...]:
    """Return the items of a reply's bill, or `()` if its plain token counts cover it all."""
    return () if len(charges) == 1 and charges[0] == BilledPass(charges[0].usage) else charges


def _stated_bill(usage: object) -> float | None:
    """Return the dollars that OpenRouter, Perplexity or xAI say a call cost, unless it is 0."""
    match usage:
        case {"is_byok": True, "cost": fee, "cost_details": {"upstream_inference_cost": rest}}:
            parts = [fee, rest or 0]
        case {"cost": {"total_cost": cost}} | {"cost": cost}:
            parts = [cost]
        case {"cost_in_usd_ticks": int(ticks)}:
            parts = [ticks / 1e10]
        case _:
            return None
    total = sum(convert_or_none(parts, list[float]) or ())
    return total if 0 < total < MAX_BILL_USD else None


def as_text(value: object) -> str | None:
    """Return `value` if it is a string that is not empty, and otherwise `None`."""
    return value if value and isinstance(value, str) else None


def non_empty(**values: object) -> Document:
    """Return the keyword arguments as a dict, without those that are empty, false or `None`."""
    return {name: value for name, value in values.items() if value}


def tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """Return a reply's tool call. Its arguments may be an object, JSON text, or cut-off text."""
    if isinstance(arguments, str) and arguments.strip():
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
    elif not isinstance(arguments, dict):
        arguments = {}
    assert isinstance(arguments, str | dict)
    return ToolCall(str(call_id or ""), str(name or ""), arguments)


def stated_limits(headers: Headers) -> Limits | None:
    """Return the rate limits per minute that a reply's headers state, if any."""

    def limit(*names: str) -> float | None:
        """Return the lowest limit per minute that any of these headers states."""
        values = [_per_minute(headers, name) for name in names if name in headers]
        return min(filter(None, values), default=None)  # Azure sends -1 for "none"

    if "x-ratelimit-limit" in headers:  # Together's, which do not say over what time they hold
        return None
    if _limits_requests_by_hour_or_day(headers):
        requests = limit(*_REQUESTS)
    else:
        requests = limit(*_REQUESTS, "x-ratelimit-limit-requests")
    inputs = limit("anthropic-ratelimit-input-tokens-limit")
    outputs = limit("anthropic-ratelimit-output-tokens-limit")
    tokens = limit(*_TOKENS)
    if not (inputs or outputs or tokens):  # beside those, this one only repeats the tightest
        tokens = limit("anthropic-ratelimit-tokens-limit")
    if not (requests or inputs or outputs or tokens):
        return None
    return Limits(requests, inputs, outputs, tokens)


def _per_minute(headers: Headers, name: str) -> float | None:
    """Return the limit in the header `name`, scaled to a minute from Azure's renewal period."""
    period = name.replace("-limit-", "-renewalperiod-")
    period_s = _header_number(headers, period) if period != name else None
    return (amount := _header_number(headers, name)) and amount * (60 / (period_s or 60))


def allowance(headers: Headers) -> Allowance | None:
    """Return what the headers say of tokens used this minute and requests left today, if any."""
    name = "requests" if _limits_requests_by_hour_or_day(headers) else "requests-day"
    left_today = _header_number(headers, f"x-ratelimit-remaining-{name}")
    found = Allowance(_used(headers, "tokens"), left_today)
    return None if found == Allowance() else found


def _used(headers: Headers, name: str) -> float | None:
    """Return how much of the limit on "tokens" or "requests" is used, if the headers say."""
    limit = _header_number(headers, f"x-ratelimit-limit-{name}")
    left = _header_number(headers, f"x-ratelimit-remaining-{name}")
    return max(limit - left, 0) if limit and left is not None else None


def _limits_requests_by_hour_or_day(headers: Headers) -> bool:
    """Return whether OpenAI's header for the limit on requests is for an hour or a day.

    The limit refills steadily, so its window follows from what is used and the time to reset.
    """
    if not (used := _used(headers, "requests")):
        return False
    reset_s = _duration_s(headers.get("x-ratelimit-reset-requests", ""))
    whole_s = reset_s * float(headers["x-ratelimit-limit-requests"])
    # `remaining` is rounded down, so up to one request less may have been used.
    least = 0.95 * max(used - 1, 0.1)
    return any(least < whole_s / window_s < 1.05 * used for window_s in _LONG_WINDOWS_S)


def wait_hint(headers: Headers, message: str = "") -> float | None:
    """Return the seconds to wait, from the headers or from words such as "try again in 1m30s"."""
    if milliseconds := _header_number(headers, "retry-after-ms"):  # Azure sends 0 beside 1 s
        return milliseconds / 1000
    if (seconds := _header_number(headers, "retry-after")) is not None:
        return seconds
    if (until := _timestamp(headers.get("retry-after", ""))) is not None:
        now = _timestamp(headers.get("date", "")) or time.time()  # the server's clock, not ours
        return max(0.0, until - now)
    if spoken := _WAIT_IN_WORDS.search(message):
        return _duration_s(spoken[1].lower()) or None
    return None


def request_id(headers: Headers) -> str | None:
    """Return the provider's id for the request, from whichever header holds it."""
    names = ("request-id", "x-request-id", "apim-request-id", "x-amzn-requestid")
    return next(filter(None, map(headers.get, names)), None)


def stand_in(headers: Headers) -> StandIn | None:
    """Return "fallback" or "cache" if a proxy answered from another model or from its cache."""
    if any(_header_number(headers, name) for name in _FALLBACKS_TRIED):
        return "fallback"
    is_hit = any(headers.get(name, "").upper().endswith("HIT") for name in _CACHE_STATUS)
    return "cache" if is_hit or headers.get("x-litellm-cache-key") else None


def is_simulated(headers: Headers) -> bool:
    """Return whether the reply came from Panoptes's simulator."""
    return "x-panoptes-simulator" in headers


def _duration_s(duration: str) -> float:
    """Return the seconds in a duration such as "1m30s" or "250ms"."""
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(duration))


def _header_number(headers: Headers, name: str) -> float | None:
    """Return the header's value as a number, or `None` if it is absent, negative or not finite."""
    try:
        number = float(headers.get(name, ""))
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _timestamp(text: str) -> float | None:
    """Return an HTTP date as seconds since the epoch, or `None` if it is not a date."""
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None
