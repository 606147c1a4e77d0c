"""Playing a conversation whose turns depend on answers, as far as the log allows.

Follow-ups, games and tool loops are one loop: render what a seat is asked, and stop at the first
call that the log cannot answer. Scripts' moves and the state are worked out anew, and never stored.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from copy import copy
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import TypeVar

from msgspec.structs import replace

from panoptes.core.calls import (
    Call,
    Context,
    Image,
    Labels,
    ModelSpec,
    Schema,
    ToolCall,
    ToolResult,
)
from panoptes.core.errors import InputError
from panoptes.core.records import (
    Move,
    ResponseRecord,
    answer_hash,
    checksum,
    context_hash,
    model_hash,
    question_hash,
    response_id,
)
from panoptes.core.sources import BROKEN_HISTORY, Bound, Log, Remaining
from panoptes.generation.factors import Scope
from panoptes.generation.history import EMPTY_ANSWER, FRAMING, History, HistorySize, size_of
from panoptes.generation.setup import Seat, SeatPrompt, Setup, Turn
from panoptes.generation.templates import ReadCodes, TemplateAnswer, UnreadableError
from panoptes.study.folder import partner_name
from panoptes.study.templates import Expression, Template


class SeatHistory(History):
    """The history of one seat that a model plays, which also makes that seat's calls."""

    def __init__(self, setup: Setup, seat: Seat, subject: ModelSpec, epoch: int) -> None:
        self.model = seat.partner or subject
        super().__init__(self.model, seat.system, seat.prelude, seat.tools)
        self._setup, self._seat, self._epoch = setup, seat, epoch
        self._subject = model_hash(subject) if seat.partner else None
        # While the conversation is one model's fixed text, it has the ids of a `ScriptedCell`.
        is_plain = not (seat.name or seat.prelude or seat.tools)
        self._script: tuple[list[str], list[Schema | None]] | None = ([], []) if is_plain else None

    def leave_script(self) -> None:
        """Note that prompts now depend on answers, so each call's id must hash its history."""
        self._script = None

    def ask(
        self,
        turn: int,
        prompt: str,
        schema: Schema | None,
        images: tuple[Image, ...] = (),
        results: Sequence[ToolResult] = (),
    ) -> Call:
        """Add a prompt to the history, and return the call that asks it."""
        setup, seat, parent = self._setup, self._seat, self.last
        self.add_prompt(prompt, images, results)
        if images:
            self.leave_script()
        context = Context(
            parent_sha256=answer_hash(parent) if parent else None,
            prelude=() if parent else seat.prelude,
            tools=seat.tools,
            tool_results=tuple(results),
            subject=self._subject,
        )
        labels = Labels(
            setup.vignette_id,
            setup.family.name,
            setup.params,
            self._epoch,
            turn,
            parent.response_id if parent else None,
            seat.name or None,
            tuple(image.sha256 for image in images),
            None if self._script else context,
            checksum(parent) if parent else None,
        )
        if self._script:
            self._script[0].append(prompt)
            self._script[1].append(schema)
            question = question_hash(setup.vignette_id, seat.system, *self._script)
        else:
            question = context_hash(labels, seat.system, prompt, schema)
        id_ = response_id(question, model_hash(self.model), self._epoch, turn)
        messages = tuple(self.messages)
        return Call(self.model, messages, seat.system, schema, seat.tools, id=id_, labels=labels)


T = TypeVar("T")
Playing = Generator[Call, ResponseRecord, T]

NO_RESULT = "ok"  # the APIs take no further turn until every tool call has had a result
TOO_LONG = "a turn was longer than max_bytes"
TOO_MANY_TOOL_ROUNDS = "a model was still calling tools after max_tool_rounds"
UNKNOWN_TOOL = "a model called a tool that it was not given"
BAD_ARGUMENTS = "a tool call's arguments were not a JSON object"

_NO_TIME = datetime.fromtimestamp(0, UTC)


