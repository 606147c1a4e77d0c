"""Reading another study's log, whose records are kept as they are."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from panoptes.core.errors import InputError
from panoptes.core.identity import text_sha256
from panoptes.core.records import ResponseRecord
from panoptes.study.grids import JSON_LINES, json_rows
from panoptes.study.log import Tail
from panoptes.study.tables import MOST_BYTES
from panoptes.study.text import reading


def is_log(path: Path) -> bool:
    if path.suffix.lower() not in JSON_LINES:
        return False
    with reading(path, 100 * MOST_BYTES):
        _, first = next(json_rows(path), (0, {}))
    return {"v", "response_id", "origin"} <= first.keys()


def log_records(path: Path) -> Iterator[ResponseRecord]:
    """A last line with no newline is not left for later, as in a study's own log."""
    tail, decode = Tail(path, ResponseRecord), msgspec.json.Decoder(ResponseRecord).decode
    with reading(path, 100 * MOST_BYTES), path.open(encoding="utf-8-sig") as file:
        for tail.number, line in enumerate(file, 1):
            if line.isspace():
                continue
            tail.refuse_newer(line.encode())
            where, fix = f"{path}, line {tail.number}", "Restore the line, or delete it."
            try:
                record = decode(line)
            except msgspec.DecodeError as error:
                raise InputError(f"this is damaged ({error})", where=where, fix=fix) from None
            if text_sha256(record.prompt) != record.prompt_sha256:
                raise InputError("the prompt does not match its hash", where=where, fix=fix)
            yield record
