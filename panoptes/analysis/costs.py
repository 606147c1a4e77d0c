"""What the reported responses cost, and what coding them cost."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from panoptes.analysis.dataset import Dataset
from panoptes.core.records import Receipt, ResponseRecord
from panoptes.providers.pricing import PriceBook


class Cost(Struct, frozen=True):
    """`usd` is the sum over the calls that have a price, and `unpriced` counts the others."""

    name: str
    role: str
    calls: int
    input_tokens: int
    output_tokens: int
    usd: float
    unpriced: int


def costs(data: Dataset) -> list[Cost]:
    groups: dict[tuple[str, str], list[Receipt | ResponseRecord]] = defaultdict(list)
    for answer in data.answers:
        role = "imported" if answer.record.origin == "imported" else "subject"
        groups[answer.name, role].append(answer.record)
    for receipt in data.study.logs.receipts("coders"):
        groups[receipt.model, "coder"].append(receipt)
    prices = PriceBook(data.study.prices)
    return [_total(name, role, calls, prices) for (name, role), calls in groups.items()]


def _total(
    name: str, role: str, calls: Sequence[Receipt | ResponseRecord], prices: PriceBook
) -> Cost:
    usages = [call.usage for call in calls if call.usage]
    known = [cost for cost in map(prices.cost, calls) if cost is not None]
    tokens = sum(u.input_tokens for u in usages), sum(u.output_tokens for u in usages)
    return Cost(name, role, len(calls), *tokens, sum(known), len(calls) - len(known))
