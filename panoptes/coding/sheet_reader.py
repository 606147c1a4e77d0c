"""Reading a sheet that has come back. No message here tells who or what made a response."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.anchors import check_anchors
from panoptes.coding.rounds import KeyRow, Round, encoding_of, read_blind_id, read_key, text_digest
from panoptes.coding.values import (
    FORMULA_ERROR,
    NOT_ASKED,
    R_MISSING,
    CellParser,
    ParsedRow,
    fold,
    nothing,
    typed,
    written,
)
from panoptes.core.codebook import NOTHING_APPLIES, Code, Codebook, Value
from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.core.text import clipped, did_you_mean
from panoptes.study.folder import Study
from panoptes.study.table_reader import read_table
from panoptes.study.tables import Row, Table, column_key

_LABELS = re.compile(r"blind_id|(?:(?:grand_)?totals?|sum|mean|average):?")
_DECIMAL_COMMA = re.compile(r"\d,\d\d?(?!\d)")
_THOUSANDS_POINT = re.compile(r"\W{0,3}[1-9]\d{0,2}\.\d{3}\W{0,2}")


class CodedRow(Struct, frozen=True):
    """A row that has parsed. Its codes are members of the enums made from the codebook."""

    blind_id: str
    codes: dict[str, Value]
    anchors: dict[str, str]  # by the code's name
    notes: str = ""


class CodedSheet(Struct, frozen=True):
    """What one coder has sent back for one round, over all their files."""

    round: Round
    coder: str
    key: dict[str, KeyRow]  # of this coder's sheet, by blind id
    rows: dict[str, CodedRow] = {}  # those that are coded, by blind id
    notes: dict[str, str] = {}  # on the rows that are not, by blind id
    in_last_file: int = 0  # how many rows the last file coded
    unasked: int = 0  # cells of the last file that hold a code which their row skips


# By response id, the text that a round showed. It is None where the study no longer has that text.
Texts = Mapping[str, str | None]


def open_sheet(
    study: Study, rounds: Sequence[Round], path: Path, coder: str, encoding: str | None
) -> tuple[Table, Round]:
    """Return the table in a file from `coder`, and the round that its blind ids are from."""
    table = _read(path, rounds, encoding)
    return table, _identify(study, rounds, table, coder)


def with_new_file(earlier: CodedSheet, table: Table, texts: Texts) -> CodedSheet:
    """Return a coder's `earlier` codes merged with a new table, or raise all of its errors."""
    return _SheetReader(table, earlier, texts, is_new=True).sheet()


def with_kept_file(earlier: CodedSheet, path: Path, texts: Texts | None = None) -> CodedSheet:
    """Return a coder's `earlier` codes merged with those of a file stored in the study.

    Given the responses' `texts`, the file's quotes are checked against them again.
    """
    table = _read(path, [earlier.round], encoding_of(path))
    return _SheetReader(table, earlier, texts, is_new=False).sheet()


def _read(path: Path, rounds: Sequence[Round], encoding: str | None) -> Table:
    """Return the table in a returned sheet, with the columns of any of these rounds."""
    if path.suffix.lower() in (".html", ".htm"):
        raise InputError(
            "this is the coding page, which holds no codes",
            where=path,
            fix='The coder chooses "Download codes" on it: load that CSV file.',
        )
    columns = [column for round_ in rounds for column in round_.codebook.columns]
    optional = [*columns, "response", "coder_notes"]
    return read_table(path, ["blind_id"], optional=optional, encoding=encoding)


def _identify(study: Study, rounds: Sequence[Round], table: Table, coder: str) -> Round:
    """Return the round that most of the file's ids are from. The sheet must be `coder`'s."""
    ids = {read_blind_id(row["blind_id"]) or "" for row in table.rows}
    best: tuple[int, Round, str] | None = None
    for round_ in sorted(rounds, key=lambda round_: (coder not in round_.coders, -round_.number)):
        key = read_key(study, round_)
        for owner, count in Counter(key[one].coder for one in ids & key.keys()).items():
            if best is None or (count, owner == coder) > (best[0], best[2] == coder):
                best = count, round_, owner
        if best and best[0] > len(ids) / 2:
            break
    if best is None:
        raise InputError(
            "none of its ids is from a sheet of this study" if ids else "it has no rows",
            where=table.path,
            fix="Check the study's folder, and the column blind_id.",
        )
    _, round_, owner = best
    if owner != coder:
        raise InputError(
            f"this is {owner}'s sheet of {round_.name}, and not {coder}'s",
            where=table.path,
            fix=f"If {owner} coded it, load it with --coder {owner}.",
        )
    return round_


