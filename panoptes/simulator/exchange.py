"""A request, its answer and its errors, in the form that the three APIs share."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from hashlib import blake2b
from itertools import count
from math import ceil
from secrets import token_hex
from typing import Annotated, Any, Literal
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from panoptes.simulator.schemas import Schema
from panoptes.simulator.settings import ErrorKind, read_data

Json = dict[str, Any]
Vendor = Literal["anthropic", "openai"]
Stop = Literal["end", "max_tokens", "refusal", "filtered", "tool_use"]

CHARS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000

_PROCESS = token_hex(6)
_serial = count(1)

Cap = Annotated[int, Meta(ge=1)]

_PIECE_CHARS = 48
_MAX_MARKS = 4


class Block(Struct, frozen=True, gc=False):
    """One piece of a prompt's text, and whether the request asks to cache up to its end."""

    text: str
    is_marked: bool = False


class Prompt(Struct, frozen=True, kw_only=True):
    """A request to the simulator, in the same form whichever API it came by."""

    model: str
    system: str
    messages: tuple[str, ...]
    max_tokens: int | None
    schema: Schema | None = None
    strict: bool = False
    stream: bool = False
    stream_usage: bool = True
    reasons: bool = False
    blocks: tuple[Block, ...] = ()  # the prompt, as far as it may be cached
    writes_cache: bool = False  # whether a miss is billed as a write
    images: int = 0
    tools: dict[str, Schema] = {}  # their parameters, by name
    tool_rounds: int = 0  # how often the model has called tools since the user last spoke

    @property
    def input_tokens(self) -> int:
        """The tokens that the simulator bills for this prompt, with its tools and images."""
        chars = len(self.system) + sum(map(len, self.messages))
        chars += len(msgspec.json.encode(self.tools)) if self.tools else 0
        return tokens_in(chars) + TOKENS_PER_IMAGE * self.images

    def mentions(self, marker: str) -> bool:
        """Return whether the system prompt or any message holds `marker`."""
        return marker in self.system or any(marker in message for message in self.messages)


class Tokens(Struct, frozen=True, gc=False):
    """The tokens of one call. `input` includes the cached ones, and `output` the reasoning."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


class ToolUse(Struct, frozen=True):
    """A tool call that the simulated model makes."""

    id: str
    name: str
    arguments: str  # as JSON


class Completion(Struct, frozen=True):
    """A simulated model's answer, before it is put in any API's form."""

    model: str
    text: str
    reasoning: str
    stop: Stop
    tokens: Tokens
    counted: bool = True  # whether the reply shows its usage
    batch: bool = False
    tool_use: ToolUse | None = None


def tokens_in(chars: int) -> int:
    """Return how many tokens the simulator counts for so many characters."""
    return -(-chars // CHARS_PER_TOKEN)


def request_key(model: str, messages: tuple[str, ...], system: str = "") -> str:
    """Return the hash by which the ledger knows a request. Epochs of one vignette share it."""
    return blake2b(msgspec.json.encode((model, system, messages)), digest_size=8).hexdigest()


def new_id(prefix: str) -> str:
    """Return an id with this prefix that no other reply has."""
    return f"{prefix}sim{_PROCESS}{next(_serial):08x}"


class _ErrorWording(Struct, frozen=True):
    """The status, type and message with which one API reports one kind of error."""

    status: int
    type: str
    message: str
    code: str | None = None


@cache
def _error_wordings() -> dict[Vendor, dict[ErrorKind, _ErrorWording]]:
    """Return how each vendor words each kind of error."""
    return read_data("errors.toml", dict[Vendor, dict[ErrorKind, _ErrorWording]])


class Rejection(Exception):  # noqa: N818
    """A request that is turned away, and costs nothing."""

    def __init__(
        self,
        vendor: Vendor,
        kind: ErrorKind,
        message: str | None = None,
        *,
        model: str = "",
        param: str = "temperature",
        status: int | None = None,
        code: str | None = None,
        wait: float | None = None,
    ) -> None:
        usual = _error_wordings()[vendor][kind]
        super().__init__(message or usual.message.format(model=model, param=param))
        self.vendor = vendor
        self.status = status or usual.status
        self.type = usual.type
        self.code = code or usual.code
        self.param = param if kind == "refused_option" else None
        self.wait = wait

    def body(self) -> Json:
        """Return the error's JSON body, in its vendor's shape."""
        error: Json = {"type": self.type, "message": str(self)}
        if self.vendor == "openai":
            return {"error": error | {"code": self.code, "param": self.param}}
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def retry_headers(self) -> dict[str, str]:
        """Return the headers that tell the client how long to wait, if it should."""
        if self.wait is None:
            return {}
        hints = {"retry-after": str(ceil(self.wait))}
        if self.vendor == "openai":
            hints["retry-after-ms"] = str(ceil(self.wait * 1000))
        return hints


class OpenAIFormat(Struct, frozen=True):
    """The JSON schema that a request to either of OpenAI's APIs asks its answer to fit."""

    schema: Schema | None = None
    strict: bool | None = None


