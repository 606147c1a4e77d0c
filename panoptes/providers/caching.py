"""Prompt caches: which models have one that we must ask for, and how a prefix is marked.

A write costs a quarter more than plain input, and a read a tenth of it or less. The scheduler
therefore marks only what will be read again, and puts its choice in a request's `cache_marks`.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from threading import Event, Lock
from typing import Any

import msgspec

from panoptes.core.calls import ModelSpec, Request
from panoptes.providers.options import has_own_marks
from panoptes.providers.vendors import claude_version, gpt_version, is_claude, vendor_of

CLAUDE_MARK = {"cache_control": {"type": "ephemeral"}}
GPT_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
MIN_TOKENS = 512  # no model caches a shorter prefix

_CLAUDE_LIFE_S, _GPT_LIFE_S = 300.0, 1800.0  # from the last use
_WRITTEN_WITHIN_S = 15.0  # an entry can be read as soon as its writer's reply has begun
_PREFIXES_KEPT = 10_000


def cache_life_s(model: ModelSpec) -> float | None:
    """Return how long a marked prefix is kept, or `None` if this model is sent no marks."""
    if model.cache is False:
        return None
    if takes_gpt_marks(model):
        return _GPT_LIFE_S
    can_mark = model.resolved_api == "messages" or vendor_of(model.provider).marks_cache
    is_too_old = (0, 0) < claude_version(model.model_id) < (3, 7)  # the clouds refuse their marks
    by_default = (is_claude(model) or model.provider == "sim") and not is_too_old
    by_default &= not has_own_marks(model)  # a request may have only four
    return _CLAUDE_LIFE_S if can_mark and (model.cache or by_default) else None


def takes_gpt_marks(model: ModelSpec) -> bool:
    """Say whether it is a GPT that bills for writes. Earlier ones cache unasked, and for free.

    A deployment elsewhere than at OpenAI may refuse the marks, so its spec must ask for them.
    """
    is_wanted = model.provider == "openai" or model.cache is not None
    is_gpt = model.resolved_api != "messages" and gpt_version(model.model_id) >= (5, 6)
    return is_gpt and is_wanted


def marks_of(request: Request) -> tuple[int, ...]:
    """Return the request's marks. If none were planned, `cache = true` marks the system prompt."""
    if request.cache_marks is None:
        return (0,) if request.model.cache else ()
    return request.cache_marks


def with_gpt_mode(options: dict[str, Any], request: Request) -> dict[str, Any]:
    """Return `options`, and tell a GPT not to write the whole prompt if nothing would read it."""
    is_decided = request.cache_marks is not None or request.model.cache is False
    if is_decided and takes_gpt_marks(request.model):
        return {"prompt_cache_options": {"mode": "explicit"}} | options
    return options


def prefix_keys(request: Request) -> list[bytes]:
    """Return a name for each prefix of the request: with no messages, with one, and so on."""
    root = request.model.model, request.model.options, request.tools, request.schema, request.system
    digest, keys = blake2b(digest_size=16), []
    for piece in (root, *request.messages):
        digest.update(msgspec.json.encode(piece))
        keys.append(digest.digest())
    return keys


class FirstWrites:
    """Lets the first call with a marked prefix go ahead of the others, which then read it.

    Two hundred calls that were sent at once would each pay for a write.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._writers: OrderedDict[bytes, Event] = OrderedDict()

    @contextmanager
    def in_turn(self, request: Request) -> Iterator[None]:
        """Wait for any call that is writing one of this request's prefixes."""
        if not request.cache_marks:
            yield
            return
        keys, done = prefix_keys(request), Event()
        deadline = time.monotonic() + _WRITTEN_WITHIN_S
        try:
            for mark in request.cache_marks:  # the shortest first, so no two wait for each other
                with self._lock:
                    writer = self._writers.setdefault(keys[mark], done)
                    self._writers.move_to_end(keys[mark])
                    if len(self._writers) > _PREFIXES_KEPT:
                        self._writers.popitem(last=False)
                if writer is not done:
                    writer.wait(deadline - time.monotonic())
            yield
        finally:
            done.set()
