"""Words for messages: what was probably meant, what there is to choose from, and how many."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice
from unicodedata import normalize

_MAX_COMPARED = 5_000
_DASHES = str.maketrans(dict.fromkeys("\N{HYPHEN}\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}", "-"))


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    """Return a sentence that suggests the known name closest to `word`, if one is close."""
    by_fold = {name.casefold(): name for name in islice(known, _MAX_COMPARED)}
    close = get_close_matches(word.casefold()[:200], by_fold, n=1, cutoff=0.7)
    return f'Did you mean "{by_fold[close[0]]}"?' if close else None


def lookalikes(texts: Iterable[str]) -> tuple[str, str] | None:
    """Return two texts that differ only in capitals, spaces, dashes or a last full stop."""
    seen: dict[str, str] = {}
    for text in texts:
        plain = "".join(normalize("NFKC", text).casefold().split()).removesuffix(".")
        if (first := seen.setdefault(plain.translate(_DASHES), text)) != text:
            return first, text
    return None


def listed(names: Collection[str], most: int = 12) -> str:
    """Join up to `most` names with commas, and say how many more there are."""
    shown = ", ".join(clipped(name, 40) for name in islice(names, most))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def choose_from(word: str, known: Collection[str]) -> str:
    """Return the fix for an unknown `word`: the closest known name, or a list of them."""
    if not known:
        return "There are none to choose from."
    return did_you_mean(word, known) or f"Choose from: {listed(known)}."


def clipped(text: str, most: int = 60) -> str:
    """Shorten a text to `most` characters, ending it with "..." if it was longer."""
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def usd(amount: float | None) -> str:
    """Format an amount of dollars, so that a small cost never reads as zero."""
    if amount is None:
        return "unknown"
    if 0 < amount < 0.00005:  # which would round to free
        return "<$0.0001"
    return f"${amount:,.2f}" if amount >= 1 or amount == 0 else f"${amount:.4f}"


def duration(seconds: float | None) -> str:
    """Format a length of time in seconds, minutes or hours, whichever suits it."""
    if seconds is None:
        return "unknown"
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{round(seconds / 60)} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
