"""How a call fails: reading a server's error, and choosing what the engine does about it."""

import json
import re
from http import HTTPStatus
from typing import Literal

from msgspec import Struct

from panoptes.core.calls import Limits, ModelResponse, ModelSpec, RawReply, Usage
from panoptes.providers.endpoints import Endpoint
from panoptes.providers.wire import Headers, stated_limits, wait_hint

Action = Literal[
    "retry",
    "slow_down",  # a rate limit: pause the pool, then retry
    "fail_cell",
    "stop_model",  # an unknown model or a refused option: no other cell would do better
    "stop_provider",  # a bad key or no credit
]


class CallError(Exception):
    """A call that brought no answer. Its text never holds a key.

    `cause` is a short, stable word by which failures are grouped; a server that could not be
    reached at all is `unreachable`.
    """

    def __init__(
        self,
        action: Action,
        cause: str,
        message: str,
        *,
        fix: str | None = None,
        status: int | None = None,
        wait_s: float | None = None,
        maybe_billed: bool = False,
        limits: Limits | None = None,
    ) -> None:
        super().__init__(message)
        self.action = action
        self.cause = cause
        self.fix = fix
        self.status = status
        self.wait_s = wait_s
        self.maybe_billed = maybe_billed
        self.limits = limits
        self.reply: RawReply | None = None


MAX_MESSAGE_CHARACTERS = 500
NO_SCHEMA = (
    "Simplify the `schema`, or remove it and ask for JSON in the prompt. "
    "For a coder, set `structured = false`."
)

_GAVE_UP_WAITING = (504, 524)  # a proxy says so, and the model behind it may yet finish
_NO_CREDIT_CODES = {
    "enforced_spend_limit_reached",
    "contract_spend_limit_reached",
    "billing_error",
    "insufficient_quota",
    "credit_balance_exhausted",
    "billing_not_active",
    "billing_hard_limit_reached",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "organization_usage_limit_exceeded",
    "budget_exceeded",  # LiteLLM's
}
_BLOCKED_CODES = {
    "invalid_prompt",
    "content_policy_violation",
    "content_filter",
    "bio_policy",
    "cyber_policy",
    "data_inspection_failed",
    "image_content_policy_violation",
    "misalignment_policy_violation",
}
_TOO_LONG_CODES = {
    "context_length_exceeded",
    "exceed_context_size_error",
    "request_too_large",
    "string_above_max_length",
    "too_many_prompt_tokens",
}
_BAD_GENERATION_CODES = {"json_validate_failed", "tool_use_failed"}
# An error in a stream, a batch or a 200 has a type where others have a status.
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "overloaded_error": 529,
    "throttlingException": 429,  # this and the next are Bedrock's
    "validationException": 400,
}

_NO_CREDIT = re.compile("credit balance is too low|you have reached your specified", re.I)
_BLOCKED = re.compile(
    "content filtering|requires moderation|violates usage guidelines|content exists risk", re.I
)
_CUT_OFF = re.compile("could not finish the message", re.I)
_NOT_ALLOWED = re.compile(r"key|token|auth|permission_error|region|country|\bip\b|account", re.I)
_SCHEMA = re.compile("schema|response_format", re.I)
_TOO_LONG = re.compile(
    "(prompt|input) is too long|context (length|size|window|limit)|maximum model length"
    "|exceeds the maximum number of tokens|maximum prompt length|input tokens exceeded",
    re.I,
)
_BAD_KEY = re.compile("api key not valid|(incorrect|invalid|valid) api key", re.I)
_NO_MODEL = re.compile(
    r"model\b.{0,120}(not found|not exist)|(invalid|unknown|not a valid) model"
    r"|model identifier is invalid|with on-demand throughput",
    re.I,
)
_PARAMETER = re.compile(
    r"(unsupported|unknown|unrecognized) (parameter|request|value|field|name)|extra inputs"
    r"|^max_tokens:|does not support|invalid schema|response_format|output_config|anthropic-\w+",
    re.I,
)
_FIREWALL = re.compile("virtual network|firewall rules|public access is disabled", re.I)
_NO_QUOTA = re.compile(r'limit: 0\b|"quota_limit_value": "0"')
_MAY_BE_PARAMETER = re.compile("max_(completion_|output_)?tokens|schema", re.I)
_PER_DAY = re.compile(r"per[ _-]?day", re.I)
_OVERSIZED = re.compile(r"Limit:? (\d{1,15}), Requested:? (\d{1,15})")
_MARKUP = re.compile(r"<[^<>]{1,200}>")

