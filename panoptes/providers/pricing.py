"""What a call cost, will cost, and could cost at worst. `None` is unknown, and never free."""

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
    PRICED_LIKE,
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


class Band(Struct, frozen=True, gc=False):
    """USD per token, for the whole of a call that has more than `above` input tokens."""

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
    scale = (1 - price.batch_discount if batch else 1) / _MILLION
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    long_write = max(write, _LONG_CACHE_RATE * price.input)
    audio = price.input, price.output
    rates = (price.input, price.output, read, write, price.output, long_write, *audio)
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
    prepaid = tier == "priority" and ModelSpec(model).provider == "anthropic"
    return tier in _PREMIUM_TIERS and not prepaid


@cache
def _listing(model: str) -> "ModelInfo | None":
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
    alike = re.sub(r"claude-[a-z]+(-\d\b)+", lambda m: PRICED_LIKE.get(m[0], m[0]), model_id)
    found = (host.find_model(each, all_providers=providers) for each in (model_id, alike))
    return next(filter(None, found), None)


def context_window(model: ModelSpec) -> int | None:
    return getattr(_listing(model.model), "context_window", None)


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
        long_cache_write=rate("cache_write_1h_mtok", _LONG_CACHE_RATE * fresh),
        audio_input=rate("input_audio_mtok", fresh),
        audio_output=rate("output_audio_mtok", output),
        request=rate("requests_kcount", 0.0) * 1000,
    )


# Listed prices change at midnight UTC, or on the half hour where nights are cheaper.
_SLOT_S = 1800
_SLOTS_AHEAD = 24 * 3600 // _SLOT_S + 1  # a batch may be charged a day after it was reserved

_Terms = tuple[str, int, str | None, bool]  # model, slot, service tier, batch


class PriceBook:
    """Prices in USD. `overrides`, by `provider/id`, come before the price table."""

    def __init__(self, overrides: Mapping[str, Price] = {}) -> None:
        self._overrides = overrides
        self._rates: dict[_Terms, Rates | None] = {}
        self._possible: dict[_Terms, frozenset[Band] | None] = {}

    def terms(self) -> tuple[object, ...]:
        """Return all that decides what a logged answer cost, besides this program's version."""
        from importlib.metadata import version

        return dict(self._overrides), version("genai-prices")

    def cost(self, record: Receipt | ResponseRecord) -> float | None:
        """What an answer was billed, or cost on its date. An import cost this study nothing."""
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
            total += cost * (self._premium(ModelSpec(model)) if charge.regional else 1)
        return total

    def quote(self, model: ModelSpec, usage: Usage, *, batch: bool = False) -> float | None:
        """What a call with this usage would cost now."""
        if price := self._stated(model):
            return _cost(stated_rates(price, batch), usage)
        cost = _cost(self._rates_for(_terms_now(model, batch)), usage)
        is_regional = model.options.get("inference_geo") == "us"
        return cost and cost * (self._premium(model) if is_regional else 1)

    def worst_case(
        self, model: ModelSpec, input_tokens: int, *, batch: bool = False
    ) -> float | None:
        """The most that one call of up to `input_tokens` can cost, if made within a day.

        Also `None` where an option lifts the cap: `options.uncapped_option` names it.
        """
        price = self._stated(model)
        bands = stated_rates(price, batch) if price else self._bands(_terms_now(model, batch))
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
            worst *= self._premium(model)
        return None if worst and uncapped_option(model) else worst

    def _premium(self, model: ModelSpec) -> float:
        """Return what a region multiplies the price by. A stated price is taken to include it."""
        if self._stated(model) or claude_version(model.model_id) < (4, 5):
            return 1.0
        return vendor_of(model.provider).regional_premium

    def _stated(self, model: ModelSpec) -> Price | None:
        return self._overrides.get(model.model) or model.price

    def _rates_for(self, terms: _Terms) -> Rates | None:
        try:
            return self._rates[terms]
        except KeyError:
            return self._rates.setdefault(terms, self._look_up(*terms))

    def _look_up(self, model: str, slot: int, tier: str | None, batch: bool) -> Rates | None:
        if price := self._overrides.get(model):
            return stated_rates(price, batch)
        if model.startswith("sim/"):
            return FREE
        return listed_rates(model, datetime.fromtimestamp(slot * _SLOT_S, UTC), tier, batch)

    def _bands(self, terms: _Terms) -> frozenset[Band] | None:
        """Every band that may apply in the next day. A provider may serve the standard tier."""
        if terms not in self._possible:
            model, now, asked, batch = terms
            found = {
                self._rates_for((model, slot, tier, batch))
                for slot in range(now, now + _SLOTS_AHEAD)
                for tier in {asked, None}
            }
            bands = frozenset(band for rates in found for band in rates or ())
            self._possible[terms] = None if None in found else bands
        return self._possible[terms]


