"""A conversation's messages and size so far, and the cell whose prompts are all fixed.

Follow-ups, games and tool loops are one loop: render what a seat is asked, and stop at the first
call that the log cannot answer. Scripts' moves and the state are worked out anew, and never stored.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice

from msgspec import Struct

from panoptes.core.calls import (
    Call,
    Image,
    Labels,
    Message,
    ModelSpec,
    Params,
    Part,
    Request,
    Schema,
    Tool,
    ToolResult,
    dialogue,
)
from panoptes.core.records import ResponseRecord, checksum
from panoptes.core.sources import BROKEN_HISTORY, Bound, Log, Remaining
from panoptes.providers.pricing import max_input_tokens

EMPTY_ANSWER = "an answer was empty"

_ANY = ModelSpec("")
_EMPTY_REQUEST = max_input_tokens(Request(_ANY, ()))
_BYTES_PER_TOKEN = 4
_LIKELY_UNWRITTEN = 200  # tokens, of a prompt or a tool's result that is yet to be rendered


def size_of(*parts: Part) -> int:
    """Return the most tokens that `parts` can take as one message: their bytes, and a few."""
    return max_input_tokens(Request(_ANY, (Message("user", parts),))) - _EMPTY_REQUEST


FRAMING = size_of("")  # the tokens that mark one message


class HistorySize:
    """Counts the most and the likely tokens of a conversation's history, for the budget."""

    def __init__(
        self,
        model: ModelSpec,
        system: str | None,
        prelude: tuple[str, ...],
        tools: tuple[Tool, ...],
    ) -> None:
        self._model, self._system, self._prelude, self._tools = model, system, prelude, tools
        self.forget()

    def forget(self) -> None:
        """Reset the counts to those of the prelude, the scripted messages that open the history."""
        self._most = sum(map(size_of, self._prelude))
        self._likely = self._most // _BYTES_PER_TOKEN
        self._images: tuple[Image, ...] = ()

    def add(self, most: int, images: tuple[Image, ...] = ()) -> None:
        """Count a message of at most `most` tokens, and its images."""
        self._most += most
        self._likely += most // _BYTES_PER_TOKEN
        self._images += images

    def add_unwritten(self, max_bytes: int) -> None:
        """Count a message that is not rendered yet, and may take up to `max_bytes`."""
        self._most += max_bytes + FRAMING
        self._likely += min(max_bytes // _BYTES_PER_TOKEN, _LIKELY_UNWRITTEN)

    def add_answer(self, message: Message | None = None) -> None:
        """Count a model's answer, or the longest that it could give.

        Sent back as input, an answer can take up to twice the tokens that it was written in.
        """
        most = 2 * self._model.max_tokens + FRAMING
        if message:
            self.add(min(most, size_of(*message.parts)))
        else:
            self._most += most
            self._likely += self._model.max_tokens // 2

    def bound(self, schema: Schema | None) -> Bound:
        """Return a `Bound`, the largest possible request, for a call that sends this history."""
        messages = (Message("user", self._images),)
        return Bound(
            self._model,
            messages,
            self._system,
            schema,
            self._tools,
            max_input_tokens=self._most,
            likely_tokens=self._likely,
        )


class History:
    """The messages that one player of a conversation has sent and received so far."""

    def __init__(
        self,
        model: ModelSpec,
        system: str | None,
        prelude: tuple[str, ...] = (),
        tools: tuple[Tool, ...] = (),
    ) -> None:
        self._prelude = dialogue(*prelude)
        self.messages = list(self._prelude)
        self.size = HistorySize(model, system, prelude, tools)
        self.last: ResponseRecord | None = None  # the latest answer

    def forget(self) -> None:
        """Drop every message but the prelude."""
        self.messages, self.last = list(self._prelude), None
        self.size.forget()

    def add_prompt(
        self, prompt: str, images: tuple[Image, ...] = (), results: Sequence[ToolResult] = ()
    ) -> None:
        """Add the user's next message, with its images and the results of earlier tool calls."""
        text = (prompt,) if prompt else ()
        self.messages.append(Message("user", (*results, *images, *text)))
        self.size.add(size_of(*results, prompt), images)

    def add_answer(self, record: ResponseRecord) -> None:
        """Add a logged answer as the model's next message."""
        self.messages.append(record.as_message())
        self.size.add_answer(self.messages[-1])
        self.last = record


class PlannedTurn(Struct, frozen=True, gc=False):
    """One prompt, and the id under which its answer is logged."""

    response_id: str
    prompt: str
    schema: Schema | None = None


class ScriptedCell(Struct):
    """One model's cell of fixed prompts, each asked with the logged answers before it."""

    model: ModelSpec
    turns: tuple[PlannedTurn, ...]
    vignette_id: str
    system: str | None = None
    family: str = ""
    params: Params = {}
    epoch: int = 0
    history: History | None = None  # what has been read from the log, so that it is read once
    logged: list[str] = []  # the ids of the answers in `history`

    @property
    def id(self) -> str:
        """The id of the last turn's answer, whose presence in the log completes the cell."""
        return self.turns[-1].response_id

    def remaining(self, log: Log) -> Remaining:
        """Return the logged answers' ids, the next call, and size limits for later calls."""
        if self.id in log:
            return Remaining([turn.response_id for turn in self.turns if turn.response_id in log])
        if len(self.turns) == 1:
            return Remaining((), self._call(0, (), None))
        if self.history is None:
            logged = [turn.response_id for turn in self.turns if turn.response_id in log]
            if logged and logged[-1] != self.turns[len(logged) - 1].response_id:
                return Remaining(logged, ended_early=BROKEN_HISTORY)
            self.history = History(self.model, self.system)
        history, logged = self.history, self.logged
        while history.last is None or history.last.response.strip():
            due = len(logged)
            if (turn := self.turns[due]).response_id not in log:
                return self._next_turn(due, history)
            history.add_prompt(turn.prompt)
            history.add_answer(log[turn.response_id])
            logged.append(turn.response_id)
        return Remaining(logged, ended_early=EMPTY_ANSWER)

    def _next_turn(self, due: int, history: History) -> Remaining:
        """Return the `Remaining` work of a cell whose next call is for turn number `due`."""
        call = self._call(due, history.messages, history.last)
        continues = any(turn.schema == call.schema for turn in self.turns[due + 1 : due + 2])
        later, bound = partial(self._later, history), next(self._bounds(history))
        return Remaining(self.logged, call, later, bound=bound, continues=continues)

    def _call(self, due: int, earlier: Sequence[Message], parent: ResponseRecord | None) -> Call:
        """Return the call for turn number `due`, which follows the answer `parent`."""
        turn = self.turns[due]
        labels = Labels(
            self.vignette_id,
            self.family,
            self.params,
            self.epoch,
            due,
            parent.response_id if parent else None,
            parent_sha256=checksum(parent) if parent else None,
        )
        return Call(
            self.model,
            (*earlier, *dialogue(turn.prompt)),
            self.system,
            turn.schema,
            id=turn.response_id,
            labels=labels,
            last_id=None if turn.response_id == self.id else self.id,
        )

    def _later(self, history: History) -> Iterator[Bound]:
        """Return a `Bound`, the largest possible request, for each call after the next one."""
        return islice(self._bounds(history), 1, None)

    def _bounds(self, history: History) -> Iterator[Bound]:
        """Yield a `Bound`, the largest possible request, for each turn that is not logged."""
        size = copy(history.size)
        for turn in self.turns[len(self.logged) :]:
            size.add(size_of(turn.prompt))
            yield size.bound(turn.schema)
            size.add_answer()
