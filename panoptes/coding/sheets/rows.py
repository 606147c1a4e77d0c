"""A sheet's rows and columns in any format, and the writing of a sheet as CSV."""

import re
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from random import SystemRandom

from msgspec import Struct

from panoptes.coding.rounds.keys import KeyRow, new_blind_id
from panoptes.coding.rounds.store import Round
from panoptes.coding.stimuli import image_name
from panoptes.coding.values import NOT_ASKED
from panoptes.core.codebook import Codebook
from panoptes.core.records import Answer
from panoptes.study.tables.writer import write_csv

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
    response: str
    prompt: str | None = None
    disputed: dict[str, list[str]] = {}
    skip: tuple[str, ...] = ()
    images: tuple[str, ...] = ()  # their SHA-256s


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
        shown = item.response, item.prompt, item.disputed, item.skip
        rows.append(BlankSheetRow(blind_id, *shown, tuple(map(image_name, item.images))))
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
                text_digest=text_digest(item.response),
                disputed=" ".join(item.disputed),
                skip=" ".join(item.skip),
            )
        )
    return rows, key


def text_digest(text: str) -> str:
    """A hash of a text's first letters and digits, which a spreadsheet leaves as they are."""
    start = _ESCAPE.sub("", text.lstrip("' \t\r\n")[:_COMPARED].casefold())
    letters = _NOT_LETTERS.sub("", start.replace(" ", ""))  # spaces first, which is much quicker
    return "t" + sha256(letters[: _COMPARED // 4].encode()).hexdigest()[:15]


def shown_columns(round_: Round) -> list[str]:
    """The columns that are filled in already, from left to right."""
    prompt = ["prompt"] if round_.show == "prompt" else []
    disputed = ["disputed"] if round_.kind == "adjudicator" else []
    return ["blind_id", *prompt, "response", *disputed]


def shown_cell(row: BlankSheetRow, column: str) -> str:
    if column == "disputed":
        return "\n".join(f"{code}: {' or '.join(given)}" for code, given in row.disputed.items())
    return str(getattr(row, column))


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
    shown, codebook = shown_columns(round_), asked_codes(round_, rows)
    header = [*shown, *codebook.columns, "codebook_version", "coder_notes"]
    lines = (
        [*(shown_cell(row, c) for c in shown), *entry_cells(row, codebook), codebook.version, ""]
        for row in rows
    )
    write_csv(path, header, lines, bom=True)
