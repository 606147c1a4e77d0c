"""One judgement's cells, parsed. A person's row and a model's reply both come through here."""

import re
from collections.abc import Collection, Mapping

from msgspec import Struct

from panoptes.coding.values import NotInCodebookError, ValueParser, allowed
from panoptes.core.codebook import Codebook, Value
from panoptes.core.spelling import clipped
from panoptes.study.tables import column_key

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
