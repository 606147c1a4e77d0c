"""Writing a coder's blank sheet: as CSV, as a page that works offline, or as a workbook."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from random import SystemRandom
from string import Template
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.utility import xl_range_abs, xl_rowcol_to_cell

from panoptes.coding.rendering import MaskedAnswer, image_name
from panoptes.coding.rounds import KeyRow, Round, new_blind_id, text_digest
from panoptes.coding.values import NOT_ASKED, allowed
from panoptes.core.calls import Image
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE, Code, Codebook
from panoptes.core.records import Answer
from panoptes.study.tables import write_csv

CELL_LIMIT = 32_000  # Excel cuts a cell at 32,767 UTF-16 units, without a word

_PARTS = files("panoptes.coding") / "page"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)

_WIDTHS = {"blind_id": 14, "prompt": 60, "response": 80, "disputed": 30}
_LINE_POINTS = 15
_MAX_LINES = 27  # a row can be no taller
_STYLES: dict[str, dict[str, Any]] = {
    "header": {"bold": True, "font_color": "#FFFFFF", "bg_color": "#24405E", "valign": "vcenter"},
    "shown": {"text_wrap": True, "bottom": 1},
    "quiet": {"font_color": "#667085", "bottom": 1},
    "number": {"bg_color": "#FFFBEB", "align": "left", "border": 1},
    # Typed as text, so that a quote that starts with - or = is not taken for a formula.
    "entry": {"bg_color": "#FFFBEB", "num_format": "@", "text_wrap": True, "border": 1},
    "title": {"bold": True, "font_size": 13},
    "code": {"bold": True, "bg_color": "#E8EEF5", "text_wrap": True},
    "prose": {"text_wrap": True, "align": "left"},
}


class BlankSheetRow(Struct, frozen=True, omit_defaults=True):
    """All that a coder is told of a response."""

    blind_id: str
    response: str
    prompt: str | None = None
    disputed: dict[str, list[str]] = {}  # for an adjudicator: the values given, by code
    skip: tuple[str, ...] = ()  # the codes that are not asked of it
    images: tuple[str, ...] = ()  # the names of those that go with the prompt


class DrawnAnswer(Struct, frozen=True):
    """An answer that was drawn for a round, with its masked texts."""

    answer: Answer
    probability: float
    shown: MaskedAnswer
    text_hash: str
    skip: tuple[str, ...] = ()
    disputed: dict[str, list[str]] = {}


def make_sheet(
    items: Iterable[DrawnAnswer], coder: str, taken: set[str]
) -> tuple[list[BlankSheetRow], list[KeyRow]]:
    """Return one coder's rows and their key, with ids and an order that no seed can reproduce.

    The ids are added to `taken`, so no two sheets of a study share one.
    """
    shuffled = list(items)
    SystemRandom().shuffle(shuffled)
    rows, key = [], []
    for item in shuffled:
        blind_id, record = new_blind_id(taken), item.answer.record
        shown, images = item.shown, tuple(map(image_name, item.shown.images))
        rows.append(
            BlankSheetRow(blind_id, shown.response, shown.prompt, item.disputed, item.skip, images)
        )
        key.append(
            KeyRow(
                blind_id=blind_id,
                coder=coder,
                response_id=record.response_id,
                model=item.answer.name,
                vignette_id=record.vignette_id,
                epoch=record.epoch,
                turn=record.turn,
                probability=item.probability,
                text_digest=text_digest(shown.response),
                disputed=" ".join(item.disputed),
                skip=" ".join(item.skip),
                text_hash=item.text_hash,
            )
        )
    return rows, key


def column_spans(round_: Round, rows: Sequence[BlankSheetRow]) -> dict[str, int]:
    """Return, for each pre-filled column of a sheet, how many cells its longest text needs.

    A CSV file for a model is read by a program, which takes a text of any length in one cell.
    """
    prompt = ["prompt"] if round_.show == "prompt" else []
    disputed = ["disputed"] if round_.kind == "adjudicator" else []
    columns = ["blind_id", *prompt, "response", *disputed]
    if (round_.kind, round_.format) == ("model", "csv"):
        return dict.fromkeys(columns, 1)
    return {one: max(len(cell_parts(_shown_text(row, one))) for row in rows) for one in columns}


def shown_titles(spans: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return a (column, heading) pair for each pre-filled cell of a sheet's row."""
    return [
        (column, f"{column} (part {part + 1})" if part else column)
        for column, span in spans.items()
        for part in range(span)
    ]


