"""What earlier imports put in the log, and how a row is recognised after a spreadsheet saved it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct

from panoptes.core.identity import fingerprint
from panoptes.core.records import ResponseRecord
from panoptes.core.vignettes import spelling

CellKey = tuple[str, str]  # a model and a vignette

_MAX_IN_A_SPREADSHEET_CELL = 32_767
_NUMBER = re.compile(r"([+-]?[0-9][0-9.,]*(?:[eE][+-]?[0-9]{1,2})?) ?(%?)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_MAX_DIGITS = 15  # that a spreadsheet keeps
_ENVELOPES = ('{"status_code": ', '{"type": "succeeded"')


def comparable(text: str) -> str:
    """`text` without what saving it again may change: `1.10`, `TRUE`, `15%` and line breaks."""
    text = text.replace("\r\n", "\n")[:_MAX_IN_A_SPREADSHEET_CELL].strip()
    if len(text) > 2 * _MAX_DIGITS:
        return text
    if text.lower() in ("true", "false"):
        return text.lower()
    if (found := _NUMBER.fullmatch(text)) and sum(map(str.isdigit, text)) <= _MAX_DIGITS:
        digits = found[1].replace(",", "" if _GROUPED.fullmatch(found[1]) else ".")
        if digits.count(".") <= 1:
            return f"{float(digits) / (100 if found[2] else 1):.15g}"
    return text


def content_hash(system: str | None, texts: Sequence[str], request_id: str | None) -> str:
    """What a row says. `texts` are its prompts and replies in turn."""
    return fingerprint(system, [comparable(text) for text in texts], request_id)[:32]


class LoggedRow(Struct, eq=False, gc=False):
    """A row that was imported before, and the ids of those of its turns that are in the log."""

    cell: CellKey
    epoch: int
    content: str
    file: str
    at: datetime
    number: int | None
    ids: dict[int, str]


class History:
    """The imported answers of one family."""

    def __init__(self, records: Iterable[ResponseRecord], family: str) -> None:
        self.rows: dict[tuple[CellKey, int], LoggedRow] = {}
        self.levels: dict[str, set[str]] = defaultdict(set)  # by factor
        self.has_prompts = False
        self.has_envelopes = False  # lines of a provider's batch, logged whole as answers
        for record in records:
            if record.origin == "imported" and record.family == family:
                self._add(record)

    def _add(self, record: ResponseRecord) -> None:
        cell, extra = (record.model, record.vignette_id), record.extra
        if (cell, record.epoch) not in self.rows:
            texts = record.prompt, record.response
            content = extra.get("conversation") or content_hash(
                record.system, texts, record.request_id
            )
            source = extra.get("file", ""), record.run_at, extra.get("row")
            self.rows[cell, record.epoch] = LoggedRow(cell, record.epoch, content, *source, {})
        self.rows[cell, record.epoch].ids[record.turn] = record.response_id
        for name, level in record.params.items():
            self.levels[name].add(spelling(level))
        self.has_prompts |= bool(record.prompt)
        self.has_envelopes |= record.response.startswith(_ENVELOPES)
