"""The one table reader: CSV, TSV, a workbook or JSON, as people really save them.

Every cell is text, as it was typed. Columns go by `column_key`, so capitals and stray spaces in a
header do not matter. Rows keep the numbers that a spreadsheet shows beside them."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import Any

from panoptes.core.errors import InputError
from panoptes.core.text import choose_from, clipped, did_you_mean, listed
from panoptes.study.files import MB, reading
from panoptes.study.table_formats import (
    FENCE,
    JSON_OBJECT,
    SEPARATORS,
    WORKBOOKS,
    Delimited,
    FolderTable,
    Line,
    Span,
    Worksheet,
    is_json,
    json_files,
    json_rows,
    json_text,
    json_value,
    sheets,
)
from panoptes.study.tables import Row, Table, column_key

MAX_BYTES = 2_000 * MB

_MAX_TITLE_ROWS = 50
_NOT_TABLES = (".parquet", ".numbers", ".pdf", ".docx", ".gz", ".zip")
_STEP = re.compile(r"[.\[\]]+")  # between the steps of `choices[0].message`
_RULE = re.compile(r"\s*(:?-+:?)?\s*")  # a cell of the line under a Markdown table's header
_QUALTRICS_LABELS = {"responseid": "response_id", "startdate": "start_date"}
_TOTAL = re.compile(r"(grand_|sub_?)?totals?|sum|summe|gesamt|totale|totaal|合计|合計")
_STATISTIC = re.compile(r"mean|average|median|count")
_FIGURE = re.compile(r"\W{0,2}\d[\d\s.,%]*|#.{2,10}")

_Grid = Delimited | Worksheet


class MissingColumnError(InputError):
    """A table lacks a required `column`."""

    def __init__(self, column: str, where: object, fix: str) -> None:
        super().__init__(f'there is no column "{column}"', where=where, fix=fix)
        self.column = column


def read_table(
    path: Path,
    required: Sequence[str] = (),
    *,
    optional: Sequence[str] | None = None,
    nullable: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    encoding_option: str = "--encoding cp1252",
) -> Table:
    """Read a table that has the `required` columns, by which its header is also found.

    A column may be a dotted path into JSON, as `reply.choices.0.text`. The `nullable` ones must be
    there too, but a row may lack them, even if they are also `required`.
    Given the `optional` columns, any others are taken to be unrelated, and their names may repeat.

    Titles, empty rows, further header rows and totals are skipped. Of a workbook, the first sheet
    with the required columns is read, unless `sheet` names another. A placeholder such as R's NA
    stays as text, with a caveat. `encoding_option` shows the user how to state an `encoding`.
    """
    wanted, sparse = (list(dict.fromkeys(map(column_key, keys))) for keys in (required, nullable))
    strict = [key for key in wanted if key not in sparse]
    if is_json(path) or (path.is_dir() and json_files(path)):
        table = _from_json(path, strict, encoding, encoding_option)
    else:
        with reading(path, MAX_BYTES, encoding=encoding, option=encoding_option):
            used = None if optional is None else {*wanted, *sparse, *map(column_key, optional)}
            table = _from_grids(path, _grids(path, sheet, encoding), wanted, used)
    _require_columns(sparse, table.columns, path)
    for key in (*wanted, *sparse):
        if key not in table.columns:
            _add_field(table, key, is_required=key in strict)
    return table


def _grids(path: Path, sheet: str | None, encoding: str | None) -> Iterator[_Grid]:
    """Return the candidate readings of a file: each sheet, or the text split at each separator."""
    suffix = path.suffix.lower()
    if suffix in _NOT_TABLES:
        fix = "Save it as CSV, TSV, xlsx, JSON or JSON Lines."
        raise InputError(f"a {suffix} file is not read as a table", where=path, fix=fix)
    if suffix in WORKBOOKS and encoding:
        raise InputError("only a text file has an encoding", where=path, fix="Leave it out.")
    if suffix in WORKBOOKS:
        return sheets(path, sheet)
    if sheet is not None:
        raise InputError("only a workbook has sheets", where=path, fix="Leave out the sheet.")
    return (Delimited(path, encoding, separator) for separator in SEPARATORS)


def _from_grids(
    path: Path, grids: Iterable[_Grid], wanted: list[str], used: set[str] | None
) -> Table:
    """Build a table from the sheet or separator that fits best, without titles and totals."""
    grid, header = _find_header(path, grids, wanted)
    names = header.cells if used is None else _without_repeats(header.cells, used)
    columns = _columns(names, wanted, f"{path}, row {header.number}")
    keys = [column_key(name) for name in names]
    lines = _without_more_headers(_body(list(_non_blank(grid.lines())), header, path), header)
    totals: list[int] = []
    while len(lines) > 1 and _is_totals(lines[-1], lines, len(keys)):
        totals.insert(0, lines.pop().number)
    needed = [_column_of(key, columns) for key in wanted]
    least = max((keys.index(key) + 1 for key in needed), default=0)
    for line in lines:
        _check_width(line, keys, least, header.number, path)
    rows = [_row(line, keys) for line in lines]
    merged = _merged_cells(grid.spans(), keys, rows) if isinstance(grid, Worksheet) else ()
    return Table(path, columns, rows, tuple(totals), dict(merged))


def _merged_cells(
    spans: Iterable[Span], keys: list[str], rows: list[Row]
) -> Iterator[tuple[tuple[int, str], Row]]:
    """Yield the row's number and column of each cell that is merged into a row above, and that."""
    by_number = {row.number: row for row in rows}
    for span in spans:
        if (top := by_number.get(span.first)) and any(keys[span.column : span.column + 1]):
            for number in range(span.first + 1, min(span.last, rows[-1].number) + 1):
                yield (number, keys[span.column]), top


