"""The batch APIs: many requests in, at half price, and their results within a day."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from panoptes.core.calls import Api, ModelResponse, ModelSpec, Request
from panoptes.providers import wire
from panoptes.providers.chat import CHAT
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import ApiError, CallError, api_error, blocked_answer
from panoptes.providers.messages import MESSAGES
from panoptes.providers.responses import RESPONSES
from panoptes.providers.wire import Headers, is_simulated

if TYPE_CHECKING:
    import httpx2

    from panoptes.providers.session import Session


T = TypeVar("T")

Result = tuple[int, ModelResponse | CallError]  # a request's position, and what became of it

_TRANSFER_S = 3600  # allowed for an upload or a download, beyond the model's timeout
_PAGE = 100
_MAX_PAGES = 1000
_MAX_RESULT_BYTES = 64 << 30
_LABEL = "panoptes"
_ENDED = ("completed", "failed", "expired", "cancelled")
_QUEUE_FULL = re.compile("token_limit_exceeded|enqueued|processing queue")
_TOO_LARGE = re.compile(r"request_limit_exceeded|at most [\d,]+ (requests|items)")


class BatchState(Struct, frozen=True):
    """How far a batch has come, as the provider last reported it."""

    id: str
    status: str  # in the provider's word
    ended: bool
    answered: int
    failed: int
    downloads: tuple[str, ...] = ()  # the routes of its results
    failure: CallError | None = None  # why the whole batch was turned down


class BatchMatch(Struct, frozen=True):
    """A batch found in a search for one whose id was lost, and whether the match is certain.

    Anthropic's can be confirmed only once it ends.
    """

    batch_id: str
    certain: bool


class LineReply(Struct, frozen=True):
    """The reply to one request, as a line of results gives it."""

    status: int | None
    body: Any
    request_id: object = None


class Identified(Struct):
    """Any object of a batch API, of which only the id is read."""

    id: str


class _Page(Struct, Generic[T]):
    """One page of a list of batches."""

    data: list[T]
    has_more: bool = False
    paging: wire.Document | None = None  # Groq's, in place of `has_more`


class BatchClient(ABC):
    """One model's batches. Each method makes one attempt, and raises only `CallError`.

    A batch is known by a `token` of our own until the provider has given it an id. Its requests
    are known by their positions.
    """

    route: str
    max_requests: int
    max_bytes: int

    def __init__(self, session: "Session", model: ModelSpec) -> None:
        self._session, self._model = session, model
        self._transfer_limit = session.time_limit(model.timeout + _TRANSFER_S, model.timeout)

    @abstractmethod
    def line(self, token: str, position: int, request: Request) -> bytes:
        """Return one request as `submit` takes it. Its length counts against `max_bytes`."""

    @abstractmethod
    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        """Create a batch and return its id. After an error with `maybe_billed`, it may exist."""

    @abstractmethod
    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> BatchMatch | None:
        """Look for a batch whose id was never noted, among those newer than `after`."""

    @abstractmethod
    def poll(self, batch_id: str) -> BatchState:
        """Ask the provider for a batch's state."""

    def newest(self) -> str | None:
        """Return the id of the account's latest batch. Note it before submitting, for `find`."""
        page = self._get(self.route, _Page[Identified], limit=1)
        return page.data[0].id if page.data else None

    def results(self, state: BatchState, token: str) -> Iterator[Result]:
        """Yield (position, answer or error) for an ended batch's requests, in any order.

        Raises `CallError` if fewer answers come than the provider counted.
        """
        paid = set()
        for route in state.downloads:
            for line, headers in self._download_lines(route):
                position, reply = position_of(line, token), reply_in(line)
                if position is not None and reply is not None:
                    outcome = self._outcome(reply, headers)
                    if isinstance(outcome, ModelResponse) or outcome.maybe_billed:
                        paid.add(position)
                    yield position, outcome
        if len(paid) < state.answered:
            message = f"only {len(paid):,} of the {state.answered:,} answers could be downloaded"
            raise CallError("retry", "reply_lost", message)

    def cancel(self, batch_id: str) -> None:
        """Ask for an early end. What was answered by then is still billed, and has results."""
        self._post(self._route(batch_id, "/cancel"), Identified, b"{}")

    def _outcome(self, reply: LineReply | str, headers: Headers) -> ModelResponse | CallError:
        """Return the answer or the failure in one line of a batch's results."""
        if isinstance(reply, str):
            return CallError("retry", reply, f"the batch was {reply} before this request's turn")
        session, model = self._session, self._model
        if isinstance(reply.request_id, str):
            headers = {**headers, "x-request-id": reply.request_id}
        if reply.status != 200:
            return session.outcome_of(api_error(reply.body, reply.status), model, headers)
        try:
            return session.answer(reply.body, model, headers)
        except Exception as error:
            outcome = session.outcome_of(error, model, headers)
        if isinstance(outcome, CallError):
            outcome.maybe_billed = True  # the provider counts it as answered
        return outcome

    def _route(self, batch_id: str, rest: str = "") -> str:
        """Return the path of one batch, followed by `rest`."""
        return f"{self.route}/{quote(batch_id, safe='')}{rest}"

    def _as_call_error(self, error: Exception | ApiError) -> CallError:
        """Return the failure that an error about a whole batch means, even if a filter sent it."""
        outcome = self._session.outcome_of(error, self._model, {})
        if isinstance(outcome, ModelResponse):
            return CallError("stop_model", "blocked", outcome.extra["message"])
        return outcome

    @contextmanager
    def _raising_call_errors(self, *, may_bill: bool = False) -> Iterator[None]:
        """Turn any exception into a `CallError`. `may_bill` says that a batch is being created."""
        try:
            yield
        except Exception as error:  # a server can send anything, and only CallError may leave
            outcome = self._as_call_error(error)
            # A gateway may give up on a large batch that the provider goes on to create.
            is_unsure = outcome.maybe_billed or (outcome.status or 0) >= 500
            outcome.maybe_billed = may_bill and is_unsure
            raise for_whole_batch(outcome) from None

    def _get(self, route: str, kind: type[T], **query: object) -> T:
        """Send a GET request, and return its JSON reply as a `kind`."""
        limit = self._session.time_limit(self._model.timeout, self._model.timeout)
        with self._raising_call_errors():
            return _read_json(self._session.send(route, self._model, limit, query=query), kind)

    def _post(self, route: str, kind: type[T], content: bytes, *, may_bill: bool = False) -> T:
        """Send a POST request, and return its JSON reply as a `kind`."""
        with self._raising_call_errors(may_bill=may_bill):
            response = self._session.send(route, self._model, self._transfer_limit, content)
            return _read_json(response, kind)

    def _newer_than(self, after: str | None, kind: type[T], cursor: str) -> Iterator[T]:
        """Yield the account's batches, newest first, down to the one with the id `after`."""
        query: dict[str, object] = {"limit": _PAGE}
        for _ in range(_MAX_PAGES):
            page: _Page[Any] = self._get(self.route, _Page[kind], **query)  # type: ignore[valid-type]
            for batch in page.data:
                if batch.id == after:
                    return
                yield batch
            if following := (page.paging or {}).get("next_cursor"):
                query["cursor"] = following
            elif page.has_more and page.data:
                query[cursor] = page.data[-1].id
            else:
                if after is None:
                    return
                break
        message = f"the account that this key opens does not list the earlier batch {after}"
        raise CallError("stop_model", "not_found", message)

    def _download_lines(self, route: str) -> Iterator[tuple[wire.Document, Headers]]:
        """Yield each JSON line of a results file, with headers that say if it is simulated."""
        with (
            self._raising_call_errors(),
            closing(self._session.send(route, self._model, self._transfer_limit)) as response,
        ):
            headers = {"x-panoptes-simulator": "1"} if is_simulated(response.headers) else {}
            for line in wire.lines(wire.bounded(response.iter_bytes(), _MAX_RESULT_BYTES)):
                try:
                    yield wire.parse(line), headers
                except wire.UnusableReplyError:
                    continue  # if it held an answer, `results` misses it


