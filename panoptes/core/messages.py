"""A request to a model, as typed messages in no provider's dialect."""

from itertools import cycle
from typing import Any, Literal

from msgspec import Struct

from panoptes.core.models import Api, ModelSpec

Schema = dict[str, Any]
Role = Literal["user", "assistant"]


class Image(Struct, frozen=True, tag="image"):
    media_type: str  # such as "image/png"
    data: bytes


class Tool(Struct, frozen=True):
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Schema = {}


class ToolCall(Struct, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: dict[str, Any] | str  # the model's own text, if that is not a JSON object


class ToolResult(Struct, frozen=True, tag="tool_result"):
    """What a tool call returned. It goes in the user's next message."""

    call_id: str
    text: str


class Reasoning(Struct, frozen=True, tag="reasoning"):
    """Reasoning that led to a tool call, as `api` wants it back. Other APIs are not sent it."""

    api: Api
    block: dict[str, Any]


Part = str | Image | ToolCall | ToolResult | Reasoning


class Message(Struct, frozen=True):
    role: Role
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def is_text(self) -> bool:
        return all(isinstance(part, str) for part in self.parts)


class Request(Struct, frozen=True, omit_defaults=True):
    """What a model is sent. The last message is the user's."""

    model: ModelSpec
    messages: tuple[Message, ...]
    system: str | None = None
    schema: Schema | None = None
    tools: tuple[Tool, ...] = ()


def dialogue(*texts: str) -> tuple[Message, ...]:
    """Messages that alternate between the user and the model, the user first."""
    roles: tuple[Role, Role] = ("user", "assistant")
    return tuple(Message(role, (text,)) for role, text in zip(cycle(roles), texts))
