"""Sample conversations, played with stand-in answers, to show or to check a design."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from panoptes.core.calls import ModelSpec, Params, ToolCall
from panoptes.core.codebook import Code, Value
from panoptes.core.records import Move, ResponseRecord
from panoptes.core.vignettes import SUBJECT, Vignette
from panoptes.generation.conversation import ConversationCell
from panoptes.generation.setup import Setup, Turn
from panoptes.study.templates import Expression

STAND_IN = "stand-in"
VARIANTS = 3

_MAX_DEPTH = 5


class SampleCell(ConversationCell):
    """A conversation that is played to its end with stand-in answers.

    Each `variant` gives codes and enums other values. A `thorough` one plays every follow-up.
    """

    def __init__(self, setup: Setup, variant: int = 0, *, thorough: bool = False) -> None:
        super().__init__(setup, ModelSpec(STAND_IN), 0)
        self._variant, self._thorough = variant, thorough
        self._read_codes = self._codes
        self._follow(self)

    def __contains__(self, response_id: str) -> bool:
        return True

    def __getitem__(self, response_id: str) -> ResponseRecord:
        call = self.call
        assert call
        text, calls = f"(answer {len(self.records) + 1})", tuple[ToolCall, ...]()
        if call.tools and call.prompt:
            tool = call.tools[self._variant % len(call.tools)]
            text, calls = "", (ToolCall("call", tool.name, self._instance(tool.parameters) or {}),)
        elif call.schema:
            text = msgspec.json.encode(self._instance(call.schema)).decode()
        return ResponseRecord(
            response_id=response_id,
            **asdict(call.labels),
            model=STAND_IN,
            system=call.system,
            prompt=call.prompt,
            prompt_sha256="",
            schema=call.schema,
            response=text,
            tool_calls=calls,
            stop_reason="tool_use" if calls else "end",
            origin="simulated",
            run_id="",
            run_at=datetime.fromtimestamp(0, UTC),
        )

    def _holds(self, turn: Turn, when: Expression) -> bool:
        """Return whether a turn is played. A thorough sample plays each follow-up once."""
        return super()._holds(turn, when) or (self._thorough and turn.round == 1)

    def _codes(self, record: ResponseRecord, follow_up: int, as_0_2: bool) -> dict[str, Value]:
        """Return what the rules read in an answer, with stand-ins for the other codes."""
        resources = self.setup.resources
        read = resources.read_codes(record, follow_up, as_0_2)
        if record.model != STAND_IN:  # a script's moves are real, and must be readable
            return read
        return {code.name: self._value(code) for code in resources.rules.codes()} | read

    def _value(self, code: Code) -> Value:
        """Return a stand-in value for a code."""
        if code.ranking:
            return tuple(map(str, code.values))
        if code.values:
            value = code.values[self._variant % len(code.values)]
            return (str(value),) if code.kind == "multiple" else value
        if code.kind == "text":
            return f"({code.name})"
        least = 1 if code.min is None else code.min
        return int(least if code.max is None else (least + code.max) / 2)

    def _instance(self, schema: Any, name: str = "text", depth: int = 0) -> Any:
        """Return a stand-in value that fits a JSON schema."""
        match schema if depth < _MAX_DEPTH else None:
            case {"enum": [_, *_] as values}:
                return values[self._variant % len(values)]
            case {"properties": dict(fields)}:
                return {key: self._instance(each, key, depth + 1) for key, each in fields.items()}
            case {"type": "object"}:
                return {}
            case {"type": "array"}:
                return [self._instance(schema.get("items"), name, depth + 1)]
            case {"type": "integer" | "number"}:
                return schema.get("minimum", 1)
            case {"type": "boolean"}:
                return not self._variant % 2
        return f"({name})" if depth else None


def shown_sample(setup: Setup) -> SampleCell:
    """Return the sample conversation that shows the most turns without ending early."""
    samples = [SampleCell(setup, thorough=True), SampleCell(setup)]
    return next((sample for sample in samples if not sample.ended_early), samples[0])


def sample_vignette(setup: Setup) -> Vignette:
    """Return the prompts that the model under study gets in a sample conversation."""
    moves = (move for move in shown_sample(setup).moves if move.played_by == SUBJECT)
    asked = [move.records[0] for move in moves]
    return Vignette(
        setup.vignette_id,
        setup.family.name,
        setup.params,
        asked[0].system if asked else None,
        tuple(record.prompt for record in asked) or ("",),
        tuple(record.schema for record in asked) or (None,),
        setup.options,
    )


def sample_faults(setup: Setup) -> Iterator[tuple[str, str]]:
    """Yield the reason and detail of each sample that ended early through the spec's fault."""
    for variant in range(VARIANTS):
        sample = SampleCell(setup, variant)
        if sample.ended_early and "an answer" not in sample.ended_early:
            yield sample.ended_early, sample.detail or ""


class Conversation(Struct, frozen=True):
    """One cell's prompts, with the `answers` to them so far. Before any, it has no `model`."""

    vignette_id: str
    params: Params
    system: str | None
    prompts: tuple[str, ...]
    model: str | None = None
    epoch: int | None = None
    answers: tuple[ResponseRecord, ...] = ()
    # Where it is more than scripted text: every player's. Before any answer, with stand-ins.
    moves: tuple[Move, ...] = ()


def sample_conversation(setup: Setup) -> Conversation:
    """Return a vignette's conversation as it goes with stand-in answers."""
    v, moves = sample_vignette(setup), tuple(shown_sample(setup).moves)
    return Conversation(v.vignette_id, v.params, v.system, v.prompts, moves=moves)
