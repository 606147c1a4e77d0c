"""The lines of the logs, and the hashes that identify and check them.

A line records an answer, a failure, or money that was reserved before it was spent.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import DecodeError, Meta, Struct, json

from panoptes.core.calls import (
    Api,
    BilledPass,
    Context,
    Labels,
    LogName,
    Message,
    ModelSpec,
    Params,
    RawReply,
    Reasoning,
    Schema,
    StandIn,
    StopReason,
    ToolCall,
    Usage,
)
from panoptes.core.errors import refuse_newer

LOG_VERSION = 1
_MAX_ID_LENGTH = 200

Origin = Literal["live", "batch", "imported", "simulated"]


class ResponseRecord(Struct, frozen=True, kw_only=True):
    """One answer: a line of `responses.jsonl` or `coders.jsonl`."""

    v: int = LOG_VERSION
    response_id: str
    vignette_id: str
    family: str = ""
    model: str
    epoch: int = 0
    turn: int = 0
    parent_id: str | None = None  # the answer before this one in its speaker's history
    parent_sha256: str | None = None  # that answer's checksum
    speaker: str | None = None  # its seat, where a family has players
    params: Params = {}
    system: str | None = None
    prompt: str
    prompt_sha256: str
    images: tuple[str, ...] = ()  # the SHA-256s of those that came with the prompt
    context: Context | None = None
    response: str
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str | None = None
    reasoning_blocks: tuple[Reasoning, ...] = ()
    stop_reason: StopReason
    raw_stop_reason: str | None = None
    usage: Usage | None = None
    api: Api | None = None
    max_tokens: int | None = None
    options: dict[str, Any] = {}
    schema: Schema | None = None
    origin: Origin
    model_version: str | None = None
    host: str | None = None
    service_tier: str | None = None
    request_id: str | None = None
    reply_id: str | None = None
    stand_in: StandIn | None = None  # set if this is no fresh draw of `model`
    batch_id: str | None = None
    run_id: str
    run_at: datetime
    latency_s: float | None = None
    billed_usd: float | None = None  # where the provider states what the call cost
    charges: tuple[BilledPass, ...] = ()
    attempts: int = 1
    extra: dict[str, Any] = {}
    sha256: str | None = None  # its checksum, which lines from before release 0.3 lack

    @property
    def settings(self) -> ModelSpec:
        """The model, with the settings that it was called with for this answer."""
        return ModelSpec(self.model, self.api, self.max_tokens or 0, self.options)

    def as_message(self) -> Message:
        """Return this answer as the model's turn in the history of a later request."""
        blocks = self.reasoning_blocks
        has_tools = self.context and self.context.tools
        if self.api == "chat" and has_tools and self.reasoning and not blocks:
            blocks = (Reasoning("chat", {"reasoning_content": self.reasoning}),)
        said = (self.response,) if self.response.strip() else ()
        return Message("assistant", (*blocks, *said, *self.tool_calls))


class Receipt(Struct, frozen=True, kw_only=True, gc=False):
    """The fields of a `ResponseRecord` that resuming and pricing need, which decode much faster."""

    v: int
    response_id: Annotated[str, Meta(max_length=_MAX_ID_LENGTH)]
    model: str
    turn: int = 0
    parent_id: str | None = None
    parent_sha256: str | None = None
    sha256: str | None = None
    usage: Usage | None = None
    origin: Origin
    service_tier: str | None = None
    batch_id: str | None = None
    run_id: str
    run_at: datetime
    latency_s: float | None = None
    billed_usd: float | None = None
    charges: tuple[BilledPass, ...] = ()
    stand_in: StandIn | None = None


class Move(Struct, frozen=True, kw_only=True):
    """One player's part in one turn of a conversation."""

    turn: int
    follow_up: int  # 0 is the family's own template
    round: int  # how often that has been asked, from 1
    speaker: str | None
    played_by: str  # "subject", or the name of a partner or a script
    text: str
    # A script has none. A model has one, and before it one for each time that it used tools.
    records: tuple[ResponseRecord, ...]
    state: Params = {}  # after the turn


