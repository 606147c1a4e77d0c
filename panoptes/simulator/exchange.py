"""A request and its answer, in no API's dialect."""

from hashlib import blake2b
from itertools import count
from secrets import token_hex
from typing import Any, Literal

import msgspec
from msgspec import Struct

from panoptes.simulator.schemas import Schema

Json = dict[str, Any]
Vendor = Literal["anthropic", "openai"]
Stop = Literal["end", "max_tokens", "refusal", "filtered", "tool_use"]

CHARS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1000

_PROCESS = token_hex(6)
_serial = count(1)


class Block(Struct, frozen=True, gc=False):
    """A stretch of a prompt, at whose end a cached prefix may end."""

    text: str
    is_marked: bool = False


class Prompt(Struct, frozen=True, kw_only=True):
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
        chars = len(self.system) + sum(map(len, self.messages))
        chars += len(msgspec.json.encode(self.tools)) if self.tools else 0
        return tokens_in(chars) + TOKENS_PER_IMAGE * self.images

    def mentions(self, marker: str) -> bool:
        return marker in self.system or any(marker in message for message in self.messages)


class Tokens(Struct, frozen=True, gc=False):
    """`input` includes the cached ones, and `output` the reasoning."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


class ToolUse(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # as JSON


class Completion(Struct, frozen=True):
    model: str
    text: str
    reasoning: str
    stop: Stop
    tokens: Tokens
    counted: bool = True  # whether the reply shows its usage
    batch: bool = False
    tool_use: ToolUse | None = None


def tokens_in(chars: int) -> int:
    return -(-chars // CHARS_PER_TOKEN)


def request_key(model: str, messages: tuple[str, ...], system: str = "") -> str:
    """What tells one request from another in the ledger. Epochs of one vignette share it."""
    return blake2b(msgspec.json.encode((model, system, messages)), digest_size=8).hexdigest()


def new_id(prefix: str) -> str:
    return f"{prefix}sim{_PROCESS}{next(_serial):08x}"
