"""Which rows of a table are in the log already.

A row is known by its epoch, by a provider's id, by a long text that nothing else repeats, or as
part of the unchanged start of a file. Any other overlap may be a copy or may be chance, as two days
of YES and NO are, and only the user can say which.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import log
from pathlib import PurePath
from typing import Literal

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord, text_sha256
from panoptes.core.text import counted
from panoptes.core.vignettes import spelling
from panoptes.dataset.imports.transcripts import Transcript, comparable, content_hash

ModelVignette = tuple[str, str]  # a model and a vignette
Overlap = Literal["new", "known"]  # what the user says of rows that may be copies

_SHORT = 20  # characters of an answer that may well come again by chance
_UNLIKELY = 0.02  # that another file begins with the same answers in the same order
_ENVELOPES = ('{"status_code": ', '{"type": "succeeded"')


class LoggedRow(Struct, eq=False, gc=False):
    """A row that was imported before."""

    cell: ModelVignette
    epoch: int
    content: str
    file: str
    folder: str | None
    ids: list[str]  # of its records
    answer: str = ""  # its last, or the hash of a long one
    has_request_id: bool = False


class ImportHistory:
    """The imported answers of one family."""

    def __init__(self, records: Iterable[ResponseRecord], family: str) -> None:
        self.rows: dict[tuple[ModelVignette, int], LoggedRow] = {}
        self.imports: dict[object, list[LoggedRow]] = defaultdict(list)  # in the log's order
        self.levels: dict[str, set[str]] = defaultdict(set)  # by factor
        self.has_prompts = False
        self.has_envelopes = False  # lines of a provider's batch, which 0.1 logged whole
        for record in records:
            if record.origin == "imported" and record.family == family:
                self._add(record)

    def _add(self, record: ResponseRecord) -> None:
        """Add an imported record to its row, and note its levels."""
        cell, extra = (record.model, record.vignette_id), record.extra
        if (row := self.rows.get((cell, record.epoch))) is None:
            texts = record.prompt, record.response
            content = extra.get("conversation") or content_hash(
                record.system, texts, record.request_id
            )
            source = extra.get("file", ""), extra.get("folder")
            row = LoggedRow(cell, record.epoch, content, *source, [])
            self.rows[cell, record.epoch] = row
            self.imports[record.run_id, record.run_at].append(row)
        row.ids.append(record.response_id)
        answer = comparable(record.response)
        row.answer = answer if len(answer) <= _SHORT else text_sha256(answer)
        row.has_request_id = bool(record.request_id)
        for name, level in record.params.items():
            self.levels[name].add(spelling(level))
        self.has_prompts |= bool(record.prompt)
        self.has_envelopes |= record.response.startswith(_ENVELOPES)


def find_copies(
    rows: Sequence[Transcript], history: ImportHistory, overlap: Overlap | None
) -> dict[int, LoggedRow]:
    """Return the rows that were imported before, as a dict from their index to the logged row.

    Raises `InputError` where that is in doubt, unless `overlap` says how to read it.
    """
    if rows[0].epoch is not None:
        return _by_epoch(rows, history)
    if not history.rows:
        return {}
    start = _unchanged_start(rows, history, own_only=overlap == "new")
    known = dict(enumerate(start))
    if overlap == "new":
        return known
    unmatched, taken = defaultdict[tuple[ModelVignette, str], list[LoggedRow]](list), set(start)
    for logged in reversed(history.rows.values()):
        if logged not in taken:
            unmatched[logged.cell, logged.content].append(logged)
    alike = {}
    for at in range(len(start), len(rows)):
        if same := unmatched.get((rows[at].cell, rows[at].content)):
            alike[at] = same.pop()
    if overlap is None:
        _refuse_doubts(rows, history, known, alike)
    return known | alike


def _by_epoch(rows: Sequence[Transcript], history: ImportHistory) -> dict[int, LoggedRow]:
    """Return a dict from each row's index to the logged row with its cell and epoch, if any.

    Two different answers under one epoch are refused.
    """
    firsts: dict[tuple[ModelVignette, int], Transcript] = {}
    known = {}
    for at, row in enumerate(rows):
        key = row.cell, row.epoch or 0
        if (first := firsts.setdefault(key, row)) is not row:
            cause = f"row {first.source['row']} has the same model, levels and epoch"
            fix = "Add the factor that tells them apart to --factors, or delete one."
            raise InputError(cause, where=row.where, fix=fix)
        if (logged := history.rows.get(key)) and logged.content != row.content:
            raise InputError(
                f"the study has another answer from {row.model} for {row.vignette_id}, "
                f"epoch {row.epoch}",
                where=row.where,
                fix="Give the row an epoch of its own, or import under another --family.",
            )
        if logged:
            known[at] = logged
    return known


def _unchanged_start(
    rows: Sequence[Transcript], history: ImportHistory, *, own_only: bool
) -> list[LoggedRow]:
    """Return the logged rows that the start of `rows` repeats, as whole earlier files in order.

    A file of another name counts only if so many answers would not agree by chance.
    """
    said = [(row.cell, row.content) for row in rows]
    files = defaultdict[object, list[list[LoggedRow]]](list)  # a file may grow between imports
    for logged in history.imports.values():
        files[_is_from(logged[0], rows[0]) or (logged[0].file, logged[0].folder)].append(logged)
    start: list[LoggedRow] = []
    while True:
        runs = {}
        for file, imports in files.items():
            run: list[LoggedRow] = []
            for logged in imports:
                at = len(start) + len(run)
                if said[at : at + len(logged)] == [(one.cell, one.content) for one in logged]:
                    run += logged
            if run and (_is_from(run[0], rows[0]) or (not own_only and _is_unlikely(run))):
                runs[file] = run
        if not runs:
            return start
        longest = max(runs, key=lambda file: len(runs[file]))
        start += runs[longest]
        del files[longest]


def _is_from(logged: LoggedRow, row: Transcript) -> bool:
    """Return whether a logged row came from this row's file, perhaps in another format."""
    is_named = PurePath(logged.file).stem == PurePath(row.source["file"]).stem
    return is_named and logged.folder in (None, row.source["folder"])


