"""What a call cost, will cost and could cost at worst. `None` means unknown, and never free."""

import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import msgspec
from msgspec import Struct

from panoptes.core.calls import (
    BilledPass,
    Image,
    ModelSpec,
    Price,
    Request,
    ToolResult,
    Usage,
    images_in,
)
from panoptes.core.records import Receipt, ResponseRecord
from panoptes.providers.prompts import MIN_TOKENS, cache_life_s
from panoptes.providers.vendors import (
    choices,
    claude_version,
    has_audio,
    has_long_cache,
    has_own_marks,
    may_compact,
    uncapped_option,
    vendor_of,
)

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice


_MILLION = 1e6
_PREMIUM_TIERS = ("priority", "fast", "ultrafast")
_LONG_CACHE_RATE = 2  # times the input rate, at Anthropic and at OpenAI
# Models that the price table lacks, each with the one whose published rates it shares.
_PRICED_LIKE = {
    "claude-opus-5-6": "claude-opus-5-5",
    "claude-mythos-5": "claude-fable-5",
    "claude-mythos-5-1": "claude-fable-5-1",
}

# Listed prices change at midnight UTC, or on the half hour where nights are cheaper.
_SLOT_S = 1800
_SLOTS_AHEAD = 24 * 3600 // _SLOT_S + 1  # a batch may be charged a day after it was reserved

_PriceKey = tuple[str, int, str | None, bool]  # model, slot, service tier, batch

_BYTES_PER_TOKEN = 4
_LIKELY_PER_MESSAGE = 4
LIKELY_PER_IMAGE = 1600

_MAX_PER_MESSAGE = 16  # role markers
_MAX_PER_REQUEST = 128  # a chat template's own preamble
_MAX_PER_DEFINITION = 800  # the instructions that providers wrap around a schema or tools


class Band(Struct, frozen=True, gc=False):
    """One tier of prices, in USD per token, for calls with more than `above` input tokens.

    Its prices apply to all of such a call's tokens.
    """

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    reasoning: float
    long_cache_write: float
    audio_input: float
    audio_output: float
    request: float = 0.0


Rates = tuple[Band, ...]  # the longest context first; the last band takes any call

FREE: Rates = (Band(-1, *[0.0] * 8),)


def stated_rates(price: Price, batch: bool) -> Rates:
    """Convert a study's own price to a tuple of one `Band`, discounted if `batch` is set."""
    scale = (1 - price.batch_discount if batch else 1) / _MILLION
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    long_write = max(write, _LONG_CACHE_RATE * price.input)
    audio = price.input, price.output
    rates = (price.input, price.output, read, write, price.output, long_write, *audio)
    return (Band(-1, *(rate * scale for rate in rates)),) if any(rates) else FREE


def listed_rates(model: str, when: datetime, tier: str | None, batch: bool) -> Rates | None:
    """Return the price table's bands for `provider/id` at that time, or `None` if it has none."""
    listing = _listing(model)
    if listing is None:
        return None
    context = {"processing": "batch"} if batch else {}
    if tier and not batch:
        context = {"service_tier": tier, "speed": tier}
    prices = listing.get_prices(when, context)
    if prices.input_mtok is None:
        return FREE if model.endswith(":free") else None
    if not batch and _is_premium_tier(model, tier) and prices == listing.get_prices(when):
        return None  # the table has no such tier, and falls back to the standard price
    starts = {step.start for rate in vars(prices).values() for step in getattr(rate, "tiers", ())}
    return tuple(_band(prices, above) for above in sorted({-1, *starts}, reverse=True))


def _is_premium_tier(model: str, tier: str | None) -> bool:
    """Return whether the service tier costs more per token than the standard one."""
    prepaid = tier == "priority" and ModelSpec(model).provider == "anthropic"
    return tier in _PREMIUM_TIERS and not prepaid


@cache
def _listing(model: str) -> "ModelInfo | None":
    """Return the price table's entry for `provider/id`, or `None` if it has none."""
    from genai_prices.data_snapshot import get_snapshot  # takes a second

    spec = ModelSpec(model.lower())
    vendor = vendor_of(spec.provider)
    name, model_id = vendor.priced_as or spec.provider, spec.model_id
    if name == "aws":  # it lists a model by the name that it is sent
        model_id = vendor.id_prefix + model_id.removeprefix(vendor.id_prefix)
    elif name == "google":
        model_id = model_id.removeprefix("google/").removeprefix("models/")
    providers = get_snapshot().providers
    # By exact name: the library's own search would give "my-openai-box" OpenAI's prices.
    host = next((provider for provider in providers if provider.id == name), None)
    if host is None:
        return None
    alike = re.sub(r"claude-[a-z]+(-\d\b)+", lambda m: _PRICED_LIKE.get(m[0], m[0]), model_id)
    found = (host.find_model(each, all_providers=providers) for each in (model_id, alike))
    return next(filter(None, found), None)


def context_window(model: ModelSpec) -> int | None:
    """Return how many tokens the model's context holds, if the price table says."""
    return getattr(_listing(model.model), "context_window", None)