class SimulatedApi(Struct, frozen=True):
    """One of the three APIs: how its requests are read, and its replies written."""

    vendor: Vendor
    parse: Callable[[bytes], Prompt]
    body: Callable[[Completion], Json]
    events: Callable[[Prompt, Completion], Iterator[bytes]]
    error_event: Callable[[Rejection], bytes]

    def read_request(self, raw: bytes) -> Prompt:
        """Return the request in a raw body, or raise `Rejection` if it is not valid."""
        try:
            return self.parse(raw)
        except (ValueError, RecursionError) as error:
            raise Rejection(self.vendor, "bad_request", str(error)) from None


class InputPart(Struct, frozen=True):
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
    content: "str | list[InputPart] | None" = None
    signature: str | None = None

    @property
    def shown(self) -> str:
        """The part as plain text, with a short hash in place of an image."""
        if image := self.source or self.image_url:
            return f"[image {crc32(msgspec.json.encode(image)):08x}]"
        if self.type == "tool_use":
            return self.name + msgspec.json.encode(self.input).decode()
        return self.text or text_of(self.content)


Content = str | list[InputPart] | None


class _Function(Struct, frozen=True):
    """The name and arguments of a tool call in an earlier message."""

    name: str
    arguments: str


class _EarlierToolCall(Struct, frozen=True):
    """A tool call in an earlier message of a Chat Completions request."""

    id: str
    function: _Function


class InputMessage(Struct, frozen=True):
    """A message of any of the APIs, or an input item of Responses."""

    role: str = "user"
    content: Content = None
    type: str = "message"
    tool_calls: list[_EarlierToolCall] | None = None
    tool_call_id: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: str = ""
    output: Content = None
    encrypted_content: str | None = None

    @property
    def parts(self) -> list[InputPart]:
        """The message's parts, or none if its content is plain text."""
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
        """The message as plain text, with its tool calls."""
        calls = (call.function.name + call.function.arguments for call in self.tool_calls or ())
        own_call = self.name + self.arguments if self.type == "function_call" else ""
        return text_of(self.content or self.output) + own_call + "".join(calls)


def text_of(content: Content) -> str:
    """Return a message's content as plain text."""
    return content if isinstance(content, str) else "".join(part.shown for part in content or ())


def blocks_of(contents: Iterable[Content]) -> tuple[Block, ...]:
    """Split messages' contents into `Block`s, noting which have a cache breakpoint."""
    parts: list[InputPart] = []
    for content in contents:
        if isinstance(content, str):
            parts.append(InputPart(text=content))
        elif content:
            parts += content
    blocks = tuple(
        Block(p.shown, bool(p.cache_control or p.prompt_cache_breakpoint)) for p in parts
    )
    if sum(block.is_marked for block in blocks) > _MAX_MARKS:
        raise ValueError(f"A maximum of {_MAX_MARKS} blocks may be marked for the cache.")
    return blocks


def openai_blocks(
    system: str, messages: list[InputMessage], options: Json | None
) -> tuple[Block, ...]:
    """Return the blocks that OpenAI may cache: the system prompt, or all in explicit mode."""
    if (options or {}).get("mode") != "explicit":
        return (Block(system, is_marked=True),)
    contents = [message.content or message.output for message in messages]
    has_system = any(message.role in ("system", "developer") for message in messages)
    return blocks_of(contents if has_system else [system, *contents])


def split_roles(messages: list[InputMessage]) -> tuple[str, tuple[str, ...]]:
    """Return the system prompt and the other messages' texts, from a list that holds both."""
    system: list[str] = []
    rest: list[str] = []
    for message in messages:
        if message.type == "reasoning":
            continue
        if message.role in ("system", "developer"):
            system.append(message.shown)
        else:
            rest.append(message.shown)
    if not rest:
        raise ValueError("at least one message is required")
    return "\n".join(system), tuple(rest)


def count_images(messages: list[InputMessage]) -> int:
    """Return how many images these messages carry."""
    return sum(bool(part.source or part.image_url) for each in messages for part in each.parts)


def tool_rounds(messages: list[InputMessage]) -> int:
    """Count the rounds of tool calls since the user last spoke, or raise if a result is missing."""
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


def openai_usage(answer: Completion, input_name: str, output_name: str) -> Json | None:
    """Return an answer's `usage` field, in which OpenAI's two APIs differ only by these names."""
    if not answer.counted:
        return None
    tokens = answer.tokens
    return {
        input_name: tokens.input,
        output_name: tokens.output,
        "total_tokens": tokens.input + tokens.output,
        f"{input_name}_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": tokens.cache_write,
        },
        f"{output_name}_details": {"reasoning_tokens": tokens.reasoning},
    }


def pieces(text: str) -> Iterator[str]:
    """Split a text into the short pieces in which it is streamed."""
    return (text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS))


def event(data: Json) -> bytes:
    """Return `data` as a server-sent event, named by its type if it has one."""
    name = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(data))
