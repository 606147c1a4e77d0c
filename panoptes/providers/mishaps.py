"""Every way in which an exchange can go wrong, translated at the boundary to a `CallError`."""

import json
import ssl

import httpx2

from panoptes.core.exchange import ModelResponse
from panoptes.core.models import ModelSpec
from panoptes.providers.dialects import stamped
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.errors import CallError
from panoptes.providers.headers import Headers, stated_limits
from panoptes.providers.triage import (
    Complaint,
    blocked_answer,
    complaint_in,
    failure_for,
    presentable,
)
from panoptes.providers.wire import ReportedError, UnusableReplyError

# Inside a success these are believed. Any other error there is tried again.
_BELIEVED = ("no_credit", "rate_limit", "overloaded", "daily_quota", "too_long")


def outcome_of(
    error: Exception, model: ModelSpec, endpoint: Endpoint, headers: Headers
) -> ModelResponse | CallError:
    """What `error` means. `headers` are those of the successful reply, if one had begun."""
    if isinstance(error, CallError):
        return error
    response = getattr(error, "response", None)  # both SDKs' APIStatusError
    if isinstance(response, httpx2.Response) and not response.is_success:
        complaint = complaint_in(_body(response), response.status_code)
        return outcome_of_complaint(complaint, model, endpoint, response.headers)
    if isinstance(error, ReportedError):
        outcome = outcome_of_complaint(complaint_in(error.document, None), model, endpoint, headers)
        if isinstance(outcome, CallError):
            outcome.args = (f"{outcome} (inside a reply with a success status)",)
            is_stream = "event-stream" in headers.get("content-type", "")
            outcome.maybe_billed = is_stream or outcome.cause not in _BELIEVED
            if outcome.cause not in _BELIEVED:
                outcome.action, outcome.cause, outcome.fix = "retry", "server_error", None
        return outcome
    for link in (error, error.__cause__):
        if isinstance(link, httpx2.TransportError):
            return _from_network(link, model, endpoint)
    is_known = isinstance(error, UnusableReplyError)
    said = str(error) if is_known else f"the reply cannot be read ({type(error).__name__}: {error})"
    return CallError(
        "retry",
        error.cause if isinstance(error, UnusableReplyError) else "bad_reply",
        presentable(f"{endpoint.provider}: {said}", endpoint),
        fix=f"If this lasts, check that {endpoint.variable('BASE_URL')} is a model's API.",
        maybe_billed=True,
        limits=stated_limits(headers),
    )


def outcome_of_complaint(
    complaint: Complaint, model: ModelSpec, endpoint: Endpoint, headers: Headers
) -> ModelResponse | CallError:
    if blocked := blocked_answer(complaint, endpoint):
        return stamped(blocked, endpoint, headers)
    return failure_for(complaint, model, endpoint, headers)


def _body(response: httpx2.Response) -> object:
    text = response.content.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _from_network(error: httpx2.TransportError, model: ModelSpec, endpoint: Endpoint) -> CallError:
    where, url_name = endpoint.origin, endpoint.variable("BASE_URL")
    detail = presentable(str(error), endpoint)
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        fix = "If its authority is your own, point SSL_CERT_FILE at that authority's PEM file."
        return CallError("stop_provider", "tls", f"{where} is not trusted: {detail}", fix=fix)
    if isinstance(error, httpx2.ConnectError):
        fix = f"Start the server, or check {url_name}, the network and any proxy setting."
        return CallError("retry", "unreachable", f"cannot reach {where}: {detail}", fix=fix)
    if isinstance(error, httpx2.WriteError):
        return CallError("retry", "not_sent", f"{where} did not take the request: {detail}")
    if isinstance(error, httpx2.TimeoutException):
        message = f"{where} was silent for {model.timeout:g} s"
        fix = "If the model is just slow, raise its `timeout`."
        return CallError("retry", "timeout", message, fix=fix, maybe_billed=True)
    message = f"the connection to {where} broke before the reply was whole: {detail}"
    return CallError("retry", "reply_lost", message, maybe_billed=True)
