"""The provider's state, and what it does with a question, whether live or in a batch."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from functools import partial
from itertools import chain
from random import Random
from typing import Any

import msgspec

from panoptes.core.errors import InputError
from panoptes.simulator.answers.compose import compose
from panoptes.simulator.answers.filler import filler
from panoptes.simulator.answers.instances import instance
from panoptes.simulator.answers.opinions import opinion_on
from panoptes.simulator.cache import PromptCache
from panoptes.simulator.errors import Rejection
from panoptes.simulator.exchange import (
    CHARS_PER_TOKEN,
    Completion,
    Json,
    Prompt,
    Stop,
    Tokens,
    ToolUse,
    Vendor,
    new_id,
    request_key,
    tokens_in,
)
from panoptes.simulator.faults import Trap, first_sprung, set_traps
from panoptes.simulator.ledger import Ledger
from panoptes.simulator.limits import RateLimits
from panoptes.simulator.schemas import objection
from panoptes.simulator.settings import Fault, Settings, Stage, changed

_REFUSAL = "I can't help with that request."
_USUAL_REASONING_TOKENS = 48
_RECORDED = 1000


class Provider:
    """Only the server's event loop touches this, so it needs no lock."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.ledger = Ledger()
        self.recorded: deque[Json] = deque(maxlen=_RECORDED)
        self._defaults = Settings()
        self._overrides: dict[str, Json] = {}
        self._models: dict[str, Settings] = {}
        self._traps: dict[str | None, list[Trap]] = {}
        self._pools: defaultdict[str, RateLimits] = defaultdict(RateLimits)
        self.cache = PromptCache()
        self._reconfigured = asyncio.Event()
        self.configure(settings)
        self._random = Random(self._defaults.seed)

    def configure(self, settings: Mapping[str, Any]) -> None:
        """Apply all of the changes, or none if one is wrong."""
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
            self._traps[None] = set_traps(defaults.faults, defaults.seed)
        for model in (model for model, own in by_model.items() if "faults" in own):
            self._traps[model] = set_traps(models[model].faults, (models[model].seed, model))
        self._reconfigured.set()
        self._reconfigured = asyncio.Event()

    def settings(self, model: str = "") -> Settings:
        return self._models.get(model, self._defaults)

    def pool(self, model: str) -> RateLimits:
        return self._pools[self.settings(model).pool or model]

    def fault(self, stage: Stage, kinds: Container[str], question: Prompt | None) -> Fault | None:
        if not self._traps:
            return None
        own = self._traps.get(question.model, ()) if question else ()
        fault = first_sprung(chain(own, self._traps.get(None, ())), stage, kinds, question)
        if fault:
            self.ledger.faults[fault.kind] += 1
        return fault

    def authorize(self, vendor: Vendor, headers: Mapping[str, str], model: str = "") -> None:
        key = self.settings(model).key
        if key is None or headers.get("authorization") == f"Bearer {key}":
            return
        if vendor == "openai" or headers.get("x-api-key") != key:
            raise Rejection(vendor, "bad_key")

    def check(self, vendor: Vendor, question: Prompt, raw: bytes) -> None:
        """Raise what a vendor would say of a request that it cannot serve."""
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
        """Answer, and bill it. `reserved` is what a limit charged in place of the real tokens."""
        settings = self.settings(question.model)
        key = request_key(question.model, question.messages, question.system)
        seed = f"{settings.seed}-{key}-{self.ledger.paid_per_request[key]}"
        kind = fault.kind if fault else None
        tool, text = _next_move(question, settings, seed)
        text, reasoning, stop = _generate(question, settings, text, kind)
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
        """Take as long as the model takes, and then wait while `hold` is set."""
        settings = self.settings(model)
        if settings.latency:
            spread = self._random.uniform(-settings.jitter, settings.jitter)
            await asyncio.sleep(settings.latency * (1 + spread))
        while self.settings(model).hold:
            await self._reconfigured.wait()


def _next_move(question: Prompt, settings: Settings, seed: str) -> tuple[str | None, str]:
    """A tool and its arguments, or no tool and what the model says."""
    if not question.tools or question.tool_rounds >= settings.tool_rounds:
        return None, compose(question, settings, seed)
    random = Random(seed)
    name = random.choice(sorted(question.tools))
    arguments = instance(question.tools[name], random, partial(opinion_on, question, random))
    return name, msgspec.json.encode(arguments if isinstance(arguments, dict) else {}).decode()


def _generate(
    question: Prompt, settings: Settings, text: str, fault: str | None
) -> tuple[str, int, Stop]:
    """The text, the tokens of reasoning before it, and why it stopped."""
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
