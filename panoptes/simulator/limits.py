"""The tokens that a call uses up or saves: each vendor's rate limits, and the prompt cache."""

from datetime import UTC, datetime, timedelta
from math import ceil
from time import monotonic

from panoptes.simulator.exchange import Prompt, Rejection, Vendor, tokens_in
from panoptes.simulator.settings import Settings

_CONCURRENCY_WAIT_S = 0.1
_DAY, _DAY_S = "daily-requests", 86_400

_LOOK_BACK = 20  # blocks before a mark, among which an entry is also found


class _Bucket:
    """One steadily refilling limit. It keeps the amount used, so that the limit can change."""

    def __init__(self, now: float) -> None:
        self.limit = self.rate = self.burst = self.used = 0.0
        self._at = now

    def refill(self, now: float, limit: float, burst_s: float, window_s: float) -> None:
        """Give back what has accrued since the last refill, and adopt the current limit."""
        self.used = max(0.0, self.used - (now - self._at) * self.rate)
        self._at = now
        self.limit, self.rate, self.burst = limit, limit / window_s, limit / window_s * burst_s

    def wait(self, cost: float) -> float:
        """Return the seconds until `cost` fits, which is 0 or less if it fits now."""
        # A call that is larger than the burst runs when the bucket is full, and leaves a debt.
        return (self.used + min(cost, self.burst) - self.burst) / self.rate

    @property
    def remaining(self) -> int:
        """The unused part of the limit, which is what vendors' headers show."""
        return max(0, int(self.limit - self.used))


def charges(
    vendor: Vendor, question: Prompt, cache_read: int, settings: Settings
) -> dict[str, int]:
    """Return what a call takes from each rate limit as it starts, by the vendor's rules."""
    if vendor == "anthropic":
        fresh = question.input_tokens - cache_read
        combined = fresh
    else:
        fresh = question.input_tokens
        combined = max(question.max_tokens or 0, fresh) if settings.debit == "cap" else fresh
    return {"requests": 1, _DAY: 1, "input-tokens": fresh, "output-tokens": 0, "tokens": combined}


class RateLimits:
    """The limits of one model, or of several that share them."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._buckets: dict[str, _Bucket] = {}

    def refill(self, settings: Settings, now: float) -> None:
        """Bring every bucket up to date, adding or dropping those whose settings have changed."""
        for name, limit in (
            ("requests", settings.requests_per_minute),
            (_DAY, settings.requests_per_day),
            ("input-tokens", settings.input_tokens_per_minute),
            ("output-tokens", settings.output_tokens_per_minute),
            ("tokens", settings.tokens_per_minute),
        ):
            if limit is None:
                self._buckets.pop(name, None)
                continue
            if name not in self._buckets:
                self._buckets[name] = _Bucket(now)
            burst_s, window_s = (_DAY_S, _DAY_S) if name == _DAY else (settings.burst, 60)
            self._buckets[name].refill(now, limit, burst_s, window_s)

    def admit(self, vendor: Vendor, model: str, costs: dict[str, int], settings: Settings) -> None:
        """Take a call's costs from every bucket, or take nothing and raise `Rejection`."""
        if settings.concurrency is not None and self.in_flight >= settings.concurrency:
            message = f"Too many concurrent requests for {model}: Limit {settings.concurrency}."
            wait = _CONCURRENCY_WAIT_S if settings.retry_after else None
            raise Rejection(vendor, "rate_limit", message, wait=wait)
        if not self._buckets:
            return
        for name, bucket in self._buckets.items():
            if name.endswith("tokens") and costs[name] > bucket.limit:
                message = (
                    f"Request too large for {_describe_limit(model, name, bucket, costs[name])}"
                )
                raise Rejection(vendor, "too_large", message)
        wait, name = max((bucket.wait(costs[name]), name) for name, bucket in self._buckets.items())
        if wait > 0:
            usage = _describe_limit(model, name, self._buckets[name], costs[name])
            hint = wait if settings.retry_after else None
            raise Rejection(vendor, "rate_limit", f"Rate limit reached for {usage}", wait=hint)
        for name, bucket in self._buckets.items():
            bucket.used += costs[name]

    def count_failure(self, vendor: Vendor) -> None:
        """Charge a failed request to OpenAI's limit on requests, if that has room."""
        bucket = self._buckets.get("requests")
        if vendor == "openai" and bucket and bucket.wait(1) <= 0:
            bucket.used += 1

    def charge_output(self, vendor: Vendor, tokens: int) -> None:
        """Charge a finished call's output tokens.

        OpenAI's combined charge was final at the start.
        """
        names = ("output-tokens", "tokens") if vendor == "anthropic" else ("output-tokens",)
        for name in names:
            if bucket := self._buckets.get(name):
                bucket.used += tokens

    def headers(self, vendor: Vendor) -> dict[str, str]:
        """Return the vendor's rate-limit headers for the buckets as they stand."""
        if not self._buckets:
            return {}
        return (_anthropic_headers if vendor == "anthropic" else _openai_headers)(self._buckets)


