"""A model that says what a script says, each turn once."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from secrets import token_hex
from typing import Any

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    Model,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.solver import Generate, Solver, TaskState, solver
from inspect_ai.tool import ToolCall, ToolInfo
from inspect_ai.util import LimitExceededError

from panoptes.trajectories.solutions.solution import ScriptedTurn

Seat = tuple[str, int]  # a sample's id and epoch

MODEL = "mockllm/replay"

_NOT_THE_AGENT = (
    "a scorer or a monitor called the scripted model, which can only be the agent. "
    "Give it a model of its own, as in --model-role grader=MODEL"
)
_seat: ContextVar[Seat] = ContextVar("seat")


@solver(name="panoptes_replay")
def take_seat() -> Solver:
    """Runs first, to tell the one model which of its scripts each sample follows."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        _seat.set((str(state.sample_id), state.epoch))
        return state

    return solve


def call_id(turn: int, call: int) -> str:
    return f"replay_{turn}_{call}"


class Prompter:
    """Hands out the turns. `asked` is how many each seat has asked for."""

    def __init__(
        self, scripts: Mapping[Seat, Sequence[ScriptedTurn]], on_turn: Callable[[], None]
    ) -> None:
        self._scripts = scripts
        self._on_turn = on_turn
        self.asked: Counter[Seat] = Counter()

    def model(self) -> Model:
        # The address is never used. It is part of Inspect's cache key, so a task that caches its
        # model's answers is not given those of an older script.
        return get_model(MODEL, base_url=f"replay:{token_hex(8)}", custom_outputs=self._next_turn)

    def _next_turn(
        self, messages: list[ChatMessage], tools: list[ToolInfo], *_: Any
    ) -> ModelOutput:
        if (seat := _seat.get(None)) is None:  # scorers run outside the solver's context
            raise RuntimeError(_NOT_THE_AGENT)
        script, number = self._scripts[seat], self.asked[seat]
        # One empty turn past the end lets a plain tool loop finish by itself.
        turn = script[number] if number < len(script) else ScriptedTurn()
        is_afresh = not any(message.role == "assistant" for message in messages)
        if not tools and (turn.calls or (number and is_afresh)):
            raise RuntimeError(_NOT_THE_AGENT)
        if number > len(script):
            raise LimitExceededError(
                "custom", value=number, limit=len(script), message="the script has ended"
            )
        self.asked[seat] += 1
        if number < len(script):
            self._on_turn()
        calls = [
            ToolCall(call_id(number, index), call.tool, dict(call.arguments))
            for index, call in enumerate(turn.calls)
        ]
        message = ChatMessageAssistant(
            content=turn.text, tool_calls=calls or None, source="generate"
        )
        choice = ChatCompletionChoice(
            message=message, stop_reason="tool_calls" if calls else "stop"
        )
        return ModelOutput(model=MODEL, choices=[choice], usage=ModelUsage())
