"""Which prefixes of a call to have the provider cache: those that a call soon after will read."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from itertools import islice
from math import inf
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.calls import Call, Request, Usage
from panoptes.core.sources import Bound, Log, Remaining, Source
from panoptes.dispatch.backlog import Upcoming
from panoptes.dispatch.budget import likely_tokens
from panoptes.providers.pricing import estimate_tokens
from panoptes.providers.prompts import MIN_TOKENS, cache_life_s, prefix_keys, takes_gpt_marks

T = TypeVar("T")

_USUAL_PER_MINUTE = 50  # cells, until a run has shown its own pace
_MAX_AHEAD = 2000  # cells
_MAX_SEATS = 16  # among a cell's first calls, every player has had a turn
_PREFIXES_KEPT = 20_000


class CachePlan(Struct, frozen=True):
    """Which prefixes of a call's prompt to cache, and the tokens it should read and write.

    Each of `marks` is the length, in messages, of a prefix that the provider is asked to cache.
    """

    marks: tuple[int, ...] | None = None
    read: int = 0
    written: int = 0


class CachePlanner:
    """Chooses which prompt prefixes to mark for the provider's cache, in one source's cells.

    That includes the calls to other models in a game. A prefix is marked if it is in the cache, if
    the call's own conversation goes on from it, or if a cell that will begin within the cache's
    life starts with it too.
    """

    def __init__(
        self,
        source: Source,
        upcoming: Upcoming,
        log: Log,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._upcoming, self._log, self._clock = upcoming, log, clock
        self._has_more = source.more is not None
        self._repeats = source.epochs > 1 or self._has_more
        self._per_minute = source.model.limits.requests_per_minute or _USUAL_PER_MINUTE
        self._begun_at = clock()
        self._used_at: OrderedDict[bytes, float] = OrderedDict()
        self._wanted_by: OrderedDict[bytes, int] = OrderedDict()  # the last such cell's number
        self._looked_at = 0  # cells
        self._too_slow_until = 0.0

    def plan(self, remaining: Remaining) -> CachePlan:
        """Return the `CachePlan` for a cell's next call, and note its prefixes as cached."""
        call = remaining.call
        life_s = cache_life_s(call.model) if call and not call.relay else None
        if not (call and life_s) or estimate_tokens(call) < MIN_TOKENS:
            return CachePlan()
        keys, now, whole = prefix_keys(call), self._clock(), len(call.messages)
        before = max(whole - 2, 0) if call.labels.parent_id else 0  # where its last call ended
        if before and now - self._used_at.get(keys[before], now) > life_s:
            self._too_slow_until = now + life_s  # turns come too far apart to find their history
        shared = self._shared_marks(call)
        marks, read, size = [], 0, 0
        for mark in sorted({*shared, before, whole}):
            tokens = estimate_tokens(replace(call, messages=call.messages[:mark]))
            is_asked_for = mark == 0 and bool(call.model.cache)
            is_cached = now - self._used_at.get(keys[mark], -inf) < life_s
            is_system_alone = mark == 0 and not call.tools
            is_worth_it = tokens >= MIN_TOKENS and (
                is_cached
                or (mark == whole and remaining.continues and now >= self._too_slow_until)
                or (is_system_alone and keys[0] in map(_system_key, _next_requests(remaining)))
                or (mark in shared and self._is_wanted(call, keys[mark], life_s))
            )
            if is_asked_for or is_worth_it:
                marks.append(mark)
                size = tokens
                if is_cached:
                    read = tokens
                _remember(self._used_at, keys[mark], now)
        return CachePlan(tuple(marks), read, size - read)

    def expected(self, remaining: Remaining) -> Iterator[tuple[Request, Usage]]:
        """Yield each request that a cell has left, paired with its likely input `Usage`.

        That gives its input tokens, and how many of them are read from and written to the cache.
        """
        plan, requests = self.plan(remaining), list(remaining.requests())
        sizes = list(map(likely_tokens, requests))
        reads, ends = [plan.read], [plan.read + plan.written]  # of what is cached, in tokens
        histories: deque[int] = deque([0], _MAX_SEATS)  # the latest call of each history
        for number, request in enumerate(requests[1:], 1):
            system = estimate_tokens(replace(request, messages=()))
            is_marked = cache_life_s(request.model) is not None
            read = system if is_marked and system >= MIN_TOKENS else 0
            last = next((n for n in histories if _extends(requests[n], request)), None)
            if last is not None:
                histories.remove(last)
                if is_marked and sizes[last] >= MIN_TOKENS:
                    read = ends[last] = sizes[last]
            histories.append(number)
            reads.append(read)
            ends.append(read)
        for request, size, read, end in zip(requests, sizes, reads, ends, strict=False):
            yield request, Usage(size, 0, min(read, size), max(min(end, size) - read, 0))

    def _shared_marks(self, call: Call) -> set[int]:
        """Return the lengths, in messages, of the prefixes that other cells' calls may share."""
        if call.labels.parent_id:
            return {0}
        whole = len(call.messages)  # before the prompt may come a prelude
        return {0, whole - 1, whole} if self._repeats else {0, whole - 1}

    def _is_wanted(self, call: Call, key: bytes, life_s: float) -> bool:
        """Return whether a cell that will begin within `life_s` starts with the prefix `key`."""
        upcoming, elapsed_s = self._upcoming, self._clock() - self._begun_at
        per_s = upcoming.taken / elapsed_s if elapsed_s > 60 else self._per_minute / 60
        reach = upcoming.taken + min(per_s * life_s, _MAX_AHEAD)
        self._looked_at = max(self._looked_at, upcoming.taken)
        while self._wanted_by.get(key, -1) < upcoming.taken:
            cell = upcoming.at(self._looked_at - upcoming.taken)
            if cell is None or self._looked_at > reach:
                # Unasked, a GPT writes every prompt. A later epoch that is out of sight may gain.
                is_unseen = self._repeats and (cell is not None or self._has_more)
                return is_unseen and takes_gpt_marks(call.model)
            for each in self._shareable_keys(cell.remaining(self._log)):
                _remember(self._wanted_by, each, self._looked_at)
            self._looked_at += 1
        return True

    def _shareable_keys(self, remaining: Remaining) -> Iterator[bytes]:
        """Yield the keys of the prefixes that a cell may share with others."""
        if remaining.call:
            keys = prefix_keys(remaining.call)
            yield from (keys[mark] for mark in self._shared_marks(remaining.call))
            yield from map(_system_key, _next_requests(remaining))


def _next_requests(remaining: Remaining) -> Iterator[Request]:
    """Return the first few requests that follow a cell's next call."""
    return islice(remaining.requests(), 1, _MAX_SEATS)


def _system_key(request: Request) -> bytes:
    """Return the cache key of a request's prefix before any message: its system prompt."""
    return prefix_keys(replace(request, messages=()))[0]


def _extends(earlier: Request, later: Request) -> bool:
    """Return whether `later` seems to continue the conversation of `earlier`, by their sizes."""
    if not (isinstance(earlier, Bound) and isinstance(later, Bound)):
        return False
    grown_by = later.max_input_tokens - earlier.max_input_tokens
    is_alike = (earlier.model, earlier.system) == (later.model, later.system)
    return is_alike and earlier.schema == later.schema and grown_by > 2 * earlier.model.max_tokens


def _remember(recent: OrderedDict[bytes, T], key: bytes, value: T) -> None:
    """Store a value as the newest entry, and drop the oldest if there are too many."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _PREFIXES_KEPT:
        recent.popitem(last=False)