def custom_id(token: str, position: int) -> str:
    """Return the id by which a batch's results name the request at this position."""
    return f"{token}-{position}"


def position_of(line: wire.Document, token: str) -> int | None:
    """Return the position of the request that a line of results is about, if it is this batch's."""
    found = re.fullmatch(rf"{re.escape(token)}-([0-9]{{1,9}})", str(line.get("custom_id")))
    return int(found[1]) if found else None


def reply_in(line: wire.Document) -> LineReply | str | None:
    """Return the reply in a line of either vendor's results, or "expired" or "cancelled"."""
    match line:
        case {"result": {"type": "succeeded", "message": message}}:
            return LineReply(200, message)
        case {"response": {"status_code": int(status), "body": body, **rest}}:
            return LineReply(status, body, rest.get("request_id"))
        case {"result": {"type": "expired"}} | {"error": {"code": "batch_expired"}}:
            return "expired"
        case {"result": {"type": "canceled"}} | {"error": {"code": "batch_cancelled"}}:
            return "cancelled"
        case {"result": {"type": "errored", "error": error}} | {"error": dict(error)}:
            return LineReply(None, error)
    return None


def read_batch_line(line: wire.Document) -> tuple[Api, ModelResponse] | str:
    """Return the pair (API, answer) from a line of batch results, with no need for a client.

    A line with no answer gives why: "errored", "expired", "cancelled" or "unreadable".
    """
    reply = reply_in(line)
    if reply is None or isinstance(reply, str):
        return reply or "unreadable"
    dialect = MESSAGES if line.get("result") else CHAT
    if isinstance(reply.body, dict) and "output" in reply.body:
        dialect = RESPONSES
    try:
        if reply.status != 200:
            raise wire.ReportedError(reply.body)
        answer = dialect.answer(reply.body, ModelSpec("batch/", max_tokens=10_000_000))
    except wire.ReportedError as error:
        blocked = blocked_answer(api_error(error.document, None), Endpoint("batch"))
        return (dialect.api, blocked) if blocked else "errored"
    except CallError:  # the provider disowned it
        return "errored"
    except Exception:  # a file can hold anything
        return "unreadable"
    if isinstance(reply.request_id, str):
        answer = replace(answer, request_id=reply.request_id)
    return dialect.api, answer