class _SheetReader:
    """Parses one returned file. Given the `responses` as shown, it checks texts and quotes too."""

    def __init__(
        self, table: Table, earlier: CodedSheet, responses: Texts | None, *, is_new: bool
    ) -> None:
        self.table, self.earlier, self.responses, self.is_new = table, earlier, responses, is_new
        self.round, self.key = earlier.round, earlier.key
        self.parser = cache(self._parser)
        self.digests = {row.text_digest for row in self.key.values()}
        self.is_from_r = _is_from_r(table, self.round.codebook)
        self.seen: dict[str, int] = {}
        self.errors: list[InputError] = []
        self.notes: dict[str, str] = {}
        self.unasked = 0

    def sheet(self) -> CodedSheet:
        """Return the coder's earlier work with this file's added, or raise all of its errors."""
        given = {name for row in self.earlier.rows.values() for name in row.codes}
        self.errors += _missing_columns(self.table, self.round.codebook, self.key, given)
        if self.responses is not None:
            if self.is_from_r:
                self.errors += _lost_to_r(self.table, self.round.codebook)
            self.errors += _mixed_decimal_marks(self.table, self.round.codebook)
        coded = [] if self.errors else [row for row in map(self._row, self.table.rows) if row]
        if self.errors:
            raise ManyInputErrors(self.errors)
        rows = self.earlier.rows | {row.blind_id: row for row in coded}
        notes = self.earlier.notes | self.notes
        for blind_id in notes.keys() & rows.keys():
            note = notes.pop(blind_id)
            if blind_id in self.notes:
                rows[blind_id] = replace(rows[blind_id], notes=note)
        return replace(
            self.earlier, rows=rows, notes=notes, in_last_file=len(coded), unasked=self.unasked
        )

    def _parser(self, skip: str) -> CellParser:
        """Return the parser for rows that skip these codes, whose names are separated by spaces."""
        names = {code.name for code in self.round.codebook.codes}
        return CellParser(self.round.codebook.limited_to(names.difference(skip.split())))

    def _fault(self, row: Row, column: str | None, cause: str, fix: str | None = None) -> None:
        """Record an error at a row and column, to be raised with the file's others."""
        self.errors.append(InputError(cause, where=self.table.where(row, column), fix=fix))

    def _row(self, row: Row) -> CodedRow | None:
        """Return a row's codes merged into the coder's earlier ones, or None if it has none.

        Errors are recorded.
        """
        cell = row["blind_id"]
        blind_id = cell if cell in self.key else read_blind_id(cell)
        if blind_id is None and self._is_no_response(row):
            return None
        entry = self._key_row(row, blind_id)
        if entry is None:
            self._check_values(row)
            return None
        parse, cells = self.parser(entry.skip), self._cells(row)
        notes = typed(cells.get("coder_notes", ""))
        self.unasked += sum(bool(_typed_in(row, name)) for name in entry.skip.split())
        if self.responses is not None and self._hides_an_error(row, parse.codebook):
            return None
        if parse.is_blank(cells):
            if notes:
                self.notes[entry.blind_id] = notes
            return None
        before = self.earlier.rows.get(entry.blind_id) or CodedRow(entry.blind_id, {}, {})
        required = entry.disputed.split() or parse.required
        parsed = parse(cells, [name for name in required if name not in before.codes])
        for column, cause in parsed.faults:
            self._fault(row, column, cause)
        self._check_quotes(row, parsed, entry)
        # A row that leaves out a required code only adds to an earlier one, and says no more.
        if not entry.disputed and parsed.codes.keys() >= set(required):
            self._fill_optional_codes(row, parse.codebook, parsed, before)
        anchors = {name: text for name, text in before.anchors.items() if name not in parsed.codes}
        codes, anchors = before.codes | parsed.codes, anchors | parsed.anchors
        return CodedRow(entry.blind_id, codes, anchors, notes or before.notes)

    def _cells(self, row: Row) -> Mapping[str, str]:
        """Return a row's cells, with each `NA` that R wrote for an empty cell emptied again."""
        if not self.is_from_r:
            return row.cells
        own = {column_key(code.name) for code in self.round.codebook.codes if _has_na(code)}
        return {
            k: "" if cell == R_MISSING and k not in own else cell for k, cell in row.cells.items()
        }

    def _check_quotes(self, row: Row, parsed: ParsedRow, entry: KeyRow) -> None:
        """Record an error for each of a row's quotes that is missing or not in its response."""
        if self.responses is None or (response := self.responses[entry.response_id]) is None:
            return
        codes, anchors = parsed.codes, parsed.anchors
        for code, cause in check_anchors(self.round.codebook, codes, anchors, response):
            if FORMULA_ERROR.fullmatch(anchor := anchors.get(code.name, "")):
                cause = f"{anchor}: the quote was taken for a formula. Put ' before it."
            self._fault(row, code.anchor, cause)

    def _fill_optional_codes(
        self, row: Row, codebook: Codebook, parsed: ParsedRow, before: CodedRow
    ) -> None:
        """Set each optional code that a coded row leaves empty to "nothing applies".

        It is an error if an earlier file gave the code a value.
        """
        for code in codebook.codes:
            if code.kind == "text" or code.name not in parsed.empty:
                continue
            parsed.codes[code.name] = nothing(code)
            if self.is_new and (was := before.codes.get(code.name, nothing(code))) != nothing(code):
                cause = f"this is empty, and an earlier file has {written(was)}"
                self._fault(row, code.name, cause, f"Write that again, or {NOTHING_APPLIES}.")

    def _hides_an_error(self, row: Row, codebook: Codebook) -> bool:
        """Record each failed formula that reads as empty, and return whether a row has any."""
        if not row.caveats:
            return False
        faults = len(self.errors)
        for code in codebook.codes:
            caveat = row.caveat(key := column_key(code.name))
            if caveat and caveat.kind == "error" and not row.cells[key]:
                self._fault(row, code.name, caveat.cause, caveat.fix)
        return len(self.errors) > faults

    def _is_no_response(self, row: Row) -> bool:
        """Return whether a row with no id is the header again, a remark, or totals."""
        if _LABELS.fullmatch(column_key(row["blind_id"])):
            return True
        cells = (_typed_in(row, code.name) for code in self.round.codebook.codes)
        return all(not cell or FORMULA_ERROR.fullmatch(cell) for cell in cells)

    def _check_values(self, row: Row) -> None:
        """Record the invalid values of a row whose id is in doubt, so that one pass fixes all."""
        cells = {column: _typed_in(row, column) for column in row.cells}
        if _typed_in(row, "response") or read_blind_id(row["blind_id"]):
            for column, cause in self.parser("")(cells, required=()).faults:
                self._fault(row, column, cause)

    def _key_row(self, row: Row, blind_id: str | None) -> KeyRow | None:
        """Return a row's entry in the key, or record why it is unclear which response it codes."""
        cell = clipped(row["blind_id"].strip())
        if blind_id is None:
            cause = f'"{cell}" is mistyped' if cell else "the id is missing"
            fix = "Copy it from the sheet as it was sent, or delete a row that is no response's."
            self._fault(row, "blind_id", cause, fix)
        elif blind_id not in self.key:
            cause = f"{blind_id} is not from this coder's sheet of {self.round.name}"
            self._fault(row, "blind_id", cause, "Load each sheet as a file of its own.")
        elif self.seen.setdefault(blind_id, row.number) != row.number:
            cause = f"{blind_id} is also in row {self.seen[blind_id]}"
            self._fault(row, "blind_id", cause, "Keep one of the two rows.")
        elif self.responses is None:
            return self.key[blind_id]
        elif (response_id := self.key[blind_id].response_id) not in self.responses:
            cause = f"the response of {blind_id} is no longer in the log"
            self._fault(row, "blind_id", cause, "Restore logs/responses.jsonl from a copy.")
        elif self._holds_another_text(row, self.key[blind_id], self.responses[response_id] or ""):
            cause = f"this is not the text of {blind_id}, but of another row"
            self._fault(row, "response", cause, "Undo the sort, and sort whole rows only.")
        else:
            return self.key[blind_id]
        return None

    def _holds_another_text(self, row: Row, entry: KeyRow, response: str) -> bool:
        """Return whether a bad sort put another row's response here. A mangled one is harmless."""
        copy = row.cells.get("response", "")
        if copy == response or not copy.strip():
            return False
        digest = text_digest(copy)
        if digest == entry.text_digest or digest not in self.digests:
            return False
        return fold(copy[:100]) != fold(response[:100]) or len(copy) > 100  # `0.10` became `0.1`


