"""What a sample's model calls cost. Each is priced by itself, since its size picks the tier."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import chain
from typing import Any, Literal

import msgspec
from inspect_ai.event import Event, ModelEvent, SpanBeginEvent, SpanEndEvent, StepEvent
from inspect_ai.log import EvalSample
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import Score
from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.calls import BilledPass, Price, Usage
from panoptes.core.records import LOG_VERSION, Origin, Receipt, fingerprint
from panoptes.providers.pricing import PriceBook
from panoptes.trajectories import harnesses
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.timeline import encodable, is_echo, monitor_roles, names_a_monitor
from panoptes.trajectories.trajectory import known_sum
from panoptes.trajectories.verdicts import detail

Purpose = Literal["agent", "monitor", "scorer"]

RECORD_KEY = "panoptes_record"
TERMS_KEY = "panoptes_terms"
GATEWAY_CALL = "panoptes_call"
_REPLAYED_IN_0_2 = "panoptes_replayed"  # the source of an info event, whose data is an event's id
_WATCHERS = ("sentinel", "approval", "review")  # origins of calls that judge an action


class Charge(Struct, frozen=True):
    """One paid model call. `role` is Inspect's model role, and any other `None` is unknown."""

    purpose: Purpose
    role: str | None
    model: str
    usage: Usage | None
    usd: float | None
    replayed: bool = False  # by a gateway, which had bought it earlier for `usd`


class _GatewayNote(Struct, frozen=True):
    """What the gateway's hook noted of one model event: its cost, and if it was a replay."""

    event: str = ""
    usd: float | None = None
    replayed: bool = False


class PriceTerms(Struct, frozen=True, omit_defaults=True):
    """What a sealed call's price depends on, kept in its event's metadata."""

    origin: Origin = "live"
    service_tier: str | None = None
    batch_id: str | None = None
    price: Price | None = None
    billed_usd: float | None = None


class _ItemisedBill(Struct, frozen=True):
    """The part of a sealed record that lists each billed pass of its call."""

    charges: tuple[BilledPass, ...] = ()


class PricingNotes(Struct, frozen=True):
    """What a model event's metadata says of its price."""

    terms: PriceTerms = field(default=PriceTerms(), name=TERMS_KEY)
    record: _ItemisedBill = field(default=_ItemisedBill(), name=RECORD_KEY)  # of a sealed answer
    summed_usage: Any = False  # true for many calls in one event, whose tiers cannot be told


class CallGroup(Struct, frozen=True):
    """A key for a group of a sample's model calls, the same in any copy or retry of the run.

    An `attempt` is the last call of one that failed, which both the failed log and its retry keep.
    A call through a gateway has a group of its own, whose `reply` its replays share.
    """

    kind: Literal["run", "attempt", "monitor"]
    name: str = ""
    reply: str = ""


def total_usd(charges: Iterable[Charge]) -> float | None:
    """Return what some charges cost in all, or `None` if any cost is unknown."""
    return known_sum(charge.usd for charge in charges)


def event_charges(sample: EvalSample) -> dict[CallGroup, tuple[Charge, ...]]:
    """Return the charges for the calls in a sample's events, by their `CallGroup`.

    The last call of each earlier, failed attempt is included.
    """
    found = _attempt_charges(sample, sample.events, failed=sample.error is not None)
    found[CallGroup("run")] += _unrecorded(sample, list(chain.from_iterable(found.values())))
    for attempt in sample.error_retries or ():
        found |= _attempt_charges(sample, attempt.events or (), failed=True)
    return {group: tuple(charges) for group, charges in found.items()}


def _attempt_charges(
    sample: EvalSample, events: Sequence[Event], *, failed: bool
) -> dict[CallGroup, list[Charge]]:
    """Return the billed calls among one attempt's events, by their group."""
    found: dict[CallGroup, list[Charge]] = defaultdict(list)
    calls, relayed, seen = list(_calls(sample, events)), _relayed(events), Counter[str]()
    for event, purpose in calls:
        if not _was_billed(event):
            continue
        group = CallGroup("run")
        if failed and event is calls[-1][0]:
            group = CallGroup("attempt", event.uuid or event.timestamp.isoformat())
        if reply := _gateway_reply(event):
            seen[reply] += 1
            group = replace(group, reply=f"{reply}/{seen[reply]}")
        note = relayed.get(event.uuid or "", _GatewayNote())
        if (usd := note.usd) is None:
            pricing = msgspec.convert(event.metadata or {}, PricingNotes)
            usd = call_usd(event.model, event.output.usage, event.timestamp, pricing)
        usage = usage_of(event.output.usage)
        found[group].append(Charge(purpose, event.role, event.model, usage, usd, note.replayed))
    return found


def _relayed(events: Iterable[Event]) -> dict[str, _GatewayNote]:
    """Return what the gateway's hook noted of each call, by the id of its model event."""
    notes = {}
    for event in events:
        if event.event == "info" and event.source == GATEWAY_CALL:
            note = msgspec.convert(event.data, _GatewayNote)
            notes[note.event] = note
        elif event.event == "info" and event.source == _REPLAYED_IN_0_2:
            notes[str(event.data)] = _GatewayNote(replayed=True)
    return notes


