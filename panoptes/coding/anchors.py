"""Checking that a code's anchor is a quote from the response.

The page's `quotes.js` does the same.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import accumulate

from panoptes.core.codebook import Code, Codebook, Value
from panoptes.core.text import clipped

# Scripts that put no space between words: each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_LETTER = f"[^\\W_{_UNSPACED}]"
_WORD = re.compile(f"[{_UNSPACED}]|{_LETTER}+")
_KOREAN = re.compile("[\uac00-\ud7a3]")
_GAP = re.compile(r"\.\s?\.\s?\.|(?i:\[masked\])|\bMASKED\b")
# In the log, a prefix or an ending that is joined to a mask is part of the hidden word.
_MASK_AND_AFFIXES = re.compile(rf"{_LETTER}{{0,8}}\[MASKED\]{_LETTER}{{0,8}}")
_UNRENDERED = re.compile(r"(?<=\])\([^()\s]{1,2000}\)|^[ \t]{0,16}\d{1,3}[.)](?=\s)", re.MULTILINE)
_LONG = 12  # letters: a passage this long is no accident, even if it was cut within a word


def quotes(anchor: str, response: str) -> bool:
    """Return whether the words of `anchor` stand in `response`, together and in order.

    Case, spacing and punctuation, and so Markdown, are ignored. An ellipsis or a mask may stand
    for any passage.
    """
    anchor = anchor.strip()
    if len(anchor) >= _LONG and anchor in response:
        return True
    pieces = _pieces(anchor)
    if not pieces:  # an emoji, say
        return bool(anchor) and anchor in response
    return _stand_in(pieces, response) or (
        "[MASKED]" in anchor and _stand_in(_pieces(_MASK_AND_AFFIXES.sub("...", anchor)), response)
    )


def check_anchors(
    codebook: Codebook, codes: Mapping[str, Value], anchors: Mapping[str, str], response: str
) -> Iterator[tuple[Code, str]]:
    """Yield each code whose supporting quote is missing or not in `response`, with the reason.

    The reason never repeats `response`, which is the text before masking.
    """
    for code in codebook.codes:
        if not code.anchor or code.name not in codes or not code.needs_anchor(codes[code.name]):
            continue
        anchor = anchors.get(code.name, "")
        if not response.strip():
            continue  # there is nothing to quote
        if not anchor:
            yield code, f"this is empty, but {code.name} needs a quote from the response."
        elif not quotes(anchor, response):
            fix = "Copy its own words; ... may stand for a gap."
            yield code, f'"{clipped(anchor)}" is not in the response. {fix}'


def _pieces(anchor: str) -> list[str]:
    """Split a quote at its ellipses and masked names, and return each piece's text.

    A piece is its words in lower case, joined with no spaces or punctuation.
    """
    passages = _GAP.split(unicodedata.normalize("NFKC", anchor))
    return [piece for passage in passages if (piece := "".join(_words(passage)))]


def _stand_in(pieces: list[str], response: str) -> bool:
    """Return whether `pieces` are in a response, as it was written or as Markdown shows it."""
    if not pieces:
        return False
    return _in_order(pieces, response) or _in_order(pieces, _UNRENDERED.sub("", response))


def _words(text: str) -> list[str]:
    """Return the words of a text in lower case, without its punctuation."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _in_order(pieces: list[str], response: str) -> bool:
    """Return whether a response holds the pieces in order, a short one as whole words."""
    words = _words(response)
    letters = "".join(words)
    edges = set(accumulate(map(len, words), initial=0))

    def is_whole(start: int, end: int) -> bool:
        """Return whether a span is of whole words. A quote may leave off a Korean particle."""
        return start in edges and (end in edges or bool(_KOREAN.match(letters, end)))

    end = 0
    for piece in pieces:
        start = letters.find(piece, end)
        while start >= 0 and len(piece) < _LONG and not is_whole(start, start + len(piece)):
            start = letters.find(piece, start + 1)
        if start < 0:
            return False
        end = start + len(piece)
    return True
