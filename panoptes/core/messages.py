"""A request to a model, as typed messages in no provider's dialect."""

from itertools import cycle
from typing import Any, Literal

from msgspec import Struct

from panoptes.core.models import ModelSpec

Schema = dict[str, Any]
Role = Literal["user", "assistant"]


class Image(Struct, frozen=True, tag="image"):
    media_type: str
    data: bytes


class ToolCall(Struct, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: dict[str, Any]


class ToolResult(Struct, frozen=True, tag="tool_result"):
    call_id: str
    text: str


Part = str | Image | ToolCall | ToolResult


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


def dialogue(*texts: str) -> tuple[Message, ...]:
    """Messages that alternate between the user and the model, the user first."""
    roles: tuple[Role, Role] = ("user", "assistant")
    return tuple(Message(role, (text,)) for role, text in zip(cycle(roles), texts))
