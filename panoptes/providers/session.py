"""Calls to one API of one server: the SDK signs and sends them, and we read the replies."""

import errno
import json
import math
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from importlib import import_module
from typing import Any

import httpx2
import msgspec
from msgspec.structs import replace

from panoptes.core.calls import (
    BilledPass,
    ModelResponse,
    ModelSpec,
    RawReply,
    Request,
    StreamListener,
)
from panoptes.core.errors import InputError
from panoptes.providers import wire
from panoptes.providers.endpoints import Endpoint, require_extra
from panoptes.providers.errors import (
    ApiError,
    CallError,
    api_error,
    blocked_answer,
    call_error,
    error_body,
    safe_message,
)
from panoptes.providers.prompts import with_images_upright
from panoptes.providers.sdks import Credential, Login, sdk_client
from panoptes.providers.transport import HttpClient, time_limit
from panoptes.providers.vendors import header_options
from panoptes.providers.wire import Headers

# What Anthropic expects a model to write in ten minutes, the longest that a plain call may last.
MAX_PLAIN_TOKENS = 21_333

# The causes that are taken at their word inside a 200. Any other error there is tried again.
_TRUSTED_CAUSES = ("no_credit", "rate_limit", "overloaded", "daily_quota", "too_long")


class Session:
    """One API of one server, shared by all its models, threads and greenlets."""

    time_limit = staticmethod(time_limit)

    def __init__(
        self,
        endpoint: Endpoint,
        dialect: wire.Dialect,
        http: HttpClient,
        env: Mapping[str, str],
        on_stream: StreamListener | None = None,
    ) -> None:
        self.endpoint, self.dialect, api = endpoint, dialect, dialect.api
        self._login, self._on_stream = Login(endpoint, env), on_stream
        self._make_sdk = partial(sdk_client, endpoint, api, http=http, env=env)
        self._cached_sdk: tuple[Credential, Any] | None = None
        import_module("anthropic" if api == "messages" else "openai")  # too slow for a timed call
        # Given a whole address, an SDK has less to work out. A cloud's must work it out itself.
        self._root = "" if endpoint.vendor.cloud else endpoint.base_url(api)

    def complete(self, request: Request) -> ModelResponse:
        """Make one live call. Raises only `CallError`."""
        model = request.model
        periods = math.ceil(model.max_tokens / MAX_PLAIN_TOKENS)
        content = self.encode(request, stream=periods > 1)
        limit = time_limit(model.timeout * periods, model.timeout)
        route = (request.relay and request.relay.route) or self.dialect.route
        headers: dict[str, str] = {}
        kept: list[bytes] = []
        outcome: ModelResponse | CallError
        try:
            with closing(self.send(self._root + route, model, limit, content)) as response:
                headers = dict(response.headers.multi_items())
                is_stream = "event-stream" in headers.get("content-type", "")
                most = wire.MAX_STREAM_BYTES if is_stream else wire.MAX_REPLY_BYTES
                chunks: Iterable[bytes] = wire.bounded(response.iter_bytes(), most)
                if request.relay:
                    chunks = kept = list(
                        self._echo_to_listener(request, chunks, is_stream=is_stream)
                    )
                if is_stream:
                    document = self.dialect.assemble(wire.events(chunks))
                else:
                    document = wire.parse(b"".join(chunks))
            outcome = self.answer(document, model, headers)
        except Exception as error:  # a server can send anything, and only CallError may leave
            outcome = self.outcome_of(error, model, headers)
            if (refusal := _error_response(error)) is not None:
                response, kept = refusal, [self._login.scrub(refusal.text).encode()]
        if request.relay and kept:
            outcome = _with_raw_reply(outcome, response, b"".join(kept))
        if isinstance(outcome, CallError):
            if request.relay and self._on_stream:
                self._on_stream(request, None)
            raise outcome  # outside the handler, so that it drags along no text with a key in it
        return outcome

    def forward(self, route: str, model: ModelSpec, content: bytes | None) -> RawReply:
        """Send an unbilled request, such as a count of tokens, and return the raw reply."""
        limit = time_limit(model.timeout, model.timeout)
        try:
            with closing(self.send(self._root + route, model, limit, content)) as response:
                body = b"".join(wire.bounded(response.iter_bytes(), wire.MAX_REPLY_BYTES))
            return _raw_reply(response, body)
        except Exception as error:
            outcome, refusal = self.outcome_of(error, model, {}), _error_response(error)
        if isinstance(outcome, CallError) and (not refusal or outcome.action == "stop_provider"):
            raise outcome
        assert refusal
        return _raw_reply(refusal, self._login.scrub(refusal.text).encode())

    def encode(self, request: Request, *, stream: bool = False) -> bytes:
        """Return the body to send for a request. A relayed one goes as its client wrote it."""
        if request.relay:
            return request.messages[0].text.encode()
        request = with_images_upright(request)
        try:
            return msgspec.json.encode(self.dialect.body(request, self.endpoint, stream))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            message = f"the prompt, schema or options cannot be sent as JSON ({error})"
            raise CallError("fail_cell", "bad_request", message) from None

    @property
    def sdk(self) -> Any:
        """The SDK's client, which is made anew whenever the credential has been renewed."""
        return self._sdk_with(self._login.current())

    def _sdk_with(self, credential: Credential) -> Any:
        """Return the SDK's client for this credential, reusing the last one if it is the same."""
        if (cached := self._cached_sdk) is None or cached[0] is not credential:
            cached = self._cached_sdk = credential, self._make_sdk(credential)
        return cached[1]

    def send(
        self,
        route: str,
        model: ModelSpec,
        limit: httpx2.Timeout,
        content: bytes | None = None,
        query: Mapping[str, object] = {},
    ) -> httpx2.Response:
        """POST `content`, or GET. The reply's body is left unread, to be read within bounds.

        A token that is refused is renewed, and the request sent once more: that was not billed.
        """
        options = {"timeout": limit, "headers": header_options(model), "params": query}
        credential = self._login.current()
        try:
            return self._send(self._sdk_with(credential), route, options, content)
        except Exception as error:
            outcome = self.endpoint.logs_in and self.outcome_of(error, model, {})
            is_refused = isinstance(outcome, CallError) and outcome.cause == "bad_key"
            if not is_refused or (renewed := self._login.current(credential)) is credential:
                raise
        return self._send(self._sdk_with(renewed), route, options, content)

    def _send(
        self, sdk: Any, route: str, options: dict[str, Any], content: bytes | None
    ) -> httpx2.Response:
        """Send one request through the SDK, and return the HTTP response with its body unread."""
        method = sdk.get if content is None else partial(sdk.post, content=content)
        leaves_unread = True
        if content is not None and self.endpoint.has_own_routes:  # the SDK cannot rewrite bytes
            body = msgspec.json.decode(content)
            method = partial(sdk.post, body=body)
            # Bedrock's client takes any body that it leaves unread for AWS's binary frames.
            if self.endpoint.vendor.cloud == "bedrock":
                leaves_unread = bool(body.get("stream"))
                if leaves_unread:
                    require_extra("bedrock", self.endpoint.provider)
        response: httpx2.Response = method(
            route, cast_to=httpx2.Response, options=options, stream=leaves_unread
        )
        return response

    def _echo_to_listener(
        self, request: Request, chunks: Iterable[bytes], *, is_stream: bool
    ) -> Iterator[bytes]:
        """Yield a relayed reply's chunks, handing each of a stream's to `on_stream` first."""
        listener = self._on_stream if is_stream else None
        for chunk in wire.bounded(chunks, wire.MAX_REPLY_BYTES):  # it must fit a line of the log
            if listener and chunk:
                listener(request, chunk)
            yield chunk

    def answer(self, document: wire.Document, model: ModelSpec, headers: Headers) -> ModelResponse:
        """Return the answer in a successful reply, with its headers' request id and limits."""
        return self._with_headers(self.dialect.answer(document, model), headers)

    def outcome_of(
        self, error: Exception | ApiError, model: ModelSpec, headers: Headers
    ) -> ModelResponse | CallError:
        """Convert an error to a `CallError`, or to a `blocked` answer if from a content filter.

        `headers` are those of the reply, if one had begun.
        """
        if isinstance(error, CallError):
            return error
        if isinstance(error, InputError):
            return CallError("stop_model", "not_set_up", str(error))
        if isinstance(error, ApiError):
            if answer := blocked_answer(error, self.endpoint):
                return self._with_headers(answer, headers)
            return call_error(error, model, self.endpoint, headers)
        if (response := _error_response(error)) is not None:
            body = error_body(self._login.scrub(response.content.decode(errors="replace")))
            stated = api_error(body, response.status_code)
            return self.outcome_of(stated, model, response.headers)
        if isinstance(error, wire.ReportedError):
            return self._outcome_of_reported_error(error.document, model, headers)
        for link in (error, error.__cause__):
            if isinstance(link, httpx2.TransportError | httpx2.DecodingError):
                return _network_error(link, model, self.endpoint)
        cause, said = "bad_reply", f"the reply cannot be read ({type(error).__name__}: {error})"
        if isinstance(error, wire.UnusableReplyError):
            cause, said = error.cause, str(error)
        return CallError(
            "retry",
            cause,
            safe_message(self._login.scrub(f"{self.endpoint.provider}: {said}"), self.endpoint),
            fix=f"If this lasts, check that {self.endpoint.url_name} is a model's API.",
            maybe_billed=True,
            limits=wire.stated_limits(headers),
        )

    def _outcome_of_reported_error(
        self, document: wire.Document, model: ModelSpec, headers: Headers
    ) -> ModelResponse | CallError:
        """Return what an error means that came inside a reply with a success status."""
        body = error_body(self._login.scrub(json.dumps(document)))
        outcome = self.outcome_of(api_error(body, None), model, headers)
        is_stream = "event-stream" in headers.get("content-type", "")
        if isinstance(outcome, ModelResponse):  # blocked, perhaps after the model had written
            usage = self.dialect.usage(document.get("usage"))
            return replace(outcome, usage=usage or outcome.usage)
        outcome.args = (f"{outcome} (inside a reply with a success status)",)
        outcome.maybe_billed = is_stream or outcome.cause not in _TRUSTED_CAUSES
        if outcome.cause not in _TRUSTED_CAUSES:
            outcome.action, outcome.cause, outcome.fix = "retry", "server_error", None
        return outcome

    def _with_headers(self, answer: ModelResponse, headers: Headers) -> ModelResponse:
        """Return the answer with its host, request id, rate limits and any regional premium."""
        charges = answer.charges
        if answer.usage and self.endpoint.has_regional_premium:
            charges = tuple(
                replace(c, regional=True) for c in charges or [BilledPass(answer.usage)]
            )
        return replace(
            answer,
            charges=charges,
            host=self.endpoint.origin.partition("://")[2],
            request_id=wire.request_id(headers) or answer.request_id,
            reply_id=answer.request_id,
            stand_in=answer.stand_in or wire.stand_in(headers),
            simulated=wire.is_simulated(headers),
            limits=wire.stated_limits(headers),
            allowance=wire.allowance(headers),
        )


