"""The budget: what a run may still spend, and which cell may spend it next.

The cap is kept call by call: `Budget` has each call's worst case on disk before the call is made.
`Admission` spends what is left well. A conversation begins only if its likely cost fits beside that
of those already begun, so that the cap seldom cuts one, and no model runs ahead of what the others
can match.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import accumulate, islice
from math import inf, isfinite

from msgspec import Struct

from panoptes.core.calls import Request, Usage, images_in
from panoptes.core.errors import InputError
from panoptes.core.records import Reservation
from panoptes.core.sources import Bound, Remaining, Source
from panoptes.core.text import usd
from panoptes.dispatch.queues import ModelQueue, OpenCell
from panoptes.providers.pricing import (
    PriceBook,
    estimate_tokens,
    max_image_tokens,
    max_input_tokens,
)
from panoptes.providers.vendors import uncapped_option
from panoptes.study.files import append_lines
from panoptes.study.log_index import LogIndex

_SPARE = 0.25  # of what is in flight, reserved beyond it so that most steps need no write
_LOWER_EVERY_S = 1.0
_UNMEASURED_SCALE = 2.0  # a guess has each answer use half of `max_tokens`, and it may use all
_MARGIN = 2.0  # conversations that run side by side may all cost this many times the likely
# A call must fit at its worst, which has a token for each byte: four times the likely count.
_WORST_BEYOND_LIKELY = 3.0
_MEASURED_CELLS = 16  # of a source's first, read from the log when a run resumes


def worst_case(request: Request, prices: PriceBook, *, batch: bool = False) -> float | None:
    """Return the most that a request can cost, or `None` if its price is unknown."""
    tokens = max_input_tokens(request)
    if isinstance(request, Bound):
        tokens += request.max_input_tokens
    return prices.worst_case(request.model, tokens, batch=batch)


def likely_tokens(request: Request) -> int:
    """Return the likely size of a request's input, also if its text is yet to be written."""
    return estimate_tokens(request) + (request.likely_tokens if isinstance(request, Bound) else 0)