def _body(lines: list[Line], header: Line, path: Path) -> list[Line]:
    """Return the rows below the header, without any Markdown that came along from a chat."""
    body = [line for line in lines if line.number > header.number]
    if any(map(_is_fence, lines[: len(lines) - len(body)])):
        fences = [at for at, line in enumerate(body) if _is_fence(line)]
        if fences[1:]:
            where = f"{path}, row {body[fences[1]].number}"
            fix = "Join them, or save each in a file of its own."
            raise InputError("a second Markdown fence begins here", where=where, fix=fix)
        body = body[: fences[0]] if fences else body
    if body and len(body[0].cells) > 1 and all(map(_RULE.fullmatch, body[0].cells)):
        body = [Line(one.number, list(map(str.strip, one.cells)), one.caveats) for one in body[1:]]
    return body


def _is_fence(line: Line) -> bool:
    """Return whether a row is only the ``` that opens or closes a Markdown block."""
    return bool(FENCE.fullmatch(line.cells[0])) and not any(map(str.strip, line.cells[1:]))


def _find_header(path: Path, grids: Iterable[_Grid], wanted: list[str]) -> tuple[_Grid, Line]:
    """Return the sheet or separator that fits best, with its header row.

    That is the first sheet with the wanted columns, or the separator under which most rows fit.
    """
    best: tuple[_Grid, Line] | None = None
    best_score = (-1, 0)
    for grid in grids:
        if not (head := list(islice(_non_blank(grid.preview()), _MAX_TITLE_ROWS))):
            continue
        at = _header_index([line.cells for line in head], wanted)
        header, body = head[at], [line.cells for line in head[at:]]
        fitting = sum(len(cells) == len(header.cells) > 1 for cells in body)
        score = (_count_wanted(header.cells, wanted), 0 if isinstance(grid, Worksheet) else fitting)
        if score > best_score:
            best, best_score = (grid.as_typed(body), header), score
        if isinstance(grid, Worksheet) and score[0] == len(wanted):
            break
    if best is None:
        raise InputError("the table is empty", where=path, fix="It needs a header and rows.")
    return best


def _header_index(head: list[list[str]], wanted: list[str]) -> int:
    """Return the index of the header among a table's first rows.

    It is the first row with the most wanted names that, unlike a title, is as wide as most rows.
    """
    widths = [max(n for n, cell in enumerate(cells) if cell.strip()) for cells in head]
    usual = max(multimode(widths))
    return max(range(len(head)), key=lambda n: (_count_wanted(head[n], wanted), widths[n] >= usual))


