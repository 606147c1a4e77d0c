"""Models, messages and calls. A call is the engine's unit of work.

The models under study, model coders and monitors are all asked through calls.
"""

import re
from base64 import b64encode
from collections.abc import Callable
from itertools import cycle
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, json
from msgspec.structs import replace

Api = Literal["messages", "chat", "responses"]
Rate = Annotated[float, Meta(gt=0)]
Usd = Annotated[float, Meta(ge=0)]

_DEFAULT_API: dict[str, Api] = {"anthropic": "messages", "openai": "responses"}
# As in Inspect, a maker's model that a cloud serves is `anthropic/bedrock/ID`.
_ON_A_CLOUD = re.compile(r"(anthropic|openai|google|gemini|mistral)/(bedrock|vertex|azure)(?=/|$)")


class Limits(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A provider's rate limits. `None` is a limit that nobody has stated."""

    requests_per_minute: Rate | None = None
    input_tokens_per_minute: Rate | None = None
    output_tokens_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    concurrency: Annotated[int, Meta(ge=1)] | None = None


class Price(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A model's price in USD per million tokens.

    A cache rate that is left out is the input rate.
    """

    input: Usd
    output: Usd
    cache_read: Usd | None = None
    cache_write: Usd | None = None
    batch_discount: Annotated[float, Meta(ge=0, le=1)] = 0.5


class ModelSpec(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A model, named as `provider/id`, with the settings that it is called with."""

    model: str
    api: Api | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=10_000_000)] = 1024
    options: dict[str, Any] = {}
    limits: Limits = Limits()
    pool: str | None = None
    price: Price | None = None
    cache: bool | None = None  # by default, wherever it saves money
    timeout: Rate = 600.0
    image_tokens: Annotated[int, Meta(ge=1)] | None = None  # the most that one image counts as
    hashed_as: str | None = None  # its `model_hash` from before a token in `options` was renewed

    @property
    def provider(self) -> str:
        """The provider that serves the model, such as `openai` or `anthropic/bedrock`."""
        on_a_cloud = _ON_A_CLOUD.match(self.model)
        return on_a_cloud[0] if on_a_cloud else self.model.partition("/")[0]

    @property
    def model_id(self) -> str:
        """The model's name as its provider knows it."""
        return self.model[len(self.provider) + 1 :]

    @property
    def resolved_api(self) -> Api:
        """The API to call: the stated `api`, or else the provider's usual one."""
        return self.api or _DEFAULT_API.get(self.model.partition("/")[0], "chat")


Schema = dict[str, Any]  # a JSON Schema
Role = Literal["user", "assistant"]

# The formats that all three APIs take, by how their files begin.
IMAGE_FORMATS = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "gif": re.compile(rb"GIF8[79]a"),
    "webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
}


class Image(Struct, frozen=True, tag="image"):
    """An image in a prompt. Its `data` may be left empty until its call is about to be made."""

    media_type: str = ""
    data: bytes = b""
    sha256: str = ""
    size: int = 0  # in bytes
    longest_side: int = 0  # in pixels
    name: str = ""  # of its file, for messages

    @property
    def url(self) -> str:
        """The image as a base64 `data:` URL."""
        return f"data:{self.media_type};base64,{b64encode(self.data).decode()}"


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema = {}


class ToolCall(Struct, frozen=True, tag="tool_call"):
    """A model's request to run one tool with some arguments."""

    id: str
    name: str
    arguments: dict[str, Any] | str  # the model's own text, if that is not a JSON object

    @property
    def arguments_text(self) -> str:
        """The arguments as JSON text, or as the model wrote them if they are no JSON object."""
        given = self.arguments
        return given if isinstance(given, str) else json.encode(given).decode()

    def __str__(self) -> str:
        return f"{self.name}({self.arguments_text})"


class ToolResult(Struct, frozen=True, tag="tool_result"):
    """The text that a tool call returned. It goes in the user's next message."""

    call_id: str
    text: str


class Reasoning(Struct, frozen=True, tag="reasoning"):
    """A block of a model's reasoning, which `api` wants sent back unchanged in later turns.

    Other APIs are not sent it.
    """

    api: Api
    block: dict[str, Any]


Part = str | Image | ToolCall | ToolResult | Reasoning


class Message(Struct, frozen=True):
    """One message of a conversation, from the user or from the model."""

    role: Role
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        """The message's text, without its images, tool calls and reasoning."""
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_text(self) -> bool:
        """Whether the message holds nothing but text."""
        return all(isinstance(part, str) for part in self.parts)


class Relay(Struct, frozen=True):
    """Data on a request that the gateway relays: its likely input tokens, and its API path.

    Such a request has one message, which is the client's own body, to be sent unchanged.
    """

    likely_tokens: int
    route: str = ""  # if it is not the usual one of the model's API


class Request(Struct, frozen=True, omit_defaults=True):
    """Everything that a model is sent in one call. The last message is the user's."""

    model: ModelSpec
    messages: tuple[Message, ...]
    system: str | None = None
    schema: Schema | None = None
    tools: tuple[Tool, ...] = ()
    relay: Relay | None = None
    # Where prefixes to cache end, each as a number of messages: 0 is the system prompt alone.
    # With `None`, nothing was planned and the provider's default holds.
    cache_marks: tuple[int, ...] | None = None


# Hears each piece of a relayed request's stream as it comes, and `None` if the attempt fails.
StreamListener = Callable[[Request, bytes | None], None]


