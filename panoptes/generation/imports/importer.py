"""Adding answers to a study's log: each once, under the writer's lock, with a summary."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from panoptes.core.calls import Level
from panoptes.core.errors import InputError
from panoptes.core.identity import text_sha256
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import StudySpec
from panoptes.core.spelling import counted
from panoptes.generation.answers import Matcher
from panoptes.generation.design import load_design
from panoptes.generation.factors import near_repeats
from panoptes.generation.imports.merging import new_records
from panoptes.generation.imports.rows import Layout, read_rows
from panoptes.study.examples import start_empty_study
from panoptes.study.folder import SPEC_NAME, Study, open_study
from panoptes.study.logs.reader import Tail
from panoptes.study.logs.writer import open_writer
from panoptes.study.tables.formats import JSON_LINES, json_rows
from panoptes.study.tables.reader import MAX_BYTES
from panoptes.study.text import reading

_CHUNK = 10_000


class Imported(Struct, frozen=True):
    """`models` and `factors` describe what was added: answers by model, and levels by factor.

    `unreadable` names the archives of a folder that had to be left out.
    """

    added: int
    already_there: int
    models: dict[str, int]
    factors: dict[str, int]
    warnings: tuple[str, ...]
    unreadable: tuple[str, ...] = ()


class Importer:
    """Imports into the study at `root`, and makes that study if there is none."""

    def __init__(self, root: Path, *, dry_run: bool) -> None:
        self.dry_run = dry_run
        if (root / SPEC_NAME).exists() or (root.name == SPEC_NAME and root.is_file()):
            self.study = open_study(root)
        elif any(path.is_file() for path in (root, *root.parents)):
            fix = "The study's folder comes first: panoptes import STUDY FILE."
            raise InputError("this is a file, or inside one", where=root, fix=fix)
        else:
            self.study = Study(root, StudySpec())
        self.design = load_design(self.study)

    def add_table(self, path: Path, layout: Layout) -> Imported:
        rows, logs = read_rows(path, layout, self.design.factors), self.study.logs
        return self._add(len(rows), lambda: new_records(rows, logs.records(), layout.family, path))

    def add_records(self, records: Sequence[ResponseRecord]) -> Imported:
        """Add records that bring their own ids, as those of a log or an archive do."""

        def find_new() -> list[ResponseRecord]:
            seen = {receipt.response_id for receipt in self.study.logs.receipts()}
            new = []
            for record in records:
                if record.response_id not in seen:
                    seen.add(record.response_id)
                    new.append(record)
            return new

        return self._add(len(records), find_new)

    def _add(self, size: int, find_new: Callable[[], list[ResponseRecord]]) -> Imported:
        """What is new can be told only once the log is locked, so `find_new` is called then."""
        if self.dry_run or not self.study.path.exists():
            records = find_new()  # a fault in the file must leave no study behind
        if not self.dry_run:
            if not self.study.path.exists():
                start_empty_study(self.study.root)
            with open_writer(self.study.logs) as writer:
                records = find_new()
                for start in range(0, len(records), _CHUNK):
                    writer.append("responses", records[start : start + _CHUNK])
        return _summary(records, size, Matcher(self.study, self.design))


def _summary(records: Sequence[ResponseRecord], size: int, match: Matcher) -> Imported:
    models = dict(Counter(record.model for record in records))
    levels: dict[str, dict[Level, None]] = defaultdict(dict)
    for record in records:
        for name, level in record.params.items():
            levels[name][level] = None
    warnings = [*_warnings(records, match), *near_repeats("model", models)]
    warnings += (warning for name in levels for warning in near_repeats(name, levels[name]))
    factors = {name: len(found) for name, found in levels.items()}
    return Imported(len(records), size - len(records), models, factors, tuple(warnings))


def _warnings(records: Sequence[ResponseRecord], match: Matcher) -> Iterator[str]:
    if empty := sum(r.stop_reason == "unknown" and not r.response.strip() for r in records):
        yield (
            f"Empty responses count as empty answers, and there are {empty:,}. "
            "Rows that stand for failed calls do not belong in an import."
        )
    if unmatched := sum(match(record) is None for record in records):
        yield (
            f"The study's specs do not ask for {counted(unmatched, 'answer')}, which will stay out "
            "of sheets and reports. To use them all, import into a new folder."
        )
    prompts = {(r.model, r.vignette_id, r.turn, r.prompt_sha256) for r in records}
    if len(prompts) > len({cell[:3] for cell in prompts}):
        yield "Some answers with the same levels had different prompts. Is a factor missing?"


def is_log(path: Path) -> bool:
    if path.suffix.lower() not in JSON_LINES:
        return False
    with reading(path, 100 * MAX_BYTES):
        _, first = next(json_rows(path), (0, {}))
    return {"v", "response_id", "origin"} <= first.keys()


def log_records(path: Path) -> Iterator[ResponseRecord]:
    """The records of another study's log, each checked. Its last line needs no newline."""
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
