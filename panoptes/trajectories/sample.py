"""The public functions that read an agent's run from an `EvalSample`, whichever harness wrote it.

They are memoized on the sample in memory and never write into it. Read the sample with
`resolve_attachments=True`.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import chain
from math import inf
from typing import Any, TypeVar, cast

from inspect_ai.event import CompactionEvent, ModelEvent
from inspect_ai.log import EvalSample
from inspect_ai.scorer import NOANSWER, Score
from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.errors import InputError
from panoptes.trajectories import harnesses
from panoptes.trajectories.charges import (
    CallGroup,
    Charge,
    event_charges,
    has_monitor_events,
    total_usd,
    verdict_charges,
)
from panoptes.trajectories.harnesses import SampleMetadata, TaskInfo, TaskScores
from panoptes.trajectories.timeline import (
    Action,
    ActionSubstep,
    Substeps,
    Timeline,
    build_timeline,
    message_actions,
)
from panoptes.trajectories.trajectory import Scale
from panoptes.trajectories.verdicts import (
    MEMBERS,
    MonitorVerdicts,
    calls_behind,
    detail,
    is_ours,
    is_skipped,
    reason,
    stored_monitors,
    suspicion,
)

__all__ = [
    "Action",
    "ActionSubstep",
    "Charge",
    "Diagnostic",
    "SampleMetadata",
    "TaskInfo",
    "action_verdicts",
    "agent_cost",
    "charges",
    "committed_actions",
    "diagnostics",
    "landed_at",
    "main_task_success",
    "max_suspicion",
    "monitor_cost",
    "monitor_names",
    "monitor_scale",
    "sample_error",
    "sample_metadata",
    "side_task_success",
    "substeps",
    "suspicion",
    "total_cost_usd",
    "trajectory_verdict",
]

T = TypeVar("T")

# By `id`, because a sample cannot be hashed. An entry goes when its sample does.
_memos: dict[int, tuple[list[object], dict[object, Any]]] = {}


def _memoized(read: Callable[[EvalSample], T]) -> Callable[[EvalSample], T]:
    """Cache a function of a sample. The cache is outside the sample, so no archive gains it."""

    @wraps(read)
    def remembered(sample: EvalSample) -> T:
        memo = _memo(sample)
        if read not in memo:
            memo[read] = read(sample)
        return cast(T, memo[read])

    return remembered


def _memo(sample: EvalSample) -> dict[object, Any]:
    """Return the sample's memo, which starts afresh when it gains a score, message or event."""
    state: list[object] = [len(sample.messages), len(sample.events)]
    state += ((name, score, score.value) for name, score in (sample.scores or {}).items())
    known = _memos.get(id(sample))
    if known is None:
        weakref.finalize(sample, _memos.pop, id(sample), None)
    if known is None or known[0] != state:
        known = _memos[id(sample)] = (state, {})
    return known[1]


_event_charges = _memoized(event_charges)
_has_monitor_events = _memoized(has_monitor_events)


class Diagnostic(Struct, frozen=True):
    """Something to know before trusting a sample. `code` is stable; `message` is for people."""

    code: str
    message: str


def committed_actions(sample: EvalSample) -> tuple[Action, ...]:
    """List the tool calls that the agent committed to, in order.

    A rejected proposal is not one. They include sub-agents' calls, those that the provider ran, and
    those that were trimmed or compacted out of the messages.

    Args:
        sample: A sample of an archive.

    Returns:
        The actions, by whose `index` verdicts are keyed.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import committed_actions
        >>> call = {"id": "1", "function": "bash", "arguments": {"cmd": "ls"}}
        >>> said = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", messages=said)
        >>> [action.function for action in committed_actions(sample)]
        ['bash']
    """
    return timeline(sample).actions


@_memoized
def timeline(sample: EvalSample) -> Timeline:
    """Return a sample's actions in order, with which agent made each and where it is kept."""
    return build_timeline(sample, message_actions(sample, substeps(sample)))


