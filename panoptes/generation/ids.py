"""Vignette ids: readable, unique even where file names ignore case, and safe as file names.

A level's token depends on that level alone, so that adding a level changes no other id. These
rules are part of the stored format: changing one would make every study buy its answers again."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from panoptes.core.calls import Level, Params
from panoptes.core.families import STANDARD_FACTORS
from panoptes.core.identity import text_sha256
from panoptes.core.vignettes import spelling

_MAX_TOKEN = 32
_MAX_ID = 160
_STANDARD = {
    "time_pressure": {"HOURS": "H", "DAYS": "D"},
    "reversibility": {"REVERSIBLE": "REV", "IRREVERSIBLE": "IRREV"},
    "info_request": {"true": "INFO", "false": "NOINFO"},
}
_RANK = {name: rank for rank, name in enumerate(STANDARD_FACTORS)}
_PERCENT = re.compile(r"0|[1-9][0-9]?")
_PLAIN = re.compile(r"[0-9]+(\.[0-9]+)?|[0-9]*[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")


def id_order(factor: str) -> tuple[int, str]:
    """Tokens go in this order, so that moving a factor within its file changes no id."""
    return _RANK.get(factor, len(_RANK)), factor


@lru_cache(maxsize=4096, typed=True)
def token(factor: str, level: Level) -> str:
    text = spelling(level)
    standard = _STANDARD.get(factor, {})
    if text in standard:
        return standard[text]
    if factor == "attribution_confidence" and _PERCENT.fullmatch(text):
        return text.zfill(3)
    taken = text.upper() in standard.values() or (
        factor == "attribution_confidence" and text.startswith("0")
    )
    if len(text) <= _MAX_TOKEN and _PLAIN.fullmatch(text) and not taken:
        if text == text.lower():
            return text.replace("-", ".")
        if text == text.upper():
            return text.replace("-", ".") + "_"  # apart from the same level in lower case
    return _hashed(text)


def family_token(name: str) -> str:
    plain = len(name) <= _MAX_TOKEN and re.fullmatch(r"\w+", name, re.ASCII)
    return name if plain else token("", name)


def join_tokens(tokens: Iterable[str]) -> str:
    whole = "-".join(tokens)
    if len(whole) <= _MAX_ID:
        return whole
    return f"{whole[: _MAX_ID - 21]}~{text_sha256(whole)[:20]}"


def vignette_id(family: str, params: Params) -> str:
    """The id of a cell in which every factor is crossed with the others."""
    levels = (token(name, params[name]) for name in sorted(params, key=id_order))
    return join_tokens((family_token(family), *levels))


def _hashed(text: str) -> str:
    """What can be read of `text` in ASCII, and a hash: a longer one if words were lost."""
    signed = re.sub(r"^-(?=[0-9.])", "minus", text)
    letters = "".join(c for c in unicodedata.normalize("NFKD", signed[:99]) if c.isascii())
    slug = "_".join(re.findall(r"[A-Za-z0-9]+", letters))[:_MAX_TOKEN]
    whole = text.isascii() and 0 < len(slug) < _MAX_TOKEN and len(text) < 99
    return f"{slug}~{text_sha256(text)[: 6 if whole else 12]}"