class Answer(Struct, frozen=True):
    """A logged answer that the specs still ask for, with the name that reports give its model.

    A turn in which the model used tools is one answer: the last reply, with the turn's prompt and
    all of its tool calls.
    """

    name: str
    record: ResponseRecord
    # These are empty in a family that is all scripted text.
    move: Move | None = None
    moves: tuple[Move, ...] = ()  # of the whole conversation, by every player
    previous: "Answer | None" = None  # the last turn of its `history`

    @property
    def history(self) -> tuple["Answer", ...]:
        """The model's earlier turns that it was sent along with this prompt, from the first."""
        turns, turn = [], self.previous
        while turn is not None:
            turns.append(turn)
            turn = turn.previous
        return tuple(reversed(turns))

    @property
    def records(self) -> tuple[ResponseRecord, ...]:
        """The logged calls that made up this answer: several if the model used tools."""
        return self.move.records if self.move else (self.record,)


Outcome = Literal[
    "again",  # the cause may pass, and the cell gets another try
    "failed",  # this run has given up on the cell
    "model_stopped",
    "provider_stopped",
    "duplicate",  # a second paid answer to a cell that was already logged
]


class Failure(Struct, frozen=True, kw_only=True):
    """A call that gave no usable answer: a line of `failures.jsonl`. It never counts as data."""

    v: int = LOG_VERSION
    failure_id: str
    response_id: str  # of the turn that failed
    cell_id: str  # of the cell's last turn
    log: LogName = "responses"
    vignette_id: str
    model: str
    outcome: Outcome
    cause: str
    message: str
    fix: str | None = None
    status: int | None = None
    maybe_billed: bool = False
    attempts: int = 1
    run_id: str
    ticket: str | None = None  # the task's id
    worker: str | None = None  # set if the fault was this worker's own, such as its key
    run_at: datetime
    duplicate: ResponseRecord | None = None
    reply: RawReply | None = None  # of a relayed call
    labels: Labels | None = None  # of an imported call, which is in no plan

    @property
    def is_final(self) -> bool:
        """Whether the run gave up on the cell after this failure."""
        return self.outcome not in ("again", "duplicate")


class Rehearsal(Struct, frozen=True, kw_only=True):
    """A line of `rehearsals.jsonl`: one run's simulated answers for a model no longer count."""

    v: int = LOG_VERSION
    at: datetime
    log: LogName
    run_id: str
    model: str
    answers: int
    cost_usd: float  # that the run counted for them, and that nobody paid
    was_all: bool  # the model had no real answers


BatchOutcome = Literal["collected", "cancelled", "refused", "unsent", "abandoned"]


class Reservation(Struct, frozen=True, kw_only=True, tag_field="kind", tag="reservation"):
    """A line of `spend.jsonl`: the most that one run can have spent so far.

    A run's later line replaces its earlier ones.
    """

    v: int = LOG_VERSION
    run_id: str
    at: datetime
    ceiling_usd: float
    settled: bool = False  # the run ended in order, and reserves no more than it may have spent
    lost_attempts: int = 0