def dialogue(*texts: str) -> tuple[Message, ...]:
    """Return the texts as messages from the user and the model in turn, the user first."""
    roles: tuple[Role, Role] = ("user", "assistant")
    return tuple(Message(role, (text,)) for role, text in zip(cycle(roles), texts))


def images_in(request: Request) -> list[Image]:
    """Return every image in a request's messages."""
    return [part for each in request.messages for part in each.parts if isinstance(part, Image)]


def media_type(data: bytes) -> str | None:
    """Return an image's media type, such as "image/png", or `None` if no API takes its format."""
    kinds = (f"image/{name}" for name, start in IMAGE_FORMATS.items() if start.match(data))
    return next(kinds, None)


StopReason = Literal["end", "max_tokens", "refusal", "blocked", "tool_use", "other", "unknown"]
# What answered in place of a fresh draw of the model: another model, or a proxy's cache.
StandIn = Literal["fallback", "cache"]


class Usage(Struct, frozen=True, gc=False):
    """The tokens that a call used.

    `input_tokens` includes the cached ones, and `output_tokens` the reasoning.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class BilledPass(Struct, frozen=True, omit_defaults=True, gc=False):
    """One item of a call's bill: the tokens that one model used, and which of them cost extra."""

    usage: Usage
    model: str | None = None  # `provider/id`, if it is not the model that was asked
    long_cache_tokens: int = 0  # of the cache writes, those that are kept for an hour or more
    audio_input_tokens: int = 0
    audio_output_tokens: int = 0
    regional: bool = False  # it was kept within a region, at a premium


class Allowance(Struct, frozen=True):
    """The used and remaining parts of the rate limits, as far as a reply's headers state them."""

    tokens_used: float | None = None  # of a minute's, just after this call was let in
    requests_left: float | None = None  # of an hour's or a day's


class RawReply(Struct, frozen=True):
    """A provider's reply as it came, for a client of the gateway."""

    status: int
    content_type: str
    body: str


class ModelRequest(Struct, frozen=True):
    """A plain-text request to a model.

    `messages` alternates between the user and the model, and ends with the user.
    """

    model: ModelSpec
    messages: tuple[str, ...]
    system: str | None = None
    schema: Schema | None = None


class ModelResponse(Struct, frozen=True):
    """A model's answer to one request.

    A refusal, or an empty or truncated text, is an answer too: see `stop_reason`.
    """

    text: str
    stop_reason: StopReason
    usage: Usage | None  # None where the server did not count
    raw_stop_reason: str | None = None
    reasoning: str | None = None
    model_version: str | None = None
    host: str | None = None
    service_tier: str | None = None
    request_id: str | None = None
    simulated: bool = False
    limits: Limits | None = None  # what the reply's headers say
    extra: dict[str, Any] = {}
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning_blocks: tuple[Reasoning, ...] = ()  # to be sent back with this turn
    billed_usd: float | None = None  # where the provider states its bill
    allowance: Allowance | None = None
    reply_id: str | None = None  # the id in the reply's body, which a proxy's cache repeats
    stand_in: StandIn | None = None
    charges: tuple[BilledPass, ...] = ()  # the whole bill, where `usage` alone would understate it


Level = bool | int | float | str  # one value of a factor
Params = dict[str, Level]  # a level for each factor, by its name
LogName = Literal["responses", "coders", "gateway"]


class Context(Struct, frozen=True, omit_defaults=True):
    """What a request holds besides its prompt, such as tools, their results and opening lines.

    It is used in conversations that are not fixed text.
    """

    parent_sha256: str | None = None  # of the answer that it follows
    prelude: tuple[str, ...] = ()  # on a first turn: the user's and the model's lines, in turn
    tools: tuple[Tool, ...] = ()
    tool_results: tuple[ToolResult, ...] = ()  # of the parent's tool calls
    subject: str | None = None  # on a partner's answer: the `model_hash` of the model under study


class Labels(Struct, frozen=True, omit_defaults=True):
    """The vignette, epoch and turn that a call belongs to.

    The engine only copies them to the log.
    """

    vignette_id: str
    family: str = ""
    params: Params = {}
    epoch: int = 0
    turn: int = 0
    parent_id: str | None = None
    speaker: str | None = None
    images: tuple[str, ...] = ()
    context: Context | None = None
    parent_sha256: str | None = None


class Call(Request, frozen=True, omit_defaults=True, kw_only=True):
    """One request, with the id under which its answer is logged."""

    id: str
    labels: Labels
    log: LogName = "responses"
    last_id: str | None = None  # of its conversation's last turn, if that is another call

    @property
    def cell_id(self) -> str:
        """The id that ties a failure to its cell: `last_id`, or else this call's own id."""
        return self.last_id or self.id

    @property
    def prompt(self) -> str:
        """The text of the last message, which is the user's."""
        return self.messages[-1].text

    def as_sent(self, read_image: Callable[[str], Image]) -> "Call":
        """Return the call ready to send, with its images' bytes and any seed for its epoch."""

        def loaded(part: Part) -> Part:
            return read_image(part.sha256) if isinstance(part, Image) and not part.data else part

        call, model = self, self.model
        if model.options.get("seed") == "epoch":
            options = model.options | {"seed": self.labels.epoch}
            call = replace(call, model=replace(model, options=options))
        if images_in(call):
            messages = (Message(m.role, tuple(map(loaded, m.parts))) for m in call.messages)
            call = replace(call, messages=tuple(messages))
        return call
