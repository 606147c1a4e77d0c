"""Which draw of a request a connection gets, and how its answer comes back from the engine.

Counts restart with each process, so a program that is run again asks for the same ids in turn.
"""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from threading import Event

from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.calls import Call, ModelSpec, Request
from panoptes.core.records import ResponseRecord
from panoptes.core.sources import Cell, End, Log, Refusal, Remaining, Settlement, Source
from panoptes.gateway.calls import ClientRequest

MAX_WAITING = 10_000
MAX_WAITING_BYTES = 1 << 30

_CLOSING_S = 0.1  # within which the connection that an SDK gave up on is seen to be closed
_EVENT_END = re.compile(rb"\r?\n\r?\n")
# In a JSON string a quote is escaped, so no model's text can pass for one of these.
_LAST_EVENT = re.compile(
    rb'"type": ?"(message_stop|error|response\.(completed|incomplete|failed))"'
    rb'|^data: ?(\[DONE\]|\{ ?"error")',
    re.MULTILINE,
)


class Stream:
    """A buffer of a provider's streamed events. The final event is held back until logged."""

    def __init__(self) -> None:
        self.held = b""  # the start of an event, or all from the last event on
        self.has_ended = False
        self.has_failed = False  # after some of it had been taken
        self.was_taken = False
        self._ready: list[bytes] = []

    def add(self, chunk: bytes) -> None:
        """Take in more bytes, and make each whole event before the last ready for the client."""
        self.held += chunk
        start = 0
        for end in _EVENT_END.finditer(self.held):
            event = self.held[start : end.end()]
            self.has_ended = self.has_ended or _LAST_EVENT.search(event) is not None
            if self.has_ended:
                break
            self._ready.append(event)
            start = end.end()
        self.held = self.held[start:]

    def take(self) -> bytes:
        """Return the whole events that have come since this was last asked."""
        events, self._ready = b"".join(self._ready), []
        self.was_taken |= bool(events)
        return events


class Draw(Struct, eq=False):
    """The nth answer to a request that clients may repeat, run as a cell with one call.

    Only the server's thread changes it.
    """

    asked: ClientRequest
    number: int
    call: Call
    loop: asyncio.AbstractEventLoop
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    stream: Stream = field(default_factory=Stream)
    outcome: Settlement | None = None
    was_logged: bool = False  # by an earlier run, so it is replayed
    is_awaited: bool = False
    is_delivered: bool = False  # in whole or in part, so no other request may have it

    def remaining(self, log: Log) -> Remaining:
        """Return a `Remaining` with this draw's call, or no call if it is logged or unwanted."""
        if self.call.id in log:
            return Remaining((self.call.id,))
        if not self.is_awaited:
            return Remaining(())
        return Remaining((), self.call, bound=self.asked.bound)


class _DrawsOfRequest(Struct):
    """The answers to one repeated request: how many were begun, and those not yet delivered."""

    begun: int = 0
    open: dict[int, Draw | None] = {}  # None where nothing was logged, so it is asked afresh

    @property
    def free(self) -> list[int]:
        """The numbers of the open draws that no client is waiting for or has had any part of."""
        return [n for n, d in self.open.items() if not (d and (d.is_awaited or d.is_delivered))]