_Diagnosis = tuple[Action, str, str | None]  # action, cause, fix


class ApiError(Struct, frozen=True):
    """An error reply, in one form for every server."""

    status: int
    codes: frozenset[str]
    message: str
    param: str
    whole: str


def api_error(body: object, status: int | None) -> ApiError:
    """Return any server's error body as an `ApiError`. With no `status`, its code implies one."""
    error = body[0] if isinstance(body, list) and body else body  # Gemini sends a list
    while isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    fields = error if isinstance(error, dict) else {"message": error}
    labels = [fields.get("code"), fields.get("type")]
    for table, name in (("details", "error_code"), ("metadata", "reason")):
        if isinstance(inner := fields.get(table), dict):
            labels.append(inner.get(name))
    codes = [str(label) for label in labels if label]
    texts = map(fields.get, ("message", "Message", "error", "detail"))
    message = next(filter(None, texts), body or "")
    if isinstance(inner := fields.get("metadata"), dict) and inner.get("raw"):  # OpenRouter
        upstream = api_error(error_body(inner["raw"]), status)
        message, codes = f"{message}: {upstream.message}", [*codes, *upstream.codes]
    implied = (int(c) if re.fullmatch("[45][0-9]{2}", c) else _STATUS_OF_CODE.get(c) for c in codes)
    return ApiError(
        status=status or next(filter(None, implied), 500),
        codes=frozenset(codes),
        message=str(message),
        param=str(fields.get("param") or ""),
        whole=json.dumps(body, default=str),
    )


def error_body(text: object) -> object:
    """Return an error's text parsed as JSON, or as it is if it is not JSON."""
    try:
        return json.loads(text) if isinstance(text, str) else text
    except (ValueError, RecursionError):
        return text


def blocked_answer(error: ApiError, endpoint: Endpoint) -> ModelResponse | None:
    """Return a `blocked` answer if the error says that a content filter stopped the prompt."""
    codes = sorted(error.codes & _BLOCKED_CODES)
    if not codes and not (error.status in (400, 403) and _BLOCKED.search(error.message)):
        return None
    return ModelResponse(
        text="",
        stop_reason="blocked",
        usage=Usage(),
        raw_stop_reason=codes[0] if codes else "content_filter",
        extra={"message": safe_message(error.message, endpoint)},
    )


def call_error(
    error: ApiError, model: ModelSpec, endpoint: Endpoint, headers: Headers
) -> CallError:
    """Return the `CallError` for a server's error, with the action to take and the fix."""
    action, cause, fix = _diagnose(error, model, endpoint)
    advice = headers.get("x-should-retry")
    if advice == "false" and action in ("retry", "slow_down"):
        action = "fail_cell"
    elif advice == "true" and cause == "bad_request":
        action = "retry"
    said = error.message or _status_phrase(error.status)
    if cause == "redirect":
        said = f"moved to {headers.get('location', 'nowhere').partition('?')[0]}"
    return CallError(
        action,
        cause,
        safe_message(f"{endpoint.provider} answered {error.status}: {said}", endpoint),
        fix=fix,
        status=error.status,
        wait_s=wait_hint(headers, error.message),
        maybe_billed=error.status in _GAVE_UP_WAITING or cause == "bad_generation",
        limits=stated_limits(headers),
    )


def withheld_error(reason: str) -> CallError:
    """Return the failure of a call whose reply the provider says is not to be used."""
    return CallError(
        "fail_cell",
        "bad_generation",
        f"the provider withheld or disowned the model's reply ({reason})",
        fix="The model's own answer was invalid. Run again, or simplify the schema or the tools.",
        maybe_billed=True,
    )


def safe_message(text: str, endpoint: Endpoint) -> str:
    """Return `text` as one short line with no key, scrubbed first so that no half survives."""
    text = endpoint.scrub(text)
    if "<html" in text.lower():
        text = _MARKUP.sub(" ", text)
    line = " ".join(text.encode(errors="replace").decode().split())
    return line if len(line) <= MAX_MESSAGE_CHARACTERS else line[:MAX_MESSAGE_CHARACTERS] + "…"