def for_whole_batch(error: CallError, said: str = "") -> CallError:
    """Reclassify an error that concerns a whole batch, and not one call."""
    said = f"{said} {error}".lower()
    if _QUEUE_FULL.search(said):
        error.action, error.cause, error.fix = "slow_down", "queue_full", None
    elif error.cause == "too_long" or _TOO_LARGE.search(said):
        error.action, error.cause, error.fix = "slow_down", "batch_too_large", None
    elif error.cause == "unknown_model" and error.status in (404, 405, 501):
        error.cause, error.fix = "not_found", None
    return error


def _read_json(response: "httpx2.Response", kind: type[T]) -> T:
    """Return a response's JSON as a `kind`, or raise if it has another shape.

    The SDK would not check, and an error inside a 200 must not read as "no batches".
    """
    with closing(response):
        chunks = wire.bounded(response.iter_bytes(), wire.MAX_REPLY_BYTES)
        return wire.convert_reply(wire.parse(b"".join(chunks)), kind)


class _AnthropicCounts(Struct):
    """How many of an Anthropic batch's requests are in each state."""

    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class _AnthropicBatch(Struct):
    """A batch as Anthropic's API describes it."""

    id: str
    processing_status: str
    request_counts: _AnthropicCounts


class AnthropicBatches(BatchClient):
    """Anthropic's Message Batches API."""

    route = "/v1/messages/batches"
    max_requests = 100_000
    max_bytes = 255_000_000

    def line(self, token: str, position: int, request: Request) -> bytes:
        """Return one request as an item of a Message Batch."""
        body = self._session.encode(request)
        return b'{"custom_id":"%s","params":%s}' % (custom_id(token, position).encode(), body)

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        """Create a Message Batch of these items, and return its id."""
        content = b'{"requests":[%s]}' % b",".join(lines)
        return self._post(self.route, Identified, content, may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> BatchMatch | None:
        """Look for a lost batch by its size, and confirm it by its results: it has no label."""
        candidate = None
        for batch in self._newer_than(after, _AnthropicBatch, "after_id"):
            if batch.id in known or sum(astuple(batch.request_counts)) != size:
                continue
            if batch.processing_status != "ended":
                candidate = BatchMatch(batch.id, certain=False)
            elif self._is_ours(batch.id, token):
                return BatchMatch(batch.id, certain=True)
        return candidate

    def poll(self, batch_id: str) -> BatchState:
        """Ask Anthropic for a batch's state."""
        batch = self._get(self._route(batch_id), _AnthropicBatch)
        counts = batch.request_counts
        return BatchState(
            id=batch_id,
            status=batch.processing_status,
            ended=batch.processing_status == "ended",
            answered=counts.succeeded,
            failed=counts.errored + counts.canceled + counts.expired,
            # Not the batch's own `results_url`, which may be on another server.
            downloads=(self._route(batch_id, "/results"),),
        )

    def _is_ours(self, batch_id: str, token: str) -> bool:
        """Return whether an ended batch's results carry our `token` in their ids."""
        for line, _ in self._download_lines(self._route(batch_id, "/results")):
            if "custom_id" in line:
                return position_of(line, token) is not None
        raise CallError("retry", "bad_reply", f"the results of {batch_id} cannot be read")


class _OpenAICounts(Struct):
    """How many of an OpenAI batch's requests have been answered or have failed."""

    completed: int = 0
    failed: int = 0


class _BatchErrors(Struct):
    """The errors for which OpenAI refused a whole batch."""

    data: list[wire.Document] | None = None


class _OpenAIBatch(Struct):
    """A batch as OpenAI's API describes it."""

    id: str
    status: str
    metadata: wire.Document | None = None
    request_counts: _OpenAICounts | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _BatchErrors | None = None


class OpenAIBatches(BatchClient):
    """OpenAI's Batch API, for Chat and Responses: a file of requests in, files of results out."""

    route = "/batches"
    max_requests = 50_000
    max_bytes = 199_000_000

    def line(self, token: str, position: int, request: Request) -> bytes:
        """Return one request as a line of a batch's input file."""
        body = msgspec.Raw(self._session.encode(request))
        line = {
            "custom_id": custom_id(token, position),
            "method": "POST",
            "url": self._request_route,
        }
        return msgspec.json.encode(line | {"body": body}) + b"\n"

    def submit(self, token: str, lines: Sequence[bytes]) -> str:
        """Upload these lines, create a batch labelled with `token`, and return its id."""
        with self._raising_call_errors():
            reply = self._session.sdk.files.with_raw_response.create(
                file=(f"panoptes-{token}.jsonl", b"".join(lines)),
                purpose="batch",
                timeout=self._transfer_limit,
            )
            upload = wire.convert_reply(wire.parse(reply.content), Identified)
        order = {
            "input_file_id": upload.id,
            "endpoint": self._request_route,
            "completion_window": "24h",
            "metadata": {_LABEL: token},
        }
        return self._post(self.route, Identified, msgspec.json.encode(order), may_bill=True).id

    def find(
        self, token: str, size: int, after: str | None, known: Container[str] = ()
    ) -> BatchMatch | None:
        """Return the batch labelled with `token` among those newer than `after`, or `None`."""
        for batch in self._newer_than(after, _OpenAIBatch, "after"):
            if (batch.metadata or {}).get(_LABEL) == token:
                return BatchMatch(batch.id, certain=True)
        return None

    def poll(self, batch_id: str) -> BatchState:
        """Ask OpenAI for a batch's state."""
        batch = self._get(self._route(batch_id), _OpenAIBatch)
        counts = batch.request_counts or _OpenAICounts()
        files = filter(None, (batch.output_file_id, batch.error_file_id))
        return BatchState(
            id=batch_id,
            status=batch.status,
            ended=batch.status in _ENDED,
            answered=counts.completed,
            failed=counts.failed,
            downloads=tuple(f"/files/{quote(file, safe='')}/content" for file in files),
            failure=self._failure(batch) if batch.status == "failed" else None,
        )

    def _failure(self, batch: _OpenAIBatch) -> CallError:
        """Return the error for which a whole batch was turned down."""
        problems = (batch.errors or _BatchErrors()).data
        problem = problems[0] if problems else {"message": "the batch failed"}
        error = self._as_call_error(api_error(problem, 400))
        return for_whole_batch(error, str(problem.get("code")))

    @property
    def _request_route(self) -> str:
        """The route that each request in the batch is addressed to."""
        return "/v1" + self._session.dialect.route
