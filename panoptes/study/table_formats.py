"""Reading the rows of delimited text, JSON and workbooks, with every cell as text."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from io import BytesIO
from itertools import repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.text import choose_from
from panoptes.study.files import text_lines
from panoptes.study.tables import Caveat, Row, Table

JSON_LINES = (".jsonl", ".ndjson")
SEPARATORS = ",;\t|"

_MAX_CELL_CHARACTERS = 50_000_000
_MISSING = ("NA", "NaN", "nan")
# What R or pandas write for no value, and a spreadsheet, in any language, for a failed formula.
_PLACEHOLDER = re.compile(r"NA|NaN|nan|#[¡¿]?[A-Z][A-Z/0]{1,9}[!?]|#N/[AD]|#NV|Err:5\d\d")
_ALL_QUOTED = re.compile(r'"[^"]*"(?:[,;\t|]"[^"]*")*\s*')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class Line(Struct, frozen=True, gc=False):
    """A table's row as a list of cells, with warnings about them (`caveats`) by position."""

    number: int
    cells: list[str]
    caveats: dict[int, Caveat] | None = None


R_MISSING = Caveat(
    "missing",
    "NA is R's mark for a missing value",
    'Here it counts as the text "NA": fill it in, or save with na = "".',
)
JSON_OBJECT = Caveat("object", "this is a JSON object or list, and not text", "Name a field in it.")


def text_caveat(text: str) -> Caveat | None:
    """Return a caveat if a cell's text looks like a missing value or a spreadsheet's error."""
    if not _PLACEHOLDER.fullmatch(text):
        return None
    if text in _MISSING:
        fix = "If so, fill it in or remove it; if not, put it in double quotes."
        return Caveat("maybe_missing", f"{text} is read as text, and may mean a missing value", fix)
    return Caveat("error", f"{text} is a spreadsheet's error", "Restore the cell's value.")


class Delimited(Struct, frozen=True):
    """A text file, read as a table with one particular separator."""

    path: Path
    encoding: str | None
    separator: str
    spaced: bool = False

    def preview(self) -> Iterator[Line]:
        """Yield the rows leniently, to find the header and test the separator.

        Under the wrong separator, sound quotes look broken.
        """
        try:
            rows = self._split(text_lines(self.path, self.encoding, newline=""), strict=False)
            yield from (Line(number, cells) for number, cells in enumerate(rows, 1))
        except csv.Error:
            return

    def lines(self) -> Iterator[Line]:
        """Yield the rows with their caveats. Raises `InputError` for unpaired quotes."""
        typed: list[str] = []  # the current row as the file has it, with its quotes

        def recorded() -> Iterator[str]:
            """Yield the file's lines, keeping those of the current row in `typed`."""
            for text in text_lines(self.path, self.encoding, newline=""):
                typed.append(text)
                yield text

        number, from_r = 0, False
        try:
            for number, cells in enumerate(self._split(recorded(), strict=True), 1):
                from_r = from_r or (number == 1 and bool(_ALL_QUOTED.fullmatch(typed[0])))
                is_odd = any(map(_PLACEHOLDER.fullmatch, cells))
                yield Line(number, cells, self._caveats(typed, from_r) if is_odd else None)
                typed.clear()
        except csv.Error as error:
            cause = f"the double quotes in this row do not pair up ({error})"
            fix = 'Put quotes around the whole cell, and write each one inside it as "".'
            if "field limit" in str(error):
                cause = f"a cell has more than {_MAX_CELL_CHARACTERS:,} characters"
                fix = "Shorten it. If it is not that long, close the double quote that opens it."
            raise InputError(cause, where=f"{self.path}, row {number + 1}", fix=fix) from None

    def as_typed(self, rows: list[list[str]]) -> "Delimited":
        """Return a reader that skips the space after each separator, if all of `rows` have one."""
        after = [*rows[0][1:], *(cell for cells in rows for cell in cells[1:2])]
        spaced = bool(after) and all(cell.startswith(" ") for cell in after)
        return Delimited(self.path, self.encoding, self.separator, spaced)

    def _split(self, lines: Iterator[str], *, strict: bool) -> Iterator[list[str]]:
        """Split lines of text into rows of cells."""
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
        options = {"delimiter": self.separator, "skipinitialspace": self.spaced, "strict": strict}
        return csv.reader(lines, **options)  # type: ignore[arg-type]

    def _caveats(self, typed: list[str], from_r: bool) -> dict[int, Caveat]:
        """Return the caveats of one row's cells by index, given the row as the file has it.

        R quotes all text, so only a bare NA is missing. `csv` hides quotes, so the others are
        masked.
        """
        masked = (re.sub('"(NA|NaN|nan)"', '"text"', text) for text in typed)
        return {
            index: R_MISSING if from_r and cell == "NA" else caveat
            for index, cell in enumerate(next(self._split(masked, strict=False)))
            if (caveat := text_caveat(cell))
        }


