"""What a call cost, will cost, and could cost at worst. `None` is unknown, and never free."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime

from panoptes.core.exchange import Usage
from panoptes.core.models import ModelSpec, Price
from panoptes.core.records import Receipt, ResponseRecord
from panoptes.providers.options import choices, uncapped_option
from panoptes.providers.rates import FREE, Band, Rates, listed_rates, stated_rates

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

    def cost(self, record: Receipt | ResponseRecord) -> float | None:
        """What a logged answer cost on its own date. An imported one cost this study nothing."""
        if record.origin == "imported":
            return 0.0
        slot = int(record.run_at.timestamp()) // _SLOT_S
        terms = (record.model, slot, record.service_tier, record.batch_id is not None)
        return _charge(self._rates_for(terms), record.usage)

    def quote(self, model: ModelSpec, usage: Usage, *, batch: bool = False) -> float | None:
        """What a call with this usage would cost now."""
        if price := self._stated(model):
            return _charge(stated_rates(price, batch), usage)
        return _charge(self._rates_for(_terms_now(model, batch)), usage)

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
        may_write = model.cache or model.resolved_api != "messages"  # OpenAI caches unasked
        worst = max(
            input_tokens * max(band.input, band.cache_read, band.cache_write * may_write)
            + output_tokens * max(band.output, band.reasoning)
            + band.request
            for band in bands
            if input_tokens > band.above
        )
        return None if worst and uncapped_option(model) else worst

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


def _charge(rates: Rates | None, usage: Usage | None) -> float | None:
    if rates is None or usage is None:
        return 0.0 if rates is FREE else None
    total, read, written = usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    for band in rates:
        if total > band.above:
            break
    return (
        (total - read - written) * band.input
        + read * band.cache_read
        + written * band.cache_write
        + (usage.output_tokens - usage.reasoning_tokens) * band.output
        + usage.reasoning_tokens * band.reasoning
        + band.request
    )
