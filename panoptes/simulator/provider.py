"""The simulated provider: how it answers a request, and its ledger of what it billed."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from collections.abc import Container, Mapping
from functools import partial
from itertools import chain
from random import Random
from typing import Any

import msgspec
from msgspec import Struct

from panoptes.core.calls import Price
from panoptes.core.errors import InputError
from panoptes.simulator.answers import compose
from panoptes.simulator.exchange import (
    CHARS_PER_TOKEN,
    Completion,
    Json,
    Prompt,
    Rejection,
    Stop,
    Tokens,
    ToolUse,
    Vendor,
    new_id,
    request_key,
    tokens_in,
)
from panoptes.simulator.faults import ArmedFault, arm_faults, first_to_strike
from panoptes.simulator.limits import PromptCache, RateLimits
from panoptes.simulator.opinions import opinion_on
from panoptes.simulator.schemas import filler, instance, objection
from panoptes.simulator.settings import Fault, Settings, Stage, changed

_REFUSAL = "I can't help with that request."
_USUAL_REASONING_TOKENS = 48
_RECORDED = 1000


class Second(Struct, gc=False):
    """The ledger's counts for one second of the clock."""

    second: int
    paid: int = 0
    refused: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    charged_tokens: int = 0


class Account(Struct):
    """The ledger's totals, for one model or for all."""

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


def _cost_usd(tokens: Tokens, price: Price, *, batch: bool) -> float:
    """Return the bill for one call's tokens."""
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
    """The simulator's own account of what it was asked and what it billed."""

    def __init__(self) -> None:
        self.paid_per_request: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.batches = 0
        self._total = Account()
        self._models: defaultdict[str, Account] = defaultdict(Account)
        self._series: list[Second] = []

    def received(self, model: str | None) -> None:
        """Count a request's arrival. `model` is `None` if the request could not be read."""
        for account in self._accounts(model):
            account.requests += 1

    def turned_away(self, model: str | None, status: int | None) -> None:
        """Count a request that was not served: as refused if its status is 429, else as failed."""
        for account in self._accounts(model):
            account.refused += status == 429
            account.failed += status != 429
        self._second(time.time()).refused += status == 429

    def count_in_flight(self, model: str, change: int) -> None:
        """Add `change` to the number of calls under way, and keep track of its peak."""
        for account in self._accounts(model):
            account.in_flight += change
            account.peak_in_flight = max(account.peak_in_flight, account.in_flight)

    def bill(
        self, model: str, key: str, tokens: Tokens, price: Price, *, charged: int, batch: bool
    ) -> None:
        """Record one paid call. `charged` is what it took from a limit on combined tokens."""
        now, usd = time.time(), _cost_usd(tokens, price, batch=batch)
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
        """Return the totals, the counts by model and the series by second."""
        return msgspec.structs.asdict(self._total) | {
            "distinct": len(self.paid_per_request),
            "repeats": self._total.paid - len(self.paid_per_request),
            "batches": self.batches,
            "faults": self.faults,
            "models": self._models,
            "series": self._series,
        }

    def _accounts(self, model: str | None) -> tuple[Account, ...]:
        """Return the accounts that a call counts in: the total, and its model's if known."""
        return (self._total,) if model is None else (self._total, self._models[model])

    def _second(self, now: float) -> Second:
        """Return the counts for the current second, starting them if it is a new one."""
        if not self._series or self._series[-1].second != int(now):
            self._series.append(Second(int(now)))
        return self._series[-1]


