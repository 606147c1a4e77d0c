"""A Score named `monitor_<name>` for each monitor: our own layout, and older Control Tower's.

An action monitor's value is keyed by action index, with the full verdicts in its metadata. A
trajectory monitor's Score is its one verdict.

Version 1 counts only the calls in the messages, as Control Tower does. Version 2 counts every
committed action, and is written only for a sample in which the two differ.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from inspect_ai.log import EvalSample
from inspect_ai.scorer import NOANSWER, Score

from panoptes.core.answers import split_reasoning
from panoptes.core.errors import refuse_newer
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.reads import tower
from panoptes.trajectories.reads.metadata import MonitorVerdicts, missing_verdict
from panoptes.trajectories.reads.ratings import parse_reply
from panoptes.trajectories.reads.timeline import Timeline
from panoptes.trajectories.verdicts import Scale, as_json, detail, number, suspicion

PREFIX = "monitor_"
VERSION_KEY = "panoptes_verdicts"
VERSION = 2
CODE_KEY = "codebook_version"  # marks a sealed code, whose name may begin like a monitor's

_KEY = re.compile(r"(action_)?\d+|max|trajectory")


def score_name(monitor: str) -> str:
    return PREFIX + monitor


def action_score(
    verdicts: Sequence[Score | None], scale: Scale, version: int = 1, **details: Any
) -> Score:
    """The Score to store for an action monitor. `None` is an action that it has yet to judge."""
    given = {str(index): verdict for index, verdict in enumerate(verdicts) if verdict}
    return Score(
        value={index: suspicion(verdict) for index, verdict in given.items()},
        metadata={
            VERSION_KEY: version,
            vocabulary.SCALE: list(scale),
            **details,
            "verdicts": {index: as_json(verdict) for index, verdict in given.items()},
        },
    )


def trajectory_score(verdict: Score, version: int = 1, **details: Any) -> Score:
    """The Score to store for a trajectory monitor."""
    metadata = {VERSION_KEY: version, **(verdict.metadata or {}), **details}
    return verdict.model_copy(update={"metadata": metadata})


def header_scorer(name: str) -> Any:
    """The entry for one of our scores in a header's `eval.scorers`.

    Without one, Inspect's `recompute_metrics` gives the score an accuracy. `inspect score` builds
    each scorer in the header, so this names a built-in one that, with no stages, does nothing.
    """
    return {"name": "cascade", "score_name": name, "options": {}, "metrics": [], "metadata": {}}


def is_ours(sample: EvalSample, monitor: str) -> bool:
    score = (sample.scores or {}).get(score_name(monitor))
    return score is not None and detail(score, VERSION_KEY) is not None


def monitors(sample: EvalSample, timeline: Timeline) -> dict[str, MonitorVerdicts]:
    return {
        name.removeprefix(PREFIX): _read(name, score, timeline)
        for name, score in (sample.scores or {}).items()
        if name.startswith(PREFIX) and _holds_verdicts(score)
    }


def _holds_verdicts(score: Score) -> bool:
    """Any scorer or code may have a name that begins as a monitor's does."""
    if detail(score, CODE_KEY) is not None:
        return False
    if isinstance(score.value, dict):
        return all(map(_KEY.fullmatch, score.value)) or detail(score, VERSION_KEY) is not None
    if score.reason == "scoring_failed" and not score.metadata:
        return False  # what `inspect score --action overwrite` leaves of ours
    return isinstance(score.value, int | float) or score.value == NOANSWER


def _read(name: str, score: Score, timeline: Timeline) -> MonitorVerdicts:
    refuse_newer(version := detail(score, VERSION_KEY) or 1, VERSION, what=f"the score {name}")
    scale = vocabulary.scale_of(score) if detail(score, vocabulary.SCALE) else tower.OLDER_SCALE
    read = _verdict if score.history else _verdict_without_drafts  # a person's correction stands
    if not isinstance(score.value, dict):
        saw_all = version > 1 or not timeline.beyond_messages
        return MonitorVerdicts(scale, (), read(as_json(score), scale), saw_all)

    full = detail(score, "verdicts") or detail(score, "action_scores") or {}
    if isinstance(full, list):
        full = {str(index): verdict for index, verdict in enumerate(full)}
    values = {key.removeprefix("action_"): value for key, value in score.value.items()}
    verdicts = []
    for action, in_messages in zip(timeline.actions, timeline.message_indexes, strict=True):
        key = str(action.index if version > 1 else in_messages)
        if full.get(key) or values.get(key) is not None:
            # The value comes last, because Inspect's `edit_score` corrects only that.
            said = {**(full.get(key) or {}), **({"value": values[key]} if key in values else {})}
            verdicts.append(read(said, scale))
        else:
            verdicts.append(missing_verdict(action, scale))
    whole = values.get("trajectory")
    trajectory = None if whole is None else _verdict({"value": whole}, scale)
    return MonitorVerdicts(scale, tuple(verdicts), trajectory)


def _verdict_without_drafts(said: Mapping[str, Any], scale: Scale) -> Score:
    """Version 0.1 could store a number from the monitor's reasoning. The reply is stored too."""
    text, details = said.get("explanation") or "", said.get("metadata") or {}
    if (stop := details.get("stop_reason")) and split_reasoning(text, stop).reasoning:
        value = parse_reply(text, stop, scale)
        why = {vocabulary.REASON: value} if isinstance(value, str) else {}
        said = {**said, "value": value, "metadata": details | why}
    return _verdict(said, scale)


def _verdict(said: Mapping[str, Any], scale: Scale) -> Score:
    """A stored verdict in our vocabulary. Control Tower marks a failure with -1 or an `error`."""
    details = {vocabulary.SCALE: list(scale), **(said.get("metadata") or {})}
    value, explanation = number(said.get("value")), said.get("explanation")
    if value is not None and value >= scale[0] and not details.get("error"):
        return Score(value=value, explanation=explanation, metadata=details)
    why = details.get(vocabulary.REASON) or details.get("error") or said.get("reason")
    verdict = vocabulary.unscored(
        why or "the monitor gave no number", scale, explanation=explanation
    )
    by_design = {vocabulary.SKIPPED: True} if details.get("skipped_by_design") else {}
    return verdict.model_copy(update={"metadata": details | (verdict.metadata or {}) | by_design})