def _diagnose(error: ApiError, model: ModelSpec, endpoint: Endpoint) -> _Diagnosis:
    """Return the action, cause and fix for a server's error."""
    status, codes, message = error.status, error.codes, error.message
    if "in_flight_budget_exhausted" in codes:  # OpenRouter's one 402 that passes
        return "slow_down", "rate_limit", None
    if status == 402 or codes & _NO_CREDIT_CODES or _NO_CREDIT.search(message):
        fix = f"Add credit or raise the spending limit at {endpoint.provider}, then run again."
        return "stop_provider", "no_credit", fix
    if status == 429 or (status == 413 and "rate_limit_exceeded" in codes):
        return _diagnose_rate_limit(error)
    if codes & _BAD_GENERATION_CODES or _CUT_OFF.search(message):
        fix = "The model's own answer was cut off or invalid. Run again, or raise max_tokens."
        return "fail_cell", "bad_generation", fix
    if status == 413 or codes & _TOO_LONG_CODES or (status < 500 and _TOO_LONG.search(message)):
        return "fail_cell", "too_long", "Shorten the prompt, or lower max_tokens."
    if status == 529 or (status >= 500 and "overloaded" in message.lower()):
        return "slow_down", "overloaded", None
    if status in (408, 409, 425, 499) or (status >= 500 and status != 501):
        return "retry", "server_error", None
    return _diagnose_access(error, model, endpoint) or _diagnose_request(error, model)


def _diagnose_rate_limit(error: ApiError) -> _Diagnosis:
    """Return the action, cause and fix for a 429, which waiting does not always cure."""
    sizes = _OVERSIZED.search(error.message)
    if sizes and int(sizes[2]) > int(sizes[1]):
        fix = "One call needs more than the whole limit: lower max_tokens, or shorten the prompt."
        return "fail_cell", "too_long", fix
    if _NO_QUOTA.search(error.whole):
        return "stop_model", "no_quota", "Ask the provider for a quota for this model."
    if _PER_DAY.search(error.whole):
        return "stop_model", "daily_quota", "Run again when the daily quota has reset."
    return "slow_down", "rate_limit", None


def _diagnose_access(error: ApiError, model: ModelSpec, endpoint: Endpoint) -> _Diagnosis | None:
    """Return the action, cause and fix if the address, key or model's name is at fault."""
    status, message = error.status, error.message
    url_name, api = endpoint.url_name, model.resolved_api
    key = "the cloud's login" if endpoint.logs_in else endpoint.key_name
    if status < 400:
        fix = f"A key never follows a redirect. If you trust that address, put it in {url_name}."
        return "stop_provider", "redirect", fix
    if status == 407:
        return "stop_provider", "proxy", "Put the proxy's login in HTTP_PROXY or HTTPS_PROXY."
    if status == 403 and _FIREWALL.search(message):
        fix = "Run from a network that the resource allows, or add this one to its rules."
        return "stop_provider", "firewall", fix
    if status == 403 and "model" in f"{error.codes} {message}".lower():
        return "stop_model", "unknown_model", f"Check that this key may use {model.model_id}."
    if status == 403 and not _NOT_ALLOWED.search(f"{error.codes} {message}"):
        fix = f"If every cell meets this, check what {key} may do."
        return "fail_cell", "forbidden", fix  # it may be a filter's word for this one prompt
    if status in (401, 403) or _BAD_KEY.search(message):
        verb = "Check" if endpoint.key or endpoint.logs_in else "Set"
        return "stop_provider", "bad_key", f"{verb} {key}, then run again."
    if status in (404, 405, 501) or "model_not_found" in error.codes or _NO_MODEL.search(message):
        fix = (
            f'Check the name "{model.model_id}", and that {endpoint.base_url(api)} '
            f'({url_name}) serves api = "{api}".'
        )
        return "stop_model", "unknown_model", fix
    return None


def _diagnose_request(error: ApiError, model: ModelSpec) -> _Diagnosis:
    """Return the action, cause and fix for a request that the server found invalid.

    What every cell would meet stops the model. Anything else may be this prompt's fault.
    """
    fix = f"Change the options or max_tokens used with {model.model}."
    fix = NO_SCHEMA if _SCHEMA.search(f"{error.param} {error.message}") else fix
    if error.param.endswith(".role"):
        return "stop_model", "refused_option", "Move the family's `system` into its `template`."
    if not error.param.startswith(("messages", "input")):
        words = set(re.findall(r"\w+", f"{error.param} {error.message}"))
        if error.param or words & model.options.keys() or _PARAMETER.search(error.message):
            return "stop_model", "refused_option", fix
        if _MAY_BE_PARAMETER.search(error.message):
            return "fail_cell", "refused_option", fix
    return "fail_cell", "bad_request", None


def _status_phrase(status: int) -> str:
    """Return an HTTP status's standard phrase, such as "Not Found"."""
    return next((known.phrase for known in HTTPStatus if known == status), "no reason given")
