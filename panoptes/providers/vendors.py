"""Each vendor's quirks, in one table."""

import re
from functools import cache
from typing import Literal

from msgspec import Struct


class Vendor(Struct, frozen=True):
    """How one service differs from a plain server of its API."""

    name: str = ""  # the provider's name in `provider/id`
    hosts: tuple[str, ...] = ()  # by these it is known under any other name
    address: str = ""  # used if none is set
    usual_address: str = ""  # the gateway uses it, given a key and no address
    priced_as: str = ""  # its name in the price table, if that differs
    key_header: str | None = None  # sent besides `Authorization`
    chat_cap: str = "max_tokens"  # Ollama silently ignores the newer name
    marks_cache: bool = False  # whether Chat passes on Anthropic's `cache_control`
    max_image_tokens: int | None = None
    max_output_tokens: int | None = None  # of any of its models
    takes_stream_options: bool = True
    max_unions: int | None = None  # fields of a schema that have several types
    # What it says that a call takes from a token limit, besides "use": the larger of the prompt
    # and `max_tokens`, or their sum. Its headers may show that it takes less.
    debits: Literal["use", "larger", "sum"] = "use"
    shared_limits: tuple[str, ...] = ()  # patterns, each of models that are under one limit


VENDORS = (
    Vendor(
        "anthropic",
        ("api.anthropic.com",),
        address="https://api.anthropic.com",
        max_image_tokens=5000,  # it scales large images down
        max_unions=16,
        shared_limits=(r"claude-opus-4-[5-8]\b", r"claude-sonnet-4-[56]\b"),
    ),
    Vendor(
        "openai",
        ("api.openai.com",),
        address="https://api.openai.com",
        chat_cap="max_completion_tokens",
        max_image_tokens=50_000,  # gpt-4o-mini counts the most: 48,169 for the largest
        max_output_tokens=128_000,
        debits="larger",
    ),
    Vendor(
        "azure",
        (".azure.com", ".azure-api.net", ".azure.us"),
        key_header="api-key",
        chat_cap="max_completion_tokens",
        max_image_tokens=50_000,
        debits="sum",
    ),
    Vendor("bedrock", priced_as="aws"),
    Vendor("deepseek", usual_address="https://api.deepseek.com/v1"),
    Vendor(
        "gemini",
        priced_as="google",
        usual_address="https://generativelanguage.googleapis.com/v1beta/openai",
    ),
    Vendor("groq", usual_address="https://api.groq.com/openai/v1"),
    Vendor(
        "mistral",
        ("api.mistral.ai",),
        usual_address="https://api.mistral.ai/v1",
        takes_stream_options=False,
    ),
    Vendor("moonshot", priced_as="moonshotai"),
    Vendor(
        "openrouter",
        ("openrouter.ai",),
        usual_address="https://openrouter.ai/api/v1",
        marks_cache=True,
    ),
    Vendor("sim", max_image_tokens=5000, debits="larger"),
    Vendor("together", usual_address="https://api.together.xyz/v1"),
    Vendor("xai", priced_as="x-ai", usual_address="https://api.x.ai/v1"),
)


@cache
def vendor_of(provider: str, host: str = "") -> Vendor:
    """The vendor at `host`, or else the one that the provider is named for."""
    at_host = (vendor for vendor in VENDORS if host.endswith(vendor.hosts))
    named = (vendor for vendor in VENDORS if vendor.name == provider)
    return next(at_host, None) or next(named, Vendor())


@cache
def limited_as(provider: str, model_id: str) -> str:
    """A name for the model's rate limits, which several versions of it may share."""
    shared = (each for each in vendor_of(provider).shared_limits if re.match(each, model_id))
    return f"{provider}/{next(shared, model_id)}"
