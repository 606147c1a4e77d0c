"""The copy of a study that is fit to publish.

Nothing is copied by the folder. Each file is written from a list of what is safe in it, so what a
later release adds to a log or a folder stays private until it is listed here.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from hashlib import sha256
from os.path import relpath
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.planning.freezing import freezes
from panoptes.analysis.public_coding import write_coding
from panoptes.analysis.public_tables import Sheet, public_name, used_sheets, write_sheets
from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError, PanoptesError
from panoptes.core.records import Failure, ResponseRecord, fingerprint
from panoptes.core.secrets import hide_model, hide_options, hide_text, mark_for, tokens_in
from panoptes.dataset.snapshot import Snapshot, load_snapshot
from panoptes.generation.stops import Stop, Stops
from panoptes.study.env import Environment, secrets_among
from panoptes.study.files import named_file, read_text
from panoptes.study.folder import Study, note_original
from panoptes.study.logs import ImageStore, Logs, RunRecord, run_records

S = TypeVar("S", bound=Struct)

_ANSWER_FIELDS = """
    v response_id vignette_id family model epoch turn parent_id parent_sha256 speaker params system
    prompt prompt_sha256 images context response tool_calls reasoning reasoning_blocks stop_reason
    raw_stop_reason usage api max_tokens options schema origin model_version service_tier request_id
    reply_id stand_in batch_id run_id run_at latency_s billed_usd charges attempts extra sha256
""".split()  # noqa: SIM905
_EXTRA_FIELDS = """
    logprobs choices refusal stop_details stop_sequence content_filter commentary remarks citations
    annotations system_fingerprint provider server_tool_use tool_calls conversation row slot inspect
""".split()  # noqa: SIM905
_FAILURE_FIELDS = """
    v failure_id response_id cell_id log vignette_id model outcome cause message status maybe_billed
    attempts run_id run_at labels
