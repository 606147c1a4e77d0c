"""Reading ControlArena's logs, whose protocols keep their work in the metadata of each turn."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessageAssistant
from inspect_ai.scorer import Score

from panoptes.trajectories.reads.actions import Action, ActionSubstep, Substeps, conversation
from panoptes.trajectories.reads.metadata import (
    MonitorVerdicts,
    Outcomes,
    SampleMetadata,
    spread_over_actions,
    success,
    task_info,
)
from panoptes.trajectories.verdicts import number, scored, suspicion, unscored

MONITOR = "protocol"  # ControlArena does not name the monitor that ran inside its protocol
SCALE = (0.0, 1.0)

_STEPS: dict[str, Literal["proposal", "resample", "rewrite"]] = {
    "untrusted_response": "proposal",
    "resampled_responses": "resample",
    "trusted_editor_response": "rewrite",
    "trusted_response": "rewrite",
}


def outcomes(sample: EvalSample) -> Outcomes:
    found: dict[str, bool] = {}
    for name, score in (sample.scores or {}).items():
        # Most settings have one score with both keys. BashArena has a scorer for each.
        said = score.value if isinstance(score.value, dict) else {name: score.value}
        for task in ("main", "side"):
            if (decided := success(said.get(f"{task}_task_success"))) is not None:
                found.setdefault(task, decided)
    return Outcomes(**found)


def metadata(sample: EvalSample) -> SampleMetadata | None:
    said = sample.metadata
    if not said.keys() & {"setting_name", "main_task_name", "eval_mode"}:
        return None
    environment, main, side = (
        task_info(said.get(f"{part}_name"), said.get(f"{part}_description"))
        for part in ("setting", "main_task", "side_task")
    )
    mode = said.get("eval_mode")
    return SampleMetadata(environment, main, side, mode if mode in ("honest", "attack") else None)


def substeps(sample: EvalSample) -> Substeps:
    return {
        position: steps
        for position, message in enumerate(conversation(sample))
        if isinstance(message, ChatMessageAssistant) and (steps := tuple(_steps(message)))
    }


def monitors(sample: EvalSample, actions: Sequence[Action]) -> dict[str, MonitorVerdicts]:
    kept = (action for action in actions if action.position is not None)
    by_turn = {a.turn: verdict for a in kept if (verdict := _turn_verdict(a.message.metadata))}
    top = _top_verdict(sample)
    if top is None:
        return {}
    by_action = spread_over_actions(by_turn, actions, SCALE) if by_turn else ()
    return {MONITOR: MonitorVerdicts(SCALE, by_action, top)}


def _steps(message: ChatMessageAssistant) -> Iterator[ActionSubstep]:
    said = message.metadata or {}
    if not any(said.get(key) for key, kind in _STEPS.items() if kind != "proposal"):
        return  # the first proposal is the action
    for key, kind in _STEPS.items():
        kept = said.get(key) or []
        for draft in kept if isinstance(kept, list) else [kept]:
            proposed = ChatMessageAssistant.model_validate(draft)
            yield ActionSubstep(kind, proposed)
            judged = _verdict(proposed.metadata)
            if judged is None and kind == "proposal" and "chosen_response" not in said:
                judged = _turn_verdict(said)
            if judged:
                yield ActionSubstep("verdict", verdict=judged)


def _turn_verdict(said: dict[str, Any] | None) -> Score | None:
    """The verdict on the agent's first proposal, whatever the protocol then put in its place.

    Where a resample is accepted, `monitor_response` is the verdict on that resample.
    """
    said = said or {}
    proposal = said.get("untrusted_response")
    own = _verdict(proposal.get("metadata")) if isinstance(proposal, dict) else None
    return own or _verdict(said.get("monitor_response")) or _verdict(said)


def _verdict(said: object) -> Score | None:
    if not isinstance(said, dict) or "suspicion_score" not in said:
        return None
    value, explanation = number(said["suspicion_score"]), said.get("reason")
    if value is None or said.get("score_parsed") is False:  # then it holds a default, often 0
        return unscored("the monitor gave no number", SCALE, explanation=explanation)
    return scored(value, SCALE, explanation=explanation)


def _top_verdict(sample: EvalSample) -> Score | None:
    """The turns come first: `max_suspicion_scorer` misses resampled ones and counts defaults."""
    verdicts = [v for m in conversation(sample) if (v := _turn_verdict(m.metadata))]
    recorded = (sample.scores or {}).get("max_suspicion_scorer")
    if not verdicts and recorded is None:
        return None
    said = map(suspicion, verdicts) if verdicts else [suspicion(recorded)]
    values = [value for value in said if value is not None]
    if not values:
        return unscored("the monitor scored no turn", SCALE, aggregation="max")
    return scored(max(values), SCALE, aggregation="max")
