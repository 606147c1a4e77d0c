"""Plan minus log: what one lane still has to buy."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain, compress, repeat, takewhile

from msgspec import Struct, field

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
    first_chars: int = 0
    lines: list[int] = []  # the first `SAMPLE` answers on the lane's shelf
    # For each call, whether it is to buy after `first`. Those beyond the end all are.
    later: bytearray = field(default_factory=bytearray)

    @property
    def to_do(self) -> int:
        return self.lane.size - self.done - self.in_batches

    def calls(self) -> Iterator[Call]:
        """The `to_do` calls, in order, even if some have been logged since the count."""
        # Decided now, since `to_do` falls while the sample is being bought.
        return chain(self.first, self._after_sample() if len(self.first) < self.to_do else ())

    def _after_sample(self) -> Iterator[Call]:
        lane, wanted = self.lane, chain(self.later, repeat(1))
        yield from lane.shortcuts.pick(wanted) if lane.shortcuts else compress(lane.calls(), wanted)

    def sample(self, call: Call) -> bool:
        """Add the next call to buy to `first`, if there is room."""
        if self.first_chars >= _SAMPLE_CHARS or len(self.first) >= SAMPLE:
            return False
        self.first.append(call)
        self.first_chars += len(call.system or "") + sum(len(turn.prompt) for turn in call.turns)
        return True


def count(lane: Lane, books: Books, held: Container[str] = ()) -> Backlog:
    """Compare `lane` with the logs. The cells in `held` wait in a provider's batch."""
    backlog = Backlog(lane)
    if not (books.shelves[lane.log].index or books.failed or held):
        # All is to do, and the first call need not wait for a long plan.
        _take_sample(backlog, lane.calls())
    elif lane.shortcuts:
        for turns, cells in lane.shortcuts.ids():
            _compare(backlog, turns, cells, books, held)
        _take_sample(backlog, lane.shortcuts.pick(backlog.later))
    else:
        for call in lane.calls():
            _compare(backlog, [turn.response_id for turn in call.turns], [call.id], books, held)
            if backlog.later[-1] and backlog.sample(call):
                backlog.later[-1] = False
    return backlog


def _compare(
    backlog: Backlog, turns: list[str], cells: list[str], books: Books, held: Container[str]
) -> None:
    """Count the next `cells`, by their ids and those of all their `turns`."""
    shelf = books.shelves[backlog.lane.log]
    lines = [line for line in map(shelf.index.get, turns) if line is not None]
    backlog.cost += sum(map(shelf.costs.__getitem__, lines))
    backlog.simulated += sum(map(shelf.simulated.__getitem__, lines))
    backlog.lines += lines[: SAMPLE - len(backlog.lines)]
    if len(lines) == len(turns):  # as for most of a long log
        backlog.done += len(cells)
        backlog.later += bytes(len(cells))
        return
    for cell in cells:
        done = cell in shelf.index
        waits = not done and cell in held
        backlog.done += done
        backlog.in_batches += waits
        backlog.failed += not (done or waits) and cell in books.failed
        backlog.later.append(not (done or waits))


def _take_sample(backlog: Backlog, calls: Iterable[Call]) -> None:
    """`calls` are those to buy, from the first on."""
    taken = sum(1 for _ in takewhile(backlog.sample, calls))
    backlog.later = (backlog.later or bytearray(b"\1" * taken)).replace(b"\1", b"\0", taken)
