"""A sheet's rows and columns in any format, and the writing of a sheet as CSV or as a page."""

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from random import SystemRandom
from string import Template

import msgspec
from msgspec import Struct

from panoptes.coding.rendering import Shown, image_name
from panoptes.coding.rounds import KeyRow, Round, new_blind_id
from panoptes.coding.values import NOT_ASKED
from panoptes.core.calls import Image
from panoptes.core.codebook import NOTHING_APPLIES, UNCODABLE, Codebook
from panoptes.core.records import Answer
from panoptes.study.tables import write_csv

CELL_LIMIT = 32_000  # Excel cuts a cell at 32,767 UTF-16 units, without a word

_PARTS = files("panoptes.coding") / "page"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)
_ESCAPE = re.compile(r"_x[0-9a-f]{4}_")  # a spreadsheet may decode these
_NOT_LETTERS = re.compile(r"[\W_]+")
_COMPARED = 8_000  # characters: far fewer than a spreadsheet keeps


class BlankSheetRow(Struct, frozen=True, omit_defaults=True):
    """All that a coder is told of a response."""

    blind_id: str
    response: str
    prompt: str | None = None
    disputed: dict[str, list[str]] = {}  # for an adjudicator: the values given, by code
    skip: tuple[str, ...] = ()  # the codes that are not asked of it
    images: tuple[str, ...] = ()  # the names of those that go with the prompt


class Item(Struct, frozen=True):
    """An answer that was drawn for a round, with its masked texts."""

    answer: Answer
    probability: float
    shown: Shown
    text_hash: str
    skip: tuple[str, ...] = ()
    disputed: dict[str, list[str]] = {}


def make_sheet(
    items: Iterable[Item], coder: str, taken: set[str]
) -> tuple[list[BlankSheetRow], list[KeyRow]]:
    """One coder's rows and their key. No seed can reproduce the ids or the order.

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


def text_digest(text: str) -> str:
    """A hash of a text's first letters and digits, which a spreadsheet leaves as they are."""
    start = _ESCAPE.sub("", text.lstrip("' \t\r\n")[:_COMPARED].casefold())
    letters = _NOT_LETTERS.sub("", start.replace(" ", ""))  # spaces first, which is much quicker
    return "t" + sha256(letters[: _COMPARED // 4].encode()).hexdigest()[:15]


def column_spans(round_: Round, rows: Sequence[BlankSheetRow]) -> dict[str, int]:
    """Return the columns that are filled in already, and how many cells each runs on over.

    A CSV file for a model is read by a program, which takes a text of any length in one cell.
    """
    prompt = ["prompt"] if round_.show == "prompt" else []
    disputed = ["disputed"] if round_.kind == "adjudicator" else []
    columns = ["blind_id", *prompt, "response", *disputed]
    if (round_.kind, round_.format) == ("model", "csv"):
        return dict.fromkeys(columns, 1)
    return {one: max(len(cell_parts(_shown_text(row, one))) for row in rows) for one in columns}


def shown_titles(spans: Mapping[str, int]) -> list[tuple[str, str]]:
    """Return the column and the heading of each cell that is filled in already."""
    return [
        (column, f"{column} (part {part + 1})" if part else column)
        for column, span in spans.items()
        for part in range(span)
    ]


def shown_cells(row: BlankSheetRow, spans: Mapping[str, int]) -> list[str]:
    cells = []
    for column, span in spans.items():
        text = _shown_text(row, column)
        parts = cell_parts(text) if span > 1 else [text]
        cells += parts + [""] * (span - len(parts))
    return cells


def _shown_text(row: BlankSheetRow, column: str) -> str:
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
    """The round's codebook, without the codes that every one of `rows` skips."""
    names = {code.name for code in round_.codebook.codes}
    return round_.codebook.limited_to(names - names.intersection(*{row.skip for row in rows}))


def entry_cells(row: BlankSheetRow, codebook: Codebook) -> list[str]:
    """The cells under `codebook.columns`, as they go out."""
    return [
        NOT_ASKED if code.name in row.skip else ""
        for code in codebook.codes
        for column in (code.name, code.anchor)
        if column
    ]


def write_sheet_csv(path: Path, round_: Round, rows: Sequence[BlankSheetRow]) -> None:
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
    style, script = _part("page.css"), _script()
    page = Template(_part("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script)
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


def _script() -> str:
    """The modules joined into one, each after those it imports. They then share one scope."""
    names = sorted(part.name for part in _PARTS.iterdir() if part.name.endswith(".js"))
    sources = {name: _part(name) for name in names}
    imports = {name: _IMPORT.findall(source) for name, source in sources.items()}
    order = TopologicalSorter(imports).static_order()
    return "\n".join(_IMPORT.sub("", sources[name]) for name in order)


def _part(name: str) -> str:
    return (_PARTS / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