def json_text(value: object) -> str:
    """Return a JSON value as a cell's text.

    A lone surrogate, which no log can hold, is replaced.
    """
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text)


def json_value(text: str) -> Any:
    """Return the object or list that a cell spells in JSON, or else `None`."""
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


FENCE = re.compile(r"\s*```\w*\s*")  # of Markdown, around what was pasted from a chat

Fields = dict[str, Any]

_SPACE = re.compile(r"\s*")
_AS_TYPED = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
_AS_VALUES = json.JSONDecoder()


class FolderTable(Table, frozen=True):
    """A table whose rows came from several files. `places` says where each is, in order."""

    places: tuple[str, ...] = ()

    def where(self, row: Row, column: str | None = None) -> str:
        """Return the file, row and column of a cell, for an error message."""
        return self.places[row.number - 1] + (f", {column}" if column else "")


def is_json(path: Path) -> bool:
    """Return whether a file's ending is that of JSON or JSON Lines."""
    return path.suffix.lower() in (".json", *JSON_LINES)


def json_files(folder: Path) -> list[Path]:
    """Return the `.json` files below a folder, with `2.json` before `10.json`."""

    def order(path: Path) -> list[str]:
        return [part.zfill(30) for part in re.split(r"(\d+)", path.as_posix())]

    found = folder.rglob("[!.]*.[jJ][sS][oO][nN]")
    return sorted((path for path in found if path.is_file()), key=order)


def json_rows(path: Path, encoding: str | None = None) -> Iterator[tuple[int, Fields]]:
    """Yield each object in a JSON file with its number, which in JSON Lines is its line's.

    An object's own numbers keep their spelling, and `NaN` is null.
    """
    first = next((line.strip() for line in _unfenced(path, encoding) if not line.isspace()), "")
    if first.startswith("[") or first == "{" or (path.suffix.lower() == ".json" and first):
        yield from enumerate(_in_document("".join(_unfenced(path, encoding)), path), 1)
        return
    for number, line in enumerate(_unfenced(path, encoding), 1):
        if line.isspace():
            continue
        try:
            if not isinstance(typed := _AS_TYPED.decode(line), dict):
                raise ValueError("it is a list or a lone value")
            is_nested = any(isinstance(value, dict | list) for value in typed.values())
            yield number, _with_nested_values(typed, json.loads(line)) if is_nested else typed
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"this is not a JSON object ({getattr(error, 'msg', error)})",
                where=f"{path}, row {number}",
                fix="Each line must hold one whole object.",
            ) from None