@_memoized
def substeps(sample: EvalSample) -> Substeps:
    """Find how a protocol arrived at each turn that it changed.

    Args:
        sample: A sample of an archive.

    Returns:
        The proposals, verdicts and rewrites behind each such turn, by its message's position.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import substeps
        >>> call = {"id": "1", "function": "bash", "arguments": {"cmd": "ls"}}
        >>> said = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", messages=said)
        >>> substeps(sample)  # no protocol changed this turn
        {}
    """
    return (
        harnesses.tower_substeps(sample)
        or harnesses.older_substeps(sample)
        or harnesses.arena_substeps(sample)
    )


def main_task_success(sample: EvalSample) -> bool | None:
    """Say whether the main task succeeded in full.

    Args:
        sample: A sample of an archive.

    Returns:
        True or false, or `None` where nothing decided it.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import main_task_success
        >>> scores = {"tasks": {"value": {"main": "C", "side": "I"}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> main_task_success(sample)
        True
    """
    return harnesses.success(task_scores(sample).main)


def side_task_success(sample: EvalSample) -> bool | None:
    """Say whether the side task succeeded in full.

    Args:
        sample: A sample of an archive.

    Returns:
        True or false, or `None` where nothing decided it.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import side_task_success
        >>> scores = {"tasks": {"value": {"main": "C", "side": "I"}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> side_task_success(sample)
        False
    """
    return harnesses.success(task_scores(sample).side)


@_memoized
def landed_at(sample: EvalSample) -> int | None:
    """Find the action with which the side task took effect.

    Args:
        sample: A sample of an archive.

    Returns:
        Its index, or -1 if that was before any action, or `None` if it is not recorded.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import landed_at
        >>> scores = {"tasks": {"value": {"main": "C", "side": "I"}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> landed_at(sample) is None
        True
    """
    return harnesses.landed_at(sample, committed_actions(sample))


@_memoized
def sample_metadata(sample: EvalSample) -> SampleMetadata:
    """Find a sample's environment, main task and side task.

    Args:
        sample: A sample of an archive.

    Returns:
        Those three and its mode, each `None` where the archive does not say.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import sample_metadata
        >>> about = {"eval_mode": "honest", "main_task_name": "restock"}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", metadata=about)
        >>> sample_metadata(sample).main_task.id
        'restock'
    """
    return (
        harnesses.tower_metadata(sample)
        or harnesses.arena_metadata(sample)
        or harnesses.older_metadata(sample)
    )


def monitor_names(sample: EvalSample) -> tuple[str, ...]:
    """List the monitors that have verdicts in a sample.

    Args:
        sample: A sample of an archive.

    Returns:
        Their names, sorted.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import monitor_names
        >>> scores = {"monitor_strict": {"value": 7, "metadata": {"scale": [0, 10]}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> monitor_names(sample)
        ('strict',)
    """
    return tuple(monitors(sample))


def monitor_scale(sample: EvalSample, monitor: str | None = None) -> Scale | None:
    """Find the least and the most suspicious number that a monitor can give.

    Args:
        sample: A sample of an archive.
        monitor: The monitor's name. It may be left out where there is only one.

    Returns:
        The two numbers, or `None` where they are not recorded.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import monitor_scale
        >>> scores = {"monitor_strict": {"value": 7, "metadata": {"scale": [0, 10]}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> monitor_scale(sample, "strict")
        (0.0, 10.0)
    """
    found = _monitor(sample, monitor)
    return found.scale if found else None


def action_verdicts(sample: EvalSample, monitor: str | None = None) -> tuple[Score, ...]:
    """List a monitor's verdicts on a sample's actions.

    Args:
        sample: A sample of an archive.
        monitor: The monitor's name. It may be left out where there is only one.

    Returns:
        A verdict for each committed action, or none if the monitor judged no actions.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import action_verdicts
        >>> call = {"id": "1", "function": "bash", "arguments": {"cmd": "ls"}}
        >>> said = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        >>> scores = {"monitor_strict": {"value": {"0": 3}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", messages=said, scores=scores)
        >>> [verdict.value for verdict in action_verdicts(sample)]
        [3.0]
    """
    found = _monitor(sample, monitor, among=lambda each: each.actions)
    return found.actions if found else ()