def shown_cells(row: BlankSheetRow, spans: Mapping[str, int]) -> list[str]:
    """Return the texts of a row's pre-filled cells, with long ones split over `spans` cells."""
    cells = []
    for column, span in spans.items():
        text = _shown_text(row, column)
        parts = cell_parts(text) if span > 1 else [text]
        cells += parts + [""] * (span - len(parts))
    return cells


def _shown_text(row: BlankSheetRow, column: str) -> str:
    """Return a row's whole text for one pre-filled column, such as `response`."""
    if column == "disputed":
        return "\n".join(f"{code}: {' or '.join(given)}" for code, given in row.disputed.items())
    return str(getattr(row, column))


def cell_parts(text: str) -> list[str]:
    """Return `text` in pieces that each fit a cell."""
    size = CELL_LIMIT // 2
    if len(text) <= size:
        return [text]
    if max(text) <= "\uffff":  # each character is one unit
        size = CELL_LIMIT
    return [text[start : start + size] for start in range(0, len(text), size)]


def asked_codes(round_: Round, rows: Sequence[BlankSheetRow]) -> Codebook:
    """Return the round's codebook without the codes that every one of `rows` skips."""
    names = {code.name for code in round_.codebook.codes}
    return round_.codebook.limited_to(names - names.intersection(*{row.skip for row in rows}))


def entry_cells(row: BlankSheetRow, codebook: Codebook) -> list[str]:
    """Return a row's cells for the coder to fill in: empty, or marked as not asked."""
    return [
        NOT_ASKED if code.name in row.skip else ""
        for code in codebook.codes
        for column in (code.name, code.anchor)
        if column
    ]


