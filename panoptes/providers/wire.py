"""What the three APIs share: JSON documents and event streams, read within limits of size."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

from panoptes.core.calls import (
    Api,
    BilledPass,
    Message,
    ModelResponse,
    ModelSpec,
    Reasoning,
    Request,
    Schema,
    Tool,
    ToolCall,
    Usage,
)
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError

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

    def encode(self, request: Request, endpoint: Endpoint, *, stream: bool = False) -> bytes:
        try:
            return _encode(self.body(request, endpoint, stream))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            message = f"the prompt, schema or options cannot be sent as JSON ({error})"
            raise CallError("fail_cell", "bad_request", message) from None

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


def withheld(reason: str) -> CallError:
    """Return the failure of a call whose reply the provider says is not to be used."""
    return CallError(
        "fail_cell",
        "bad_generation",
        f"the provider withheld or disowned the model's reply ({reason})",
        fix="The model's own answer was invalid. Run again, or simplify the schema or the tools.",
        maybe_billed=True,
    )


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
