"""The importer, which turns transcripts into records and failures, and logs each once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field

from panoptes.core.calls import (
    Context,
    Image,
    Labels,
    Message,
    ModelResponse,
    Reasoning,
    ToolCall,
    ToolResult,
    media_type,
)
from panoptes.core.errors import InputError, Problem, RefusedError
from panoptes.core.records import (
    Failure,
    ResponseRecord,
    checksum,
    fingerprint,
    imported_id,
    model_hash,
    text_sha256,
    with_checksum,
)
from panoptes.core.text import clipped, counted, lookalikes
from panoptes.core.vignettes import drawn_parts, spelling
from panoptes.dataset.answers import slot_of
from panoptes.dataset.imports.columns import TableLayout
from panoptes.dataset.imports.copies import ImportHistory, ModelVignette, Overlap, find_copies
from panoptes.dataset.imports.formats import AnswerTable
from panoptes.dataset.imports.transcripts import Exchange, Transcript, exchanges, text_of, turns
from panoptes.dataset.snapshot import Snapshot, load_snapshot
from panoptes.study.folder import SPEC_NAME, empty_study, start_empty_study
from panoptes.study.log_writer import open_writer
from panoptes.study.logs import ImageStore

P = TypeVar("P")

_LOOKALIKES = "lookalike-levels"
_CHUNK = 10_000
_UNKNOWN = ModelResponse("", "unknown", None)


class Imported(Struct, frozen=True):
    """What an import added. `models` counts its answers, and `factors` their levels.

    `unreadable` names the archives of a folder that had to be left out. `coded` counts the answers
    that came with codes, and `failed` the failed calls, which reports count as missing.
    """

    added: int
    already_there: int
    models: dict[str, int]
    factors: dict[str, int]
    warnings: tuple[str, ...]
    unreadable: tuple[str, ...] = ()
    coded: int = 0
    failed: int = 0


class PendingImport(Struct):
    """What has been read and checked, and is not in the log yet."""

    records: list[ResponseRecord] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    already_there: int = 0
    warnings: list[str] = field(default_factory=list)
    # For each row that came with codes: its place, its last answer, and its cells by code.
    codes: list[tuple[str, ResponseRecord, dict[str, str]]] = field(default_factory=list)


class Importer:
    """Gathers what is new in one file, and then adds it to the study at `root`."""

    def __init__(self, root: Path) -> None:
        if (root / SPEC_NAME).exists() or (root.name == SPEC_NAME and root.is_file()):
            self.snapshot = load_snapshot(root)
        elif any(path.is_file() for path in (root, *root.parents)):
            fix = "The study's folder comes first: panoptes import STUDY FILE."
            raise InputError("this is a file, or inside one", where=root, fix=fix)
        else:
            self.snapshot = Snapshot(empty_study(root))
        self.pending, self._logged = PendingImport(), len(self.snapshot.log)
        self._now = datetime.now(UTC)
        self._run_id = f"import-{self._now:%Y%m%dT%H%M%S}"

    def read_table(self, path: Path, layout: TableLayout, overlap: Overlap | None) -> None:
        """Gather the new answers and failures of a table, and count those already logged."""
        history = ImportHistory(self.snapshot.records(), layout.family)
        if layout.is_batch and history.has_envelopes:
            cause = "this family has batch output that was logged as JSON, and would count twice"
            fix = "Import the file into a new folder."
            raise InputError(cause, where=self.snapshot.study.root, fix=fix)
        table = AnswerTable(path, layout, self.snapshot.design, history)
        self.pending.warnings += table.warnings
        rows = [row for row in table.transcripts if row.has_reply]
        if not rows:
            cause = f"no row has an answer ({clipped(table.transcripts[0].failure or '')})"
            raise InputError(cause, where=path, fix="Check the column of responses.")
        copies, free = find_copies(rows, history, overlap), Counter[ModelVignette]()
        for at, row in enumerate(rows):
            logged = copies.get(at)
            if logged and len(row.messages) == 2 and not row.codes:
                self.pending.already_there += 1
            elif logged:
                self._add(row, logged.epoch, logged.ids)
            elif row.question:
                raise row.question
            else:
                while row.epoch is None and (row.cell, free[row.cell]) in history.rows:
                    free[row.cell] += 1
                self._add(row, free[row.cell] if row.epoch is None else row.epoch)
                free[row.cell] += 1
        self._add_failed_rows(table.transcripts, {logged.file for logged in copies.values()})
        self._check_levels(history)
        self._check_prompts(is_first=not history.rows)

    def read_samples(self, samples: Sequence[Transcript], invalid: Iterable[str]) -> None:
        """Gather the new samples of archives. `invalid` has the ids of those marked invalid."""
        log = self.snapshot.log
        if late := sum(response_id in log for response_id in invalid):
            cause = f"{counted(late, 'sample')} that it has imported were later marked invalid"
            fix = "A log cannot forget an answer: import the archives into a new folder."
            raise InputError(cause, where=self.snapshot.study.root, fix=fix)
        imported = (r for r in self.snapshot.records() if r.origin == "imported")
        taken = {(record.model, record.vignette_id, record.epoch) for record in imported}
        for sample in samples:
            assert sample.run
            if sample.failure:
                self._add_failure(sample, sample.run.slot, sample.run.slot)
            elif sample.run.response_id in log:
                self.pending.already_there += 1
            else:
                epoch = sample.epoch or 0
                while (*sample.cell, epoch) in taken:  # by another run of the same task
                    epoch += 1
                taken.add((*sample.cell, epoch))
                self._add(sample, epoch)

    def read_records(self, records: Sequence[ResponseRecord], images: Iterable[bytes]) -> None:
        """Gather another study's records for import, unchanged.

        A conversation's later turns are left out where this study has a different earlier answer.
        """
        log, theirs = self.snapshot.log, dict[str, ResponseRecord]()
        parted: set[object] = set()  # the conversations in which our log has another answer
        left_out = 0
        for record in sorted(records, key=lambda record: record.turn):
            conversation = record.vignette_id, record.epoch, _subject(record)
            if record.response_id in theirs:
                self.pending.already_there += 1
            elif record.response_id in log:
                self.pending.already_there += 1
                if _words_and_calls(log[record.response_id]) != _words_and_calls(record):
                    parted.add(conversation)
            elif conversation in parted and (record.turn or record.parent_id):
                left_out += 1
            else:
                theirs[record.response_id] = record
        self.pending.records += (r for r in records if theirs.get(r.response_id) is r)
        if left_out:
            self.pending.warnings.append(
                f"Left out {counted(left_out, 'later turn')} of conversations that this study "
                "has begun with other answers."
            )
        if shown := {digest for record in records for digest in record.images}:
            self.pending.images += (one for one in images if sha256(one).hexdigest() in shown)

    def commit(self, *, dry_run: bool) -> Imported:
        """Log what is pending, under the writer's lock, and return a summary of it."""
        study, pending = self.snapshot.study, self.pending
        if not dry_run:
            if not study.path.exists():
                start_empty_study(study.root)
            with open_writer(study.logs) as writer:
                if len(self.snapshot.refreshed().log) != self._logged:
                    cause = "answers were added while the file was being read"
                    raise InputError(cause, where=study.logs.folder, fix="Import it again.")
                for image in filter(media_type, pending.images):
                    ImageStore(study.logs).add(image)
                for start in range(0, len(pending.records), _CHUNK):
                    writer.append("responses", pending.records[start : start + _CHUNK])
                writer.append_failures(pending.failures)
        return Imported(
            added=len(pending.records),
            already_there=pending.already_there,
            models=dict(Counter(record.model for record in pending.records)),
            factors={name: len(levels) for name, levels in self._levels().items()},
            warnings=(*pending.warnings, *self._unasked(dry_run=dry_run)),
            failed=len(pending.failures),
        )

    def _add(self, row: Transcript, epoch: int, logged: Sequence[str] = ()) -> None:
        """Add the turns of a row that are not `logged`: an import may have been interrupted."""
        log, steps, step = self.snapshot.log, exchanges(row.messages), -1
        previous: ResponseRecord | None = None
        for turn, own in enumerate(turns(steps)):
            step += len(own)
            place = f"{row.vignette_id}:{step}" if step else row.vignette_id
            response_id = imported_id(row.model, place, *own[-1].texts, epoch)
            # Until 0.3, each step with tools had a record of its own.
            at = step if len(logged) == len(steps) else turn
            if at < len(logged):
                self.pending.already_there += 1
                previous = log[logged[at]]
            else:
                ending = row.ending if own[-1] is steps[-1] and not row.failure else None
                previous = self._record(row, own, ending or _UNKNOWN, response_id, epoch, previous)
                self.pending.records.append(previous)
        if row.codes and previous and not row.failure:
            self.pending.codes.append((row.where, previous, row.codes))

    def _record(
        self,
        row: Transcript,
        steps: Sequence[Exchange],
        ending: ModelResponse,
        response_id: str,
        epoch: int,
        parent: ResponseRecord | None,
    ) -> ResponseRecord:
        """Return the log record of one turn: its final reply, and its tool calls and results."""
        messages = [message for step in steps for message in (*step.asked, *step.replied)]
        messages = [message for message in messages if not message.is_text]
        *remarks, response = [t for step in steps if (t := text_of(step.replied))] or [""]
        calls, results = _parts(messages, ToolCall), _parts(messages, ToolResult)
        thoughts = (part.block["reasoning_content"] for part in _parts(messages, Reasoning))
        images = _parts(steps[0].asked, Image) if messages else ()
        self.pending.images += (image.data for image in images)
        prompt = text_of(steps[0].asked)
        extra = ending.extra | row.source | ({"remarks": remarks} if remarks else {})
        if not row.run and (len(row.messages) > 2 or row.system or calls or results or ending.text):
            extra["conversation"] = row.content  # which the record alone would not give
        stop_reason = ending.stop_reason
        if stop_reason == "unknown" and steps[-1].calls_tools:
            stop_reason = "tool_use"
        record = ResponseRecord(
            response_id=row.run.response_id if row.run else response_id,
            vignette_id=row.vignette_id,
            family=row.family,
            model=row.model,
            epoch=epoch,
            turn=parent.turn + 1 if parent else 0,
            parent_id=parent.response_id if parent else None,
            parent_sha256=checksum(parent) if parent else None,
            params=row.params,
            system=row.system,
            prompt=prompt,
            prompt_sha256=text_sha256(prompt),
            images=tuple(image.sha256 for image in images),
            context=Context(tool_results=_plain(results)) if results else None,
            response=ending.text or response,
            tool_calls=calls,
            reasoning="\n\n".join(filter(None, thoughts)) or ending.reasoning,
            stop_reason=stop_reason,
            raw_stop_reason=ending.raw_stop_reason,
            usage=ending.usage,
            origin="imported",
            model_version=ending.model_version,
            service_tier=ending.service_tier,
            request_id=ending.request_id,
            run_id=row.run.id if row.run else self._run_id,
            run_at=row.run.at if row.run else self._now,
            extra=extra,
        )
        return with_checksum(record)

    def _add_failed_rows(self, rows: Sequence[Transcript], copied_from: set[str]) -> None:
        """Gather a table's failed rows, less those already imported from the files it repeats."""
        logged = [failure for failure in self.snapshot.index.failures.values() if failure.labels]
        files = {*copied_from, rows[0].source["file"]} if copied_from else set()
        in_all = Counter((f.model, f.vignette_id) for f in logged)
        repeated = Counter((f.model, f.vignette_id) for f in logged if f.ticket in files)
        for row in (row for row in rows if row.failure):
            if row.epoch is not None or "custom_id" in row.params:
                # A later file that has this epoch, or this request, makes up for it.
                slot = slot_of(*row.cell, row.epoch or 0, _turns_in(row))
                self._add_failure(row, slot, slot)
            elif repeated[row.cell]:
                repeated[row.cell] -= 1
            else:
                in_all[row.cell] += 1
                self._add_failure(row, fingerprint(row.cell, in_all[row.cell])[:32], "")

    def _add_failure(self, row: Transcript, name: str, slot: str) -> None:
        """Gather a row as a failed call, unless one with this `name` is logged."""
        if f"i{name}" in self.snapshot.index.failures:
            return
        place = f"row {row.source['row']}" if "row" in row.source else "its run"
        failure = Failure(
            failure_id=f"i{name}",
            response_id=f"i{name}",
            cell_id=slot or f"i{name}",
            vignette_id=row.vignette_id,
            model=row.model,
            outcome="failed",
            cause="imported",
            message=f"In {place}: {clipped(row.failure or '', 500)}",
            fix="Make the calls again where they were made, and import their answers.",
            run_id=self._run_id,
            ticket=row.source.get("file"),
            run_at=self._now,
            labels=Labels(row.vignette_id, row.family, row.params, row.epoch or 0, _turns_in(row)),
        )
        self.pending.failures.append(failure)

    def _levels(self) -> dict[str, set[str]]:
        """Return each factor's levels among the records that are waiting to be logged."""
        levels = defaultdict[str, set[str]](set)
        for params in {id(r.params): r.params for r in self.pending.records}.values():
            for name, level in params.items():
                levels[_bare(name)].add(spelling(level))
        return levels

    def _check_levels(self, history: ImportHistory) -> None:
        """Refuse `Low` beside `low`, which would be compared as two conditions."""
        new = self._levels() | {"model": {record.model for record in self.pending.records}}
        logged = defaultdict(set, model={cell[0] for cell, _ in history.rows})
        for name, levels in history.levels.items():
            logged[_bare(name)] |= levels
        allowed = self.snapshot.study.spec.allow
        for name, levels in new.items():
            earlier = logged.get(name, set())
            pair = lookalikes(sorted(levels | earlier))
            if pair and not earlier.issuperset(pair) and _LOOKALIKES not in allowed:
                cause = 'it has both "{}" and "{}"'.format(*map(clipped, pair))
                raise RefusedError([Problem(_LOOKALIKES, name, cause, "Spell them alike.")])

    def _check_prompts(self, *, is_first: bool) -> None:
        """Refuse a first import whose rows have the same levels but several repeated prompts.

        A factor is then probably missing. Other differences between such prompts get a warning.
        """
        firsts = [record for record in self.pending.records if not record.turn]
        asked = Counter((r.model, r.vignette_id, r.system, r.prompt, r.images) for r in firsts)
        prompts = Counter(question[:2] for question in asked)
        mixed = [times for question, times in asked.items() if prompts[question[:2]] > 1]
        if is_first and sum(mixed) >= 2 * len(mixed) > 0:
            names = "".join(f"{name}," for name in firsts[0].params)
            raise InputError(
                "answers with the same levels had different prompts, each of them several times",
                fix="Add the factor that tells them apart. The column of prompts will do, as in "
                f"--factors {names}item=prompt.",
            )
        if mixed:
            self.pending.warnings.append(
                "Some answers with the same levels had different prompts, and count as repeats."
            )

    def _unasked(self, *, dry_run: bool) -> Iterator[str]:
        """Yield a warning for another study's answers that this one's specs do not ask for."""
        bought = [record for record in self.pending.records if record.origin != "imported"]
        if not (bought and self.snapshot.study.spec.families):
            return
        now = self.snapshot.refreshed()
        if dry_run:
            unasked = sum(not now.design.find(record.vignette_id) for record in bought)
        else:
            unasked = sum(not now.name_of(record.response_id) for record in bought)
        if unasked:
            yield (
                f"The study's specs do not ask for {counted(unasked, 'answer')}, which will stay "
                "out of sheets and reports. To use them all, import into a new folder."
            )


@cache
def _bare(name: str) -> str:
    """Return a factor's name, which for an option's level is `job` and not `order.A.job`."""
    parts = drawn_parts(name)
    return parts.factor if parts else name


def _turns_in(row: Transcript) -> int:
    """Return how many turns the model answered in a transcript."""
    return len(list(turns(exchanges(row.messages))))


def _parts(messages: Iterable[Message], kind: type[P]) -> tuple[P, ...]:
    """Return the messages' parts of one kind, such as their tool calls."""
    return tuple(part for message in messages for part in message.parts if isinstance(part, kind))


def _plain(results: Iterable[ToolResult]) -> tuple[ToolResult, ...]:
    """Return tool results as the log stores them, with their ids and text alone."""
    return tuple(ToolResult(result.call_id, result.text) for result in results)


def _words_and_calls(record: ResponseRecord) -> tuple[object, ...]:
    """Return what a model said in a record: its text and its tool calls."""
    return record.response, record.tool_calls


def _subject(record: ResponseRecord) -> str:
    """Return the hash of the model under study in a record's conversation, whoever spoke."""
    return (record.context and record.context.subject) or model_hash(record.settings)
