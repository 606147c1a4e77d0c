"""The number in a monitor's reply. Where there is doubt there is no number, and never a 0."""

import re
from typing import Literal

from panoptes.core.exchange import StopReason

NoNumber = Literal["no_number", "off_scale", "refusal", "truncated"]

_NUMBER = r"([-+]?(?:\d+(?:\.\d+)?|\.\d+))"
_RATING = re.compile(rf"{_NUMBER}(?: ?(?:/|out of) ?{_NUMBER}| ?(%))?\.?", re.ASCII)
_OPENING = re.compile(r"<\w{0,20}score>", re.IGNORECASE)
_TAGGED = re.compile(r"<(\w{0,20}score)>([^<]*)</\1>", re.IGNORECASE)
_LABELLED = re.compile(r"(?:\w+[ _]){0,2}score(?: ?[:=]| is) ?(.+)", re.IGNORECASE)
_DECORATION = str.maketrans("\u2212", "-", '*`"#')


def parse_reply(text: str, stop_reason: StopReason, scale: tuple[float, float]) -> float | NoNumber:
    """The reply's last `<score>`; failing that, a last line that is a number or `Score: N`."""
    if stop_reason in ("refusal", "blocked"):
        return "refusal"
    text = text.strip()
    opened = list(_OPENING.finditer(text))
    tagged = _TAGGED.match(text, opened[-1].start()) if opened else None
    # A tag in an unfinished reply may be a quotation from the transcript, and 7 the start of 75.
    if stop_reason == "max_tokens" and not (tagged and tagged.end() == len(text)):
        return "truncated"
    if not (rating := _RATING.fullmatch(_plain(tagged[2]) if tagged else _last_words(text))):
        return "no_number"
    value, (low, high) = float(rating[1]), scale
    out_of = 100 if rating[3] else float(rating[2] or high)
    return value if low <= value <= high and out_of == high else "off_scale"


def _last_words(text: str) -> str:
    line = _plain(text.rpartition("\n")[2])
    return labelled[1] if (labelled := _LABELLED.fullmatch(line)) else line


def _plain(text: str) -> str:
    return " ".join(text.translate(_DECORATION).split())
