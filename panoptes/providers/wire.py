"""What the three APIs share: JSON documents and event streams, read within limits of size."""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from panoptes.core.calls import (
    Allowance,
    Api,
    BilledPass,
    Limits,
    Message,
    ModelResponse,
    ModelSpec,
    Reasoning,
    Request,
    Schema,
    StandIn,
    Tool,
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


class UnusableReplyError(Exception):
    """A reply with a success status that holds no answer."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class ReportedError(Exception):
    """An error object in a reply with a success status."""

    def __init__(self, document: Document) -> None:
        self.document = document


class Dialect(Struct, frozen=True):
    """One of the three APIs: how a request is written, and how a reply is read."""

    route: str
    body: Callable[[Request, Endpoint, bool], Document]  # the flag asks for a stream
    read: Callable[[Document, ModelSpec], ModelResponse]
    assemble: Callable[[Iterable[Document]], Document]  # from a stream's events to a whole reply
    usage: Callable[[object], Usage | None]  # from a reply's counts

    def answer(self, document: Document, model: ModelSpec) -> ModelResponse:
        """The answer that a successful reply holds. Neither SDK checks that there is one."""
        if document.get("error") or "error" in (document.get("type"), document.get("object")):
            raise ReportedError(document)
        return self.read(storable(document), model)


def bounded(chunks: Iterable[bytes], max_bytes: int) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > max_bytes:
            raise UnusableReplyError("reply_too_large", f"the reply passed {max_bytes >> 20} MB")
        yield chunk


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split on line feeds alone: U+2028 and its kin are part of an answer."""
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
    """The data of each server-sent event. OpenAI's closing `[DONE]` is given a type."""
    data: list[bytes] = []
    for line in lines(chain(chunks, [b"\n\n"])):
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif not line and (event := b"\n".join(data).strip()):
            data.clear()
            yield {"type": "done"} if event == b"[DONE]" else parse(event)


def parse(content: bytes) -> Document:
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


def storable(document: Document) -> Document:
    """`document` with U+FFFD for any half of a character, which no UTF-8 log can hold."""
    try:
        _encode(document)
    except UnicodeEncodeError:
        text = json.dumps(document, ensure_ascii=False)
        document = json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return document


def shaped(value: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UnusableReplyError("bad_reply", f"the reply is not an answer: {error}") from None


def counted(value: object, kind: type[T]) -> T | None:
    """A reply's token counts, or `None` if they cannot be read: that costs no answer."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def usage_of(
    inputs: int, outputs: int, read: int | None, written: int | None, reasoning: int | None
) -> Usage | None:
    """A `Usage` whose parts fit in its totals. A server that does not count sends zeros."""
    read, written, reasoning = read or 0, written or 0, reasoning or 0
    if not inputs and not outputs:
        return None
    written = min(written, max(inputs - read, 0))  # OpenRouter may list tokens as both
    return Usage(max(inputs, read), max(outputs, reasoning), read, written, reasoning)


def itemised(*charges: BilledPass) -> tuple[BilledPass, ...]:
    """Return a reply's charges, or none if its plain counts of tokens tell the whole bill."""
    return () if len(charges) == 1 and charges[0] == BilledPass(charges[0].usage) else charges


def kept_blocks(message: Message, api: Api) -> list[Document]:
    """Return what `api` asked to have back with this turn."""
    return [p.block for p in message.parts if isinstance(p, Reasoning) and p.api == api]


def marked(content: str | list[Document], mark: Document, kind: str = "text") -> list[Document]:
    """Return a message's content as parts, the last of which ends a prefix to cache."""
    *before, last = [{"type": kind, "text": content}] if isinstance(content, str) else content
    return [*before, last | mark]


def stated_bill(usage: object) -> float | None:
    """The dollars that OpenRouter, Perplexity or xAI say a call cost. Resellers send a 0."""
    match usage:
        case {"is_byok": True, "cost": fee, "cost_details": {"upstream_inference_cost": rest}}:
            parts = [fee, rest or 0]
        case {"cost": {"total_cost": cost}} | {"cost": cost}:
            parts = [cost]
        case {"cost_in_usd_ticks": int(ticks)}:
            parts = [ticks / 1e10]
        case _:
            return None
    total = sum(counted(parts, list[float]) or ())
    return total if 0 < total < MAX_BILL_USD else None


def word(value: object) -> str | None:
    """A label such as an id or a model's version. One of another type costs no answer."""
    return value if value and isinstance(value, str) else None


def present(**values: object) -> Document:
    return {name: value for name, value in values.items() if value}


def parameters_of(tool: Tool) -> Schema:
    return tool.parameters or {"type": "object", "properties": {}}


def tool_call(call_id: object, name: object, arguments: object) -> ToolCall:
    """A reply's tool call. Its arguments may be an object, JSON text, or text that was cut off."""
    if isinstance(arguments, str) and arguments.strip():
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
    elif not isinstance(arguments, dict):
        arguments = {}
    assert isinstance(arguments, str | dict)
    return ToolCall(str(call_id or ""), str(name or ""), arguments)


# JOINED What a reply's headers say about limits and waiting. Names are in lower case.


Headers = Mapping[str, str]

_SPOKEN_WAIT = re.compile(r"(?:try again|retry) (?:in|after) (\d[\d.hms]*(?: seconds?)?)", re.I)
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


def stated_limits(headers: Headers) -> Limits | None:
    """Those for a minute."""

    def limit(*names: str) -> float | None:
        values = [_per_minute(headers, name) for name in names if name in headers]
        return min(filter(None, values), default=None)  # Azure sends -1 for "none"

    if "x-ratelimit-limit" in headers:  # Together's, which do not say over what time they hold
        return None
    requests = limit(*_REQUESTS, *["x-ratelimit-limit-requests"] * (not _is_long(headers)))
    inputs = limit("anthropic-ratelimit-input-tokens-limit")
    outputs = limit("anthropic-ratelimit-output-tokens-limit")
    tokens = limit(*_TOKENS)
    if not (inputs or outputs or tokens):  # beside those, this one only repeats the tightest
        tokens = limit("anthropic-ratelimit-tokens-limit")
    if not (requests or inputs or outputs or tokens):
        return None
    return Limits(requests, inputs, outputs, tokens)


def _per_minute(headers: Headers, name: str) -> float | None:
    """Return a limit for a minute. Azure says how long each of its limits takes to renew."""
    period = name.replace("-limit-", "-renewalperiod-")
    period_s = _header_number(headers.get(period, "")) if period != name else None
    return (amount := _header_number(headers[name])) and amount * (60 / (period_s or 60))


def allowance(headers: Headers) -> Allowance | None:
    name = "requests" if _is_long(headers) else "requests-day"
    found = Allowance(
        _used(headers, "tokens"), _header_number(headers.get(f"x-ratelimit-remaining-{name}", ""))
    )
    return None if found == Allowance() else found


def _used(headers: Headers, name: str) -> float | None:
    limit, left = (
        _header_number(headers.get(f"x-ratelimit-{part}-{name}", ""))
        for part in ("limit", "remaining")
    )
    return max(limit - left, 0) if limit and left is not None else None


def _is_long(headers: Headers) -> bool:
    """Whether the limit on requests is for an hour or a day. It refills steadily until `reset`."""
    if not (used := _used(headers, "requests")):
        return False
    reset_s = _seconds(headers.get("x-ratelimit-reset-requests", ""))
    whole_s = reset_s * float(headers["x-ratelimit-limit-requests"])
    # `remaining` is rounded down, so up to one request less may have been used.
    least = 0.95 * max(used - 1, 0.1)
    return any(least < whole_s / window_s < 1.05 * used for window_s in _LONG_WINDOWS_S)


def wait_hint(headers: Headers, message: str = "") -> float | None:
    """Seconds to wait, from the headers, or else from words such as "try again in 1m30s"."""
    if milliseconds := _header_number(
        headers.get("retry-after-ms", "")
    ):  # Azure sends 0 beside 1 s
        return milliseconds / 1000
    after = headers.get("retry-after", "")
    if (seconds := _header_number(after)) is not None:
        return seconds
    if (until := _instant(after)) is not None:
        now = _instant(headers.get("date", "")) or time.time()  # the server's clock, not ours
        return max(0.0, until - now)
    if spoken := _SPOKEN_WAIT.search(message):
        return _seconds(spoken[1].lower()) or None
    return None


def request_id(headers: Headers) -> str | None:
    names = ("request-id", "x-request-id", "apim-request-id", "x-amzn-requestid")
    return next(filter(None, map(headers.get, names)), None)


def stand_in(headers: Headers) -> StandIn | None:
    """Return what a proxy says that it answered with, if that was not the model."""
    if any(_header_number(headers.get(name, "")) for name in _FALLBACKS_TRIED):
        return "fallback"
    is_hit = any(headers.get(name, "").upper().endswith("HIT") for name in _CACHE_STATUS)
    return "cache" if is_hit or headers.get("x-litellm-cache-key") else None


def is_simulated(headers: Headers) -> bool:
    return "x-panoptes-simulator" in headers


def _seconds(duration: str) -> float:
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(duration))


def _header_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _instant(text: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None
