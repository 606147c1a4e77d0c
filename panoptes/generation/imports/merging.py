"""Which rows of a table are new to the study's log, and the records for those.

A row with no epoch is known only by what it says. That tells a sorted or extended copy of a file
from a new one if answers are long. If they are short, like YES, a new file looks much like a copy:
then the import stops, or warns, and the user says which it is.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.core.identity import imported_id, text_sha256
from panoptes.core.records import ResponseRecord
from panoptes.core.spelling import counted, listed
from panoptes.generation.imports.history import CellKey, History, LoggedRow
from panoptes.generation.imports.rows import AnswerRow

_SHORT = 20  # characters of an answer that may well come again by chance
_IF_NEW = "If these are new answers, import the file with --all-new."


class Merge:
    """The `records` to add for `rows`, and the id of each row's last answer in `last_ids`.

    With `all_new`, a row counts as logged only if it came from this very file.
    """

    def __init__(
        self, rows: Sequence[AnswerRow], history: History, family: str, path: Path, all_new: bool
    ) -> None:
        self._rows, self._history, self._family, self._path = rows, history, family, path
        self._name = path.name.encode(errors="replace").decode()
        self._now = datetime.now(UTC)
        self._matched: dict[int, LoggedRow] = {}  # by the row's number
        self.warnings: list[str] = []
        self.records: list[ResponseRecord] = []
        self.last_ids: list[str] = []
        self._check_same_columns()
        if rows[0].epoch is None:
            self._match_by_content(all_new)
        else:
            self._match_by_epoch()
        free: Counter[CellKey] = Counter()
        for row in rows:
            if logged := self._matched.get(row.number):
                self._add(row, logged.epoch, logged.ids)
            elif row.epoch is not None:
                self._add(row, row.epoch, {})
            else:
                while (row.cell, free[row.cell]) in history.rows:
                    free[row.cell] += 1
                self._add(row, free[row.cell], {})
                free[row.cell] += 1

    def _check_same_columns(self) -> None:
        """Under other columns the same answers would look new, and be counted twice."""
        history, rows = self._history, self._rows
        has_prompts = any(turn.prompt for row in rows for turn in row.turns)
        earlier = {*history.levels, *(["prompt"] if history.has_prompts else [])}
        now = {*rows[0].params, *(["prompt"] if has_prompts else [])}
        if history.rows and earlier != now:
            before, after = (listed(sorted(names)) or "no others" for names in (earlier, now))
            raise InputError(
                f"this family was imported with other columns ({before}) than these ({after})",
                where=self._path,
                fix="Name the same factors and prompt; or, if these are other answers, "
                "another --family.",
            )

    def _match_by_epoch(self) -> None:
        numbers: dict[tuple[CellKey, int], int] = {}
        for row in self._rows:
            key, where = (row.cell, row.epoch or 0), f"{self._path}, row {row.number}"
            if (first := numbers.setdefault(key, row.number)) != row.number:
                fix = "Add the factor that tells them apart to --factors, or delete one."
                cause = f"row {first} has the same model, levels and epoch"
                raise InputError(cause, where=where, fix=fix)
            if logged := self._history.rows.get(key):
                if logged.content != row.content:
                    raise InputError(
                        f"the study has another answer from {row.cell[0]} "
                        f"for {row.cell[1]}, epoch {row.epoch}",
                        where=where,
                        fix="Give the row an epoch of its own, or import under another --family.",
                    )
                self._matched[row.number] = logged

    def _match_by_content(self, all_new: bool) -> None:
        """First with earlier imports of this file, row for row; then with any other answers."""
        said = {row.number: (row.cell, row.content) for row in self._rows}
        imports: dict[tuple[str, datetime], list[LoggedRow]] = defaultdict(list)
        for logged in self._history.rows.values():
            imports[logged.file, logged.at].append(logged)
        unmatched: dict[tuple[CellKey, str], list[LoggedRow]] = defaultdict(list)
        in_place: set[LoggedRow] = set()
        for (file, _), rows in imports.items():
            if all(said.get(one.number or 0) == (one.cell, one.content) for one in rows):
                in_place.update(rows)
            for one in rows:
                if one in in_place and self._is_named(file):
                    self._matched.setdefault(one.number or 0, one)
                else:
                    unmatched[one.cell, one.content].append(one)
        if all_new:
            return
        for candidates in unmatched.values():
            candidates.reverse()
        alike = []
        for row in self._rows:
            if row.number not in self._matched and (same := unmatched.get(said[row.number])):
                self._matched[row.number] = same.pop()
                alike.append(row)
        if not self._rows[0].turns[0].reply.request_id:  # a provider's ids leave no doubt
            missing = [one for candidates in unmatched.values() for one in candidates]
            self._refuse_changed_copy(missing)
            self._question_short_answers(alike, missing, in_place)

    def _is_named(self, file: str) -> bool:
        """Whether `file` is this file's name, in this format or another."""
        return Path(file).stem == Path(self._name).stem

    def _refuse_changed_copy(self, missing: list[LoggedRow]) -> None:
        """Stop if some of an earlier file's rows are here, and new ones stand in for others."""
        new = {row.number: row for row in self._rows if row.number not in self._matched}
        cells = {row.cell: row for row in reversed(new.values())}
        shared = {(one.file, one.at) for one in self._matched.values()}
        for one in missing:
            is_shared = (one.file, one.at) in shared
            is_converted = self._is_named(one.file) and one.file != self._name
            row = new.get(one.number or 0)
            if not (row and row.cell[0] == one.cell[0] and (is_shared or is_converted)):
                row = None
            if row and row.cell != one.cell and row.content != one.content:
                row = None
            if row := row or (cells.get(one.cell) if is_shared else None):
                raise InputError(
                    f"this file is partly the same as {one.file or 'an earlier one'}, but that "
                    f"has a row {one.number} that this lacks, and this has a row that is new",
                    where=f"{self._path}, row {row.number}",
                    fix=f"{_IF_NEW} If it is a copy, its changed rows would count twice: restore "
                    "them (a spreadsheet rewrites dates and numbers), or import only the new rows.",
                )

    def _question_short_answers(
        self, alike: list[AnswerRow], missing: list[LoggedRow], in_place: set[LoggedRow]
    ) -> None:
        """`alike` are rows that match the log by their words alone, which may be by chance."""
        times = Counter(row.turns[-1].reply.text for row in self._rows)
        texts = [row.turns[-1].reply.text for row in alike]
        are_common = 2 * sum(times[text] > 1 for text in texts) > len(texts)
        if not (are_common or 2 * sum(len(text) <= _SHORT for text in texts) > len(texts)):
            return
        earlier = [self._matched[row.number] for row in alike]
        files = listed(dict.fromkeys(one.file for one in earlier), 3)
        same = f"the study has the same words for {counted(len(alike), 'row')}, from {files}"
        cells = {row.cell for row in alike}
        counts_differ = any(one.cell in cells for one in missing) or any(
            row.cell in cells and row.number not in self._matched for row in self._rows
        )
        is_copy = in_place.issuperset(earlier) or any(
            self._is_named(one.file) for one in self._history.rows.values()
        )
        if are_common and counts_differ and not is_copy:
            raise InputError(
                f"{same}, and such answers repeat by chance",
                where=self._path,
                fix=f"{_IF_NEW} If it is a later version of that file, give it that name.",
            )
        self.warnings.append(f"{self._path}: {same}, so they count as already there. {_IF_NEW}")

    def _add(self, row: AnswerRow, epoch: int, logged_ids: dict[int, str]) -> None:
        """An interrupted import may have logged only some turns of a conversation."""
        last = len(row.turns) - 1
        self.records += self._records(row, epoch, logged_ids)
        self.last_ids.append(logged_ids.get(last) or self.records[-1].response_id)

    def _records(
        self, row: AnswerRow, epoch: int, logged_ids: dict[int, str]
    ) -> Iterator[ResponseRecord]:
        model, vignette = row.cell
        source = {"file": self._name, "row": row.number}
        if row.turns[1:]:
            source["conversation"] = row.content
        for turn, exchange in enumerate(row.turns):
            if turn in logged_ids:
                continue
            prompt, reply = exchange.prompt, exchange.reply
            place = f"{vignette}:{turn}" if turn else vignette  # two turns may have the same words
            yield ResponseRecord(
                response_id=imported_id(model, place, prompt, reply.text, epoch),
                vignette_id=vignette,
                family=self._family,
                model=model,
                epoch=epoch,
                turn=turn,
                params=row.params,
                system=row.system,
                prompt=prompt,
                prompt_sha256=text_sha256(prompt),
                response=reply.text,
                reasoning=reply.reasoning,
                stop_reason=reply.stop_reason,
                raw_stop_reason=reply.raw_stop_reason,
                usage=reply.usage,
                origin="imported",
                model_version=reply.model_version,
                service_tier=reply.service_tier,
                request_id=reply.request_id,
                run_id=f"import-{self._now:%Y%m%dT%H%M%S}",
                run_at=self._now,
                extra=reply.extra | source,
            )
