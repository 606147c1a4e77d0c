"""The simulator's own account of what it was asked and what it billed."""

import time
from collections import Counter, defaultdict

import msgspec
from msgspec import Struct

from panoptes.core.calls import Price
from panoptes.simulator.exchange import Json, Tokens


class Second(Struct, gc=False):
    second: int
    paid: int = 0
    refused: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    charged_tokens: int = 0


class Account(Struct):
    requests: int = 0
    refused: int = 0  # turned away with a 429
    failed: int = 0  # turned away otherwise
    paid: int = 0
    paid_in_batches: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    charged_tokens: int = 0  # what counts against a limit on combined tokens
    bill_usd: float = 0.0
    first_paid_at: float | None = None
    last_paid_at: float | None = None


def cost(tokens: Tokens, price: Price, *, batch: bool) -> float:
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    millionths = (
        (tokens.input - tokens.cache_read - tokens.cache_write) * price.input
        + tokens.cache_read * read
        + tokens.cache_write * write
        + tokens.output * price.output
    )
    return millionths / 1e6 * (1 - price.batch_discount if batch else 1)


class Ledger:
    def __init__(self) -> None:
        self.paid_per_request: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.batches = 0
        self._total = Account()
        self._models: defaultdict[str, Account] = defaultdict(Account)
        self._series: list[Second] = []

    def received(self, model: str | None) -> None:
        for account in self._accounts(model):
            account.requests += 1

    def turned_away(self, model: str | None, status: int | None) -> None:
        for account in self._accounts(model):
            account.refused += status == 429
            account.failed += status != 429
        self._second(time.time()).refused += status == 429

    def count_in_flight(self, model: str, change: int) -> None:
        for account in self._accounts(model):
            account.in_flight += change
            account.peak_in_flight = max(account.peak_in_flight, account.in_flight)

    def bill(
        self, model: str, key: str, tokens: Tokens, price: Price, *, charged: int, batch: bool
    ) -> None:
        now, usd = time.time(), cost(tokens, price, batch=batch)
        charged = 0 if batch else charged  # batches have limits of their own
        self.paid_per_request[key] += 1
        for account in self._accounts(model):
            account.paid += 1
            account.paid_in_batches += batch
            account.input_tokens += tokens.input
            account.output_tokens += tokens.output
            account.cache_read_tokens += tokens.cache_read
            account.cache_write_tokens += tokens.cache_write
            account.reasoning_tokens += tokens.reasoning
            account.charged_tokens += charged
            account.bill_usd += usd
            account.first_paid_at = account.first_paid_at or now
            account.last_paid_at = now
        second = self._second(now)
        second.paid += 1
        second.input_tokens += tokens.input
        second.output_tokens += tokens.output
        second.charged_tokens += charged

    def stats(self) -> Json:
        return msgspec.structs.asdict(self._total) | {
            "distinct": len(self.paid_per_request),
            "repeats": self._total.paid - len(self.paid_per_request),
            "batches": self.batches,
            "faults": self.faults,
            "models": self._models,
            "series": self._series,
        }

    def _accounts(self, model: str | None) -> tuple[Account, ...]:
        return (self._total,) if model is None else (self._total, self._models[model])

    def _second(self, now: float) -> Second:
        if not self._series or self._series[-1].second != int(now):
            self._series.append(Second(int(now)))
        return self._series[-1]
