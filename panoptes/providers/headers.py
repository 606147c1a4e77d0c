"""What a reply's headers say about limits and waiting. Names are in lower case."""


from collections.abc import Mapping
from email.utils import mktime_tz
from email.utils import parsedate_tz
from panoptes.core.calls import Allowance
from panoptes.core.calls import Limits
from panoptes.core.calls import StandIn
import math
import re
import time


Headers = Mapping[str, str]

_SPOKEN_WAIT = re.compile(r"(?:try again|retry) (?:in|after) (\d[\d.hms]*(?: seconds?)?)", re.I)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|h|m|s)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_LONG_WINDOWS_S = (3600, 86_400)
_REQUESTS = (
    "anthropic-ratelimit-requests-limit",
    "x-ratelimit-limit-req-minute",  # Mistral
    "x-ratelimit-limit-minute",  # some of Hugging Face's hosts
)
_TOKENS = (
    "x-ratelimit-limit-tokens",
    "x-ratelimit-limit-project-tokens",
    "x-ratelimit-limit-tokens-minute",
    "x-ratelimitbysize-limit-minute",
)
# How LiteLLM, Cloudflare, Helicone, OpenRouter and Portkey say that the model did not answer.
_FALLBACKS_TRIED = ("x-litellm-attempted-fallbacks", "cf-aig-step", "helicone-fallback-index")
_CACHE_STATUS = (
    "cf-aig-cache-status",
    "helicone-cache",
    "x-openrouter-cache-status",
    "x-portkey-cache-status",
)


def stated_limits(headers: Headers) -> Limits | None:
    """Those for a minute."""

    def limit(*names: str) -> float | None:
        values = [_per_minute(headers, name) for name in names if name in headers]
        return min(filter(None, values), default=None)  # Azure sends -1 for "none"

    if "x-ratelimit-limit" in headers:  # Together's, which do not say over what time they hold
        return None
    requests = limit(*_REQUESTS, *["x-ratelimit-limit-requests"] * (not _is_long(headers)))
    inputs = limit("anthropic-ratelimit-input-tokens-limit")
    outputs = limit("anthropic-ratelimit-output-tokens-limit")
    tokens = limit(*_TOKENS)
    if not (inputs or outputs or tokens):  # beside those, this one only repeats the tightest
        tokens = limit("anthropic-ratelimit-tokens-limit")
    if not (requests or inputs or outputs or tokens):
        return None
    return Limits(requests, inputs, outputs, tokens)


def _per_minute(headers: Headers, name: str) -> float | None:
    """Return a limit for a minute. Azure says how long each of its limits takes to renew."""
    period = name.replace("-limit-", "-renewalperiod-")
    period_s = _header_number(headers.get(period, "")) if period != name else None
    return (amount := _header_number(headers[name])) and amount * (60 / (period_s or 60))


def allowance(headers: Headers) -> Allowance | None:
    name = "requests" if _is_long(headers) else "requests-day"
    found = Allowance(
        _used(headers, "tokens"), _header_number(headers.get(f"x-ratelimit-remaining-{name}", ""))
    )
    return None if found == Allowance() else found


def _used(headers: Headers, name: str) -> float | None:
    limit, left = (
        _header_number(headers.get(f"x-ratelimit-{part}-{name}", ""))
        for part in ("limit", "remaining")
    )
    return max(limit - left, 0) if limit and left is not None else None


def _is_long(headers: Headers) -> bool:
    """Whether the limit on requests is for an hour or a day. It refills steadily until `reset`."""
    if not (used := _used(headers, "requests")):
        return False
    reset_s = _seconds(headers.get("x-ratelimit-reset-requests", ""))
    whole_s = reset_s * float(headers["x-ratelimit-limit-requests"])
    # `remaining` is rounded down, so up to one request less may have been used.
    least = 0.95 * max(used - 1, 0.1)
    return any(least < whole_s / window_s < 1.05 * used for window_s in _LONG_WINDOWS_S)


def wait_hint(headers: Headers, message: str = "") -> float | None:
    """Seconds to wait, from the headers, or else from words such as "try again in 1m30s"."""
    if milliseconds := _header_number(
        headers.get("retry-after-ms", "")
    ):  # Azure sends 0 beside 1 s
        return milliseconds / 1000
    after = headers.get("retry-after", "")
    if (seconds := _header_number(after)) is not None:
        return seconds
    if (until := _instant(after)) is not None:
        now = _instant(headers.get("date", "")) or time.time()  # the server's clock, not ours
        return max(0.0, until - now)
    if spoken := _SPOKEN_WAIT.search(message):
        return _seconds(spoken[1].lower()) or None
    return None


def request_id(headers: Headers) -> str | None:
    names = ("request-id", "x-request-id", "apim-request-id", "x-amzn-requestid")
    return next(filter(None, map(headers.get, names)), None)


def stand_in(headers: Headers) -> StandIn | None:
    """Return what a proxy says that it answered with, if that was not the model."""
    if any(_header_number(headers.get(name, "")) for name in _FALLBACKS_TRIED):
        return "fallback"
    is_hit = any(headers.get(name, "").upper().endswith("HIT") for name in _CACHE_STATUS)
    return "cache" if is_hit or headers.get("x-litellm-cache-key") else None


def is_simulated(headers: Headers) -> bool:
    return "x-panoptes-simulator" in headers


def _seconds(duration: str) -> float:
    return sum(float(count) * _SECONDS_IN[unit] for count, unit in _DURATION_PART.findall(duration))


def _header_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _instant(text: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(text)) else None
    except (ValueError, OverflowError):
        return None