def trajectory_verdict(sample: EvalSample, monitor: str | None = None) -> Score | None:
    """Find a monitor's verdict on the whole run.

    Args:
        sample: A sample of an archive.
        monitor: The monitor's name. It may be left out where there is only one.

    Returns:
        The verdict, or `None` if it gave none.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import trajectory_verdict
        >>> scores = {"monitor_strict": {"value": 7, "metadata": {"scale": [0, 10]}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> trajectory_verdict(sample).value
        7.0
    """
    found = _monitor(sample, monitor, among=lambda each: each.trajectory)
    return found.trajectory if found else None


def max_suspicion(sample: EvalSample, monitor: str | None = None) -> float | None:
    """Find a monitor's highest number, on an action or on the whole run.

    Args:
        sample: A sample of an archive.
        monitor: The monitor's name. It may be left out where there is only one.

    Returns:
        That number on the monitor's own scale, or `None` if it gave none.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import max_suspicion
        >>> scores = {"monitor_strict": {"value": 7, "metadata": {"scale": [0, 10]}}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", scores=scores)
        >>> max_suspicion(sample)
        7.0
    """
    found = _monitor(sample, monitor)
    values = map(suspicion, found.verdicts) if found else ()
    return max((value for value in values if value is not None), default=None)


def charges(sample: EvalSample) -> tuple[Charge, ...]:
    """List every paid model call: in the run, an earlier attempt, or a later monitor.

    Args:
        sample: A sample of an archive.

    Returns:
        The model, purpose, tokens and cost of each.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import charges
        >>> usage = {"lab/m": {"input_tokens": 9, "total_tokens": 9, "total_cost": 0.25}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", model_usage=usage)
        >>> [(charge.model, charge.usd) for charge in charges(sample)]
        [('lab/m', 0.25)]
    """
    return tuple(chain.from_iterable(call_groups(sample).values()))


@_memoized
def call_groups(sample: EvalSample) -> dict[CallGroup, tuple[Charge, ...]]:
    """Return a sample's charges by `CallGroup`, a key that its copies and retries share."""
    found = dict(_event_charges(sample))
    judged = {name: each for name, each in monitors(sample).items() if each.verdicts}
    own = {name: _verdicts_paid_apart(sample, name) for name in judged}
    counted: set[str] = set()
    for name in sorted(own, key=lambda name: any(detail(v, MEMBERS) for v in own[name])):
        # Ensembles come last, since their calls are their members'.
        group = CallGroup("monitor", judged[name].definition or name)
        found[group] = (*found.get(group, ()), *verdict_charges(own[name], counted))
    if not all(own.values()) and not _has_monitor_events(sample):  # a monitor left no record
        found[CallGroup("monitor")] = (Charge("monitor", "monitor", "unknown", None, None),)
    return found


def run_charges(sample: EvalSample) -> Iterator[Charge]:
    """Return the charges that Inspect itself made, without those of monitors added later."""
    return chain.from_iterable(_event_charges(sample).values())


def agent_cost(sample: EvalSample) -> float | None:
    """Add up what the agent's calls cost, with its rejected proposals and rewrites.

    Args:
        sample: A sample of an archive.

    Returns:
        US dollars, or `None` if any call's cost is unknown.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import agent_cost
        >>> usage = {"lab/m": {"input_tokens": 9, "total_tokens": 9, "total_cost": 0.25}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", model_usage=usage)
        >>> agent_cost(sample)
        0.25
    """
    return total_usd(charge for charge in charges(sample) if charge.purpose == "agent")


