"""From a reply's bytes to a JSON document, within limits of size and time."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated, Any, TypeVar

import msgspec

from panoptes.core.exchange import Usage

T = TypeVar("T")

Document = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=10**12)]

MAX_REPLY_BYTES = 64 << 20
MAX_STREAM_BYTES = 512 << 20  # every token comes in an envelope of its own

_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class UnusableReplyError(Exception):
    """A success status over something that is not an answer."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class ReportedError(Exception):
    """An error object inside a success."""

    def __init__(self, document: Document) -> None:
        self.document = document


def bounded(chunks: Iterable[bytes], most_bytes: int, deadline: float) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > most_bytes:
            raise UnusableReplyError("reply_too_large", f"the reply passed {most_bytes >> 20} MB")
        yield chunk
        if time.monotonic() > deadline:
            raise UnusableReplyError("timeout", "the reply was still arriving at the timeout")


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
    """Token counts that make no sense leave the cost unknown, and the answer stands."""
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
    return Usage(max(inputs, read + written), max(outputs, reasoning), read, written, reasoning)


def present(**values: object) -> Document:
    return {name: value for name, value in values.items() if value}
