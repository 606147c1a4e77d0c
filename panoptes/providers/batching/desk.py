"""What the two batch APIs have in common: asking, listing, and reading results."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

import httpx2
from msgspec import Struct

from panoptes.core.exchange import ModelResponse
from panoptes.core.models import ModelSpec
from panoptes.providers import wire
from panoptes.providers.batching.states import BatchState, Result
from panoptes.providers.dialects import answer_in, stamped
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.headers import Headers, is_simulated
from panoptes.providers.mishaps import outcome_of, outcome_of_complaint
from panoptes.providers.options import header_options
from panoptes.providers.triage import complaint_in

T = TypeVar("T")

Outcome = ModelResponse | CallError

_PAGE = 100
_MAX_PAGES = 1000
_MAX_RESULT_BYTES = 64 << 30
_QUEUE_FULL = re.compile("token_limit_exceeded|enqueued|processing queue")
_TOO_LARGE = re.compile(r"request_limit_exceeded|at most [\d,]+ (requests|items)")


class _Page(Struct, Generic[T]):
    data: list[T]
    has_more: bool


def custom_id(token: str, position: int) -> str:
    return f"{token}-{position}"


def position_of(line: wire.Document, token: str) -> int | None:
    """Which of the batch `token`'s requests a line of results is about, if any."""
    found = re.fullmatch(rf"{re.escape(token)}-([0-9]{{1,9}})", str(line.get("custom_id")))
    return int(found[1]) if found else None


def unanswered(cause: str) -> CallError:
    return CallError("retry", cause, f"the batch was {cause} before this request's turn")


def for_whole_batch(error: CallError, said: str = "") -> CallError:
    """Sort again a failure that was sorted as if it were one call's."""
    said = f"{said} {error}".lower()
    if _QUEUE_FULL.search(said):
        error.action, error.cause, error.fix = "slow_down", "queue_full", None
    elif error.cause == "too_long" or _TOO_LARGE.search(said):
        error.action, error.cause, error.fix = "slow_down", "batch_too_large", None
    elif error.cause == "unknown_model" and error.status in (404, 405, 501):
        error.cause, error.fix = "not_found", None
    return error


class Desk:
    """One model's dealings with a batch API, through its vendor's SDK."""

    def __init__(self, sdk: Any, model: ModelSpec, endpoint: Endpoint) -> None:
        self.sdk, self.model, self.endpoint = sdk, model, endpoint

    @contextmanager
    def translating(self, *, may_bill: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a server can send anything, and only CallError may leave
            outcome = outcome_of(error, self.model, self.endpoint, {})
            if isinstance(outcome, ModelResponse):
                outcome = CallError("stop_model", "blocked", outcome.extra["message"])
            # A gateway may give up on a large batch that the provider goes on to create.
            is_unsure = outcome.maybe_billed or (outcome.status or 0) >= 500
            outcome.maybe_billed = may_bill and is_unsure
            raise for_whole_batch(outcome) from None

    def get(self, route: str, kind: type[T], **query: object) -> T:
        with self.translating():
            return self._read(self._open(self.sdk.get, route, query), kind)

    def post(self, route: str, kind: type[T], content: bytes, *, may_bill: bool = False) -> T:
        with self.translating(may_bill=may_bill):
            return self._read(self._open(self.sdk.post, route, {}, content=content), kind)

    def latest_id(self, route: str) -> str | None:
        page = self.get(route, _Page[Identified], limit=1)
        return page.data[0].id if page.data else None

    def newer_than(self, after: str | None, route: str, kind: type[T], cursor: str) -> Iterator[T]:
        """The account's batches, newest first, down to the one with the id `after`."""
        query: dict[str, object] = {"limit": _PAGE}
        for _ in range(_MAX_PAGES):
            page: _Page[Any] = self.get(route, _Page[kind], **query)  # type: ignore[valid-type]
            for batch in page.data:
                if batch.id == after:
                    return
                query[cursor] = batch.id
                yield batch
            if not page.has_more:
                if after is None:
                    return
                break
        message = f"the account that this key opens does not list the earlier batch {after}"
        raise CallError("stop_model", "not_found", message)

    def lines(self, route: str) -> Iterator[tuple[wire.Document, Headers]]:
        """Each line of a download, and the headers that hold for its answer."""
        with self.translating(), closing(self._open(self.sdk.get, route, {})) as response:
            headers = {"x-panoptes-simulator": "1"} if is_simulated(response.headers) else {}
            for line in wire.lines(wire.bounded(response.iter_raw(), _MAX_RESULT_BYTES, math.inf)):
                try:
                    yield wire.parse(line), headers
                except wire.UnusableReplyError:
                    continue  # if it held an answer, `results` misses it

    def results(
        self, state: BatchState, token: str, read: Callable[[Any, Headers], Outcome | None]
    ) -> Iterator[Result]:
        """`read` gives a line's outcome, or `None` for a line that says nothing we know."""
        paid = set()
        for route in state.downloads:
            for line, headers in self.lines(route):
                position, outcome = position_of(line, token), read(line, headers)
                if position is not None and outcome is not None:
                    if _was_paid(outcome):
                        paid.add(position)
                    yield position, outcome
        if len(paid) < state.answered:
            message = f"only {len(paid):,} of the {state.answered:,} answers could be downloaded"
            raise CallError("retry", "reply_lost", message)

    def answer(self, body: wire.Document, headers: Headers) -> Outcome:
        """The outcome of a request that the provider counts as answered."""
        try:
            return stamped(answer_in(body, self.model), self.endpoint, headers)
        except Exception as error:
            outcome = outcome_of(error, self.model, self.endpoint, headers)
        if isinstance(outcome, CallError):
            outcome.maybe_billed = True
        return outcome

    def refusal(self, body: object, status: int | None, headers: Headers) -> Outcome:
        return outcome_of_complaint(complaint_in(body, status), self.model, self.endpoint, headers)

    def _open(self, method: Any, route: str, query: object, **body: bytes) -> httpx2.Response:
        headers = header_options(self.model)
        options = {"timeout": self.model.timeout, "headers": headers, "params": query}
        response: httpx2.Response = method(
            route, cast_to=httpx2.Response, options=options, stream=True, **body
        )
        return response

    def _read(self, response: httpx2.Response, kind: type[T]) -> T:
        """Checked, as the SDK would not: an error inside a 200 must not read as "no batches"."""
        with closing(response):
            chunks = wire.bounded(response.iter_raw(), wire.MAX_REPLY_BYTES, math.inf)
            return wire.shaped(wire.parse(b"".join(chunks)), kind)


class Identified(Struct):
    id: str


def _was_paid(outcome: Outcome) -> bool:
    return outcome.maybe_billed if isinstance(outcome, CallError) else True
