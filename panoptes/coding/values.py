"""From what a person typed or a model replied to values of the codebook."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cache, lru_cache
from typing import Any, cast

from msgspec import Struct

from panoptes.core.codebook import ActionType, Code, Codebook, StrategicLogic, Value
from panoptes.core.spelling import clipped, listed
from panoptes.study.tables.reader import column_key

LIST_SEPARATOR = re.compile(r"[;,|\n]")
NOTHING = "none"  # how a multiple code says that no value applies

_WRAPPING = " \t\r\n'\"`*\u2018\u2019\u201c\u201d\u200b\ufeff"
_JOINER = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_NUMBER = re.compile(r"[+-]?\d{1,15}(?:[.,]\d{1,15})?(?:E[+-]\d\d)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MAX_LISTED = 30


class NotInCodebookError(ValueError):
    """Its argument is the part of the cell that is no value of the code."""


@lru_cache(maxsize=4096)
def fold(text: str) -> str:
    """Drop what typing and spreadsheets change: case, spacing, quotes, a full stop, `3,0` for 3."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = text.strip(_WRAPPING).rstrip(_WRAPPING + ".")
    if _NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text):
        return format(Decimal(text.replace(",", ".")).normalize() + 0, "f")
    return _JOINER.sub("_", text.casefold())


@cache
def enum_for(code: Code) -> type[Enum]:
    """The type of a code's values: a standard one if they are the same, or else one made here."""
    for standard in (ActionType, StrategicLogic):
        if set(code.values) == set(standard):
            return standard
    members = {
        value if re.fullmatch(r"[A-Z]\w*", str(value)) else f"value_{index}": value
        for index, value in enumerate(code.values)
    }
    base: Any = IntEnum if code.kind == "ordinal" else StrEnum
    return cast(type[Enum], base(code.name, members))


class ValueParser:
    """Reads the cells of one code."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._members = _spellings(code) if code.values else {}

    def __call__(self, cell: str) -> Value:
        """A member of the code's enum, a tuple of them, or free text."""
        if self.code.kind == "text":
            return cell.strip()
        if self.code.kind != "multiple":
            return self._member(cell)
        if fold(cell) == NOTHING and NOTHING not in self._members:
            return ()
        chosen = {self._member(part) for part in LIST_SEPARATOR.split(cell) if part.strip()}
        if not chosen:
            raise NotInCodebookError(cell.strip())
        return cast(tuple[str, ...], tuple(sorted(chosen, key=self.code.values.index)))

    def _member(self, text: str) -> str | int:
        try:
            return self._members[fold(text)]
        except KeyError:
            raise NotInCodebookError(text.strip()) from None


def _spellings(code: Code) -> Mapping[str, str | int]:
    kind = enum_for(code)
    return {fold(str(value)): cast(str | int, kind(value)) for value in code.values}


def plain(value: Value) -> Value:
    """`value` without its enum, for tables and JSON."""
    if isinstance(value, tuple):
        return tuple(map(str, value))
    if isinstance(value, float):
        return value
    return int(value) if isinstance(value, int) else str(value)


def written(value: Value) -> str:
    """`value` as a coder would write it in a cell."""
    return ("; ".join(value) or NOTHING) if isinstance(value, tuple) else str(value)


def allowed(code: Code) -> str:
    """The values of a code, for a message."""
    if code.kind == "text":
        return "any text"
    if code.kind == "ordinal":
        return f"a whole number from {code.values[0]} to {code.values[-1]}"
    names = listed([str(value) for value in code.values], _MAX_LISTED)
    return f"any of {names}, separated by ; or else {NOTHING}" if code.kind == "multiple" else names


_GUARD = re.compile(r"'(?=\s*[=+\-@'])")  # the apostrophe that keeps a cell from being a formula


class Judgement(Struct, frozen=True):
    codes: dict[str, Value]  # members of each code's enum
    anchors: dict[str, str]  # by the code's name
    faults: list[tuple[str, str]]  # a column, and what is wrong there


class CellParser:
    def __init__(self, codebook: Codebook) -> None:
        self.codebook = codebook
        self._required = [code.name for code in codebook.codes if not code.optional]
        self._columns = [
            (code, ValueParser(code), column_key(code.name), column_key(code.anchor or ""))
            for code in codebook.codes
        ]

    def is_blank(self, cells: Mapping[str, str]) -> bool:
        return not any(cells.get(column, "").strip() for _, _, column, _ in self._columns)

    def __call__(self, cells: Mapping[str, str], required: Collection[str] = ()) -> Judgement:
        """`cells` go by `column_key`. `required` replaces the codebook's own required codes."""
        found = Judgement({}, {}, [])
        for code, parse, column, anchor_column in self._columns:
            if cell := typed(cells.get(column, "")):
                try:
                    found.codes[code.name] = parse(cell)
                except NotInCodebookError as error:
                    cause = f'"{clipped(str(error))}" is not in codebook {self.codebook.version}'
                    found.faults.append((code.name, f"{cause} ({allowed(code)})"))
            elif code.name in (required or self._required):
                cause = f"this is empty in a row that is otherwise coded ({allowed(code)})"
                found.faults.append((code.name, cause))
            # An exempt value's quote is not checked, so it is not passed on as one.
            is_due = code.name in found.codes and code.needs_anchor(found.codes[code.name])
            if is_due and (anchor := typed(cells.get(anchor_column, ""))):
                found.anchors[code.name] = anchor
        return found


def typed(cell: str) -> str:
    """What the coder typed in a cell."""
    cell = cell.strip()
    return cell[1:] if _GUARD.match(cell) else cell