def _count_wanted(cells: list[str], wanted: list[str]) -> int:
    """Return how many of the wanted columns a row would give if it were the header."""
    keys = {column_key(cell[:200]) for cell in cells}
    return sum(_column_of(key, keys) in keys for key in wanted)


def _non_blank(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the rows that have some text."""
    return (line for line in lines if any(map(str.strip, line.cells)))


def _without_repeats(header: list[str], used: set[str]) -> list[str]:
    """Return a header with each repeated name blanked, unless that column is `used`."""
    keys = [column_key(name) for name in header]
    return [
        name if key in used or key not in keys[:index] else ""
        for index, (name, key) in enumerate(zip(header, keys, strict=True))
    ]


def _columns(header: Iterable[str], wanted: list[str], where: object) -> dict[str, str]:
    """Return a header's names keyed by their normal form, and refuse a repeated or missing one."""
    columns: dict[str, str] = {}
    for name in filter(str.strip, header):
        if (key := column_key(name)) in columns:
            cause = f'two columns are named "{clipped(name.strip())}"'
            raise InputError(cause, where=where, fix="Rename or delete one.")
        columns[key] = name.strip()
    _require_columns(wanted, columns, where)
    return columns


def _require_columns(wanted: list[str], columns: dict[str, str], where: object) -> None:
    """Raise `MissingColumnError` for the first wanted column that the table lacks."""
    for key in wanted:
        if _column_of(key, columns) not in columns:
            others = (name for name in columns if name not in wanted)
            fix = did_you_mean(key, others) or f"The columns are: {listed(columns.values())}."
            raise MissingColumnError(key, where, fix)


def _without_more_headers(lines: list[Line], header: Line) -> list[Line]:
    """Drop the extra header rows that Qualtrics adds, and those repeated in joined files."""
    keys = map(column_key, header.cells)
    labels = zip(map(_QUALTRICS_LABELS.get, keys), lines[0].cells if lines else (), strict=False)
    start = int(any(label and label == column_key(cell) for label, cell in labels))
    for index, line in enumerate(lines[:2]):
        if any(cell.startswith('{"ImportId":') for cell in line.cells):
            start = index + 1
    if len(header.cells) == 1:
        return lines[start:]
    first, rest = column_key(header.cells[0]), header.cells[1:]
    return [
        line
        for line in lines[start:]
        if line.cells[1:] != rest or column_key(line.cells[0]) != first
    ]


def _is_totals(line: Line, lines: list[Line], width: int) -> bool:
    """Return whether a row is one of totals: a unique label such as Total, and then figures."""
    filled = [(index, cell.strip()) for index, cell in enumerate(line.cells) if cell.strip()]
    (at, text), *figures = filled
    label, has_gaps = column_key(text[:50]).rstrip(":"), len(filled) < width
    # `average` beside a full row of figures may well be a level, like `low` and `high`.
    if not (_TOTAL.fullmatch(label) or (has_gaps and _STATISTIC.fullmatch(label))):
        return False
    return (
        bool(figures or (has_gaps and "total" in label))
        and all(_FIGURE.fullmatch(figure) for _, figure in figures)
        and sum(other.cells[at : at + 1] == [line.cells[at]] for other in lines) == 1
    )


def _check_width(line: Line, keys: list[str], least: int, header: int, path: Path) -> None:
    """Raise `InputError` if a row has fewer than `least` cells, or more than its header."""
    if len(line.cells) < least:
        raise InputError(
            f'the row ends before the column "{keys[least - 1]}"',
            where=f"{path}, row {line.number}",
            fix="Complete the row, or delete it if it is a note. "
            "Text with a line break needs double quotes.",
        )
    if any(map(str.strip, line.cells[len(keys) :])):
        raise InputError(
            f"the row has {len(line.cells)} cells, and the header in row {header} has {len(keys)}",
            where=f"{path}, row {line.number}",
            fix="Put double quotes around text that holds the separator. "
            "From R, save with row.names = FALSE.",
        )


def _row(line: Line, keys: list[str]) -> Row:
    """Return a line's cells and caveats by column, padded to the header's width."""
    cells = line.cells + [""] * (len(keys) - len(line.cells))
    caveats = {keys[n]: c for n, c in (line.caveats or {}).items() if n < len(keys) and keys[n]}
    named = {key: cell for key, cell in zip(keys, cells, strict=False) if key}
    return Row(line.number, named, caveats or None)


def _from_json(path: Path, wanted: list[str], encoding: str | None, option: str) -> Table:
    """Read a JSON file, or a folder of them, as a table with a row for each object."""
    columns: dict[str, str] = {}
    layouts: dict[tuple[str, ...], list[str]] = {}
    rows: list[Row] = []
    places, is_folder = [], path.is_dir()
    for file in json_files(path) if is_folder else [path]:
        with reading(file, MAX_BYTES, encoding=encoding, option=option):
            for number, fields in json_rows(file, encoding):
                where = f"{file}, row {number}"
                if (names := tuple(map(json_text, fields))) not in layouts:
                    columns |= _columns(names, wanted, where)
                    layouts[names] = [column_key(name) for name in names]
                if is_folder:
                    places.append(where)
                cells = dict(zip(layouts[names], fields.values(), strict=True))
                rows.append(_json_row(len(places) or number, cells, wanted, where))
    if not rows:
        raise InputError("the table is empty", where=path, fix="It needs an object for each row.")
    for row in rows:
        row.cells.update(dict.fromkeys(columns.keys() - row.cells.keys(), ""))
    if places:
        return FolderTable(path, columns, rows, places=tuple(places))
    return Table(path, columns, rows)


def _json_row(number: int, fields: dict[str, Any], wanted: list[str], where: str) -> Row:
    """Return a JSON object as a row of text. Raises `InputError` if a wanted field is null."""
    cells, caveats = {}, {}
    for key, value in fields.items():
        if value is None and key in wanted:
            raise _null_error(f"{where}, {key}")
        cells[key] = "" if value is None else json_text(value)
        if isinstance(value, dict | list):
            caveats[key] = JSON_OBJECT
    return Row(number, cells, caveats or None)


def _null_error(where: str) -> InputError:
    """Return the error for a required JSON field that is null."""
    return InputError("this is null", where=where, fix="Fill it in, or delete the row.")


def _column_of(key: str, columns: Collection[str]) -> str:
    """Return the column that holds `key`: itself, or the one in whose JSON it is a path."""
    starts = (key[: step.start()] for step in _STEP.finditer(key))
    return key if key in columns else next((s for s in starts if s and s in columns), key)


def _add_field(table: Table, key: str, *, is_required: bool) -> None:
    """Add a column to the table, with each row's value at the dotted JSON path `key`."""
    column = _column_of(key, table.columns)
    steps = list(filter(None, _STEP.split(key[len(column) :])))
    absent = []
    for index, row in enumerate(table.rows):
        try:
            value = _follow_path(row.cells[column], steps, table.where(row, key))
        except InputError as error:
            absent.append(error)
            if is_required or len(absent) == len(table.rows):
                raise absent[0] from None
            value = None
        if value is None and is_required:
            raise _null_error(table.where(row, key))
        row.cells[key] = "" if value is None else json_text(value)
        if isinstance(value, dict | list):
            table.rows[index] = Row(row.number, row.cells, (row.caveats or {}) | {key: JSON_OBJECT})
    table.columns[key] = key


def _follow_path(value: Any, steps: list[str], where: str) -> Any:
    """Return the value at a path of keys and indexes in JSON, or raise `InputError`."""
    for step in steps:
        value = json_value(value) if isinstance(value, str) else value
        if isinstance(value, list) and re.fullmatch(r"_?[0-9]{1,9}", step):
            position = int(step.replace("_", "-"))  # `column_key` spells -1 as _1
            if -len(value) <= position < len(value):
                value = value[position]
                continue
        known = {column_key(name): name for name in value} if isinstance(value, dict) else {}
        if step not in known:
            fix = choose_from(step, known) if known else "Check the path, or delete the row."
            if isinstance(value, list):
                fix = f"This is a list of {len(value)}: count from 0, or from -1 for the last."
            raise InputError(f'there is no field "{step}" here', where=where, fix=fix)
        value = value[known[step]]
    return None if value != value else value  # NaN
