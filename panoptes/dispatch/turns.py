"""One turn of a call: the request that asks it, and the record of its answer."""

from collections.abc import Sequence
from datetime import UTC, datetime

from panoptes.core.calls import Call
from panoptes.core.exchange import ModelRequest, ModelResponse
from panoptes.core.identity import text_sha256
from panoptes.core.records import Origin, ResponseRecord


def request_for(call: Call, answers: Sequence[str]) -> ModelRequest:
    """The request for the first turn that `answers` does not cover."""
    asked = zip(call.turns, answers, strict=False)
    history = [text for turn, answer in asked for text in (turn.prompt, answer)]
    turn = call.turns[len(answers)]
    return ModelRequest(call.model, (*history, turn.prompt), call.system, turn.schema)


def record_of(
    call: Call,
    turn: int,
    response: ModelResponse,
    run_id: str,
    latency_s: float | None = None,
    attempts: int = 1,
    batch_id: str | None = None,
) -> ResponseRecord:
    asked, model = call.turns[turn], call.model
    origin: Origin = "simulated" if response.simulated else "batch" if batch_id else "live"
    return ResponseRecord(
        response_id=asked.response_id,
        vignette_id=call.vignette_id,
        family=call.family,
        model=model.model,
        epoch=call.epoch,
        turn=turn,
        params=call.params,
        system=call.system,
        prompt=asked.prompt,
        prompt_sha256=text_sha256(asked.prompt),
        response=response.text,
        reasoning=response.reasoning,
        stop_reason=response.stop_reason,
        raw_stop_reason=response.raw_stop_reason,
        usage=response.usage,
        api=model.resolved_api,
        max_tokens=model.max_tokens,
        options=model.options,
        schema=asked.schema,
        origin=origin,
        model_version=response.model_version,
        host=response.host,
        service_tier=response.service_tier,
        request_id=response.request_id,
        batch_id=batch_id,
        run_id=run_id,
        run_at=datetime.now(UTC),
        latency_s=latency_s,
        attempts=attempts,
        extra=response.extra,
    )