def _band(prices: "ModelPrice", above: int) -> Band:
    """Return the rates per token, from the table, of a call with over `above` input tokens."""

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
        long_cache_write=rate("cache_write_1h_mtok", _LONG_CACHE_RATE * fresh),
        audio_input=rate("input_audio_mtok", fresh),
        audio_output=rate("output_audio_mtok", output),
        request=rate("requests_kcount", 0.0) * 1000,
    )


class PriceBook:
    """Works out costs in USD. `overrides`, by `provider/id`, come before the price table."""

    def __init__(self, overrides: Mapping[str, Price] = {}) -> None:
        self._overrides = overrides
        self._rates: dict[_PriceKey, Rates | None] = {}
        self._possible: dict[_PriceKey, frozenset[Band] | None] = {}

    def terms(self) -> tuple[object, ...]:
        """Return the study's prices and the price table's version, as a key for cached costs."""
        from importlib.metadata import version

        return dict(self._overrides), version("genai-prices")

    def cost(self, record: Receipt | ResponseRecord) -> float | None:
        """Return what a logged answer was billed, or else cost on its date. An import is free."""
        if record.origin == "imported":
            return 0.0
        if record.billed_usd is not None:
            return record.billed_usd
        slot = int(record.run_at.timestamp()) // _SLOT_S
        terms = (slot, record.service_tier, record.batch_id is not None)
        if not record.charges:
            return _cost(self._rates_for((record.model, *terms)), record.usage)
        total = 0.0
        for charge in record.charges:
            model = charge.model or record.model
            if (cost := _itemised_cost(self._rates_for((model, *terms)), charge)) is None:
                return None
            total += cost * (self._regional_premium(ModelSpec(model)) if charge.regional else 1)
        return total

    def quote(self, model: ModelSpec, usage: Usage, *, batch: bool = False) -> float | None:
        """Return what a call with this usage would cost now, or `None` if that is unknown."""
        if price := self._stated_price(model):
            return _cost(stated_rates(price, batch), usage)
        cost = _cost(self._rates_for(_price_key_now(model, batch)), usage)
        is_regional = model.options.get("inference_geo") == "us"
        return cost and cost * (self._regional_premium(model) if is_regional else 1)

    def worst_case(
        self, model: ModelSpec, input_tokens: int, *, batch: bool = False
    ) -> float | None:
        """Return the most that one call of up to `input_tokens` can cost within the next day.

        Also `None` where an option lifts the cap: `vendors.uncapped_option` names it.
        """
        price = self._stated_price(model)
        bands = (
            stated_rates(price, batch)
            if price
            else self._possible_bands(_price_key_now(model, batch))
        )
        if bands is None:
            return None
        output_tokens = model.max_tokens * choices(model)
        passes = 1
        if may_compact(model):  # one pass writes a summary, and another reads it
            passes, input_tokens = 2, input_tokens + model.max_tokens
        is_long = input_tokens >= MIN_TOKENS * _BYTES_PER_TOKEN
        is_marked = (
            model.cache or has_own_marks(model) or (is_long and not batch and cache_life_s(model))
        )
        may_write = bool(is_marked) or model.resolved_api != "messages"  # OpenAI writes unasked
        worst = passes * max(
            _worst_cost(band, model, input_tokens, output_tokens, may_write=may_write)
            for band in bands
            if input_tokens > band.above
        )
        # A workspace, a deployment or a worker's settings may keep any call within a region.
        if model.options.get("inference_geo") != "global":
            worst *= self._regional_premium(model)
        return None if worst and uncapped_option(model) else worst

    def _regional_premium(self, model: ModelSpec) -> float:
        """Return what a region multiplies the price by. A stated price is taken to include it."""
        if self._stated_price(model) or claude_version(model.model_id) < (4, 5):
            return 1.0
        return vendor_of(model.provider).regional_premium

    def _stated_price(self, model: ModelSpec) -> Price | None:
        """Return the price that the study gives for the model, if it gives one."""
        return self._overrides.get(model.model) or model.price

    def _rates_for(self, key: _PriceKey) -> Rates | None:
        """Return the price bands for a key (model, half-hour, service tier, is batch), cached."""
        try:
            return self._rates[key]
        except KeyError:
            return self._rates.setdefault(key, self._look_up(*key))

    def _look_up(self, model: str, slot: int, tier: str | None, batch: bool) -> Rates | None:
        """Return a model's rates in one half-hour slot: the study's own, or the price table's."""
        if price := self._overrides.get(model):
            return stated_rates(price, batch)
        if model.startswith("sim/"):
            return FREE
        return listed_rates(model, datetime.fromtimestamp(slot * _SLOT_S, UTC), tier, batch)

    def _possible_bands(self, key: _PriceKey) -> frozenset[Band] | None:
        """Return every band of rates that may apply in the next day, or `None` if one is unknown.

        A provider may serve the standard tier in place of the one that was asked for.
        """
        if key not in self._possible:
            model, now, asked, batch = key
            found = {
                self._rates_for((model, slot, tier, batch))
                for slot in range(now, now + _SLOTS_AHEAD)
                for tier in {asked, None}
            }
            bands = frozenset(band for rates in found for band in rates or ())
            self._possible[key] = None if None in found else bands
        return self._possible[key]