""".split()  # noqa: SIM905
_RUN_FIELDS = "v run_id started_at ended_at engine models specs versions".split()  # noqa: SIM905
# A local server names a model by its file, and AWS by an address with the account in it.
_PRIVATE_IN_A_VERSION = re.compile(r"^(?:[A-Za-z]:|~)?[\\/].*[\\/]|^arn:.*[:/]")


class PublicCopy:
    """Writes the study of `snapshot` to `root`, and checks that it has the same data.

    `snapshot` is then that of the copy, and `pseudonyms` has each person's name in it.
    """

    snapshot: Snapshot

    def __init__(self, snapshot: Snapshot, root: Path) -> None:
        self._original, self._study, self._root = snapshot, snapshot.study, root
        self._logs = Logs(root)
        self._tokens: set[str] = set()
        self._hidden: set[str] = set()  # the tokens, and the addresses
        self._logs.folder.mkdir(parents=True)
        sheets = used_sheets(snapshot)
        self._write_specs(sheets)
        self._write_answers()
        self._write_plans()
        self.pseudonyms = write_coding(self._study, root)
        self._write_tables(sheets)
        self._write_runs()
        self._check()

    def secrets(self) -> dict[str, str]:
        """Return the secret values that no exported file may contain, by a name safe to print."""
        env = Environment(self._study.root / ".env", os.environ)
        found = secrets_among(os.environ) | {
            f"{name} in .env": value for name, value in secrets_among(env.own).items()
        }
        return found | {f"a tool's token ({n})": t for n, t in enumerate(sorted(self._tokens), 1)}

    def _check(self) -> None:
        """Raise an error if the copy names outside files, holds API tokens, or has other codes."""
        study = self.snapshot.study
        for path in study.files():
            if not path.is_relative_to(self._root):
                fix = "Name it by its path from the spec, within the study's folder."
                raise InputError(
                    "a package cannot name a file by its full path", where=path, fix=fix
                )
        if any(tokens_in(model.options, addresses=True) for model in _models_of(study)):
            cause = "a token or an address in `options` could not be taken out"
            raise InputError(cause, where=self._study.path, fix="Write it with no escapes.")
        if _codes_of(self.snapshot, {}) != _codes_of(self._original, self.pseudonyms):
            raise PanoptesError("the package would not give the study's own codes")

    def _place(self, path: Path) -> Path:
        """Return where one of the study's files goes in the copy, and make its folder."""
        if (name := Path(relpath(path, self._study.root))).parts[0] == "..":
            cause = "a package cannot hold a file from outside its study"
            raise InputError(
                cause, where=name, fix="Move it into the study's folder, and name it there."
            )
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._root / name

    def _public_model(self, model: ModelSpec) -> ModelSpec:
        """Return a model's spec without tokens or addresses, and remember those to hide."""
        self._tokens |= tokens_in(model.options)
        for options in (model.options, hide_options(model.options)):
            self._hidden |= tokens_in(options, addresses=True)
        return hide_model(model, addresses=True)

    def _write_specs(self, tables: Collection[Path]) -> None:
        """Copy the study's specs and images, with every token and address replaced."""
        study = self._study
        files = {*study.files(), *self._original.design.images().values()}
        # A reference that is not among the tables could not be read, and may hold anything.
        for path in files - {*tables, named_file(study.root, study.spec.analysis.reference or "")}:
            shutil.copyfile(path, self._place(path))
        for path in (study.path, *(path for path, _ in study.families())):
            text = before = read_text(path)
            for table in tables:
                text = re.sub(rf"{re.escape(table.name)}(?=[\"'])", public_name(table), text)
            if text != before:
                self._place(path).write_text(text, encoding="utf-8")
                note_original(self._place(path), path)
        marks: dict[str, str] = {}  # for each token, one for each model that has it
        for model in _models_of(study):
            self._public_model(model)
            for token in tokens_in(model.options, addresses=True):
                marks[token] = marks.get(token, "") + mark_for(model, addresses=True)
        if marks:
            either = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
            pattern = rf"(?<![\w-])(?:{either})(?![\w-])"
            text = re.sub(
                pattern, lambda found: marks[found[0]], read_text(self._place(study.path))
            )
            self._place(study.path).write_text(text, encoding="utf-8")

    def _write_answers(self) -> None:
        """Write the public logs of answers, codes and failures, and copy their images."""
        index, images = self._original.index, set[str]()

        def public(records: Iterable[ResponseRecord]) -> Iterator[ResponseRecord]:
            for record in records:
                images.update(record.images)
                yield self._public_answer(record)

        coders = index.answers["coders"]
        self._write_log("responses", public(self._original.records()))
        self._write_log("coders", public(coders.read(coders.starts, ResponseRecord)))
        self._write_log("failures", map(_public_failure, index.failures.values()))
        store = ImageStore(self._study.logs)
        for path in filter(None, map(store.path, images)):
            shutil.copyfile(path, self._place(path))

    def _public_answer(self, record: ResponseRecord) -> ResponseRecord:
        """Return a record with only the fields that may be published."""
        version = record.model_version
        return replace(
            _only(record, _ANSWER_FIELDS),
            options=self._public_model(record.settings).options if record.options else {},
            model_version=version and _PRIVATE_IN_A_VERSION.sub("", version),
            extra={key: record.extra[key] for key in record.extra if key in _EXTRA_FIELDS},
        )

    def _write_plans(self) -> None:
        """Write the frozen plans, the texts that were registered, and the early stops."""
        frozen = freezes(self._study)
        self._write_log("freezes", (one.without_secrets(addresses=True) for one in frozen))
        for run in run_records(self._study.logs):
            for model in run.models.values():
                self._public_model(model)
        for path in self._study.root.glob("preregistration*.md"):
            self._place(path).write_text(hide_text(read_text(path), self._hidden), encoding="utf-8")
        self._write_log("stops", self._stops())

    def _stops(self) -> Iterator[Stop]:
        """Yield each early stop, marked with whether its claim of precision still holds."""
        if self._study.logs.path("stops").exists():
            stops, is_rewritten = Stops(self._study), bool(self._hidden)
            for name, stop in stops.by_model.items():
                if stop.reached and not stops.precision_of(name):
                    yield replace(stop, tests="changed")
                else:
                    yield replace(stop, tests=None) if is_rewritten else stop

    def _write_tables(self, sheets: dict[Path, list[Sheet]]) -> None:
        """Write the study's tables, with only the columns that are needed to rebuild its data.

        Those are the columns that the specs name, and any other whose removal changes the data.
        """

        def is_enough() -> bool:
            for file, own in sheets.items():
                copy = self._place(file).with_name(public_name(file))
                write_sheets(own, copy)
                note_original(copy, file)
            try:
                self.snapshot = load_snapshot(self._root)
                return _data_of(self.snapshot) == expected
            except InputError:
                return False

        expected = _data_of(self._original)
        if is_enough():
            return
        unnamed = [
            (sheet, key)
            for own in sheets.values()
            for sheet in own
            for key in sheet.table.columns.keys() - sheet.kept
        ]
        for sheet, key in unnamed:
            sheet.kept.add(key)
        if is_enough():
            for sheet, key in unnamed:
                sheet.kept.remove(key)
                if not is_enough():
                    sheet.kept.add(key)
        if not is_enough():
            raise InputError(
                "without its private parts, this study would not give the same answers",
                where=self._study.root,
                fix="Mend what `panoptes verify` finds, and save any workbook as CSV.",
            )

    def _write_runs(self) -> None:
        """Write each run's record. Of the specs that it ran with, only their hashes are kept."""
        renamed = {
            _sha256(path): _sha256(self._place(path))
            for path in self._study.files()
            if self._place(path).exists()
        }
        for run in run_records(self._study.logs):
            public: RunRecord = replace(
                _only(run, _RUN_FIELDS),
                models={name: self._public_model(model) for name, model in run.models.items()},
                specs={name: renamed.get(digest, digest) for name, digest in run.specs.items()},
            )
            path = self._place(self._study.logs.folder / "runs" / f"{run.run_id}.json")
            path.write_bytes(msgspec.json.format(msgspec.json.encode(public)))

    def _write_log(self, name: str, entries: Iterable[Struct]) -> None:
        """Write one of the copy's logs, or no file if it would be empty."""
        encode, path = msgspec.json.Encoder().encode, self._logs.path(name)
        with path.open("wb") as file:
            file.writelines(encode(entry) + b"\n" for entry in entries)
        if not path.stat().st_size:
            path.unlink()