class Draws:
    """Hands requests from the server's thread to the engine, and their answers back.

    `claim` is for the server, and the rest is for the engine.
    """

    def __init__(self, is_open: Callable[[], bool]) -> None:
        self._is_open = is_open
        self.news = Event()  # set when a request arrives, or its client leaves
        self.replayed = self.over_budget = 0
        self._requests: defaultdict[str, _DrawsOfRequest] = defaultdict(_DrawsOfRequest)
        self._arrived: deque[Draw] = deque()
        self._left: deque[str] = deque()
        self._unsettled: dict[str, Draw] = {}  # by the ids of their calls
        self._bytes = 0

    @property
    def source(self) -> Source:
        """An empty `Source`, through which the engine is given each request as it arrives."""
        nothing = Source("", ModelSpec(""), 0, ().__iter__, "gateway")
        return replace(nothing, more=self._more, settle=self._settle, unwanted=self._unwanted)

    @property
    def is_full(self) -> bool:
        """Whether so many requests are waiting that a new one must be turned away."""
        return len(self._unsettled) >= MAX_WAITING or self._bytes > MAX_WAITING_BYTES

    @asynccontextmanager
    async def claim(self, asked: ClientRequest, *, is_retry: bool) -> AsyncIterator[Draw]:
        """Reserve for one client the first unused answer to its request, and yield its `Draw`.

        A new draw is queued for the engine.
        """
        request = self._requests[asked.key]
        if is_retry and request.open and not request.free:
            await asyncio.sleep(_CLOSING_S)
        number = min(request.free, default=request.begun)
        request.begun = max(request.begun, number + 1)
        draw = request.open.get(number)
        if is_new := draw is None:
            draw = Draw(asked, number, asked.call(number), asyncio.get_running_loop())
            request.open[number] = self._unsettled[draw.call.id] = draw
            self._bytes += len(asked.body)
        draw.is_awaited = True
        if is_new:
            self._hand_in(draw)
        try:
            yield draw
        finally:
            draw.is_awaited = False
            if draw.outcome is None:
                self._left.append(draw.call.id)
                self.news.set()
            self._close(draw)

    def hear(self, request: Request, chunk: bytes | None) -> None:
        """Take a piece of a call's stream, from any thread. `None` says that an attempt failed."""
        assert isinstance(request, Call)
        if draw := self._unsettled.get(request.id):
            draw.loop.call_soon_threadsafe(self._streamed, draw, chunk)

    def _streamed(self, draw: Draw, chunk: bytes | None) -> None:
        """Add a piece to a draw's stream, or note that its attempt failed, and wake its client."""
        if chunk is not None:
            draw.stream.add(chunk)
        elif draw.stream.was_taken:
            draw.stream.has_failed = True
        else:
            draw.stream = Stream()  # the engine may try again, and the client need not know
        draw.changed.set()

    def _hand_in(self, draw: Draw) -> None:
        """Queue a draw for the engine, and wake the engine."""
        self._arrived.append(draw)
        self.news.set()

    def _more(self, log: Log) -> list[Source] | End:
        """Answer new requests from the log if possible, and return a `Source` for each other.

        Returns `End` once the gateway is closing.
        """
        if not self._is_open():
            return End()
        sources = []
        while self._arrived:
            draw = self._arrived.popleft()
            if draw.call.id in log:
                self._settle(draw, log[draw.call.id], was_logged=True)
            else:
                source = replace(draw.asked.source, size=1, cells=[draw].__iter__)
                sources.append(replace(source, settle=self._settle))
        return sources

    def _unwanted(self) -> list[str]:
        """Return the ids of the calls whose clients have left since this was last asked."""
        return [self._left.popleft() for _ in range(len(self._left))]

    def _settle(self, cell: Cell, outcome: Settlement, was_logged: bool = False) -> None:
        """Pass a call's outcome from the engine's thread to the server's."""
        assert isinstance(cell, Draw)
        self.over_budget += isinstance(outcome, Refusal) and outcome.cause == "budget"
        cell.loop.call_soon_threadsafe(self._settled, cell, outcome, was_logged)

    def _settled(self, draw: Draw, outcome: Settlement, was_logged: bool) -> None:
        """Record a draw's outcome, and wake its client."""
        if draw.is_awaited and isinstance(outcome, Refusal) and outcome.cause == "unwanted":
            self._hand_in(draw)  # another client came just as the engine dropped it
            return
        del self._unsettled[draw.call.id]
        self._bytes -= len(draw.asked.body)
        draw.outcome, draw.was_logged = outcome, was_logged
        draw.changed.set()
        self._close(draw)

    def _close(self, draw: Draw) -> None:
        """Forget a delivered draw, or reset a failed one, once engine and client are done."""
        if draw.is_awaited or draw.outcome is None:
            return
        request = self._requests[draw.asked.key]
        if not isinstance(draw.outcome, ResponseRecord):
            request.open[draw.number] = None
        elif draw.is_delivered:
            del request.open[draw.number]
            self.replayed += draw.was_logged
