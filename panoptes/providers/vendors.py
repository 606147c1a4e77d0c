"""Each vendor's quirks, in one table."""

from functools import cache

from msgspec import Struct


class Vendor(Struct, frozen=True):
    """How one service differs from a plain server of its API."""

    name: str = ""  # the provider's name in `provider/id`
    hosts: tuple[str, ...] = ()  # by these it is known under any other name
    address: str = ""  # used if none is set
    priced_as: str = ""  # its name in the price table, if that differs
    key_header: str | None = None  # sent besides `Authorization`
    chat_cap: str = "max_tokens"  # Ollama silently ignores the newer name
    marks_cache: bool = False  # whether Chat passes on Anthropic's `cache_control`


VENDORS = (
    Vendor("anthropic", ("api.anthropic.com",), address="https://api.anthropic.com"),
    Vendor(
        "openai",
        ("api.openai.com",),
        address="https://api.openai.com",
        chat_cap="max_completion_tokens",
    ),
    Vendor(
        "azure",
        (".azure.com", ".azure-api.net", ".azure.us"),
        key_header="api-key",
        chat_cap="max_completion_tokens",
    ),
    Vendor("bedrock", priced_as="aws"),
    Vendor("gemini", priced_as="google"),
    Vendor("moonshot", priced_as="moonshotai"),
    Vendor("openrouter", ("openrouter.ai",), marks_cache=True),
    Vendor("xai", priced_as="x-ai"),
)


@cache
def vendor_of(provider: str, host: str = "") -> Vendor:
    """The vendor at `host`, or else the one that the provider is named for."""
    at_host = (vendor for vendor in VENDORS if host.endswith(vendor.hosts))
    named = (vendor for vendor in VENDORS if vendor.name == provider)
    return next(at_host, None) or next(named, Vendor())
