"""Logging the results of a batch that has ended. Doing so twice logs nothing twice."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct, field
from msgspec.structs import replace

from panoptes.core.exchange import ModelResponse
from panoptes.core.records import BatchOutcome, Failure, Outcome, ResponseRecord
from panoptes.dispatch.batches.journal import Batch, Journal, Order
from panoptes.dispatch.turns import record_of
from panoptes.providers.batches import BatchClient
from panoptes.providers.batching.states import BatchState, Result
from panoptes.providers.errors import CallError
from panoptes.providers.pricing import PriceBook
from panoptes.study.logs.writer import LogWriter

_AT_ONCE = 2000
_OUTCOMES: dict[str, Outcome] = {
    "stop_model": "model_stopped",
    "stop_provider": "provider_stopped",
}


class Harvest(Struct):
    answered: int = 0
    spent_usd: float = 0.0  # a bill that we cannot see counts at its worst case
    failed: set[str] = set()  # response ids
    counts: Counter[str] = field(default_factory=Counter)  # of failures, by cause
    errors: dict[str, CallError] = {}  # the first of each cause


def collect(
    batch: Batch, state: BatchState, client: BatchClient, journal: Journal, writer: LogWriter
) -> Harvest:
    """Log every result, then close the batch. A `CallError` leaves it open, to try again."""
    intent, orders = batch.intent, journal.orders(batch)
    prices = PriceBook({intent.model.model: intent.model.price} if intent.model.price else {})
    harvest = Harvest()
    results = _one_each(client.results(state, intent.token), len(orders))
    while True:
        records: list[ResponseRecord] = []
        failures: list[Failure] = []
        try:
            for position, outcome in islice(results, _AT_ONCE):
                order = orders[position]
                if isinstance(outcome, ModelResponse):
                    records.append(_record(batch, order, outcome))
                    cost = prices.cost(records[-1])
                else:
                    failures.append(failure_of(batch, order, outcome))
                    harvest.failed.add(order.response_id)
                    harvest.counts[outcome.cause] += 1
                    harvest.errors.setdefault(outcome.cause, outcome)
                    cost = None if outcome.maybe_billed else 0.0
                harvest.spent_usd += order.worst_usd if cost is None else cost
        finally:  # what came before a download broke is kept
            writer.append(intent.log, records)
            writer.append_failures(failures)
        if not (records or failures):
            break
        harvest.answered += len(records)
    ending: BatchOutcome = "cancelled" if "cancelled" in harvest.counts else "collected"
    journal.close(batch, ending, harvest.answered, harvest.spent_usd)
    return harvest


def failure_of(batch: Batch, order: Order, error: CallError) -> Failure:
    intent, call = batch.intent, order.call
    return Failure(
        failure_id=f"{intent.token}-{order.response_id}",
        response_id=order.response_id,
        cell_id=call.id,
        log=call.log,
        vignette_id=call.vignette_id,
        model=call.model.model,
        outcome="again" if error.cause == "cancelled" else _OUTCOMES.get(error.action, "failed"),
        cause=error.cause,
        message=str(error),
        fix=error.fix,
        status=error.status,
        maybe_billed=error.maybe_billed,
        run_id=intent.run_id,
        run_at=intent.at,
    )


def _record(batch: Batch, order: Order, answer: ModelResponse) -> ResponseRecord:
    record = record_of(order.call, order.turn, answer, batch.intent.run_id, batch_id=batch.id)
    # The writer knows an answer that it is handed again by its time, so that must not be "now".
    return replace(record, run_at=batch.intent.at)


def _one_each(results: Iterator[Result], size: int) -> Iterator[Result]:
    missing = set(range(size))
    for position, outcome in results:
        if position in missing:
            missing.remove(position)
            yield position, outcome
    for position in sorted(missing):
        yield position, CallError("retry", "no_result", "the batch ended with no word of this cell")
