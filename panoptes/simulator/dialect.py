"""What the three APIs have in common."""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import Block, Completion, Json, Prompt, Vendor

Cap = Annotated[int, Meta(ge=1)]

_PIECE_CHARS = 48
_MAX_MARKS = 4


class SimulatedApi(Struct, frozen=True):
    vendor: Vendor
    parse: Callable[[bytes], Prompt]
    body: Callable[[Completion], Json]
    events: Callable[[Prompt, Completion], Iterator[bytes]]
    error_event: Callable[[Rejection], bytes]

    def question(self, raw: bytes) -> Prompt:
        try:
            return self.parse(raw)
        except (ValueError, RecursionError) as error:
            raise Rejection(self.vendor, "bad_request", str(error)) from None


class Part(Struct, frozen=True):
    """A block of content, in any of the APIs."""

    type: str = "text"
    text: str = ""
    cache_control: Json | None = None
    prompt_cache_breakpoint: Json | None = None
    source: Json | None = None
    image_url: str | Json | None = None
    id: str | None = None
    name: str = ""
    input: Json | None = None
    tool_use_id: str | None = None
    content: "str | list[Part] | None" = None
    signature: str | None = None

    @property
    def shown(self) -> str:
        """Its text, or text that stands for it and tells it from others."""
        if image := self.source or self.image_url:
            return f"[image {crc32(msgspec.json.encode(image)):08x}]"
        if self.type == "tool_use":
            return self.name + msgspec.json.encode(self.input).decode()
        return self.text or text_of(self.content)


Content = str | list[Part] | None


class _Function(Struct, frozen=True):
    name: str
    arguments: str


class _Call(Struct, frozen=True):
    id: str
    function: _Function


class InputMessage(Struct, frozen=True):
    """A message of any of the APIs, or an input item of Responses."""

    role: str = "user"
    content: Content = None
    type: str = "message"
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    output: Content = None
    encrypted_content: str | None = None

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else []

    @property
    def calls(self) -> list[str | None]:
        """The ids of the tool calls that it makes."""
        if self.type == "function_call":
            return [self.call_id]
        uses = [part.id for part in self.parts if part.type == "tool_use"]
        return [*uses, *(call.id for call in self.tool_calls or ())]

    @property
    def results(self) -> list[str | None]:
        """The ids of the tool calls that it answers."""
        if self.type == "function_call_output" or self.role == "tool":
            return [self.call_id or self.tool_call_id]
        return [part.tool_use_id for part in self.parts if part.type == "tool_result"]

    @property
    def shown(self) -> str:
        calls = (call.function.name + call.function.arguments for call in self.tool_calls or ())
        own_call = self.name + self.arguments if self.type == "function_call" else ""
        return text_of(self.content or self.output) + own_call + "".join(calls)


def text_of(content: Content) -> str:
    return content if isinstance(content, str) else "".join(part.shown for part in content or ())


def blocks_of(contents: Iterable[Content]) -> tuple[Block, ...]:
    """Return a prompt's blocks, with their marks for the cache."""
    parts = (
        part
        for content in contents
        for part in ([Part(text=content)] if isinstance(content, str) else content or ())
    )
    blocks = tuple(
        Block(p.shown, bool(p.cache_control or p.prompt_cache_breakpoint)) for p in parts
    )
    if sum(block.is_marked for block in blocks) > _MAX_MARKS:
        raise ValueError(f"A maximum of {_MAX_MARKS} blocks may be marked for the cache.")
    return blocks


def openai_blocks(
    system: str, messages: list[InputMessage], options: Json | None
) -> tuple[Block, ...]:
    """Return what OpenAI may cache: the system prompt, unless the request marks its own."""
    if (options or {}).get("mode") != "explicit":
        return (Block(system, is_marked=True),)
    contents = [message.content or message.output for message in messages]
    has_system = any(message.role in ("system", "developer") for message in messages)
    return blocks_of(contents if has_system else [system, *contents])


def split_roles(messages: list[InputMessage]) -> tuple[str, tuple[str, ...]]:
    """The system prompt and the rest, where one list holds both."""
    system: list[str] = []
    rest: list[str] = []
    for message in messages:
        if message.type != "reasoning":
            (system if message.role in ("system", "developer") else rest).append(message.shown)
    if not rest:
        raise ValueError("at least one message is required")
    return "\n".join(system), tuple(rest)


def count_images(messages: list[InputMessage]) -> int:
    return sum(bool(part.source or part.image_url) for each in messages for part in each.parts)


def tool_rounds(messages: list[InputMessage]) -> int:
    """How often tools were called since the user last spoke. Each call must have its result."""
    rounds = 0
    unanswered: set[str | None] = set()
    for message in messages:
        calls, results = message.calls, message.results
        if not unanswered.issuperset(results):
            raise ValueError("a tool result must answer a tool call in the message before it")
        unanswered.difference_update(results)
        if calls:
            rounds += not unanswered
            unanswered.update(calls)
        elif unanswered and not results:
            break
        elif not results and message.type == "message" and message.role == "user":
            rounds = 0
    if unanswered:
        raise ValueError("each tool call must be followed at once by its result")
    return rounds


def pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))


def event(data: Json) -> bytes:
    """A server-sent event, named by its type if it has one."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))
