"""The budget. Each attempt's worst case is on disk before the attempt is made."""

from collections.abc import Iterable
from datetime import UTC, datetime
from math import inf, isnan

from panoptes.core.calls import Call, Lane
from panoptes.core.errors import InputError
from panoptes.core.exchange import ModelRequest, Usage
from panoptes.core.records import Reservation, SpendLine
from panoptes.dispatch.books import Books
from panoptes.providers.options import uncapped_option
from panoptes.providers.pricing import PriceBook, most_tokens
from panoptes.study.logs.durable import append_lines
from panoptes.study.logs.reader import Tail


def reserved_usd(books: Books) -> float:
    """What may have been spent beyond the logged answers: lost replies, and calls under way."""
    ceilings = {
        line.run_id: line.ceiling_usd
        for line in Tail[SpendLine](books.logs.path("spend"), SpendLine).read()
        if isinstance(line, Reservation)
    }
    beyond = (ceiling - books.cost_by_run.get(run, 0.0) for run, ceiling in ceilings.items())
    return sum((amount for amount in beyond if amount > 1e-9), 0.0)


def worst_cases(
    call: Call, answers: tuple[str, ...], prices: PriceBook, *, batch: bool = False
) -> dict[str, float]:
    """The most that each unanswered turn can cost, by its id. Empty if the price is unknown."""
    worst: dict[str, float] = {}
    messages: list[str] = []
    for index, turn in enumerate(call.turns):
        messages.append(turn.prompt)
        if index >= len(answers):
            request = ModelRequest(call.model, tuple(messages), call.system, turn.schema)
            # Sent back as input, an answer can take more tokens than it was written in.
            tokens = most_tokens(request) + 2 * call.model.max_tokens * len(worst)
            if (usd := prices.worst_case(call.model, tokens, batch=batch)) is None:
                return {}
            worst[turn.response_id] = usd
        messages.append(answers[index] if index < len(answers) else "")
    return worst


def demand_prices(lanes: Iterable[Lane], prices: PriceBook) -> None:
    for lane in lanes:
        if option := uncapped_option(lane.model):
            raise InputError(
                f"`{option}` has a cost with no upper bound, so no budget can hold it",
                where=f"model {lane.name}",
                fix="Remove the option, or run without a budget.",
            )
        if prices.quote(lane.model, Usage()) is None:
            raise InputError(
                f"the price of {lane.model.model} is unknown, so no budget can hold it",
                where=f"model {lane.name}",
                fix="Give it `price = { input = ..., output = ... }` in USD per million tokens "
                "(0 for a free one), or run without a budget.",
            )


class Ledger:
    """One run's share of the budget. Its owner holds the study's `run` lock."""

    def __init__(self, books: Books, budget_usd: float | None, run_id: str) -> None:
        self._books = books
        self._budget = inf if budget_usd is None else budget_usd
        self._run_id = run_id
        self._reserved_before = reserved_usd(books)
        self._before = sum(books.cost_by_run.values()) + self._reserved_before
        self._ceiling = 0.0
        self._spent = 0.0
        self._lost = 0.0
        self._lost_attempts = 0
        self.outstanding = 0.0

    @property
    def free(self) -> float:
        return self._budget - self._before - self._spent - self._lost - self.outstanding

    @property
    def reserved_usd(self) -> float:
        return self._reserved_before + self._lost

    def reserve(self, usd: float) -> None:
        self.outstanding += usd

    def settle(self, reserved: float, cost: float = 0.0) -> None:
        """Replace a reservation by what was spent. An unknown cost stays at its worst case."""
        self.outstanding = max(0.0, self.outstanding - reserved)
        if isnan(cost):
            self._lost += reserved
        else:
            self._spent += cost

    def lose(self, reserved: float) -> None:
        """Keep the reservation of an attempt whose bill we will never see."""
        self.outstanding = max(0.0, self.outstanding - reserved)
        self._lost += reserved
        self._lost_attempts += 1

    def commit(self) -> None:
        """Make the reservations durable. A block to spare saves most of the writes."""
        needed = self._spent + self._lost + self.outstanding
        if needed > self._ceiling:
            self._write(needed + max(0.0, min(self.outstanding / 2, self.free / 20)))

    def close(self) -> None:
        if self._ceiling:
            self._write(self._spent + self._lost + self.outstanding, settled=True)

    def _write(self, ceiling: float, *, settled: bool = False) -> None:
        line = Reservation(
            run_id=self._run_id,
            at=datetime.now(UTC),
            ceiling_usd=ceiling,
            settled=settled,
            lost_attempts=self._lost_attempts,
        )
        append_lines(self._books.logs.path("spend"), [line])
        self._ceiling = ceiling