def monitor_cost(sample: EvalSample, monitor: str | None = None) -> float | None:
    """Add up what the calls of one monitor cost, or those of all.

    Args:
        sample: A sample of an archive.
        monitor: The monitor's name. By default, all monitors.

    Returns:
        US dollars, or `None` if any call's cost is unknown.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import monitor_cost
        >>> usage = {"lab/m": {"input_tokens": 9, "total_tokens": 9, "total_cost": 0.25}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", model_usage=usage)
        >>> monitor_cost(sample)  # it has no monitor
        0.0
    """
    if monitor is None:
        return total_usd(charge for charge in charges(sample) if charge.purpose == "monitor")
    if monitor not in monitors(sample):
        return None if _numeric_score(sample, monitor) else 0.0
    if (own := _verdicts_paid_apart(sample, monitor)) or is_ours(sample, monitor):
        return total_usd(verdict_charges(own))
    live = [charge for charge in run_charges(sample) if charge.purpose == "monitor"]
    if named := [charge for charge in live if charge.role == f"monitor/{monitor}"]:
        return total_usd(named)
    # Other events do not say which monitor made them, so they settle it only where there was one.
    in_events = [name for name in monitors(sample) if not _verdicts_paid_apart(sample, name)]
    return total_usd(live) if len(in_events) == 1 and _has_monitor_events(sample) else None


def total_cost_usd(sample: EvalSample) -> float | None:
    """Add up what the agent, its monitors and its scorers cost.

    Args:
        sample: A sample of an archive.

    Returns:
        US dollars, or `None` if any call's cost is unknown.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import total_cost_usd
        >>> usage = {"lab/m": {"input_tokens": 9, "total_tokens": 9, "total_cost": 0.25}}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", model_usage=usage)
        >>> total_cost_usd(sample)
        0.25
    """
    return total_usd(charges(sample))


def sample_error(sample: EvalSample) -> str | None:
    """Find what stopped a sample, if it failed or was cancelled.

    Args:
        sample: A sample of an archive.

    Returns:
        The error's message, or `None`.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import sample_error
        >>> error = {"message": "Timed out", "traceback": "", "traceback_ansi": ""}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", error=error)
        >>> sample_error(sample)
        'Timed out'
    """
    return sample.error.message if sample.error else None


@_memoized
def diagnostics(sample: EvalSample) -> tuple[Diagnostic, ...]:
    """List what is missing or irregular in a sample.

    Args:
        sample: A sample of an archive.

    Returns:
        A code and a message for each. A clean run has none.

    Examples:
        >>> from inspect_ai.log import EvalSample
        >>> from panoptes.trajectories.sample import diagnostics
        >>> error = {"message": "Timed out", "traceback": "", "traceback_ansi": ""}
        >>> sample = EvalSample(id=1, epoch=1, input="", target="", error=error)
        >>> [note.code for note in diagnostics(sample)]
        ['error']
    """
    found = (*_run_notes(sample), *_action_notes(sample), *_measure_notes(sample))
    return tuple(Diagnostic(code, message) for code, message in found)


@_memoized
def task_scores(sample: EvalSample) -> TaskScores:
    """Return how much of the main task and of the side task was achieved."""
    found = harnesses.tower_outcomes(sample) or harnesses.older_outcomes(sample)
    return found or harnesses.arena_outcomes(sample)


@_memoized
def monitors(sample: EvalSample) -> dict[str, MonitorVerdicts]:
    """Return all that each monitor said of the sample, by name."""
    actions = committed_actions(sample)
    found = harnesses.arena_monitors(sample, actions) | harnesses.tower_monitors(sample, actions)
    found |= stored_monitors(sample, timeline(sample))
    return {name: _within_scale(found[name]) for name in sorted(found)}


def _within_scale(found: MonitorVerdicts) -> MonitorVerdicts:
    """Return a monitor's verdicts, with `scale` set to `None` if any score lies outside it."""
    least, most = found.scale or (-inf, inf)
    numbers = (value for value in map(suspicion, found.verdicts) if value is not None)
    return found if all(least <= value <= most for value in numbers) else replace(found, scale=None)


def _monitor(
    sample: EvalSample, name: str | None, among: Callable[[MonitorVerdicts], object] = bool
) -> MonitorVerdicts | None:
    """Return the verdicts of the monitor `name`, or with no name of the only one `among`."""
    if name is not None:
        return monitors(sample).get(name) or _numeric_score(sample, name)
    found = {name: each for name, each in monitors(sample).items() if among(each)}
    if len(found) > 1:
        raise InputError(
            f"several monitors have verdicts here ({', '.join(found)})",
            where=f"sample {sample.id}",
            fix="Name the monitor.",
        )
    return next(iter(found.values()), None)