def _is_unlikely(rows: Sequence[LoggedRow]) -> bool:
    """Return whether chance alone would hardly produce these answers again in this order."""
    answers = [(row.cell, row.answer) for row in rows]
    cells, in_cell = Counter(cell for cell, _ in answers), Counter(answers)
    in_all = Counter(text for _, text in answers)
    shares = (
        in_cell[cell, text] / cells[cell] if cells[cell] > 1 else in_all[text] / len(rows)
        for cell, text in answers
    )
    return sum(map(log, shares)) < log(_UNLIKELY)


def _refuse_doubts(
    rows: Sequence[Transcript],
    history: ImportHistory,
    known: dict[int, LoggedRow],
    alike: dict[int, LoggedRow],
) -> None:
    """Raise `InputError` if it is unclear whether some row is a copy of a logged one or new.

    `known` has the sure copies, and `alike` the rows that only have a logged row's words.
    """
    matched = {*known.values(), *alike.values()}
    new = [row for at, row in enumerate(rows) if at not in known and at not in alike]
    logged_times = Counter(logged.answer for logged in history.rows.values())
    times = Counter(row.content for row in rows)

    def is_distinctive(logged: LoggedRow) -> bool:
        is_unique = logged_times[logged.answer] == 1 and times[logged.content] <= 1
        return logged.has_request_id or (len(logged.answer) > _SHORT and is_unique)

    new_cells = {row.cell: row for row in reversed(new)}
    new_contents = {(row.model, row.content): row for row in reversed(new)}
    positions = {logged: at for at, logged in alike.items()}
    for earlier in history.imports.values():
        file = earlier[0].file or "an earlier file"
        shared = [one for one in earlier if one in positions]
        lacking = [one for one in earlier if one not in matched]
        by_chance = [one for one in shared if not is_distinctive(one)]
        # If every row of a file is here, and long ones among them, its short ones are copies too.
        if by_chance and (lacking or len(shared) - len(by_chance) < 2):
            cause = f"{file} had the same words for {counted(len(shared), 'row')}"
            raise _question(f"{cause}, and such answers repeat", rows[positions[by_chance[0]]])
        lacking = [one for one in lacking if not one.has_request_id]
        moved = [
            new_contents[key]
            for one in lacking
            if (key := (one.cell[0], one.content)) in new_contents and is_distinctive(one)
        ]
        if moved and (shared or 2 * len(moved) > len(rows)):
            raise _question(f"{file} had the same answer under other levels", moved[0])
        is_converted = _is_from(earlier[0], rows[0]) and file != rows[0].source["file"]
        if (shared or is_converted) and (
            edited := [new_cells[r.cell] for r in lacking if r.cell in new_cells]
        ):
            cause = (
                f"this file may be a copy of {file}, which has another answer in this row's cell"
            )
            raise _question(cause, edited[0])


def _question(cause: str, row: Transcript) -> InputError:
    """Return the error that asks the user whether doubtful rows are copies or new."""
    return InputError(
        cause,
        where=row.where,
        fix="If every row is a new answer, give --all-new. If rows with the same levels and words "
        "as logged ones are copies and all others are new, give --skip-known. A copy that was "
        "changed, as a spreadsheet changes dates, would count twice either way: restore it.",
    )
