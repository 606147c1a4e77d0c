"""Words for messages: what was probably meant, what there is to choose from, and how many."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice
from unicodedata import normalize

_MAX_COMPARED = 5_000


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    by_fold = {name.casefold(): name for name in islice(known, _MAX_COMPARED)}
    close = get_close_matches(word.casefold()[:200], by_fold, n=1, cutoff=0.7)
    return f'Did you mean "{by_fold[close[0]]}"?' if close else None


def lookalikes(texts: Iterable[str]) -> tuple[str, str] | None:
    """Two different texts that are one but for capitals, spaces or a last full stop."""
    seen: dict[str, str] = {}
    for text in texts:
        plain = "".join(normalize("NFKC", text).casefold().split()).removesuffix(".")
        if (first := seen.setdefault(plain, text)) != text:
            return first, text
    return None


def listed(names: Collection[str], most: int = 12) -> str:
    shown = ", ".join(clipped(name, 40) for name in islice(names, most))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def choose_from(word: str, known: Collection[str]) -> str:
    """The fix for a `word` that is not among the `known` ones."""
    if not known:
        return "There are none to choose from."
    return did_you_mean(word, known) or f"Choose from: {listed(known)}."


def clipped(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def usd(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    if 0 < amount < 0.00005:  # which would round to free
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 1 or amount == 0 else f"${amount:.4f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    minutes, hours = round(seconds / 60), seconds / 3600
    return (
        f"{seconds:.0f} s" if seconds < 90 else f"{minutes} min" if hours < 2 else f"{hours:.1f} h"
    )
