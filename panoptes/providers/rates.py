"""A model's rates as plain floats, from a spec's `price` or from the genai-prices table."""

from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from panoptes.core.models import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

_MILLION = 1e6
_ALIASES = {"gemini": "google", "xai": "x-ai", "bedrock": "aws", "moonshot": "moonshotai"}
_PREMIUM_TIERS = ("priority", "fast", "ultrafast")


class Band(Struct, frozen=True, gc=False):
    """USD per token, for the whole of a call that has more than `above` input tokens."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    reasoning: float
    request: float = 0.0


Rates = tuple[Band, ...]  # the longest context first; the last band takes any call

FREE: Rates = (Band(-1, 0.0, 0.0, 0.0, 0.0, 0.0),)


def stated_rates(price: Price, batch: bool) -> Rates:
    scale = (1 - price.batch_discount if batch else 1) / _MILLION
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    rates = (price.input, price.output, read, write, price.output)
    return (Band(-1, *(rate * scale for rate in rates)),) if any(rates) else FREE


def listed_rates(model: str, when: datetime, tier: str | None, batch: bool) -> Rates | None:
    """What the table says for `provider/id`, or `None` where it does not know."""
    listing = _listing(model)
    if listing is None:
        return None
    context = {"processing": "batch"} if batch else {}
    if tier and not batch:
        context = {"service_tier": tier, "speed": tier}
    prices = listing.get_prices(when, context)
    if prices.input_mtok is None:
        return FREE if model.endswith(":free") else None
    if not batch and _costs_more(model, tier) and prices == listing.get_prices(when):
        return None  # the table has no such tier, and falls back to the standard price
    starts = {step.start for rate in vars(prices).values() for step in getattr(rate, "tiers", ())}
    return tuple(_band(prices, above) for above in sorted({-1, *starts}, reverse=True))


def _costs_more(model: str, tier: str | None) -> bool:
    prepaid = tier == "priority" and model.startswith("anthropic/")
    return tier in _PREMIUM_TIERS and not prepaid


@cache
def _listing(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot  # takes a second

    name, _, model_id = model.lower().partition("/")
    name = _ALIASES.get(name, name)
    providers = get_snapshot().providers
    # By exact name: the library's own search would give "my-openai-box" OpenAI's prices.
    host = next((provider for provider in providers if provider.id == name), None)
    return host.find_model(model_id, all_providers=providers) if host else None


def _band(prices: "ModelPrice", above: int) -> Band:
    def rate(key: str, otherwise: float) -> float:
        listed: Any = getattr(prices, key)
        if listed is None:
            return otherwise
        reached = [step.price for step in getattr(listed, "tiers", ()) if step.start <= above]
        return float(reached[-1] if reached else getattr(listed, "base", listed)) / _MILLION

    fresh, output = rate("input_mtok", 0.0), rate("output_mtok", 0.0)
    return Band(
        above=above,
        input=fresh,
        output=output,
        cache_read=rate("cache_read_mtok", fresh),
        cache_write=rate("cache_write_mtok", fresh),
        reasoning=rate("output_reasoning_mtok", output),
        request=rate("requests_kcount", 0.0) * 1000,
    )