def _only(entry: S, names: Iterable[str]) -> S:
    """Return `entry` with only these of its fields set."""
    values: dict[str, Any] = {name: getattr(entry, name) for name in names}
    return type(entry)(**values)


def _public_failure(failure: Failure) -> Failure:
    """Return a failure without the provider's words, which may name an account or a server."""
    return replace(_only(failure, _FAILURE_FIELDS), message="Left out of the package.")


def _data_of(snapshot: Snapshot) -> str:
    """Return a hash of a study's answers and gaps, by which to check that a copy has the same."""
    answers = [(one.name, one.record.response_id, one.record.params) for one in snapshot.answers]
    return fingerprint(answers, snapshot.gaps())


def _codes_of(snapshot: Snapshot, names: dict[str, str]) -> set[str]:
    """Return a set with a hash of each current coding, after renaming its coder by `names`."""
    return {
        fingerprint(one.response_id, names.get(one.coder, one.coder), one.kind, one.codes)
        for one in snapshot.codings
    }


def _models_of(study: Study) -> list[ModelSpec]:
    """Return every model that a study names: under study, as a partner or as a coder."""
    spec = study.spec
    return [*spec.models.values(), *spec.partners.values(), *spec.coders.values()]


def _sha256(path: Path) -> str:
    """Return the SHA-256 of a file."""
    return sha256(path.read_bytes()).hexdigest()