class BatchIntent(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_intent"):
    """A line of `spend.jsonl`, written just before a batch is submitted."""

    v: int = LOG_VERSION
    token: str  # our name for the batch, which its requests' custom ids begin with
    run_id: str  # `<run>.<token>`: its answers and its `Reservation` have this one
    at: datetime
    name: str
    model: ModelSpec
    log: LogName
    requests: int
    worst_usd: float
    server: str
    after: str | None  # the account's latest batch until then


class BatchSubmitted(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_submitted"):
    """A line of `spend.jsonl`: the provider has accepted a batch, and given it an id."""

    v: int = LOG_VERSION
    token: str
    at: datetime
    batch_id: str


class BatchClosed(Struct, frozen=True, kw_only=True, tag_field="kind", tag="batch_closed"):
    """A line of `spend.jsonl`: a batch is over, and its unanswered cells are to be run again."""

    v: int = LOG_VERSION
    token: str
    at: datetime
    outcome: BatchOutcome
    answered: int = 0


SpendLine = Reservation | BatchIntent | BatchSubmitted | BatchClosed


def refuse_newer_line(line: bytes, path: Path, number: int) -> None:
    """Raise `InputError` if a later version of the format wrote this line."""
    refuse_newer(_version(line), LOG_VERSION, what="this line", where=f"{path}, line {number}")


class _LineFormat(Struct):
    """The format number that every line of a log begins with."""

    v: int


def _version(line: bytes) -> int:
    """Return the format number of a log's line, or 0 if the line cannot be read."""
    try:
        return json.decode(line, type=_LineFormat).v
    except (DecodeError, UnicodeDecodeError):
        return 0


ID_VERSION = 1
# What is stored in the place of a tool's token: the model's hash, and one of its other settings.
HIDDEN_TOKEN = re.compile(r"hidden-([0-9a-f]{64})-([0-9a-f]{16})")

_canonical = msgspec.json.Encoder(order="sorted").encode


def text_sha256(text: str) -> str:
    """Return the SHA-256 of a text's UTF-8 bytes, in hex."""
    return sha256(text.encode()).hexdigest()


def fingerprint(*parts: object) -> str:
    """Return the SHA-256 of `parts`, encoded as a compact JSON array with sorted keys."""
    return sha256(_canonical(parts)).hexdigest()


def question_hash(
    vignette_id: str, system: str | None, prompts: Sequence[str], schemas: Sequence[Schema | None]
) -> str:
    """Return the hash of a scripted conversation's prompts, up to and including one turn.

    Later turns are left out, so that editing one keeps the answers before it.
    """
    return fingerprint(vignette_id, system, prompts, schemas)


def context_hash(
    about: Labels | ResponseRecord, system: str | None, prompt: str, schema: Schema | None
) -> str:
    """Return the hash of what a call asks, in a conversation that is not fixed text.

    It takes the place of `question_hash`. The parent's id stands for the whole history.
    """
    asked = about.vignette_id, system, prompt, schema
    return fingerprint(*asked, about.parent_id, about.speaker, about.images, about.context)


def answer_hash(record: ResponseRecord) -> str:
    """Return the hash of an answer's text and tool calls."""
    return fingerprint(record.response, record.tool_calls)


def new_checksum(record: ResponseRecord) -> str:
    """Compute a line's checksum from its id, its answer and its parent's checksum."""
    answer = record.response, record.tool_calls, record.reasoning, record.stop_reason
    return fingerprint(record.response_id, *answer, record.parent_sha256)


def checksum(record: ResponseRecord) -> str:
    """Return the checksum that a line states, or that an older line would have stated."""
    return record.sha256 or new_checksum(record)


def with_checksum(record: ResponseRecord) -> ResponseRecord:
    """Return a new answer with its checksum filled in, ready to be logged."""
    return msgspec.structs.replace(record, sha256=new_checksum(record))


def model_hash(model: ModelSpec) -> str:
    """Return the hash of the settings that can change a model's answers.

    Limits, prices, caching and timeouts are left out.

    A model whose tokens were hidden keeps its hash, as long as its other settings are unchanged.
    """
    settings = _settings(model)
    for found in HIDDEN_TOKEN.finditer(settings):  # several models may have shared a token
        if found[2] == hash_without_tokens(model):
            return found[1]
    return model.hashed_as or text_sha256(settings)


def hash_without_tokens(hidden: ModelSpec) -> str:
    """Return a short hash of a model's settings, ignoring its access tokens' placeholders."""
    return text_sha256(HIDDEN_TOKEN.sub("", _settings(hidden)))[:16]


def _settings(model: ModelSpec) -> str:
    """Return, as canonical JSON, the settings that can change a model's answers."""
    return _canonical((model.model, model.resolved_api, model.max_tokens, model.options)).decode()


def response_id(question: str, model: str, epoch: int, turn: int) -> str:
    """Return a call's id, from its `question_hash`, its `model_hash`, its epoch and its turn."""
    return "r" + sha256(f"{ID_VERSION}:{question}:{model}:{epoch}:{turn}".encode()).hexdigest()[:31]


def imported_id(record_model: str, vignette_id: str, prompt: str, answer: str, epoch: int) -> str:
    """Return the id of an imported answer, of which nothing but its content is known."""
    return "i" + fingerprint(ID_VERSION, record_model, vignette_id, prompt, answer, epoch)[:31]
