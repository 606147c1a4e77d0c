"""What a reply's headers say about limits and waiting. Names are in lower case."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

from panoptes.core.models import Limits

Headers = Mapping[str, str]

_SPOKEN_WAIT = re.compile(r"(?:try again|retry) (?:in|after) (\d[\d.hms]*(?: seconds?)?)", re.I)
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|h|m|s)")
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def stated_limits(headers: Headers) -> Limits | None:
    def limit(*names: str) -> float | None:
        values = [_number(headers[name]) for name in names if name in headers]
        return min(filter(None, values), default=None)  # Azure sends -1 for "none"

    requests = limit("anthropic-ratelimit-requests-limit", "x-ratelimit-limit-requests")
    inputs = limit("anthropic-ratelimit-input-tokens-limit")
    outputs = limit("anthropic-ratelimit-output-tokens-limit")
    tokens = limit("x-ratelimit-limit-tokens", "x-ratelimit-limit-project-tokens")
    if not (inputs or outputs or tokens):  # beside those, this one only repeats the tightest
        tokens = limit("anthropic-ratelimit-tokens-limit")
    if not (requests or inputs or outputs or tokens):
        return None
    return Limits(requests, inputs, outputs, tokens)


def wait_hint(headers: Headers, message: str = "") -> float | None:
    """Seconds to wait, from the headers, or else from words such as "try again in 1m30s"."""
    if (milliseconds := _number(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    after = headers.get("retry-after", "")
    if (seconds := _number(after)) is not None:
        return seconds
    if (until := _instant(after)) is not None:
        now = _instant(headers.get("date", "")) or time.time()  # the server's clock, not ours
        return max(0.0, until - now)
    if spoken := _SPOKEN_WAIT.search(message):
        parts = _DURATION_PART.findall(spoken[1].lower())
        return sum(float(count) * _SECONDS_IN[unit] for count, unit in parts) or None
    return None


def request_id(headers: Headers) -> str | None:
    return (
        headers.get("request-id") or headers.get("x-request-id") or headers.get("apim-request-id")
    )


def is_simulated(headers: Headers) -> bool:
    return "x-panoptes-simulator" in headers


def _number(text: str) -> float | None:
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
