"""What each source still has to buy, as the engine counts it during a run."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, compress, islice, repeat

import numpy as np
from msgspec import Struct, field

from panoptes.core.records import Failure
from panoptes.core.sources import Cell, Remaining, Source
from panoptes.study.log_index import ORIGINS, LogIndex
from panoptes.study.placement import Placement, State

SAMPLE = 1000


class Backlog(Struct):
    """One source, compared with the logs. The counts are of cells."""

    source: Source
    done: int = 0
    ended_early: Counter[str] = field(default_factory=Counter)  # of those, by reason
    failures: dict[str, Failure] = {}  # of the calls that its cells need next, by their ids
    in_batches: dict[str, Cell] = {}  # by the id of the call that waits there
    cost: float = 0.0  # NaN is unknown
    simulated: int = 0
    lines: list[int] = []  # the source's first `SAMPLE` answers in the log
    # For each cell, whether it is to buy. Those beyond the end all are.
    wanted: bytearray = field(default_factory=bytearray)

    @property
    def to_do(self) -> int:
        return self.source.size - self.done - len(self.in_batches)

    @property
    def failed_by_cause(self) -> Counter[str]:
        """The cells that some run gave up on, and that no answer has mended since."""
        return Counter(failure.cause for failure in self.failures.values() if failure.is_final)

    def cells(self) -> Iterator[Cell]:
        """The `to_do` cells, in order, even if some have been logged since the count."""
        source, wanted = self.source, chain(self.wanted, repeat(1))
        if not self.to_do:
            return iter(())
        return (
            source.shortcuts.pick(wanted) if source.shortcuts else compress(source.cells(), wanted)
        )

    def finish(self, remaining: Remaining) -> None:
        """Count a cell that has no call left."""
        self.done += 1
        if remaining.ended_early:
            self.ended_early[remaining.ended_early] += 1

    def sample(self) -> Iterator[Cell]:
        return islice(self.cells(), min(self.to_do, SAMPLE))


def backlog_of(source: Source, index: LogIndex, batched: Collection[str] = ()) -> Backlog:
    """Compare a source with the logs. `batched` has the calls that wait in a provider's batch."""
    placed, answers = Placement(source, index, batched), index.answers[source.log]
    origins = np.asarray(answers.origins)[placed.rows]
    return Backlog(
        source,
        done=placed.count(State.DONE, State.ENDED),
        ended_early=Counter(placed.ended.values()),
        failures={failure.response_id: failure for failure in placed.failures.values()},
        in_batches=placed.in_batches,
        cost=answers.cost_of(placed.rows),
        simulated=int((origins == ORIGINS["simulated"]).sum()),
        lines=placed.rows[:SAMPLE].tolist(),
        wanted=bytearray(np.frombuffer(placed.states, np.uint8) <= State.FAILED),
    )