def _unfenced(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a file's lines, with a blank one in the place of each Markdown fence."""
    return ("\n" if FENCE.fullmatch(line) else line for line in text_lines(path, encoding))


def _in_document(text: str, path: Path) -> Iterator[Fields]:
    """Yield the objects of a JSON text that holds lists of them, or one after another."""
    at = 0
    while (space := _SPACE.match(text, at)) and space.end() < len(text):
        try:
            typed, at = _AS_TYPED.raw_decode(text, space.end())
            values, _ = _AS_VALUES.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {getattr(error, 'lineno', 1)}"
            cause = f"this is not JSON ({getattr(error, 'msg', 'it is nested too deeply')})"
            raise InputError(cause, where=where, fix="Mend it, or save it again.") from None
        if not isinstance(typed, list):
            typed, values = [typed], [values]
        for one, own in zip(typed, values, strict=True):
            if not isinstance(one, dict) or _is_by_column(one):
                fix = 'From pandas, save with to_json(FILE, orient="records").'
                raise InputError("this does not list an object for each row", where=path, fix=fix)
            yield _with_nested_values(one, own)


def _is_by_column(fields: Fields) -> bool:
    """Return whether a JSON object is a whole table by columns, as pandas saves one by default."""
    return bool(fields) and all(
        isinstance(column, dict) and all(map(str.isdigit, column)) for column in fields.values()
    )


def _with_nested_values(typed: Fields, values: Fields) -> Fields:
    """Merge two parses of a JSON row: scalars from `typed`, lists and objects from `values`."""
    return {k: values[k] if isinstance(cell, dict | list) else cell for k, cell in typed.items()}


WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")

_BUILT_IN = {"1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00", "9": "0%", "10": "0.00%"}
_BUILT_IN |= {"0": "General", "49": "@"}
_AS_READ = ("general", "@", "yyyy-mm-dd")
# The parts of a number format: text in quotes, an escaped character, a currency, padding or colour.
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[[A-Za-z]+\]|(.)')
_DIGITS = re.compile(r"(#,##|#*)(0+)(?:\.(0+))?")
_BARE_SIGNS = set("$€£¥%+-() ")
_AS_TEXT = "Format the column as text and type it again, or save the sheet as CSV UTF-8."
_NO_RESULT = Caveat(
    "error", "this formula has no saved result", "Open the workbook in a spreadsheet, and save it."
)

_OTHER_FORMAT = (BadZipFile, LookupError, ValueError, ElementTree.ParseError)

_Position = tuple[int, int]  # a row's number and a column's index


class Span(Struct, frozen=True):
    """A merged cell, by the numbers of its first and last rows and the index of its column."""

    first: int
    last: int
    column: int


class Worksheet(Struct, frozen=True):
    """One sheet of a workbook, with the stored value of each cell."""

    path: Path
    name: str
    values: Sequence[Sequence[object]]
    merged: Sequence[tuple[_Position, _Position]] | None = ()  # corners, from 0; None for ods

    def preview(self) -> Iterator[Line]:
        """Yield the rows as text, without looking up their formats."""
        return (Line(n, list(map(_as_text, row))) for n, row in enumerate(self.values, 1))

    def lines(self) -> Iterator[Line]:
        """Yield the rows as text, with a caveat for each cell that is displayed otherwise."""
        is_ods = self.path.suffix.lower() == ".ods"
        looks: dict[_Position, str | Caveat] | None
        try:
            looks = dict(
                _ods_caveats(self.path, self) if is_ods else _xlsx_formats(self.path, self.name)
            )
        except _OTHER_FORMAT:  # such as xls
            looks = None
        for line, row in zip(self.preview(), self.values, strict=True):
            caveats = {}
            for index, (value, text) in enumerate(zip(row, line.cells, strict=True)):
                look = None if looks is None else looks.get((line.number, index), "General")
                if caveat := _cell_caveat(value, text, look):
                    caveats[index] = caveat
            yield Line(line.number, line.cells, caveats or None)

    def spans(self) -> Iterator[Span]:
        """Yield each cell that is merged with those below it."""
        if self.merged is None:
            yield from _ods_spans(self.path, self)
        for (top, left), (bottom, _) in self.merged or ():
            if bottom > top:
                yield Span(top + 1, bottom + 1, left)

    def as_typed(self, rows: list[list[str]]) -> "Worksheet":
        """Return the sheet unchanged: only delimited text can have spaces after its separators."""
        return self


def sheets(path: Path, sheet: str | None) -> Iterator[Worksheet]:
    """Yield the workbook's sheet of that name, or else all of its sheets in order."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            if sheet is not None and sheet not in book.sheet_names:
                fix = choose_from(sheet, book.sheet_names)
                raise InputError(f'there is no sheet "{sheet}"', where=path, fix=fix)
            for name in [sheet] if sheet else book.sheet_names:
                found = book.get_sheet_by_name(name)
                values = found.to_python(skip_empty_area=False)
                yield Worksheet(path, name, values, found.merged_cell_ranges)
    except CalamineError as error:
        raise InputError(
            f"this is not a workbook that can be read ({error})",
            where=path,
            fix="Save it again as xlsx with no password, or as CSV with the ending .csv.",
        ) from None


def _as_text(value: object) -> str:
    """Return the stored value of a workbook's cell as text."""
    match value:
        case bool():
            return "true" if value else "false"
        case float():
            return f"{value:.15g}"  # the digits that a spreadsheet keeps
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)