def _error_response(error: Exception) -> httpx2.Response | None:
    """Return the HTTP response inside an SDK's exception, if it has an error status."""
    response = getattr(error, "response", None)  # both SDKs' APIStatusError
    return response if isinstance(response, httpx2.Response) and not response.is_success else None


def _raw_reply(response: httpx2.Response, body: bytes) -> RawReply:
    """Return a response's status, content type and body, for the gateway to pass on."""
    kind = response.headers.get("content-type", "application/json")
    return RawReply(response.status_code, kind, body.decode(errors="replace"))


def _with_raw_reply(
    outcome: ModelResponse | CallError, response: httpx2.Response, body: bytes
) -> ModelResponse | CallError:
    """Return a relayed call's outcome, with the provider's reply if its client may see that."""
    reply = _raw_reply(response, body)
    if isinstance(outcome, ModelResponse):
        return replace(outcome, extra={"reply": msgspec.to_builtins(reply)})
    is_theirs = response.is_error or outcome.cause == "bad_generation"
    if is_theirs and outcome.action != "stop_provider":  # our key is not their business
        outcome.reply = reply
    if outcome.action == "stop_model":  # each client's request has its own options
        outcome.action = "fail_cell"
    return outcome


def _network_error(error: httpx2.RequestError, model: ModelSpec, endpoint: Endpoint) -> CallError:
    """Return the `CallError` for a failed connection, saying whether the call may be billed."""
    where, url_name = endpoint.origin, endpoint.url_name
    detail = safe_message(str(error), endpoint)
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        fix = (
            "If the certificate is self-signed or your own authority's, "
            "set SSL_CERT_FILE to that certificate's PEM file."
        )
        return CallError("stop_provider", "tls", f"{where} is not trusted: {detail}", fix=fix)
    is_unsent = isinstance(error, httpx2.ConnectError)
    if is_unsent and getattr(error.__cause__, "errno", None) in (errno.EMFILE, errno.ENFILE):
        fix = "Raise the limit on open files (`ulimit -n`), or lower the concurrency."
        return CallError("retry", "not_sent", f"no connection could be opened: {detail}", fix=fix)
    if isinstance(error, httpx2.ProxyError) and detail.startswith("407"):
        fix = "Put the proxy's login in HTTPS_PROXY."
        return CallError("stop_provider", "proxy", f"the proxy answered {detail}", fix=fix)
    if isinstance(error, httpx2.ProxyError):
        detail = f"the proxy answered {detail}"
    if isinstance(error, httpx2.ConnectError | httpx2.ProxyError):
        fix = f"Start the server, or check {url_name}, the network and any proxy setting."
        return CallError("retry", "unreachable", f"cannot reach {where}: {detail}", fix=fix)
    if isinstance(error, httpx2.WriteError):
        return CallError("retry", "not_sent", f"{where} did not take the request: {detail}")
    if isinstance(error, httpx2.TimeoutException):
        message = f"{where} gave no whole reply within the timeout of {model.timeout:g} s"
        fix = "If the model is just slow, raise its `timeout`."
        return CallError("retry", "timeout", message, fix=fix, maybe_billed=True)
    message = f"the connection to {where} broke before the reply was whole: {detail}"
    return CallError("retry", "reply_lost", message, maybe_billed=True)
