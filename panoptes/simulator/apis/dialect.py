"""What the three APIs have in common."""

from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Answer, Json, Question, Vendor

Cap = Annotated[int, Meta(ge=1)]

_PIECE_CHARS = 48


class Dialect(Struct, frozen=True):
    vendor: Vendor
    parse: Callable[[bytes], Question]
    body: Callable[[Answer], Json]
    events: Callable[[Question, Answer], Iterator[bytes]]
    error_event: Callable[[Rejection], bytes]

    def question(self, raw: bytes) -> Question:
        try:
            return self.parse(raw)
        except (ValueError, RecursionError) as error:
            raise Rejection(self.vendor, "bad_request", str(error)) from None


class Part(Struct, frozen=True):
    text: str = ""
    cache_control: Json | None = None


Content = str | list[Part] | None


class Message(Struct, frozen=True):
    role: str = "user"
    content: Content = None


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content or ())


def split_roles(messages: list[Message]) -> tuple[str, tuple[str, ...]]:
    """The system prompt and the rest, where one list holds both."""
    system: list[str] = []
    rest: list[str] = []
    for message in messages:
        (system if message.role in ("system", "developer") else rest).append(
            text_of(message.content)
        )
    if not rest:
        raise ValueError("at least one message is required")
    return "\n".join(system), tuple(rest)


def pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))


def event(data: Json) -> bytes:
    """A server-sent event, named by its type if it has one."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))