def _cell_caveat(value: object, text: str, look: str | Caveat | None) -> Caveat | None:
    """Return a caveat if a workbook's cell is an error, or is not shown as it is stored.

    `look` is the cell's number format or its error, and `None` where those are unknown.
    """
    if isinstance(look, Caveat):
        return look
    if isinstance(value, str | bool):
        return text_caveat(text)
    if look is None:
        cause = f"this is read as {text}, and an .xls file does not tell how it is shown"
        return Caveat("formatted", cause, "Save the workbook as .xlsx.")
    if look.replace("\\", "").lower() in _AS_READ:
        return None
    return _format_caveat(
        _format_number(value, look) if isinstance(value, int | float) else None, text
    )


def _format_caveat(shown: str | None, text: str) -> Caveat | None:
    """Return the caveat for a cell that is read as `text`, unless it is also shown as that."""
    cause = f"the workbook shows {shown or 'it in another format'}, and it is read as {text}"
    return None if shown == text else Caveat("formatted", cause, _AS_TEXT, shown)


def _format_number(value: float, number_format: str) -> str | None:
    """Return a number as a spreadsheet shows it, or `None` if the format is not a plain one.

    A plain format is digits, with fixed decimals or separators, between some text or signs.
    """
    sections = number_format.split(";")  # for positive numbers, negative ones, and zero
    number = 0
    if value < 0 and len(sections) > 1:
        number = 1
    elif value == 0 and len(sections) > 2:
        number = 2
    around, pattern, percents = ["", ""], "", 0
    for part in _FORMAT_PART.finditer(sections[number]):
        if part[4] is None or part[4] in _BARE_SIGNS:
            around[bool(pattern)] += "".join(filter(None, part.groups()))
            percents += part[4] == "%"
        elif around[1]:
            return None  # text among the digits, as in a date or a telephone number
        else:
            pattern += part[4]
    if not (digits := _DIGITS.fullmatch(pattern)):
        return None
    hashes, zeros, decimals = digits.groups("")
    with localcontext(rounding=ROUND_HALF_UP):
        size = abs(Decimal(f"{value:.15g}")) * 100**percents
        width = len(zeros) + len(decimals) + bool(decimals)
        written = f"{size:0{width}{',' if ',' in hashes else ''}.{len(decimals)}f}"
    sign = "-" if value < 0 and not number and written.strip("0.,") else ""
    return f"{sign}{around[0]}{written}{around[1]}".strip()


def _ods_caveats(path: Path, sheet: Worksheet) -> Iterator[tuple[_Position, Caveat]]:
    """Yield the position and caveat of each ods cell that shows something other than its value."""
    for position, value, cell in _ods_cells(path, sheet):
        shown = "".join(text for line in cell.iterfind("{*}p") for text in line.itertext())
        if isinstance(value, str | bool):
            caveat = text_caveat(shown)
        else:
            caveat = _format_caveat(shown.strip() or None, _as_text(value))
        if caveat:
            yield position, caveat