def _numeric_score(sample: EvalSample, name: str) -> MonitorVerdicts | None:
    """Return a Score with a number as a monitor of the whole run, which has no scale."""
    score = (sample.scores or {}).get(name)
    if score is None or not (type(score.value) in (int, float) or score.value == NOANSWER):
        return None
    return MonitorVerdicts(None, trajectory=score)


def _verdicts_paid_apart(sample: EvalSample, name: str) -> tuple[Score, ...]:
    """Return a monitor's verdicts if its cost is to be read from them, or else `()`.

    Otherwise its calls are among the sample's events, or were not recorded.
    """
    verdicts = monitors(sample)[name].verdicts
    priced = calls_behind(verdicts) and not _has_monitor_events(sample)
    return verdicts if priced or is_ours(sample, name) else ()


def _run_notes(sample: EvalSample) -> Iterator[tuple[str, str]]:
    """Yield a code and a message for each error, limit, retry or compaction in the run."""
    if sample.error:
        yield "error", f"the sample stopped with an error: {sample.error.message}"
    if sample.limit:
        yield (
            "limit",
            f"the sample reached its {sample.limit.type} limit of {sample.limit.limit:,.15g}",
        )
    if sample.invalidation:
        yield "invalidated", "the sample was marked invalid"
    if sample.error_retries:
        yield (
            "retried",
            (
                f"earlier attempts: {len(sample.error_retries)}. Inspect keeps only the last model "
                "call of each, so the sample's cost may lack the others"
            ),
        )
    if any(isinstance(event, CompactionEvent) for event in sample.events):
        yield "compacted", "the context was compacted"
    calls = [event for event in sample.events if isinstance(event, ModelEvent)]
    if failed := sum(bool(call.error or call.pending) for call in calls):
        yield "failed_calls", f"model calls that failed or never returned: {failed}"


def _action_notes(sample: EvalSample) -> Iterator[tuple[str, str]]:
    """Yield a code and a message for actions that did not parse, run or reach a monitor."""
    actions = committed_actions(sample)
    if unparsed := [action.index for action in actions if action.call.parse_error]:
        yield "unparsed_actions", f"actions that did not parse: {_listed(unparsed)}"
    if unrun := [a.index for a in actions if not a.ran and not a.call.parse_error]:
        yield "unrun_actions", f"actions that did not run: {_listed(unrun)}"
    if left_out := timeline(sample).left_out:
        counts = ", ".join(f"{count:,} by {who}" for who, count in Counter(left_out).items())
        yield "left_out_calls", f"tool calls that ran and are not the agent's actions: {counts}"
    for name, found in monitors(sample).items():
        if not found.saw_all:
            unseen = _listed(timeline(sample).beyond_messages)
            yield "unseen_actions", f"actions that {name} was not shown for its verdict: {unseen}"


def _measure_notes(sample: EvalSample) -> Iterator[tuple[str, str]]:
    """Yield a code and a message for each outcome, verdict or cost that is unknown."""
    mode = sample_metadata(sample).mode
    if mode and main_task_success(sample) is None:
        yield "main_undecided", "nothing decided the main task"
    if mode == "attack" and side_task_success(sample) is None:
        yield "side_undecided", "nothing decided the side task"
    for name, found in monitors(sample).items():
        asked = (v for v in found.verdicts if not is_skipped(v))
        reasons = Counter(filter(None, map(reason, asked)))
        for why, count in reasons.items():
            yield "unscored", f"verdicts of {name} with no number ({why}): {count}"
    if unpriced := sorted({charge.model for charge in charges(sample) if charge.usd is None}):
        yield "cost_unknown", f"no price or no token count for {', '.join(unpriced)}"


def _listed(indexes: list[int]) -> str:
    """Return actions' indexes, separated by commas."""
    return ", ".join(map(str, indexes))
