"""Errors, as each vendor words them."""

from math import ceil
from typing import NamedTuple

from panoptes.simulator.exchange import Json, Vendor
from panoptes.simulator.settings import ErrorKind


class _Error(NamedTuple):
    status: int
    type: str
    code: str | None
    message: str


_INVALID = "invalid_request_error"
_ANTHROPIC: dict[ErrorKind, _Error] = {
    "server_error": _Error(500, "api_error", None, "Internal server error"),
    "overloaded": _Error(529, "overloaded_error", None, "Overloaded"),
    "timeout": _Error(504, "timeout_error", None, "The request timed out."),
    "rate_limit": _Error(429, "rate_limit_error", None, "This request would exceed a rate limit."),
    "ramp_limit": _Error(429, "rate_limit_error", "ramp_limit_exceeded", "Usage grew too fast."),
    "too_large": _Error(413, "request_too_large", None, "The request exceeds the maximum size."),
    "too_large_for_now": _Error(
        429, "rate_limit_error", None, "This request would exceed the limit on input tokens."
    ),
    "no_credit": _Error(400, _INVALID, None, "Your credit balance is too low to use the API."),
    "spend_limit": _Error(
        429, "rate_limit_error", "enforced_spend_limit_reached", "The spend limit was reached."
    ),
    "payment_required": _Error(402, "billing_error", None, "A payment is required."),
    "bad_key": _Error(401, "authentication_error", None, "Invalid API key."),
    "forbidden": _Error(403, "permission_error", None, "This key may not use this resource."),
    "unknown_model": _Error(404, "not_found_error", None, "model: {model}"),
    "refused_option": _Error(400, _INVALID, None, "{param}: Extra inputs are not permitted"),
    "context_overflow": _Error(400, _INVALID, None, "prompt is too long for this model"),
    "blocked": _Error(400, _INVALID, None, "Blocked by content filtering policy"),
    "bad_request": _Error(400, _INVALID, None, "The request is not valid."),
    "not_found": _Error(404, "not_found_error", None, "Not found"),
}
_TOO_LARGE = "Request too large for {model} on tokens per min (TPM): Limit 30000, Requested "
_OPENAI: dict[ErrorKind, _Error] = {
    "server_error": _Error(500, "server_error", None, "The server had an error."),
    "overloaded": _Error(503, "server_error", "server_is_overloaded", "The server is overloaded."),
    "timeout": _Error(408, "server_error", None, "The request timed out."),
    "rate_limit": _Error(429, "requests", "rate_limit_exceeded", "Rate limit reached for {model}."),
    "ramp_limit": _Error(429, "rate_limit_error", "slow_down", "Usage grew too fast."),
    "too_large": _Error(429, "tokens", "rate_limit_exceeded", _TOO_LARGE + "45000."),
    "too_large_for_now": _Error(429, "tokens", "rate_limit_exceeded", _TOO_LARGE + "546."),
    "no_credit": _Error(
        429, "insufficient_quota", "insufficient_quota", "You exceeded your current quota."
    ),
    "spend_limit": _Error(
        429, _INVALID, "project_spend_limit_exceeded", "The spend limit was reached."
    ),
    "payment_required": _Error(402, _INVALID, None, "Insufficient credits."),
    "bad_key": _Error(401, _INVALID, "invalid_api_key", "Incorrect API key provided."),
    "forbidden": _Error(403, _INVALID, None, "This key may not use this resource."),
    "unknown_model": _Error(
        404, _INVALID, "model_not_found", "The model `{model}` does not exist."
    ),
    "refused_option": _Error(
        400, _INVALID, "unsupported_parameter", "Unsupported parameter: '{param}'."
    ),
    "context_overflow": _Error(
        400, _INVALID, "context_length_exceeded", "The input exceeds the model's context window."
    ),
    "blocked": _Error(400, _INVALID, "invalid_prompt", "The prompt was flagged by a usage policy."),
    "bad_request": _Error(400, _INVALID, None, "The request is not valid."),
    "not_found": _Error(404, _INVALID, None, "Not found"),
}


class Rejection(Exception):  # noqa: N818
    """A request that is turned away, and costs nothing."""

    def __init__(
        self,
        vendor: Vendor,
        kind: ErrorKind,
        message: str | None = None,
        *,
        model: str = "",
        param: str = "temperature",
        status: int | None = None,
        code: str | None = None,
        wait: float | None = None,
    ) -> None:
        usual = (_ANTHROPIC if vendor == "anthropic" else _OPENAI)[kind]
        super().__init__(message or usual.message.format(model=model, param=param))
        self.vendor = vendor
        self.status = status or usual.status
        self.type = usual.type
        self.code = code or usual.code
        self.param = param if kind == "refused_option" else None
        self.wait = wait

    def body(self) -> Json:
        error: Json = {"type": self.type, "message": str(self)}
        if self.vendor == "openai":
            return {"error": error | {"code": self.code, "param": self.param}}
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def hints(self) -> dict[str, str]:
        if self.wait is None:
            return {}
        hints = {"retry-after": str(ceil(self.wait))}
        if self.vendor == "openai":
            hints["retry-after-ms"] = str(ceil(self.wait * 1000))
        return hints