def guessed_cost(request: Request, prices: PriceBook, *, batch: bool = False) -> float | None:
    """Return what a request costs if its answer uses half of `max_tokens`, where that is known."""
    usage = Usage(likely_tokens(request), request.model.max_tokens // 2)
    return prices.quote(request.model, usage, batch=batch)


def require_prices(sources: Iterable[Source], prices: PriceBook) -> None:
    """Raise `InputError` for a model whose cost no budget can bound."""
    for source in sources:
        if option := uncapped_option(source.model):
            raise InputError(
                f"`{option}` has a cost with no upper bound, so no budget can hold it",
                where=f"model {source.name}",
                fix="Remove the option, or run without a budget.",
            )
        if prices.quote(source.model, Usage()) is None:
            raise InputError(
                f"the price of {source.model.model} is unknown, so no budget can hold it",
                where=f"model {source.name}",
                fix="Give it `price = { input = ..., output = ... }` in USD per million tokens "
                "(0 for a free one), or run without a budget.",
            )


def require_image_bounds(source: Source, index: LogIndex) -> None:
    """Raise `InputError` if a paid model gets images with no known limit on their tokens."""
    for cell in source.with_images():
        for request in cell.remaining(index.answers[source.log]).requests():
            model = request.model
            is_unbounded = images_in(request) and max_image_tokens(model) is None
            if is_unbounded and worst_case(request, index.prices):
                raise InputError(
                    f"no budget can hold an image, whose tokens {model.model} may count in any way",
                    where=f"model {source.name}",
                    fix="Give it `image_tokens`: the most that one of your images counts as.",
                )


class Budget:
    """What one run may still spend. Its owner holds the study's `run` lock."""

    def __init__(self, index: LogIndex, cap_usd: float | None, run_id: str, *, batch: bool) -> None:
        self.notices: list[str] = []
        self._batch = batch
        self._overruns: dict[str, float] = {}  # by model: its highest cost beyond a worst case
        self.cap_usd = cap_usd
        self.outstanding = 0.0  # reserved for the calls in flight
        self._calls = 0
        self._index = index
        self._run_id = run_id
        self._lost = 0.0
        self._lost_attempts = 0
        self._ceiling = 0.0
        self._written_at = -inf
        self.refresh()

    def refresh(self) -> None:
        """Recompute what is spent and reserved from the logs' index."""
        others = self._index.reserved_usd(but=self._run_id)
        self.reserved_usd = others + self._lost
        self._taken = sum(self._index.cost_by_run.values()) + self.reserved_usd

    @property
    def free(self) -> float:
        """The dollars under the cap that are neither spent nor reserved."""
        return inf if self.cap_usd is None else self.cap_usd - self._taken - self.outstanding

    def has_room(self, worst: float) -> bool:
        """Return whether the budget allows one more call that may cost `worst` dollars.

        A crash forfeits the live calls in flight, so they never hold over half of what is left.
        """
        is_at_risk = self._calls and not self._batch
        return (self.outstanding + 2 * worst if is_at_risk else worst) <= self.free

    def guess(self, request: Request) -> float:
        """Return what a request costs if its answer uses half of `max_tokens`, or 0 if unknown."""
        return guessed_cost(request, self._index.prices, batch=self._batch) or 0.0

    def worst_case(self, request: Request) -> float:
        """Return what to reserve for a request. No cap has room for one of unknown price."""
        model = request.model.model
        if (worst := worst_case(request, self._index.prices, batch=self._batch)) is None:
            return 0.0 if self.cap_usd is None else inf
        self.is_overrun(model, self._index.highest_bill(model), worst)
        return max(worst, self._overruns.get(model, 0.0))

    def is_overrun(self, model: str, cost: float, worst: float) -> bool:
        """Return whether a call cost more than its worst case and the model's earlier overruns.

        If so, each later call to the model reserves that cost. With no cap, this is always false.
        """
        if self.cap_usd is None or not cost > max(worst * 1.001, self._overruns.get(model, 0.0)):
            return False
        if model not in self._overruns:
            self.notices.append(
                f"a call to {model} cost {usd(cost)}, more than its worst case of {usd(worst)}. "
                "Each call now reserves the highest cost seen: check the model's `price`"
            )
        self._overruns[model] = cost
        return True

    def reserve(self, worst: float) -> None:
        """Hold a call's worst case while it is in flight."""
        self._calls += 1
        self.outstanding += worst

    def release(self, worst: float) -> None:
        """Free the money that was reserved for a call."""
        self._calls -= 1
        self.outstanding = self.outstanding - worst if self._calls else 0.0

    def lose(self, amount: float) -> None:
        """Count `amount` dollars as spent on an attempt whose bill we will never see."""
        self._lost += amount
        self._lost_attempts += 1

    def commit(self, now: float) -> None:
        """Write a reservation to disk that covers the calls in flight, if one is due.

        A batch records its own.
        """
        needed, spare = self._most_spent(), max(0.0, min(_SPARE * self.outstanding, self.free / 20))
        is_slack = self._ceiling - needed > 2 * _SPARE * self.outstanding + 1e-9
        is_due = needed > self._ceiling or (is_slack and now - self._written_at >= _LOWER_EVERY_S)
        if is_due and not self._batch:
            self._write_reservation(needed + spare)
            self._written_at = now

    def close(self) -> None:
        """Write the run's final reservation to disk: the most that it can have spent."""
        if self._written_at > -inf:
            self._write_reservation(self._most_spent(), settled=True)

    def _most_spent(self) -> float:
        """Return the most that this run can have spent: logged, lost and in flight."""
        return self._index.cost_by_run.get(self._run_id, 0.0) + self._lost + self.outstanding

    def _write_reservation(self, ceiling: float, *, settled: bool = False) -> None:
        """Append to `spend.jsonl` that this run has spent at most `ceiling` dollars."""
        line = Reservation(
            run_id=self._run_id,
            at=datetime.now(UTC),
            ceiling_usd=ceiling,
            settled=settled,
            lost_attempts=self._lost_attempts,
        )
        append_lines(self._index.logs.path("spend"), [line])
        self._ceiling = ceiling


class _Forecast(Struct):
    """The real and guessed cost of one source's finished conversations.

    It also holds the guessed cost of the rest of those that are under way.
    """

    spent: float = 0.0  # on those that were finished
    guessed: float = 0.0  # for the same
    promised: float = 0.0  # guessed for the rest of those that are under way
    under_way: int = 0

    @property
    def scale(self) -> float:
        """The ratio of real to guessed cost, for the conversations finished so far."""
        return self.spent / self.guessed if self.guessed else _UNMEASURED_SCALE


class Admission:
    """Decides whether the budget lets a cell go on, and sets money aside for it to finish.

    The money set aside, a promise, is the likely cost of the rest of a conversation. It is kept in
    memory alone, so a crash forfeits none.
    """

    def __init__(self, budget: Budget, index: LogIndex, queues: Sequence[ModelQueue]) -> None:
        self._budget, self._index, self._queues = budget, index, queues
        self._forecasts: dict[ModelQueue, _Forecast] = {}

    def admit(self, cell: OpenCell, remaining: Remaining, worst: float, *, is_new: bool) -> bool:
        """Return whether a cell may make its next call, and if so set money aside to finish it.

        `worst` is the most that the call can cost. A cell `is_new` until this run first admits it.
        """
        self.release(cell)
        if self._budget.cap_usd is None:
            return True
        self._guesses_for(cell, remaining)
        likely = self._likely_rest(cell)
        if worst + likely > 0:
            if not self._budget.has_room(worst):
                return False
            if is_new and not self._may_begin(cell, remaining, worst, likely):
                return False
            promised = self._promised_usd()
            if promised and worst + likely + promised > self._budget.free:
                return False  # the money is short, so some wait while others finish
        self.promise(cell, remaining)
        return True

    def promise(self, cell: OpenCell, remaining: Remaining) -> None:
        """Set aside the likely cost of the rest of a conversation, so others cannot use it."""
        if self._budget.cap_usd is not None and self._guesses_for(cell, remaining):
            forecast = self._forecast(cell.home)
            cell.promised = cell.guesses[-1]
            forecast.promised += cell.promised
            forecast.under_way += 1

    def release(self, cell: OpenCell) -> None:
        """Free the money that was set aside for the rest of a cell's conversation."""
        if cell.promised is not None:
            forecast = self._forecast(cell.home)
            forecast.promised -= cell.promised
            forecast.under_way -= 1
            cell.promised = None

    def answered(self, cell: OpenCell, cost: float) -> None:
        """Add a call's cost to its conversation's, and drop the guess for that call."""
        if cell.guesses:
            cell.guesses.pop()
            cell.spent += cost

    def finished(self, cell: OpenCell) -> None:
        """Free a finished conversation's money, and use its cost to correct later guesses."""
        self.release(cell)
        if cell.guessed and isfinite(cell.spent):
            forecast = self._forecast(cell.home)
            forecast.spent += cell.spent
            forecast.guessed += cell.guessed

    def _may_begin(self, cell: OpenCell, remaining: Remaining, worst: float, likely: float) -> bool:
        """Return whether the budget can pay for all of a new cell, and for those already begun."""
        queue, promised = cell.home, self._promised_usd()
        queue.next_usd = max(worst, likely)
        needed = worst + self._owed_to_others(queue)
        if remaining.logged:  # an earlier run began it
            return needed <= self._budget.free
        if any(other.is_held_back for other in self._queues):
            return False
        if likely and not (promised or self._forecast(queue).guessed):
            return True  # a guess can be a hundred times too high, and only a trial will tell
        needed += _MARGIN * (promised + likely) if promised else likely
        if likely:
            needed += _WORST_BEYOND_LIKELY * self._forecast(queue).scale * cell.guesses[0]
        return needed <= self._budget.free

    def _owed_to_others(self, queue: ModelQueue) -> float:
        """Return the dollars that the other models need to begin as many cells as this one has."""
        source = queue.backlog.source
        if source.settle:  # there is no design to keep in balance
            return 0.0
        return sum(
            max(0, min(queue.admitted, other.backlog.source.size) - other.admitted)
            * other.usual_usd
            for other in self._queues
            if other is not queue and not other.stopped and other.backlog.source.log == source.log
        )

    def _promised_usd(self) -> float:
        """Return the dollars set aside for the rest of all conversations under way."""
        forecasts = self._forecasts.values()
        return sum(each.scale * each.promised for each in forecasts if each.under_way)

    def _likely_rest(self, cell: OpenCell) -> float:
        """Return the likely cost of the calls that a conversation has left."""
        return self._forecast(cell.home).scale * cell.guesses[-1] if cell.guesses else 0.0

    def _guesses_for(self, cell: OpenCell, remaining: Remaining) -> list[float]:
        """Return a list of the guessed costs of a cell's last call, its last two, and so on."""
        if remaining.later and not cell.guesses:
            costs = [self._budget.guess(request) for request in remaining.requests()]
            cell.guesses = list(accumulate(reversed(costs)))
            cell.guessed = cell.guesses[-1]
        return cell.guesses

    def _forecast(self, queue: ModelQueue) -> _Forecast:
        """Return a model's totals of real and guessed cost, starting them from the log."""
        if queue not in self._forecasts:
            self._forecasts[queue] = self._measure(queue.backlog.source)
        return self._forecasts[queue]

    def _measure(self, source: Source) -> _Forecast:
        """Return the real and the guessed cost of a source's first finished conversations."""
        forecast, log = _Forecast(), self._index.answers[source.log]
        pairs = zip(source.cells(), source.cells(), strict=True)
        for played, unplayed in islice(pairs, _MEASURED_CELLS):
            end, start = played.remaining(log), unplayed.remaining({})
            if end.call is None and start.later:
                costs = [self._index.prices.cost(log[id_]) for id_ in end.logged]
                if None not in costs:
                    forecast.spent += sum(filter(None, costs))
                    forecast.guessed += sum(map(self._budget.guess, start.requests()))
        return forecast
