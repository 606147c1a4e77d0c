"""Which answers of a table, or of another study's log, are new to this study's log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from panoptes.core.errors import InputError
from panoptes.core.identity import imported_id, text_sha256
from panoptes.core.records import ResponseRecord
from panoptes.core.spelling import listed
from panoptes.generation.imports.rows import Entry
from panoptes.study.logs.reader import Logs, Tail
from panoptes.study.tables.formats import JSON_LINES, json_rows
from panoptes.study.tables.reader import MAX_BYTES
from panoptes.study.text import reading

Cell = tuple[str, str]  # a model and a vignette


def new_records(
    entries: Sequence[Entry], logged: Iterable[ResponseRecord], family: str, path: Path
) -> list[ResponseRecord]:
    """Rows are matched by what they say, so sorting or extending a file repeats nothing.

    A row with no epoch takes the first that its cell has free.
    """
    taken: dict[Cell, dict[int, str]] = defaultdict(dict)
    unclaimed: Counter[tuple[Cell, str]] = Counter()
    columns: set[str] = set()
    for record in logged:
        if record.origin == "imported" and record.family == family:
            columns |= _known_by(record)
            cell, content = (record.model, record.vignette_id), _content(record)
            taken[cell][record.epoch] = content
            unclaimed[cell, content] += 1
    if taken:
        _check_same_columns(columns, entries, path)
    _check_epochs(entries, path)
    free: Counter[Cell] = Counter()
    records, now = [], datetime.now(UTC)
    for entry in entries:
        cell, content, epoch = (entry.model, entry.vignette_id), _content(entry), entry.epoch
        if epoch is None and unclaimed[cell, content]:
            unclaimed[cell, content] -= 1
            continue
        if epoch is None:
            while free[cell] in taken[cell]:
                free[cell] += 1
            epoch = free[cell]
        if epoch not in taken[cell]:
            taken[cell][epoch] = content
            records.append(_record(entry, epoch, family, path, now))
        elif taken[cell][epoch] != content:
            raise InputError(
                f"the study has another answer from {entry.model} "
                f"for {entry.vignette_id}, epoch {epoch}",
                where=f"{path}, row {entry.row}",
                fix="Give the row an epoch of its own, or import under another --family.",
            )
    return records


def not_logged(records: Iterable[ResponseRecord], logs: Logs) -> list[ResponseRecord]:
    """Of records that bring their own ids, those that the log lacks, each once."""
    logged = {receipt.response_id for receipt in logs.receipts()}
    fresh: dict[str, ResponseRecord] = {}
    for record in records:
        if record.response_id not in logged:
            fresh.setdefault(record.response_id, record)
    return list(fresh.values())


def _content(answer: Entry | ResponseRecord) -> str:
    """Saving a file again may change its line breaks, which makes no new answer."""
    return text_sha256(f"{answer.prompt}\0{answer.response}".replace("\r\n", "\n"))


def _known_by(answer: Entry | ResponseRecord) -> frozenset[str]:
    return frozenset((*answer.params, *(["prompt"] if answer.prompt else [])))


def _check_same_columns(earlier: set[str], entries: Sequence[Entry], path: Path) -> None:
    """Under other columns the same answers would look new, and be counted twice."""
    if earlier != (now := set().union(*map(_known_by, entries))):
        before, after = (listed(sorted(names)) or "no others" for names in (earlier, now))
        raise InputError(
            f"this family was imported with other columns ({before}) than these ({after})",
            where=path,
            fix="Name the same factors and prompt; or, if these are other answers, "
            "another --family.",
        )


def _check_epochs(entries: Sequence[Entry], path: Path) -> None:
    rows: dict[tuple[str, str, int], int] = {}
    for entry in entries:
        if entry.epoch is not None:
            first = rows.setdefault((entry.model, entry.vignette_id, entry.epoch), entry.row)
            if first != entry.row:
                raise InputError(
                    f"row {first} has the same model, levels and epoch",
                    where=f"{path}, row {entry.row}",
                    fix="Add the factor that tells them apart to --factors, or delete one.",
                )


def _record(entry: Entry, epoch: int, family: str, path: Path, now: datetime) -> ResponseRecord:
    return ResponseRecord(
        response_id=imported_id(
            entry.model, entry.vignette_id, entry.prompt, entry.response, epoch
        ),
        vignette_id=entry.vignette_id,
        family=family,
        model=entry.model,
        epoch=epoch,
        params=entry.params,
        prompt=entry.prompt,
        prompt_sha256=text_sha256(entry.prompt),
        response=entry.response,
        stop_reason="unknown",
        origin="imported",
        run_id=f"import-{now:%Y%m%dT%H%M%S}",
        run_at=now,
        extra={"file": path.name.encode(errors="replace").decode(), "row": entry.row},
    )


def is_log(path: Path) -> bool:
    if path.suffix.lower() not in JSON_LINES:
        return False
    with reading(path, 100 * MAX_BYTES):
        _, first = next(json_rows(path), (0, {}))
    return {"v", "response_id", "origin"} <= first.keys()


def log_records(path: Path) -> Iterator[ResponseRecord]:
    """A last line with no newline is not left for later, as in a study's own log."""
    tail, decode = Tail(path, ResponseRecord), msgspec.json.Decoder(ResponseRecord).decode
    with reading(path, 100 * MAX_BYTES), path.open(encoding="utf-8-sig") as file:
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