class Provider:
    """All the state of a simulator. Only the server's event loop touches it, so it has no lock."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.ledger = Ledger()
        self.recorded: deque[Json] = deque(maxlen=_RECORDED)
        self._defaults = Settings()
        self._overrides: dict[str, Json] = {}
        self._models: dict[str, Settings] = {}
        self._armed: dict[str | None, list[ArmedFault]] = {}
        self._pools: defaultdict[str, RateLimits] = defaultdict(RateLimits)
        self.cache = PromptCache()
        self._reconfigured = asyncio.Event()
        self.configure(settings)
        self._random = Random(self._defaults.seed)

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Apply changes to the settings: all of them, or none if one is wrong."""
        changes = dict(settings)
        by_model = changes.pop("models", {})
        if not isinstance(by_model, dict) or not all(
            isinstance(own, dict) for own in by_model.values()
        ):
            cause = "`models` must map each model's name to its own settings"
            raise InputError(cause, where="simulator settings")
        defaults = changed(self._defaults, changes)
        overrides = self._overrides | {
            model: self._overrides.get(model, {}) | own for model, own in by_model.items()
        }
        models = {model: changed(defaults, own, f" of {model}") for model, own in overrides.items()}
        self._defaults, self._overrides, self._models = defaults, overrides, models
        if "faults" in changes:
            self._armed[None] = arm_faults(defaults.faults, defaults.seed)
        for model, own in by_model.items():
            if "faults" in own:
                self._armed[model] = arm_faults(models[model].faults, (models[model].seed, model))
        self._reconfigured.set()
        self._reconfigured = asyncio.Event()

    def settings(self, model: str = "") -> Settings:
        """Return the model's settings, or the defaults if it has none of its own."""
        return self._models.get(model, self._defaults)

    def pool(self, model: str) -> RateLimits:
        """Return the rate limits that the model's calls count against."""
        return self._pools[self.settings(model).pool or model]

    def fault(self, stage: Stage, kinds: Container[str], question: Prompt | None) -> Fault | None:
        """Return the configured fault, of these kinds, that strikes this request, and count it."""
        if not self._armed:
            return None
        own = self._armed.get(question.model, ()) if question else ()
        fault = first_to_strike(chain(own, self._armed.get(None, ())), stage, kinds, question)
        if fault:
            self.ledger.faults[fault.kind] += 1
        return fault

    def authorize(self, vendor: Vendor, headers: Mapping[str, str], model: str = "") -> None:
        """Raise `Rejection` if a key is configured and the request's headers lack it."""
        key = self.settings(model).key
        if key is None or headers.get("authorization") == f"Bearer {key}":
            return
        if vendor == "openai" or headers.get("x-api-key") != key:
            raise Rejection(vendor, "bad_key")

    def check(self, vendor: Vendor, question: Prompt, raw: bytes) -> None:
        """Raise `Rejection` for a prompt that is too long, a refused option or a refused schema."""
        settings = self.settings(question.model)
        if question.input_tokens > settings.context_tokens:
            raise Rejection(vendor, "context_overflow")
        for option in settings.refused_options:
            if option in msgspec.json.decode(raw):
                raise Rejection(vendor, "refused_option", param=option)
        checked = question.schema if question.strict and settings.strict_schemas else None
        if checked and (cause := objection(vendor, checked)):
            raise Rejection(vendor, "bad_request", f"Invalid schema: {cause}.")

    def sell(
        self,
        question: Prompt,
        fault: Fault | None,
        *,
        reserved: int | None = None,
        batch: bool = False,
    ) -> Completion:
        """Answer a request and bill it.

        `reserved` is the number of tokens that a rate limit charged for it, if not those it used.
        """
        settings = self.settings(question.model)
        key = request_key(question.model, question.messages, question.system)
        seed = f"{settings.seed}-{key}-{self.ledger.paid_per_request[key]}"
        kind = fault.kind if fault else None
        tool, text = _next_move(question, settings, seed)
        text, reasoning, stop = _cut_answer(question, settings, text, kind)
        read, written = self.cache.look_up(question, settings)
        if batch:
            self.cache.keep(question, settings)
        output = reasoning + tokens_in(len(text))
        use = None
        if tool and stop == "end" and text:
            use, text, stop = ToolUse(new_id("call_"), tool, text), "", "tool_use"
        tokens = Tokens(question.input_tokens, output, read, written, reasoning)
        charged = tokens.input - read + output if reserved is None else reserved
        self.ledger.bill(question.model, key, tokens, settings.price, charged=charged, batch=batch)
        thoughts = filler(reasoning * CHARS_PER_TOKEN) if reasoning else ""
        version = settings.model_version or question.model
        return Completion(version, text, thoughts, stop, tokens, kind != "no_usage", batch, use)

    async def think(self, model: str) -> None:
        """Wait for the model's simulated latency, and then for as long as `hold` is set."""
        settings = self.settings(model)
        if settings.latency:
            spread = self._random.uniform(-settings.jitter, settings.jitter)
            await asyncio.sleep(settings.latency * (1 + spread))
        while self.settings(model).hold:
            await self._reconfigured.wait()


def _next_move(question: Prompt, settings: Settings, seed: str) -> tuple[str | None, str]:
    """Return (tool name, JSON arguments) if the model calls a tool, or else (`None`, text)."""
    if not question.tools or question.tool_rounds >= settings.tool_rounds:
        return None, compose(question, settings, seed)
    random = Random(seed)
    name = random.choice(sorted(question.tools))
    arguments = instance(question.tools[name], random, partial(opinion_on, question, random))
    return name, msgspec.json.encode(arguments if isinstance(arguments, dict) else {}).decode()


def _cut_answer(
    question: Prompt, settings: Settings, text: str, fault: str | None
) -> tuple[str, int, Stop]:
    """Apply a fault and `max_tokens` to an answer: return (text, reasoning tokens, stop reason)."""
    reasoning = settings.reasoning_tokens
    if reasoning is None:
        reasoning = _USUAL_REASONING_TOKENS if question.reasons else 0
    stop: Stop = "end"
    match fault:
        case "refusal":
            text, stop = _REFUSAL, "refusal"
        case "filtered":
            text, stop = text[: len(text) // 2], "filtered"
        case "truncated":
            text, stop = text[: len(text) // 2], "max_tokens"
        case "empty":
            text = ""
    cap = question.max_tokens
    if cap is not None and reasoning + tokens_in(len(text)) > cap:
        reasoning = min(reasoning, cap)
        text = text[: (cap - reasoning) * CHARS_PER_TOKEN]
        stop = "max_tokens" if stop == "end" else stop
    return text, reasoning, stop