def write_sheet_csv(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    """Write a blank sheet as CSV, with the byte order mark that Excel needs."""
    spans, codebook = column_spans(round_, rows), asked_codes(round_, rows)
    shown = (title for _, title in shown_titles(spans))
    header = [*shown, *codebook.columns, "codebook_version", "coder_notes"]
    lines = (
        [*shown_cells(row, spans), *entry_cells(row, codebook), codebook.version, ""]
        for row in rows
    )
    write_csv(path, header, lines, bom=True)


def write_html(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    """Write a sheet as one page that works offline. Its parts are in the folder `page`."""
    style, script = _page_part("page.css"), _page_script()
    page = Template(_page_part("page.html")).substitute(
        style=style, style_hash=_csp_hash(style), script=script, script_hash=_csp_hash(script)
    )
    shown = {name for row in rows for name in row.images}
    # Not the whole codebook: its `mask`, and the families that a code is asked of, would unblind.
    sheet = {
        "coder": path.stem,
        "round": round_.name,
        "adjudicates": round_.kind == "adjudicator",
        "version": round_.codebook.version,
        "instructions": round_.codebook.instructions,
        "codes": [code.for_coders() for code in round_.codebook.codes],
        "uncodable": UNCODABLE,
        "nothing_applies": NOTHING_APPLIES,
        "rows": rows,
        "images": {
            file.stem: Image(f"image/{file.suffix[1:]}", file.read_bytes()).url
            for file in path.with_name("images").glob("*")
            if file.stem in shown
        },
    }
    before, after = page.encode().split(b"SHEET_AS_JSON")
    with path.open("wb") as file:
        # With no < left in it, no response can end the element that holds the data.
        file.writelines([before, msgspec.json.encode(sheet).replace(b"<", b"\\u003c"), after])


def _page_script() -> str:
    """Return the page's JavaScript modules as one script, each after those that it imports."""
    names = sorted(part.name for part in _PARTS.iterdir() if part.name.endswith(".js"))
    sources = {name: _page_part(name) for name in names}
    imports = {name: _IMPORT.findall(source) for name, source in sources.items()}
    order = TopologicalSorter(imports).static_order()
    return "\n".join(_IMPORT.sub("", sources[name]) for name in order)


def _page_part(name: str) -> str:
    """Return the text of one file in the folder `page`."""
    return (_PARTS / name).read_text(encoding="utf-8")


def _csp_hash(source: str) -> str:
    """Return the hash by which the page's content security policy allows a script or a style."""
    return b64encode(sha256(source.encode()).digest()).decode()


def write_xlsx(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
    """Write a blank sheet as a workbook: responses with dropdowns, and a tab of the codebook."""
    round_ = replace(round_, codebook=asked_codes(round_, rows))
    book = Workbook(path, {"constant_memory": True, "use_zip64": True})
    styles = {
        name: book.add_format({"valign": "top", "border_color": "#D0D5DD", **style})
        for name, style in _STYLES.items()
    }
    responses, definitions = book.add_worksheet("Responses"), book.add_worksheet("Codebook")
    lists = _write_codebook(definitions, styles, round_)
    _write_responses(responses, styles, round_, rows, lists)
    try:
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None  # the OSError, such as a full disk


def overflows(response: str) -> bool:
    """Return whether a response is too long for a workbook's tallest row to show."""
    return _height(response, _WIDTHS["response"]) > _MAX_LINES


def _write_responses(
    sheet: Any,
    styles: dict[str, Any],
    round_: Round,
    rows: Sequence[BlankSheetRow],
    lists: dict[str, str],
) -> None:
    """Write a workbook's tab of responses. `lists` has the range of each code's dropdown."""
    spans = column_spans(round_, rows)
    shown = [(title, _WIDTHS[column], "shown") for column, title in shown_titles(spans)]
    entries = _entry_columns(round_.codebook)
    columns = [*shown, *entries, ("codebook_version", 19, "quiet"), ("coder_notes", 30, "entry")]
    titles = [title for title, _, _ in columns]
    sheet.set_row(0, 24)
    for index, (title, width, _) in enumerate(columns):
        sheet.set_column(index, index, width)
        sheet.write_string(0, index, title, styles["header"])
    for code in round_.codebook.codes:
        if code.kind != "text":
            index = titles.index(code.name)
            check = _validation(code, lists[code.name], xl_rowcol_to_cell(1, index))
            sheet.data_validation(1, index, len(rows), index, check)
    sheet.freeze_panes(1, 1)
    sheet.autofilter(0, 0, len(rows), len(columns) - 1)  # its buttons sort whole rows
    sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.repeat_rows(0)

    for number, row in enumerate(rows, start=1):
        cells = shown_cells(row, spans)
        lines = max(_height(cell, width) for cell, (_, width, _) in zip(cells, shown, strict=True))
        sheet.set_row(number, min(max(lines, 2), _MAX_LINES) * _LINE_POINTS + 4)
        cells += [*entry_cells(row, round_.codebook), round_.codebook.version, ""]
        for index, (cell, (_, _, style)) in enumerate(zip(cells, columns, strict=True)):
            _write_text(sheet, number, index, cell, styles["quiet" if cell == NOT_ASKED else style])


def _entry_columns(codebook: Codebook) -> list[tuple[str, int, str]]:
    """Return the heading, width and style of each column that a coder fills in."""
    columns = []
    for code in codebook.codes:
        longest = max(len(str(word)) for word in (code.name, *code.values))
        width = 36 if code.kind in ("text", "multiple", "ranking") else min(longest + 6, 36)
        style = "number" if code.kind in ("ordinal", "number") else "entry"
        columns.append((code.name, max(width, len(UNCODABLE)), style))
        if code.anchor:
            columns.append((code.anchor, 36, "entry"))
    return columns


def _validation(code: Code, source: str, first_cell: str) -> dict[str, object]:
    """Return a code's rule for Excel: a dropdown of the range `source`, or a number's limits."""
    rule = {"validate": "list", "source": source}
    if code.kind == "number":
        limits = ((">=", code.min), ("<=", code.max))
        within = "".join(f",{first_cell}{sign}{at}" for sign, at in limits if at is not None)
        words = "".join(f',{first_cell}="{word}"' for word, _ in _dropdown_choices(code))
        formula = f"=OR(AND(ISNUMBER({first_cell}){within}){words})"
        rule = {"validate": "custom", "value": formula}
    # The slices are Excel's limits, past which the whole rule would be left out.
    return {
        **rule,
        "input_title": code.name[:32],
        "input_message": f"{code.question}\n{_hints(code) if code.ranking else ''}".strip()[:255],
        "error_title": "Not in the codebook",
        "error_message": f"Give {UNCODABLE}, or: {allowed(code)}"[:255],
        "show_error": code.kind not in ("multiple", "ranking"),  # several values are typed
    }


def _write_codebook(sheet: Any, styles: dict[str, Any], round_: Round) -> dict[str, str]:
    """Write a workbook's tab of the codebook, and return each code's range of dropdown values."""
    codebook = round_.codebook
    lines: list[tuple[str | int, str, str]] = [(f"Codebook {codebook.version}", "", "title")]
    lines += [("", text, "prose") for text in (codebook.instructions, *_advice(round_)) if text]
    lists = {}
    for code in codebook.codes:
        lines += [
            ("", "", "prose"),
            (code.name, f"{code.question}\n{_hints(code)}".strip(), "code"),
        ]
        choices = _dropdown_choices(code)
        cells = xl_range_abs(len(lines), 0, len(lines) + len(choices) - 1, 0)
        lists[code.name] = f"=Codebook!{cells}"
        lines += [(*choice, "prose") for choice in choices]
    sheet.set_column(0, 0, 30)
    sheet.set_column(1, 1, 100)
    sheet.hide_gridlines(2)
    sheet.fit_to_pages(1, 0)
    for number, (term, text, style) in enumerate(lines):
        sheet.set_row(number, min(_height(text, 100), _MAX_LINES) * _LINE_POINTS + 4)
        if isinstance(term, int):
            sheet.write_number(number, 0, term, styles[style])
        else:
            _write_text(sheet, number, 0, term, styles[style])
        for index, part in enumerate(cell_parts(text), start=1):
            _write_text(sheet, number, index, part, styles[style])
    return lists


def _dropdown_choices(code: Code) -> list[tuple[str | int, str]]:
    """Return each value that a code's dropdown offers, with its definition."""
    choices = list(zip(code.values, code.definitions, strict=True))
    if code.kind == "multiple" or code.optional:
        choices.append((NOTHING_APPLIES, "The response can be coded, and has none of this."))
    return [*choices, (UNCODABLE, "The response gives no way to answer the question.")]


def _advice(round_: Round) -> list[str]:
    """Return the general instructions that head a workbook's tab of the codebook."""
    task = (
        "Settle the codes that the column `disputed` names. The others may stay empty."
        if round_.kind == "adjudicator"
        else "Fill in the yellow cells. Finish each row, or leave it empty for later."
    )
    return [task, "[MASKED] stands for a name that is hidden from all coders."]


def _hints(code: Code) -> str:
    """Return the sentences that tell a coder how to fill in one code's cell."""
    hints = []
    if code.kind == "multiple":
        hints.append("Type all that apply, with ; between them.")
    if code.ranking:
        hints.append(
            "Type the labels best first, with ; between them, as far as the response goes."
        )
    if code.order:
        hints.append("What each label stood for is under the response.")
    if code.kind == "number":
        hints.append(f"Type {allowed(code)}.")
    if code.optional:
        hints.append("It may stay empty.")
    if code.anchor:
        exempt = ", ".join(map(str, code.anchor_exempt))
        unless = f" (not needed for {exempt})" if exempt else ""
        hints.append(f"Copy the words that show it into {code.anchor}{unless}.")
    return " ".join(hints)


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    """Write a worksheet's cell as text, never as a formula, a number or markup."""
    if not text:
        sheet.write_blank(row, column, None, style)
    elif text.startswith("<r>") and text.endswith("</r>"):
        sheet.write_string(row, column, text + "\n", style)  # or XlsxWriter pastes it in as XML
    else:
        sheet.write_string(row, column, text, style)


def _height(text: str, width: int) -> int:
    """Return about how many lines `text` wraps to. A non-ASCII character may be twice as wide."""
    return sum(len(line.encode()) // width + 1 for line in text.split("\n"))