def _describe_limit(model: str, name: str, bucket: _Bucket, cost: int) -> str:
    """Return the words in which an error names a limit and the amount that was requested."""
    what = "requests per day" if name == _DAY else f"{name.replace('-', ' ')} per min"
    return f"{model} on {what}: Limit {bucket.limit:.0f}, Requested {cost}."


def _anthropic_headers(buckets: dict[str, _Bucket]) -> dict[str, str]:
    """Return the state of the rate limits in Anthropic's headers."""
    shown = {name: bucket for name, bucket in buckets.items() if name != _DAY}
    if of_tokens := [bucket for name, bucket in shown.items() if name != "requests"]:
        shown["tokens"] = min(of_tokens, key=lambda bucket: bucket.remaining)
    now = datetime.now(UTC)
    headers = {}
    for name, bucket in shown.items():
        full = now + timedelta(seconds=ceil(bucket.used / bucket.rate))
        remaining = bucket.remaining if name == "requests" else round(bucket.remaining, -3)
        headers[f"anthropic-ratelimit-{name}-limit"] = f"{bucket.limit:.0f}"
        headers[f"anthropic-ratelimit-{name}-remaining"] = str(remaining)
        headers[f"anthropic-ratelimit-{name}-reset"] = f"{full:%Y-%m-%dT%H:%M:%SZ}"
    return headers


def _openai_headers(buckets: dict[str, _Bucket]) -> dict[str, str]:
    """Return the state of the rate limits in OpenAI's headers."""
    headers = {}
    for name in ("requests", "tokens"):
        # A day's limit is shown in the place of the minute's.
        if bucket := (name == "requests" and buckets.get(_DAY)) or buckets.get(name):
            headers[f"x-ratelimit-limit-{name}"] = f"{bucket.limit:.0f}"
            headers[f"x-ratelimit-remaining-{name}"] = str(bucket.remaining)
            headers[f"x-ratelimit-reset-{name}"] = _duration(bucket.used / bucket.rate)
    return headers


def _duration(seconds: float) -> str:
    """Format seconds as OpenAI's headers do, such as "250ms" or "1m30s"."""
    if seconds < 1:
        return f"{ceil(seconds * 1000)}ms"
    minutes, rest = divmod(round(seconds, 3), 60)
    return f"{minutes:.0f}m{rest:g}s" if minutes else f"{rest:g}s"


class PromptCache:
    """A prompt cache by Anthropic's rules. A prefix is readable once its writer's reply begins."""

    def __init__(self) -> None:
        self._used_at: dict[int, float] = {}

    def look_up(self, question: Prompt, settings: Settings) -> tuple[int, int]:
        """Return how many of a prompt's tokens would be read from the cache, and written to it."""
        if not (prefixes := _prefixes(question, settings)):
            return 0, 0
        oldest = monotonic() - settings.cache_seconds
        kept = (size for key, size, _ in prefixes if self._used_at.get(key, oldest) > oldest)
        read = max(kept, default=0)
        return read, prefixes[-1][1] - read if question.writes_cache else 0

    def keep(self, question: Prompt, settings: Settings) -> None:
        """Store the question's marked prefixes, and renew any other that it read."""
        now = monotonic()
        for key, _, is_marked in _prefixes(question, settings):
            if is_marked or now - self._used_at.get(key, -1e12) < settings.cache_seconds:
                self._used_at[key] = now


def _prefixes(question: Prompt, settings: Settings) -> list[tuple[int, int, bool]]:
    """Return (key, tokens, is marked) for each prefix at or shortly before a cache breakpoint."""
    marks = [place for place, block in enumerate(question.blocks) if block.is_marked]
    if not marks:
        return []
    prefixes, chars, key = [], 0, hash((question.model, repr(question.schema), *question.tools))
    for place, block in enumerate(question.blocks):
        chars, key = chars + len(block.text), hash((key, block.text))
        is_reached = any(0 <= mark - place < _LOOK_BACK for mark in marks)
        if is_reached and tokens_in(chars) >= settings.cache_min_tokens:
            prefixes.append((key, tokens_in(chars), block.is_marked))
    return prefixes