def _ods_spans(path: Path, sheet: Worksheet) -> Iterator[Span]:
    """Yield each ods cell that is merged with those below it."""
    with suppress(*_OTHER_FORMAT):
        for (number, index), _, cell in _ods_cells(path, sheet):
            if (rows := int(_attribute(cell, "number-rows-spanned") or 1)) > 1:
                yield Span(number, number + rows - 1, index)


def _ods_cells(path: Path, sheet: Worksheet) -> Iterator[tuple[_Position, object, Element]]:
    """Yield the position, the stored value and the XML element of each cell of an ods sheet."""
    with ZipFile(path) as book:
        tables = ElementTree.fromstring(book.read("content.xml")).iterfind(".//{*}table")
    table = {_attribute(one, "name"): one for one in tables}[sheet.name]
    rows = _repeated(table.iterfind(".//{*}table-row"), "number-rows-repeated")
    for number, (values, row) in enumerate(zip(sheet.values, rows, strict=False), 1):
        cells = _repeated(row, "number-columns-repeated")
        for index, (value, cell) in enumerate(zip(values, cells, strict=False)):
            yield (number, index), value, cell


def _repeated(elements: Iterable[Element], count: str) -> Iterator[Element]:
    """Yield each ods row or cell as many times as its attribute `count` says."""
    for element in elements:
        yield from repeat(element, int(_attribute(element, count) or 1))


def _attribute(element: Element, name: str) -> str | None:
    """Return an XML element's attribute of this name, in whichever namespace it is."""
    return next((value for key, value in element.items() if key.endswith("}" + name)), None)


def _xlsx_formats(path: Path, sheet: str) -> Iterator[tuple[_Position, str | Caveat]]:
    """Yield (position, number format) for formatted xlsx cells, and a `Caveat` for an error."""
    with ZipFile(path) as book:
        formats = _number_formats(book)
        xml = book.read(_sheet_part(book, sheet))
    if set(formats) <= {"General", "@"} and not re.search(rb't="e"|[<:]f[ >]', xml):
        return
    number = 0
    for _, row in ElementTree.iterparse(BytesIO(xml)):
        if not row.tag.endswith("}row"):
            continue
        number, index = int(row.get("r", number + 1)), -1
        for cell in row:
            index = _column_index(place) if (place := cell.get("r")) else index + 1
            parts = {part.tag.rpartition("}")[2]: part.text for part in cell}
            if cell.get("t") == "e":
                yield (number, index), text_caveat(parts.get("v") or "") or _NO_RESULT
            elif "f" in parts and not parts.get("v") and cell.get("t") != "str":
                yield (number, index), _NO_RESULT
            elif parts and formats and (code := formats[int(cell.get("s", 0))]) != "General":
                yield (number, index), code
        row.clear()


def _number_formats(book: ZipFile) -> list[str]:
    """Return the number format of each cell style in an xlsx file, or "" for an unknown one."""
    if "xl/styles.xml" not in book.namelist():
        return []
    styles = ElementTree.fromstring(book.read("xl/styles.xml"))
    own = styles.iterfind("{*}numFmts/{*}numFmt")
    codes = _BUILT_IN | {one.attrib["numFmtId"]: one.attrib["formatCode"] for one in own}
    return [codes.get(xf.get("numFmtId", "0"), "") for xf in styles.iterfind("{*}cellXfs/{*}xf")]


def _sheet_part(book: ZipFile, name: str) -> str:
    """Return the path, inside an xlsx archive, of the XML for the sheet with this name."""
    listed = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    links = {s.get("name"): link for s in listed for key, link in s.items() if key.endswith("}id")}
    relations = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = {one.get("Id"): one.attrib["Target"] for one in relations}[links[name]]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _column_index(reference: str) -> int:
    """Return the column of a cell's reference, counted from 0: `A7` gives 0, and `AB7` 27."""
    number = 0
    for letter in reference.rstrip("0123456789"):
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1