def _typed_in(row: Row, column: str) -> str:
    """Return what a coder typed in a cell, or "" if it holds the not-asked mark or R's `NA`."""
    cell = typed(row.cells.get(column_key(column), ""))
    return "" if cell in (NOT_ASKED, R_MISSING) else cell


def _is_from_r(table: Table, codebook: Codebook) -> bool:
    """Return whether a sheet's empty cells are `NA`, as R writes them."""
    notes = {row.cells.get("coder_notes") for row in table.rows}
    if notes != {None}:
        return R_MISSING in notes and "" not in notes
    columns = [column_key(c.name) for c in codebook.codes if c.kind != "text" and not _has_na(c)]
    return any(row.cells.get(column) == R_MISSING for row in table.rows for column in columns)


def _has_na(code: Code) -> bool:
    """Return whether `NA` is one of a code's own values."""
    return any(fold(str(value)) == fold(R_MISSING) for value in code.values)


def _lost_to_r(table: Table, codebook: Codebook) -> Iterator[InputError]:
    """Yield an error for each code with a value `NA`, which R confuses with an empty cell."""
    for code in filter(_has_na, codebook.codes):
        yield InputError(
            f"empty cells are NA here, as R writes them, and NA is a value of {code.name}",
            where=table.path,
            fix='In R, read the sheet with na.strings = "" and write it with na = "".',
        )


