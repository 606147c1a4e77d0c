"""Plan minus log: what one lane still has to buy."""

from collections.abc import Container, Iterator
from itertools import islice

from msgspec import Struct

from panoptes.core.calls import Call, Lane
from panoptes.dispatch.books import Books

SAMPLE = 1000
_SAMPLE_CHARS = 4_000_000  # a monitor's prompt can hold a whole transcript


class Backlog(Struct):
    lane: Lane
    done: int = 0
    failed: int = 0  # not done, and given up on by an earlier run
    in_batches: int = 0
    cost: float = 0.0  # NaN is unknown
    simulated: int = 0
    first: list[Call] = []  # a sample: the first calls to buy
    lines: list[int] = []  # the first `SAMPLE` answers on the lane's shelf
    passed: int = 0  # how many of the lane's calls `first` was taken from
    counted: int = 0  # how many lines the shelf had

    @property
    def to_do(self) -> int:
        return self.lane.size - self.done - self.in_batches

    def calls(self, books: Books, held: Container[str] = ()) -> Iterator[Call]:
        """The `to_do` calls, in order, even if some have been logged since the count."""
        yield from self.first
        if len(self.first) < self.to_do:
            shelf, counted = books.shelves[self.lane.log], self.counted
            for call in islice(self.lane.calls(), self.passed, None):
                if shelf.index.get(call.id, counted) >= counted and call.id not in held:
                    yield call


def count(lane: Lane, books: Books, held: Container[str] = ()) -> Backlog:
    """Compare `lane` with the logs. The cells in `held` wait in a provider's batch."""
    shelf = books.shelves[lane.log]
    backlog = Backlog(lane, counted=len(shelf.costs))
    untouched = not (shelf.index or books.failed or held)
    find, costs, simulated, lines = shelf.index.get, shelf.costs, shelf.simulated, backlog.lines
    room = _SAMPLE_CHARS
    for position, call in enumerate(lane.calls(), 1):
        line = None
        for turn in call.turns:
            if (line := find(turn.response_id)) is not None:
                backlog.cost += costs[line]
                backlog.simulated += simulated[line]
                if len(lines) < SAMPLE:
                    lines.append(line)
        if line is not None:
            backlog.done += 1
        elif call.id in held:
            backlog.in_batches += 1
        else:
            backlog.failed += call.id in books.failed
            if room > 0 and len(backlog.first) < SAMPLE:
                backlog.first.append(call)
                backlog.passed = position
                room -= len(call.system or "") + sum(len(turn.prompt) for turn in call.turns)
            elif untouched:
                break  # the rest is all to do, and the first call need not wait for a long plan
    return backlog