def _gateway_reply(event: ModelEvent) -> str | None:
    """Return a hash that a call through a gateway shares with its replays."""
    scope, output = (event.config.extra_headers or {}).get("x-panoptes-scope"), event.output
    if scope is None:
        return None
    said = [
        (c.message.text, [call.id for call in c.message.tool_calls or ()]) for c in output.choices
    ]
    reply = fingerprint(scope, output.response_id, encodable(repr(said)), usage_of(output.usage))
    return reply[:16]


def has_monitor_events(sample: EvalSample) -> bool:
    """Return whether a monitor's calls are among the events, even if all were cached."""
    return any(purpose == "monitor" for _, purpose in _calls(sample, sample.events))


def verdict_charges(verdicts: Sequence[Score], counted: set[str] | None = None) -> list[Charge]:
    """Return the calls of monitors that ran afterwards, whose verdicts carry their cost.

    Those whose response ids are in `counted` are passed over, and the others are added to it.
    """
    counted, calls = set() if counted is None else counted, []
    for call in vocabulary.calls_behind(verdicts):
        if (response_id := detail(call, vocabulary.RESPONSE_ID)) not in counted:
            calls.append(call)
            counted.update(filter(None, [response_id]))
    return [
        Charge(
            "monitor",
            "monitor",
            detail(call, vocabulary.MODEL) or detail(call, "model_name") or "unknown",
            msgspec.convert(detail(call, vocabulary.USAGE), Usage | None),
            vocabulary.number(detail(call, vocabulary.COST_USD)),
        )
        for call in calls
    ]


def usage_of(counted: ModelUsage | None) -> Usage | None:
    """Return Inspect's token counts as ours, whose input includes the cached tokens."""
    if counted is None:
        return None
    read, written = counted.input_tokens_cache_read or 0, counted.input_tokens_cache_write or 0
    reasoning = counted.reasoning_tokens or 0
    sent = counted.input_tokens + read + written
    if counted.total_tokens == counted.input_tokens + counted.output_tokens:
        sent = max(counted.input_tokens, read + written)  # older OpenAI logs count them in too
    received = counted.output_tokens
    if counted.total_tokens == sent + received + reasoning:  # Gemini counts reasoning apart
        received += reasoning
    return Usage(sent, received, read, written, reasoning)


def _calls(sample: EvalSample, events: Iterable[Event]) -> Iterator[tuple[ModelEvent, Purpose]]:
    """Yield each model event with its purpose: the agent's, a monitor's or a scorer's."""
    # ControlArena's trusted model both monitors and acts, and is given tools only to act.
    in_arena = harnesses.ARENA_MONITOR in harnesses.arena_monitors(sample, ())
    monitors = monitor_roles(sample)
    scorers: dict[str, str] = {}  # the names of those that are running
    for event in events:
        if isinstance(event, SpanBeginEvent) and event.type in ("scorer", "scorers"):
            scorers[event.id] = event.name
        elif isinstance(event, SpanEndEvent):
            scorers.pop(event.id, None)
        elif isinstance(event, StepEvent) and event.type == "scorer":  # before Inspect had spans
            scorers = {event.name: event.name} if event.action == "begin" else {}
        elif isinstance(event, ModelEvent):
            watches = event.role in monitors or event.origin in _WATCHERS
            if watches or any(map(names_a_monitor, scorers.values())):
                yield event, "monitor"
            elif scorers or event.origin == "scorer":
                yield event, "scorer"
            else:
                acts = event.tools or (event.output.choices and event.output.message.tool_calls)
                yield event, "monitor" if in_arena and not acts else "agent"


def _was_billed(event: ModelEvent) -> bool:
    """Return whether a model event was paid for, and was not cached, echoed or failed."""
    if event.cache == "read" or is_echo(event):
        return False
    return event.output.usage is not None or not (event.error or event.pending)


def call_usd(
    model: str, counted: ModelUsage | None, when: datetime, notes: PricingNotes
) -> float | None:
    """Return what one model call cost on its date, or failing that what Inspect recorded."""
    recorded, terms = counted.total_cost if counted else None, notes.terms
    if notes.summed_usage:
        return recorded
    receipt = Receipt(
        v=LOG_VERSION,
        response_id="",
        model=model,
        usage=usage_of(counted),
        origin=terms.origin,
        service_tier=terms.service_tier,
        batch_id=terms.batch_id,
        billed_usd=terms.billed_usd,
        charges=notes.record.charges,
        run_id="",
        run_at=when,
    )
    usd = _price_book(model, terms.price).cost(receipt)
    return recorded if usd is None else usd


@cache
def _price_book(model: str, price: Price | None) -> PriceBook:
    """Return the price list, with this model's own price if a study stated one."""
    return PriceBook({model: price} if price else {})


def _unrecorded(sample: EvalSample, found: Sequence[Charge]) -> Iterator[Charge]:
    """Yield a charge for tokens that the sample's totals count and no event shows."""
    seen: Counter[str] = Counter()
    for charge in found:
        if charge.usage:
            seen[charge.model] += charge.usage.input_tokens + charge.usage.output_tokens
    if sum(counted.total_tokens for counted in sample.model_usage.values()) <= seen.total():
        return
    for model, counted in sample.model_usage.items():
        if model not in seen:
            yield Charge("agent", None, model, usage_of(counted), counted.total_cost)
        elif counted.total_tokens > seen[model]:
            yield Charge("agent", None, model, None, None)