def _terms_now(model: ModelSpec, batch: bool) -> _Terms:
    options = model.options
    tier = "fast" if options.get("speed") == "fast" else options.get("service_tier")
    return model.model, int(time.time()) // _SLOT_S, str(tier) if tier else None, batch


def _worst_cost(
    band: Band, model: ModelSpec, input_tokens: int, output_tokens: int, *, may_write: bool
) -> float:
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
    for band in rates:
        if usage.input_tokens > band.above:
            break
    return band


def _cost(rates: Rates | None, usage: Usage | None) -> float | None:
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
    """Return the plain cost, and what long caches and audio cost beyond the plain rates."""
    if rates is None or (plain := _cost(rates, charge.usage)) is None:
        return None
    band = _band_for(rates, charge.usage)
    return (
        plain
        + charge.long_cache_tokens * (band.long_cache_write - band.cache_write)
        + charge.audio_input_tokens * (band.audio_input - band.input)
        + charge.audio_output_tokens * (band.audio_output - band.output)
    )


_BYTES_PER_TOKEN = 4
_LIKELY_PER_MESSAGE = 4
_LIKELY_PER_IMAGE = 1600

_MAX_PER_MESSAGE = 16  # role markers
_MAX_PER_REQUEST = 128  # a chat template's own preamble
_MAX_PER_DEFINITION = 800  # the instructions that providers wrap around a schema or tools


def estimate_tokens(request: Request) -> int:
    """A likely count, for estimates and for reserving against a rate limit."""
    if request.relay:
        return request.relay.likely_tokens
    texts = _texts(request)
    size = sum(map(_size, texts)) + sum(map(len, _definitions(request)))
    framing = _LIKELY_PER_MESSAGE * len(texts)
    return -(-size // _BYTES_PER_TOKEN) + framing + _LIKELY_PER_IMAGE * len(images_in(request))


def max_input_tokens(request: Request) -> int:
    """A count that the bill cannot pass: no token is shorter than a byte."""
    # Some tokenizers normalise first, which can turn one character into eighteen.
    said = sum(
        max(_size(text), _size(normalize("NFKC", text))) + _MAX_PER_MESSAGE
        for text in _texts(request)
    )
    # A definition reaches the model spaced out, or rewritten as a type declaration.
    defined = sum(2 * len(json) + _MAX_PER_DEFINITION for json in _definitions(request))
    shown = len(images_in(request)) * (max_image_tokens(request.model) or _LIKELY_PER_IMAGE)
    return said + defined + shown + _MAX_PER_REQUEST


def _texts(request: Request) -> list[str]:
    """Everything in the messages but images. Tool calls and reasoning count as their JSON."""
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
    return model.image_tokens or vendor_of(model.provider).max_image_tokens


def _definitions(request: Request) -> list[bytes]:
    """The schema, the tools, and the options that are written into the prompt, as JSON."""
    options = request.model.options
    names = ("tools", "functions", "response_format", "documents", "chat_template_kwargs")
    found = [request.schema, request.tools, *map(options.get, names)]
    for name in ("output_config", "text"):
        if isinstance(table := options.get(name), dict):
            found.append(table.get("format"))
    return [msgspec.json.encode(definition) for definition in found if definition]


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