def _mixed_decimal_marks(table: Table, codebook: Codebook) -> Iterator[InputError]:
    """Yield an error for each number such as 1.250 in a column that also has one like 12,5."""
    for code in (code for code in codebook.codes if code.kind == "number"):
        cells = [(row, _typed_in(row, code.name)) for row in table.rows]
        comma = next((clipped(cell) for _, cell in cells if _DECIMAL_COMMA.search(cell)), None)
        for row, cell in cells:
            if comma and _THOUSANDS_POINT.fullmatch(cell):
                yield InputError(
                    f'"{cell}" could be {cell.replace(".", "")}, since another row has "{comma}"',
                    where=table.where(row, code.name),
                    fix="Use one decimal mark throughout, and no mark for thousands.",
                )


def _missing_columns(
    table: Table, codebook: Codebook, key: dict[str, KeyRow], given: Collection[str]
) -> Iterator[InputError]:
    """Yield an error for each needed column that a file lacks. `given` codes came in earlier."""
    disputed = {name for row in key.values() for name in row.disputed.split()}
    skips = [set(skip.split()) for skip in {row.skip for row in key.values()}]
    expected = {column_key(column) for column in codebook.columns}
    others = [column for column in table.columns if column not in expected]
    for code in codebook.codes:
        if (disputed and code.name not in disputed) or all(code.name in skip for skip in skips):
            continue
        may_be_absent = code.optional or (code.name in given and code.name not in table)
        for column in filter(None, (code.name, code.anchor)):
            guess = "" if column in table else did_you_mean(column_key(column), others)
            if column not in table and (guess or not may_be_absent):
                fix = guess or "Put it back, under that name."
                yield InputError(f'there is no column "{column}"', where=table.path, fix=fix)