class _EndedError(Exception):
    """Raised when a conversation cannot go on.

    Many conversations may share a `reason`. The `detail` is this one's own.
    """

    def __init__(self, reason: str, detail: str | None = None) -> None:
        self.reason, self.detail = reason, detail


class ConversationCell:
    """One model's conversation on one vignette, in one epoch.

    It keeps its place between calls, so that each logged answer is read once.
    """

    def __init__(self, setup: Setup, subject: ModelSpec, epoch: int) -> None:
        self.setup, self.subject, self.epoch = setup, subject, epoch
        self._read_codes: ReadCodes = setup.resources.read_codes
        self._begin(as_0_2=False)

    def _begin(self, *, as_0_2: bool) -> None:
        """Reset the conversation to its start. With `as_0_2`, codes are read as in release 0.2."""
        self._as_0_2 = as_0_2
        self.moves: list[Move] = []
        self.records: list[ResponseRecord] = []
        self._logged: list[str] = []  # their ids
        self.call: Call | None = None  # the next one
        self.ended_early: str | None = None
        self.detail: str | None = None  # the error of a template that ended it
        self._playing: Playing[None] | None = None

    def advance(self, log: Log) -> "ConversationCell":
        """Play on for as long as the log has the answers."""
        is_first = self._playing is None
        self._follow(log)
        if is_first and self.records and self.records[0].sha256 is None and self._may_differ():
            # Release 0.2 read some answers otherwise, and its later turns were made from that.
            # They stand as they were logged, and so does a conversation that it finished.
            found = len(self.records), self.call is None
            self._begin(as_0_2=True)
            self._follow(log)
            if (len(self.records), self.call is None) <= found:
                self._begin(as_0_2=False)
                self._follow(log)
        return self

    def _may_differ(self) -> bool:
        """Return whether reading the answers as 0.2 did could have led to other turns."""
        return bool(self.call or self.ended_early) or self._number < len(self.setup.turns)

    def _follow(self, log: Log) -> None:
        """Feed logged answers to the conversation, until it ends or needs a new call."""
        try:
            if self._playing is None:
                self._playing = self._play()
                self.call = next(self._playing)
            while self.call and self.call.id in log:
                self._logged.append(self.call.id)
                self.records.append(self._logged_answer(self.call, log))
                self.call = self._playing.send(self.records[-1])
        except StopIteration:
            self.call = None
        except _EndedError as end:
            self.call, self.ended_early, self.detail = None, end.reason, end.detail

    def _logged_answer(self, call: Call, log: Log) -> ResponseRecord:
        """Return a call's logged answer, or end the conversation if its history has changed."""
        record = log[call.id]
        if record.parent_sha256 not in (None, call.labels.parent_sha256):
            raise _EndedError(BROKEN_HISTORY)
        return record

    def remaining(self, log: Log) -> Remaining:
        """Return the logged answers' ids, the next call, and size limits for later calls."""
        logged = self.advance(log)._logged
        if self.call is None:
            return Remaining(logged, ended_early=self.ended_early)
        seat = self.setup.turns[self._at].prompts[self._asking].seat
        partner = partner_name(seat.played_by) if seat.partner else None
        bound = self._histories[seat.name].size.bound(self.call.schema)
        continues = self._continues(seat, self.call)
        return Remaining(logged, self.call, self._later, None, bound, partner, continues)

    def _continues(self, seat: Seat, call: Call) -> bool:
        """Return whether a later call will start with this one, so that caching it pays.

        Where that is not certain, a conversation that has reached its third call is taken to go on.
        """
        later = islice(self.setup.turns, self._at + 1, None) if seat.history else ()
        turn = next((t for t in later if any(prompt.seat is seat for prompt in t.prompts)), None)
        is_asked_alike = turn is not None and _schema(turn, seat) == call.schema
        if turn and is_asked_alike and not turn.when:
            return True
        has_gone_on = len(call.messages) - len(seat.prelude) >= 5  # this is its third call
        return has_gone_on and (is_asked_alike or any(self._tool_results(seat)))

    def _play(self) -> Playing[None]:
        """Yield each call of the conversation in order, and receive its answer."""
        setup = self.setup
        models = (seat for seat in setup.seats.values() if not seat.script)
        self._histories = {
            seat.name: SeatHistory(setup, seat, self.subject, self.epoch) for seat in models
        }
        self._unsent_results: dict[str, list[ToolResult]] = {}  # to go with each seat's next prompt
        self._state = dict(setup.state)
        self._answers: list[TemplateAnswer] = []
        self._own: dict[str, list[TemplateAnswer]] = {name: [] for name in setup.seats}
        self._others: dict[str, list[TemplateAnswer]] = {name: [] for name in setup.seats}
        self._number = 0  # of the turn, among those that are played
        self._at = self._asking = self._tool_rounds = 0
        over = None  # the last step whose `when` was false
        for self._at, turn in enumerate(setup.turns):
            if turn.step is over or (turn.when and not self._holds(turn, turn.when)):
                over = turn.step
                continue
            yield from self._turn(turn)
            self._number += 1

    def _holds(self, turn: Turn, when: Expression) -> bool:
        """Return whether a turn's `when` is true, given the answers so far."""
        return bool(self._filled(self.setup.evaluate, when, self._scope(turn)))

    def _turn(self, turn: Turn) -> Playing[None]:
        """Play one turn for each of its seats, and then update the state."""
        first, unseen = len(self.moves), []
        for self._asking, prompt in enumerate(turn.prompts):
            seat = prompt.seat
            if seat.script:
                text = self._filled(self.setup.render, seat.script, self._scope(turn, seat))
                record, whose = self._scripted(seat, text), f"the move of {seat.played_by}"
                self.moves.append(self._move(turn, seat, text, ()))
            else:
                record, whose = (yield from self._ask(turn, prompt)), "an answer"
            as_0_2 = self._as_0_2 and record.sha256 is None
            codes = partial(self._read_codes, record, turn.step.number, as_0_2)
            unseen.append(
                (seat.name, TemplateAnswer(record, turn.round, codes, whose, as_0_2=as_0_2))
            )
            if not turn.step.simultaneous:
                self._reveal(unseen)
        self._reveal(unseen)
        for name, update in turn.step.update.items():
            self._state[name] = self._filled(self.setup.state_value, update, self._scope(turn))
        self.moves[first:] = [replace(move, state=dict(self._state)) for move in self.moves[first:]]

    def _reveal(self, replies: list[tuple[str, TemplateAnswer]]) -> None:
        """Make these replies visible to later templates, and empty the list."""
        for speaker, reply in replies:
            self._answers.append(reply)
            for name in self.setup.seats:
                (self._own if name == speaker else self._others)[name].append(reply)
        replies.clear()

    def _ask(self, turn: Turn, prompt: SeatPrompt) -> Playing[ResponseRecord]:
        """Ask a seat its prompt, give it tool results while it asks, and return its answer."""
        seat, history, first = prompt.seat, self._histories[prompt.seat.name], len(self.records)
        if self.records and _is_empty(self.records[-1]):
            # Providers refuse a history with an empty message, and we invent no turn for a model.
            raise _EndedError(EMPTY_ANSWER)
        if (text := prompt.text) is None:
            text = self._filled(self.setup.prompt, prompt.template, self._scope(turn, seat))
            if self.records:  # the first call's cost is known before anything is reserved
                self._check_size(turn, size_of(text))
        if self.records and (prompt.text is None or turn.when):
            history.leave_script()
        if not seat.history:
            history.forget()
        schema, self._tool_rounds = _schema(turn, seat), 0
        unsent = self._unsent_results.pop(seat.name, [])
        self._check_size(turn, size_of(*unsent) if unsent else 0)
        history.add_answer((yield history.ask(self._number, text, schema, prompt.images, unsent)))
        try:
            while seat.tools and (calls := self.records[-1].tool_calls):
                if self._is_answer(seat, calls):
                    if seat.history and self._is_asked_again(seat):
                        self._unsent_results[seat.name] = self._results(turn, seat, calls)
                    break
                if self._tool_rounds == self.setup.family.spec.max_tool_rounds:
                    raise _EndedError(TOO_MANY_TOOL_ROUNDS)
                self._tool_rounds += 1
                results = self._results(turn, seat, calls)
                self._check_size(turn, size_of(*results))
                history.add_answer((yield history.ask(self._number, "", schema, (), results)))
        except _EndedError:  # what the model did until then is still its answer
            self.moves.append(self._move(turn, seat, "", tuple(self.records[first:])))
            raise
        self.moves.append(self._move(turn, seat, "", tuple(self.records[first:])))
        return merge_tool_rounds(self.moves[-1].records)

    def _is_answer(self, seat: Seat, calls: tuple[ToolCall, ...]) -> bool:
        """Return whether a tool call is the model's answer, as its tool has no result."""
        given, tools = {tool.name for tool in seat.tools}, self.setup.family.outline.tools
        if not given.issuperset(call.name for call in calls):
            raise _EndedError(UNKNOWN_TOOL)
        return any(tools[call.name].result is None for call in calls)

    def _is_asked_again(self, seat: Seat) -> bool:
        """Return whether a later turn has a prompt for this seat."""
        later = (self.setup.turns[at] for at in range(self._at + 1, len(self.setup.turns)))
        return any(prompt.seat is seat for turn in later for prompt in turn.prompts)

    def _results(self, turn: Turn, seat: Seat, calls: tuple[ToolCall, ...]) -> list[ToolResult]:
        """Return the scripted result of each of a model's tool calls."""
        results = []
        for call in calls:
            text = NO_RESULT
            if result := self.setup.family.outline.tools[call.name].result:
                if isinstance(call.arguments, str):
                    raise _EndedError(BAD_ARGUMENTS)
                scope = self._scope(turn, seat) | {"arguments": call.arguments}
                text = self._filled(self.setup.render, result, scope)
            results.append(ToolResult(call.id, text))
        return results

    def _check_size(self, turn: Turn, size: int) -> None:
        """End the conversation if a rendered message is longer than `max_bytes`."""
        if size - FRAMING > turn.step.max_bytes:
            detail = f"it has {size - FRAMING:,} bytes, and max_bytes is {turn.step.max_bytes:,}"
            raise _EndedError(TOO_LONG, detail)

    def _scope(self, turn: Turn, seat: Seat | None = None) -> Scope:
        """Return the template variables, such as `answers` and `state`, for this turn and seat."""
        scope: Scope = {
            "round": turn.round,
            "answers": self._answers,
            "players": self._own,
            "state": self._state,
        }
        if seat:
            name = seat.name
            scope |= {"player": name, "own": self._own[name], "others": self._others[name]}
        return scope

    def _filled(self, fill: Callable[..., T], template: Template, scope: Scope) -> T:
        """Return `fill(template, scope)`, which renders or evaluates it, and handle any error.

        Before any answer, a fault is the spec's and raises `InputError`. Afterwards a model's words
        may be its cause, so it ends only this conversation.
        """
        try:
            return fill(template, scope)
        except InputError as error:
            if not self.records:
                is_placed = not isinstance(error, UnreadableError)
                placed = error if is_placed else InputError(str(error), where=template.where)
                raise self.setup.fault(placed) from None
            if isinstance(error, UnreadableError):
                raise _EndedError(str(error)) from None
            name = str(template.where).removeprefix(str(self.setup.family.path.parent))
            raise _EndedError(f"{name.lstrip('/')} could not be filled in", str(error)) from None

    def _move(self, turn: Turn, seat: Seat, text: str, records: tuple[ResponseRecord, ...]) -> Move:
        """Return the `Move` for what a seat said: a script's `text` or a model's `records`."""
        return Move(
            turn=self._number,
            follow_up=turn.step.number,
            round=turn.round,
            speaker=seat.name or None,
            played_by=seat.played_by,
            text=records[-1].response if records else text,
            records=records,
        )

    def _scripted(self, seat: Seat, text: str) -> ResponseRecord:
        """Return a script's move as a record that rules can read. It is never logged."""
        return ResponseRecord(
            response_id="",
            vignette_id=self.setup.vignette_id,
            family=self.setup.family.name,
            model=seat.played_by,
            turn=self._number,
            speaker=seat.name,
            params=self.setup.params,
            prompt="",
            prompt_sha256="",
            response=text,
            stop_reason="end",
            origin="simulated",
            run_id="",
            run_at=_NO_TIME,
        )

    def _later(self) -> Iterator[Bound]:
        """Return a `Bound`, the largest possible request, for each call after the next one."""
        return islice(self._bounds(), 1, None)

    def _bounds(self) -> Iterator[Bound]:
        """Yield a `Bound`, the largest possible request, for each call that could remain.

        It assumes that every `when` is true and every tool round is used.
        """
        sizes = {name: copy(history.size) for name, history in self._histories.items()}
        for at in range(self._at, len(self.setup.turns)):
            turn = self.setup.turns[at]
            start = self._asking if at == self._at else 0
            for number, prompt in enumerate(turn.prompts[start:], start):
                if not (seat := prompt.seat).script:
                    is_next = (at, number) == (self._at, self._asking)
                    if not is_next:
                        self._add_prompt(sizes[seat.name], turn, prompt)
                    rounds_made = self._tool_rounds if is_next else 0
                    yield from self._calls(sizes[seat.name], turn, seat, rounds_made)

    def _add_prompt(self, size: HistorySize, turn: Turn, prompt: SeatPrompt) -> None:
        """Grow `size` by the most that a future prompt could add to a seat's history."""
        if not prompt.seat.history:
            size.forget()
        elif None in self._tool_results(prompt.seat):
            size.add_unwritten(turn.step.max_bytes)
        if prompt.text is None:
            size.add_unwritten(turn.step.max_bytes)
        size.add(0 if prompt.text is None else size_of(prompt.text), prompt.images)

    def _calls(
        self, size: HistorySize, turn: Turn, seat: Seat, tool_rounds: int
    ) -> Iterator[Bound]:
        """Yield the largest possible request for each call in a seat's turn, tool rounds too."""
        most = self.setup.family.spec.max_tool_rounds if any(self._tool_results(seat)) else 0
        for number in range(tool_rounds, most + 1):
            if number > tool_rounds:
                size.add_unwritten(turn.step.max_bytes)
            yield size.bound(_schema(turn, seat))
            size.add_answer()

    def _tool_results(self, seat: Seat) -> list[Template | None]:
        """Return the result template of each of a seat's tools, or `None` if it has none."""
        return [self.setup.family.outline.tools[tool.name].result for tool in seat.tools]


def _is_empty(record: ResponseRecord) -> bool:
    """Return whether an answer has neither text nor a tool call."""
    return not (record.response.strip() or record.tool_calls)


def _schema(turn: Turn, seat: Seat) -> Schema | None:
    """Return the JSON schema that a seat's answer must follow at this turn, if any."""
    return seat.schema or turn.step.schema


def merge_tool_rounds(records: tuple[ResponseRecord, ...]) -> ResponseRecord:
    """Return a turn's last answer, with its prompt and all its tool calls and results."""
    first, last = records[0], records[-1]
    if first is last:
        return last
    results = (result for r in records[1:] if r.context for result in r.context.tool_results)
    return replace(
        last,
        prompt=first.prompt,
        prompt_sha256=first.prompt_sha256,
        images=first.images,
        context=replace(first.context or Context(), tool_results=tuple(results)),
        tool_calls=tuple(call for record in records for call in record.tool_calls),
    )
