"""Choosing the next requests within the budget, and packing them into batches."""

import heapq
from collections.abc import Container, Iterator, Sequence
from secrets import token_hex

from msgspec import Struct, field

from panoptes.core.calls import Call
from panoptes.core.exchange import ModelRequest
from panoptes.dispatch.batches.journal import Order
from panoptes.dispatch.batches.lanes import BatchLane
from panoptes.dispatch.books import Books
from panoptes.providers.batches import BatchClient

MAX_BYTES = 64_000_000  # a batch is built in memory, and sent again whole if the upload fails


class Crate(Struct):
    """A batch that is being filled."""

    client: BatchClient
    token: str = field(default_factory=lambda: token_hex(8))
    lines: list[bytes] = []
    orders: list[Order] = []
    size: int = 0
    worst_usd: float = 0.0

    def add(self, order: Order, request: ModelRequest, worst_usd: float, most: float) -> bool:
        """Say whether it fitted. One request always does: the provider can refuse it."""
        line = self.client.line(self.token, len(self.lines), request)
        too_many = len(self.lines) >= min(most, self.client.most_requests)
        too_big = self.size + len(line) + 1 > min(MAX_BYTES, self.client.most_bytes)
        if self.lines and (too_many or too_big):
            return False
        self.lines.append(line)
        self.orders.append(order)
        self.size += len(line) + 1
        self.worst_usd += worst_usd
        return True


def due(
    lanes: Sequence[BatchLane], books: Books, held: Container[str]
) -> Iterator[tuple[BatchLane, Call]]:
    """The cells whose next turn can be asked now.

    The lanes advance together through their plans, so wherever the budget ends this, every
    model has got equally far, and cells that are under way come before new ones.
    """
    merged = heapq.merge(*(_due(each, books, held) for each in lanes), key=lambda item: item[0])
    return ((lane, call) for _, lane, call in merged)


def _due(
    run: BatchLane, books: Books, held: Container[str]
) -> Iterator[tuple[float, BatchLane, Call]]:
    for position, call in enumerate(run.lane.calls(), 1):
        if run.stopped:
            return
        turns = (turn.response_id for turn in call.turns)
        if books.has(call) or any(turn in held or turn in run.failed for turn in turns):
            continue
        if run.may_ask(call):
            yield position / run.lane.size, run, call
