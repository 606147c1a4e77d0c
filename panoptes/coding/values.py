"""Parsing what a person typed or a model replied into values of the codebook, and writing them.

Numbers are read as people and models write them. A part of a number is never taken for the number.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import cache, cached_property, lru_cache
from math import inf
from typing import Any, NamedTuple, cast

import msgspec

from panoptes.core.codebook import (
    NOTHING_APPLIES,
    UNCODABLE,
    ActionType,
    Code,
    Codebook,
    StrategicLogic,
    Value,
)
from panoptes.core.text import clipped, listed
from panoptes.study.tables import column_key

WRAPPING = " \t\r\n'\"`*\u2018\u2019\u201c\u201d\u200b\ufeff"

_CURRENCY = "$€£¥₹"
_CURRENCY_MARK = re.compile(rf"^([+-]?)[{_CURRENCY}] ?| ?[{_CURRENCY}]$")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*(?:\.\d+)?")
_GROUPED_WITH_POINTS = re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:[. ]\d{3})+,\d+|(?:\.\d{3}){2,})")
_DECIMAL = re.compile(r"[+-]?(?:\d{1,30}(?:[.,]\d{1,30})?|\.\d{1,30})(?:[eE][+-]?\d{1,2})?")

_POWERS = {"hundred": 2, "thousand": 3, "k": 3, "grand": 3, "million": 6, "billion": 9, "bn": 9}
_POWERS |= {"trillion": 12}
_IN_TEXT = re.compile(
    rf"""(?P<written>
        (?:(?<![\w%)])[-+\u2212\u2013](?=[{_CURRENCY}.\d]))?(?:[{_CURRENCY}]\ ?[-\u2212]?)?
        (?:\d+(?:[.,'\u2019]\d+|(?<!\d{{4}})[ \u00a0\u202f\u2009]\d{{3}}(?!\d))*|(?<![\w.])\.\d+)
        (?:[eE][-+]?\d+)?
    )
    (?:[ -]?(?P<power>(?i:{"|".join(_POWERS)}))\b)?
    (?:(?:\ ?/\ ?|(?:\ stars?|\ points?)?\ (?:out\ )?of\ (?:a\ possible\ )?)
        (?P<out_of>\d+(?:\.\d+)?))?""",
    re.VERBOSE,
)
# What joins a number to more: a range, a time, a fraction, a sum, a name such as GPT-4 or "3rd".
_JOINED_BEFORE = re.compile(
    r"(?:[A-Za-z_]|[A-Za-z]-|\d:|\d ?[\u2044^*\u00d7]\ ?|\d%? ?[-\u2013\u2014] ?|\d%? to )\Z"
)
_JOINED_AFTER = re.compile(
    rf"""[A-Za-z_\u00b2\u00b3] | :\d | \ ?[\u00bc-\u00be\u2150-\u215e\u2044] | \ \d+[/\u2044]\d
    | \ ?[\^*\u00d7x]\ ?\d | %?(?:\ ?[-\u2013\u2014]\ ?|\ to\ )[{_CURRENCY}]?\d | \ and\ a\ half
    | \ (?:lakhs?|crores?|mil|mn|dozen|hundred|thousand|[MB])\b | \ ?[\u4e07\u5343\u4ebf]""",
    re.VERBOSE,
)
_IS_SPACED = re.compile(r"\d+ \d")  # "round 3 100 times" may be two numbers

LIST_SEPARATOR = re.compile(r"[;,|\n]")
RANK_SEPARATOR = re.compile(r"[;,|\n]|-{0,3}>|\N{RIGHTWARDS ARROW}|\N{SUCCEEDS}")
NOT_ASKED = "(not asked)"  # fills the cells of a code that a row skips
R_MISSING = "NA"  # what R writes in an empty cell
FORMULA_ERROR = re.compile(r"#(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|ERROR!)|Err:\d{3}")

_JOINER = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")
_NUMBER = re.compile(r"[+-]?\d{1,15}(?:[.,]\d{1,15})?(?:E[+-]\d\d)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_GUARD = re.compile(r"'(?=\s*[=+\-@'])")  # the apostrophe that keeps a cell from being a formula
_MAX_LISTED = 30


class Number(NamedTuple):
    """One number with all its parts as it stands in a text, such as `-$1,250.50` or `7/10`."""

    start: int
    digits_end: int  # before any "million" or "/10"
    end: int
    value: float | None  # None in a range, a time or a name, and where it could be read two ways
    out_of: float | None

    def is_out_of(self, top: float | None) -> bool:
        """Return whether the number is given as out of `top`, the highest of its scale.

        On a scale with no top, 7/10 is 7, and 1/2 may be a half.
        """
        return self.out_of == top if top else self.out_of in (5, 7, 10, 100)


def unwrapped(text: str) -> str:
    """Return `text` without the quotes, emphasis and full stop around it."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return text.strip(WRAPPING).rstrip(WRAPPING + ".")


def read_number(text: str) -> float | None:
    """Return the number that is all of `text`, such as `-3`, `12,5`, `1,250` or `$1,250.50`."""
    text = _CURRENCY_MARK.sub(r"\1", unwrapped(text).replace("\u2019", "'"))
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    elif _GROUPED_WITH_POINTS.fullmatch(text):
        text = text.replace(".", "").replace(" ", "")
    return float(text.replace(",", ".")) + 0.0 if _DECIMAL.fullmatch(text) else None  # never -0.0


def numbers_in(text: str) -> Iterator[Number]:
    """Yield each number of `text` whole, from its sign to any word such as "million"."""
    for found in _IN_TEXT.finditer(text):
        start, end = found.span()
        value = read_number(found["written"].replace("\u2013", "-"))
        is_joined = _JOINED_AFTER.match(text, end) or _IS_SPACED.match(text, start, end)
        if is_joined or _JOINED_BEFORE.search(text, max(start - 6, 0), start):
            value = None
        if value is not None and found["power"]:
            value = float(Decimal(str(value)).scaleb(_POWERS[found["power"].lower()]))
        out_of = float(found["out_of"]) if found["out_of"] else None
        yield Number(start, found.end("written"), end, value, out_of)


class Numbers:
    """Finds the numbers of one text by position. `as_list` takes "1,3" for two of them."""

    def __init__(self, text: str, *, as_list: bool = False) -> None:
        self._text = text.replace(",", ";") if as_list else text

    def around(self, start: int, end: int) -> Number | None:
        """Return the number that a span of the text is a part of, if there is one."""
        at = bisect_right(self._all, start, key=lambda number: number.end)
        return self._all[at] if at < len(self._all) and self._all[at].start < end else None

    @cached_property
    def _all(self) -> list[Number]:
        """Every number in the text, from first to last."""
        return list(numbers_in(self._text))


class NotInCodebookError(ValueError):
    """A cell holds no value of its code. The argument is the part that is wrong."""


@lru_cache(maxsize=4096)
def fold(text: str) -> str:
    """Return text in the form in which typed values are compared.

    That drops what typing and spreadsheets change: case, spacing, quotes, a full stop, `3,0` for 3.
    """
    text = unwrapped(text)
    if _NUMBER.fullmatch(text) and not _THOUSANDS.fullmatch(text):
        return format(Decimal(text.replace(",", ".")).normalize() + 0, "f")
    return _JOINER.sub("_", text.casefold())


def typed(cell: str) -> str:
    """Return a cell's text without the apostrophe that kept it from being a formula."""
    cell = cell.strip()
    return cell[1:] if _GUARD.match(cell) else cell


def as_cell(value: object) -> str:
    """Return a JSON value as the text that a coder would have typed for it."""
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return "; ".join(map(as_cell, value)) or NOTHING_APPLIES
    if value is None:
        return ""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def written(value: Value, code: Code | None = None) -> str:
    """Return a code's value as the text of a cell.

    An empty list is `none`, unless `code` has a value of that name.
    """
    if isinstance(value, float):
        return f"{value:.15g}"
    if not isinstance(value, tuple):
        return str(value)
    if value:
        return "; ".join(value)
    return NOTHING_APPLIES if code and "none" in _members(code) else "none"


def plain(value: Value) -> Value:
    """Return a code's value with each enum member as a plain string or number."""
    if isinstance(value, tuple):
        return tuple(map(str, value))
    return cast(Value, value.value) if isinstance(value, Enum) else value


def nothing(code: Code) -> Value:
    """Return the value by which a coder says that none of a code's values applies."""
    return () if code.kind == "multiple" else NOTHING_APPLIES


def allowed(code: Code) -> str:
    """Return a phrase that says which values a code takes, for messages and prompts."""
    match code.kind:
        case "text":
            return "any text"
        case "ordinal":
            return f"a whole number from {code.values[0]} to {code.values[-1]}"
        case "number" if code.min is not None and code.max is not None:
            return f"a number from {written(code.min)} to {written(code.max)}"
        case "number" if code.min is not None:
            return f"a number of at least {written(code.min)}"
        case "number":
            return "a number" if code.max is None else f"a number of at most {written(code.max)}"
    names = listed([str(value) for value in code.values], _MAX_LISTED)
    if code.kind == "multiple":
        return f"any of {names}, separated by ; or else {NOTHING_APPLIES}"
    return f"some or all of {names}, best first, separated by ;" if code.ranking else names


@cache
def enum_for(code: Code) -> type[Enum]:
    """Return the enum of a code's values: a built-in one with those values, or a new one."""
    for standard in (ActionType, StrategicLogic):
        if set(code.values) == set(standard):
            return standard
    members = {
        value if re.fullmatch(r"[A-Z]\w*", str(value)) else f"value_{index}": value
        for index, value in enumerate(code.values)
    }
    base: Any = IntEnum if code.kind == "ordinal" else StrEnum
    return cast(type[Enum], base(code.name, members))


@cache
def _members(code: Code) -> Mapping[str, str | int]:
    """Return the members of a code's enum, by their folded spellings."""
    return {fold(str(value)): cast(str | int, enum_for(code)(value)) for value in code.values}


class ValueParser:
    """Parses the text of a cell into a value of one code."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._members = _members(code)
        # The brackets may be left out, wherever the code has no value of that name.
        reserved: dict[str, Value] = dict.fromkeys((UNCODABLE, UNCODABLE[1:-1]), UNCODABLE)
        if code.kind == "multiple":
            reserved |= dict.fromkeys((NOTHING_APPLIES, NOTHING_APPLIES[1:-1], "none"), ())
        elif code.optional:
            reserved |= dict.fromkeys((NOTHING_APPLIES, NOTHING_APPLIES[1:-1]), NOTHING_APPLIES)
        self._reserved = {fold(k): v for k, v in reserved.items() if fold(k) not in self._members}

    def __call__(self, cell: str) -> Value:
        """Return the value in a cell, or raise `NotInCodebookError`.

        It is a member of the code's enum, a tuple of them, a number, free text or `UNCODABLE`.
        """
        if self.code.kind == "text":
            return cell.strip()
        if (reserved := self._reserved.get(fold(cell))) is not None:
            return reserved
        if self.code.kind == "number":
            return self._number(cell)
        if self.code.ranking:
            return self._ranking(cell)
        if self.code.kind != "multiple":
            return self._member(cell)
        chosen = {self._member(part) for part in LIST_SEPARATOR.split(cell) if part.strip()}
        if not chosen:
            raise NotInCodebookError(cell.strip())
        return cast(tuple[str, ...], tuple(sorted(chosen, key=self.code.values.index)))

    def content(self, cell: str) -> str:
        """Return what a coder typed in a cell, or "" if it only has R's `NA` for an empty one."""
        cell = typed(cell)
        is_a_value = self.code.kind == "text" or fold(R_MISSING) in self._members
        return "" if cell == R_MISSING and not is_a_value else cell

    def _member(self, text: str) -> str | int:
        """Return the code's value that `text` spells, or raise `NotInCodebookError`."""
        try:
            return self._members[fold(text)]
        except KeyError:
            raise NotInCodebookError(text.strip()) from None

    def _ranking(self, cell: str) -> tuple[str, ...]:
        """Return the labels that a cell ranks, best first. Ties and repeats are refused."""
        parts = [part for part in RANK_SEPARATOR.split(cell) if part.strip()]
        if len(parts) == 1 and fold(parts[0]) not in self._members:
            parts = parts[0].split()
            if len(parts) == 1 and parts[0].isalpha() and parts[0].isupper():  # "BAC"
                parts = list(parts[0])
            if not all(fold(part) in self._members for part in parts):
                raise NotInCodebookError(cell.strip())
        ranked = tuple(str(self._member(part)) for part in parts)
        if not ranked or len(set(ranked)) < len(ranked):
            raise NotInCodebookError(cell.strip())
        return ranked

    def _number(self, text: str) -> float:
        """Return the number in `text`, which must be within the code's bounds."""
        low = -inf if self.code.min is None else self.code.min
        high = inf if self.code.max is None else self.code.max
        if (number := read_number(text)) is None or not low <= number <= high:
            raise NotInCodebookError(text.strip())
        return number


class ParsedRow(msgspec.Struct, frozen=True):
    """The codes and quotes in one row of a sheet or one reply, and what is wrong with it."""

    codes: dict[str, Value]  # members of each code's enum
    anchors: dict[str, str]  # by the code's name
    faults: list[tuple[str, str]]  # a column, and what is wrong there
    empty: list[str]  # the codes whose cells are there, and empty


class CellParser:
    """Parses a row's cells, keyed by `column_key`, into the codes of a codebook."""

    def __init__(self, codebook: Codebook) -> None:
        self.codebook = codebook
        self.required = [code.name for code in codebook.codes if not code.optional]
        self._columns = [
            (ValueParser(code), column_key(code.name), column_key(code.anchor or ""))
            for code in codebook.codes
        ]

    def is_blank(self, cells: Mapping[str, str]) -> bool:
        """Return whether a row has nothing in the cell of any code."""
        return not any(parse.content(cells.get(column, "")) for parse, column, _ in self._columns)

    def __call__(
        self, cells: Mapping[str, str], required: Collection[str] | None = None
    ) -> ParsedRow:
        """Return a row's codes and faults. `required` overrides which codes must be filled in."""
        required = self.required if required is None else required
        found = ParsedRow({}, {}, [], [])
        for parse, column, anchor_column in self._columns:
            code, cell = parse.code, parse.content(cells.get(column, ""))
            if code.kind == "text" and fold(cell) == fold(NOTHING_APPLIES):
                continue  # the only way to finish a row whose codes may all stay empty
            if not cell and code.name in required:
                cause = f"this is empty in a row that is otherwise coded ({allowed(code)})"
                found.faults.append((code.name, f"{cause}. If none fits, write {UNCODABLE}."))
            if not cell:
                if column in cells:
                    found.empty.append(code.name)
                continue
            if code.kind == "number" and _THOUSANDS.fullmatch(cell):
                either = f"{cell.replace(',', '')} or {cell.replace(',', '.')}"
                found.faults.append((code.name, f'"{cell}" could be {either}. Write one of those.'))
                continue
            try:
                found.codes[code.name] = value = parse(cell)
            except NotInCodebookError as error:
                found.faults.append((code.name, self._why_invalid(code, str(error))))
                continue
            # An exempt value's quote is not checked, so it is not passed on as one.
            if code.needs_anchor(value) and (anchor := typed(cells.get(anchor_column, ""))):
                found.anchors[code.name] = anchor
        return found

    def _why_invalid(self, code: Code, text: str) -> str:
        """Return the message for a cell whose text is no value of its code."""
        if FORMULA_ERROR.fullmatch(text):
            return f"{text} is a formula's error. Type the value itself ({allowed(code)})"
        return f'"{clipped(text)}" is not in codebook {self.codebook.version} ({allowed(code)})'
