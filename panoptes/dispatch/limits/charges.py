"""What a call takes from a pool's buckets, by its provider's own rules."""

from typing import Protocol

from msgspec import Struct

from panoptes.core.exchange import Usage
from panoptes.core.models import Limits, ModelSpec
from panoptes.dispatch.tickets import Binding, Ticket

# Requests, input tokens, output tokens and combined tokens, in this order everywhere.
Amounts = tuple[float, float, float, float]
NOTHING: Amounts = (0, 0, 0, 0)

# Providers who charge `max_tokens` on arrival, and refund nothing.
_UP_FRONT = frozenset({"openai", "azure", "sim"})


class Report(Struct, frozen=True):
    """What a finished attempt tells its pool."""

    correction: Amounts = NOTHING
    learnt: Amounts = NOTHING  # the limits in the reply's headers; 0 where there was none
    pause_s: float = 0  # above 0 after a 429


class Wait(Struct, frozen=True):
    seconds: float
    binds: Binding


class WithdrawnError(Exception):
    """The ticket allows no further call."""


class Gate(Protocol):
    """Grants each attempt, or not: one step checks the ticket and takes from every bucket."""

    def admit(self, ticket: Ticket, charge: Amounts) -> Wait | None:
        """Take `charge` and claim the ticket, or take nothing and say how long to wait."""

    def report(self, ticket: Ticket, report: Report) -> None: ...

    def check(self, ticket: Ticket) -> None:
        """Raise `WithdrawnError` if the ticket has been."""


def pool_of(model: ModelSpec) -> str:
    return f"pool:{model.pool}" if model.pool else model.model


def per_minute(limits: Limits | None) -> Amounts:
    if limits is None:
        return NOTHING
    return (
        limits.requests_per_minute or 0,
        limits.input_tokens_per_minute or 0,
        limits.output_tokens_per_minute or 0,
        limits.tokens_per_minute or 0,
    )


def reserved(model: ModelSpec, prompt_tokens: float, usual: Usage | None) -> Amounts:
    """The charge before a call. `usual` is a recent answer's usage, scaled to this prompt."""
    if model.resolved_api == "messages":
        return charged(model, usual or Usage(int(prompt_tokens), model.max_tokens), NOTHING)
    output = usual.output_tokens if usual else model.max_tokens
    if model.provider == "azure":
        return (1, prompt_tokens, output, prompt_tokens + model.max_tokens)
    return (1, prompt_tokens, output, max(prompt_tokens, model.max_tokens))


def charged(model: ModelSpec, usage: Usage, before: Amounts) -> Amounts:
    """The charge once the usage is known, given what was reserved."""
    if model.resolved_api == "messages":
        fresh = usage.input_tokens - usage.cache_read_tokens
        return (1, fresh, usage.output_tokens, fresh + usage.output_tokens)
    used = 0 if model.provider in _UP_FRONT else usage.input_tokens + usage.output_tokens
    return (1, usage.input_tokens, usage.output_tokens, max(before[3], used))