def _price_key_now(model: ModelSpec, batch: bool) -> _PriceKey:
    """Return the key (model, half-hour, service tier, is batch) that prices a call made now."""
    options = model.options
    tier = "fast" if options.get("speed") == "fast" else options.get("service_tier")
    return model.model, int(time.time()) // _SLOT_S, str(tier) if tier else None, batch


def _worst_cost(
    band: Band, model: ModelSpec, input_tokens: int, output_tokens: int, *, may_write: bool
) -> float:
    """Return what these tokens cost if each is billed at the highest rate that could apply."""
    inputs, outputs = [band.input, band.cache_read], [band.output, band.reasoning]
    if may_write:
        inputs.append(band.cache_write)
    if has_long_cache(model):
        inputs.append(band.long_cache_write)
    if has_audio(model):
        inputs.append(band.audio_input)
        outputs.append(band.audio_output)
    return input_tokens * max(inputs) + output_tokens * max(outputs) + band.request


def _band_for(rates: Rates, usage: Usage) -> Band:
    """Return the band of rates that applies to a call with this many input tokens."""
    for band in rates:
        if usage.input_tokens > band.above:
            break
    return band


def _cost(rates: Rates | None, usage: Usage | None) -> float | None:
    """Return the cost of `usage` in USD, or `None` if the rates or the counts are unknown."""
    if rates is None or usage is None:
        return 0.0 if rates is FREE else None
    band, read, written = _band_for(rates, usage), usage.cache_read_tokens, usage.cache_write_tokens
    return (
        (usage.input_tokens - read - written) * band.input
        + read * band.cache_read
        + written * band.cache_write
        + (usage.output_tokens - usage.reasoning_tokens) * band.output
        + usage.reasoning_tokens * band.reasoning
        + band.request
    )


def _itemised_cost(rates: Rates | None, charge: BilledPass) -> float | None:
    """Return the USD cost of one item of a bill, with surcharges for long caching and audio."""
    if rates is None or (plain := _cost(rates, charge.usage)) is None:
        return None
    band = _band_for(rates, charge.usage)
    return (
        plain
        + charge.long_cache_tokens * (band.long_cache_write - band.cache_write)
        + charge.audio_input_tokens * (band.audio_input - band.input)
        + charge.audio_output_tokens * (band.audio_output - band.output)
    )


def estimate_tokens(request: Request) -> int:
    """Return a request's likely input tokens, for estimates and for reserving a rate limit."""
    if request.relay:
        return request.relay.likely_tokens
    texts = _texts(request)
    size = sum(map(_utf8_size, texts)) + sum(map(len, _definitions(request)))
    framing = _LIKELY_PER_MESSAGE * len(texts)
    return -(-size // _BYTES_PER_TOKEN) + framing + LIKELY_PER_IMAGE * len(images_in(request))


def max_input_tokens(request: Request) -> int:
    """Return the most input tokens that a request can be billed: no token is under a byte."""
    # Some tokenizers normalise first, which can turn one character into eighteen.
    said = sum(
        max(_utf8_size(text), _utf8_size(normalize("NFKC", text))) + _MAX_PER_MESSAGE
        for text in _texts(request)
    )
    # A definition reaches the model spaced out, or rewritten as a type declaration.
    defined = sum(2 * len(json) + _MAX_PER_DEFINITION for json in _definitions(request))
    shown = len(images_in(request)) * (max_image_tokens(request.model) or LIKELY_PER_IMAGE)
    return said + defined + shown + _MAX_PER_REQUEST


def _texts(request: Request) -> list[str]:
    """Return a list of all the texts in a request, with tool calls and reasoning as JSON."""
    texts = [request.system] if request.system else []
    for message in request.messages:
        texts.append(message.text)
        for part in message.parts:
            if isinstance(part, ToolResult):
                texts.append(part.call_id + part.text)
            elif not isinstance(part, str | Image):
                texts.append(msgspec.json.encode(part).decode())
    return texts


def max_image_tokens(model: ModelSpec) -> int | None:
    """Return the most tokens that the model counts for one image, if that is known."""
    return model.image_tokens or vendor_of(model.provider).max_image_tokens


def _definitions(request: Request) -> list[bytes]:
    """Return, as JSON, the schema, tools and options that a provider writes into the prompt."""
    options = request.model.options
    names = ("tools", "functions", "response_format", "documents", "chat_template_kwargs")
    found = [request.schema, request.tools, *map(options.get, names)]
    for name in ("output_config", "text"):
        if isinstance(table := options.get(name), dict):
            found.append(table.get("format"))
    return [msgspec.json.encode(definition) for definition in found if definition]


def _utf8_size(text: str) -> int:
    """Return the number of bytes that a text takes in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
