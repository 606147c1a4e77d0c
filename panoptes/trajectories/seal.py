"""Sealed archives: writing a study's log into them, reading it back, and comparing the two.

An archive holds consecutive answers of one model to one family. The log only grows, so a full
archive keeps its answers for good, and new ones go into the last.
"""

import re
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256
from importlib.metadata import version
from itertools import chain
from operator import itemgetter
from pathlib import Path

import msgspec
from inspect_ai.log import (
    EvalConfig,
    EvalDataset,
    EvalLog,
    EvalPlan,
    EvalResults,
    EvalSample,
    EvalScore,
    EvalSpec,
    EvalStats,
    LogUpdate,
    ProvenanceData,
)
from inspect_ai.model import ModelUsage
from inspect_ai.scorer import Score
from msgspec import Struct

from panoptes import __version__
from panoptes.core.calls import Price
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.records import ResponseRecord, fingerprint
from panoptes.dataset.snapshot import Snapshot
from panoptes.study.logs import ImageStore
from panoptes.trajectories import store
from panoptes.trajectories.s3 import ABSENT, settings_from
from panoptes.trajectories.sealed_answers import (
    code_scores,
    generate_config,
    images_of,
    record_of,
    sample_of,
)
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Unreadable,
    displayed_path,
    is_s3,
    join,
    list_archives,
    locate,
    quietly,
    read_archive,
    read_each,
)
from panoptes.trajectories.trajectory import Sealed
from panoptes.trajectories.verdicts import CODE_KEY, header_scorer

SEAL_KEY = "panoptes_seal"
SEAL_VERSION = 1
MAX_ANSWERS = 500  # Inspect reads an archive whole, and a new code rewrites it whole
MAX_BYTES = 8 << 20  # an archive closes once its answers have passed this

_POSITION = "panoptes_position"
_encode = msgspec.json.Encoder().encode


class SealedAnswer(Struct, frozen=True):
    """An answer, after the `earlier` turns of its conversation."""

    record: ResponseRecord
    earlier: list[ResponseRecord]
    name: str | None  # its model's name in reports, or None if the specs no longer ask for it


class ArchivePart(Struct):
    """One archive, before it is written: its name, and the ids of its answers."""

    name: str
    model: str
    number: int
    ids: list[str] = []
    size: int = 0

    def entries(self, snapshot: Snapshot) -> list[SealedAnswer]:
        """Return this archive's answers from the log, each with its earlier turns."""
        return [
            SealedAnswer(snapshot.log[one], snapshot.history(one), snapshot.name_of(one))
            for one in self.ids
        ]


def parts_of(snapshot: Snapshot) -> list[ArchivePart]:
    """Divide the logged answers among archives, and return an `ArchivePart` for each."""
    parts: list[ArchivePart] = []
    filling: dict[str, ArchivePart] = {}
    for record in snapshot.records():
        settings = record.api, record.max_tokens, record.options
        series = fingerprint(record.family, record.model, settings)[:8]
        part = filling.get(series)
        if part is None or len(part.ids) >= MAX_ANSWERS or part.size >= MAX_BYTES:
            number = part.number + 1 if part else 1
            name = f"{_slug(record.family or 'imported')}_{_slug(record.model)}_{series}"
            part = filling[series] = ArchivePart(f"{name}_{number:04}.eval", record.model, number)
            parts.append(part)
        part.ids.append(record.response_id)
        part.size += len(_encode(record))
    return parts


def digest(*contents: object) -> str:
    """Return the SHA-256 of some values' JSON."""
    return sha256(_encode(contents)).hexdigest()


def _slug(name: str) -> str:
    """Return a name in a form that is safe as part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60] or "x"


class Seal(Struct, frozen=True):
    """The header metadata that marks an archive as sealed by Panoptes.

    `sha256` covers all that the archive was made from.
    """

    v: int
    part: int
    answers: int
    sha256: str


class Additions(Struct, frozen=True):
    """What was put into an archive after it was sealed, of which it is the only copy."""

    scores: dict[str, dict[str, Score]] = {}  # by response id, then name
    invalid: dict[str, ProvenanceData] = {}  # who marked each sample so, by response id
    edits: list[LogUpdate] | None = None  # of tags and metadata, as the viewer makes them


class SealedRecords(Struct, frozen=True):
    """The records of a sealed archive, in the order of the log, and the images in their prompts."""

    records: list[ResponseRecord]
    images: set[bytes]


class Contents(Struct, frozen=True):
    """All that one archive is made from."""

    part: ArchivePart
    entries: list[SealedAnswer]
    codings: dict[str, list[Coding]]  # by response id
    codebook: Codebook | None
    price: Price | None
    images: ImageStore

    @property
    def seal(self) -> Seal:
        """The mark for this archive's header, whose hash changes when its contents do."""
        made_from = digest(self.entries, self.codings, self.codings and self.codebook, self.price)
        return Seal(SEAL_VERSION, self.part.number, len(self.entries), made_from)


def seal_of(log: EvalLog) -> Seal | None:
    """Return the archive's seal, or `None` if Panoptes did not seal it."""
    said = (log.eval.metadata or {}).get(SEAL_KEY)
    if said is None:
        return None
    refuse_newer(said["v"], SEAL_VERSION)
    return msgspec.convert(said, Seal)


def read_sealed(location: str) -> SealedRecords | None:
    """Return what a sealed archive holds, or `None` if Panoptes did not seal it."""
    seal = seal_of(read_archive(location, header_only=True))
    if seal is None:
        return None
    found, images = [], set[bytes]()
    with store.local_copy(location) as (path, _):
        for sample in store.stored_samples(path):
            found.append((sample.get("store", {}).get(_POSITION, 0), record_of(sample)))
            images.update(images_of(sample))
    if len(found) != seal.answers:
        raise InputError(f"it was sealed with {seal.answers} answers and holds {len(found)}")
    return SealedRecords([record for _, record in sorted(found, key=itemgetter(0))], images)


def _additions(archive: Archive) -> tuple[Additions, str]:
    """Return the scores and edits added to an archive since sealing, and the file's version."""
    scores, invalid = {}, {}
    with store.local_copy(archive.location) as (path, version):
        edits = read_archive(path, header_only=True).log_updates
        for sample in store.stored_samples(path):
            scores[sample["uuid"]] = {
                name: Score.model_validate(score)
                for name, score in (sample.get("scores") or {}).items()
                if CODE_KEY not in (score.get("metadata") or {})
            }
            if marked := sample.get("invalidation"):
                invalid[sample["uuid"]] = ProvenanceData.model_validate(marked)
    return Additions(scores, invalid, edits), version


def sealed_log(contents: Contents, kept: Additions) -> EvalLog:
    """Return the Inspect `EvalLog` of these answers, with the additions `kept` from before."""
    samples = _samples(contents, kept)
    first, seal = contents.entries[0].record, contents.seal
    identity = digest(contents.part.name, first.response_id, first.run_at)[:22]
    started = min(sample.started_at or "" for sample in samples)
    usage = sum((sample.output.usage or ModelUsage() for sample in samples), ModelUsage())
    # Inspect's sample reader insists on every id in every epoch that the header names.
    epochs = max(sample.epoch for sample in samples)
    if len({sample.id for sample in samples}) * epochs != len(samples):
        epochs = 1
    sample_ids = [sample.id for sample in samples if sample.epoch == 1]
    scored = Counter(name for sample in samples for name in sample.scores or ())
    return EvalLog(
        status="success",
        eval=EvalSpec(
            eval_id=identity,
            run_id=first.run_id,
            task_id=identity,
            created=started,
            task=first.family or "imported",
            tags=["panoptes", *sorted({entry.record.origin for entry in contents.entries})],
            dataset=EvalDataset(
                name=first.family, samples=len(samples) // epochs, sample_ids=sample_ids
            ),
            model=first.model,
            model_generate_config=generate_config(first),
            config=EvalConfig(epochs=epochs),
            scorers=[header_scorer(name) for name in scored] or None,
            packages={"inspect_ai": version("inspect-ai"), "panoptes": __version__},
            metadata={SEAL_KEY: msgspec.to_builtins(seal)},
        ),
        plan=EvalPlan(name="panoptes", config=generate_config(first)),
        results=EvalResults(
            total_samples=len(samples),
            completed_samples=len(samples),
            scores=[EvalScore(name=s, scorer=s, scored_samples=n) for s, n in scored.items()],
        ),
        stats=EvalStats(
            started_at=started,
            completed_at=max(sample.completed_at or "" for sample in samples),
            model_usage={first.model: usage} if usage.total_tokens else {},
        ),
        log_updates=kept.edits,
        invalidated=bool(kept.invalid),
        samples=samples,
    )


def _samples(contents: Contents, kept: Additions) -> list[EvalSample]:
    """Return an archive's samples, with their codes and whatever was added to them before."""
    samples: dict[tuple[str | int, int], EvalSample] = {}
    for position, entry in enumerate(contents.entries):
        sample = sample_of(entry.record, entry.earlier, contents.price, contents.images)
        standing = {"current": entry.name is not None, "model_name": entry.name}
        sample.metadata = standing | sample.metadata
        sample.store[_POSITION] = position
        sample.invalidation = kept.invalid.get(entry.record.response_id)
        codings = contents.codings.get(entry.record.response_id, [])
        codes = code_scores(contents.codebook, codings) if contents.codebook else {}
        sample.scores = kept.scores.get(entry.record.response_id, {}) | codes or None
        if (sample.id, sample.epoch) in samples:  # Inspect would keep only one of the two
            sample.id = f"{sample.id}.{entry.record.response_id}"
        samples[sample.id, sample.epoch] = sample
    return list(samples.values())


def seal_study(snapshot: Snapshot, to: str | Path, on_progress: OnProgress) -> Sealed:
    """Write the study's answers into archives at `to`. `on_progress` counts the answers."""
    folder = locate(to)
    in_a_file = not is_s3(folder) and any(map(Path.is_file, Path(folder, "_").parents))
    if in_a_file or folder.endswith(".eval"):
        fix = "A study makes many archives: name a folder for them."
        raise InputError("this is a file, or inside one", where=displayed_path(folder), fix=fix)
    present = {archive.name: archive for archive in list_archives(folder, missing_ok=True)}
    study, parts = snapshot.study, parts_of(snapshot)
    if not parts:
        fix = "Run the study first, or restore its log with `panoptes import`."
        raise InputError("there are no answers to seal", where=study.root, fix=fix)
    codebook = snapshot.codebook if study.spec.codebook else None
    written, unchanged, left = [], 0, list[Unreadable]()
    done, total = 0, len(snapshot.log)
    coded = {a.record.response_id: codes for a in snapshot.stream() if (codes := snapshot.codes(a))}
    for part in parts:
        on_progress(done, total)
        entries, price = part.entries(snapshot), study.prices.get(part.model)
        codings = {one: coded[one] for one in part.ids if one in coded}
        contents = Contents(part, entries, codings, codebook, price, ImageStore(study.logs))
        location = join(folder, part.name)
        try:
            if _refresh(location, present.get(part.name), contents, snapshot):
                written.append(location)
            else:
                unchanged += 1
        except store.UnreadableArchiveError as error:
            left.append(error.unreadable)
        done += len(part.ids)
    on_progress(total, total)
    return Sealed(folder, total, tuple(written), unchanged, tuple(left))


def _refresh(
    location: str, present: Archive | None, contents: Contents, snapshot: Snapshot
) -> bool:
    """Write an archive if it has changed, and return whether it did.

    An archive that holds answers which the log lacks is never written over.
    """
    if present is None:
        store.write_archive(sealed_log(contents, Additions()), location, if_version=ABSENT)
        return True
    with store.reading(location):
        seal = seal_of(store.read_archive(present, header_only=True))
        if seal == contents.seal:
            return False
        if seal is None:
            raise InputError("Panoptes did not seal it")
        kept, version = _additions(present)
        old = read_sealed(location)
        if old and (lost := sum(not snapshot.holds(each) for each in old.records)):
            raise InputError(
                f"{lost:,} of its answers are not in the log",
                fix="Restore them with `panoptes import`.",
            )
    store.write_archive(sealed_log(contents, kept), location, if_version=version)
    return True


def archive_problems(
    snapshot: Snapshot, where: str | Path | None = None, on_progress: OnProgress = quietly
) -> list[str]:
    """Return what is wrong with the archives at `where`, by default the study's own.

    Answers that were logged after the last seal are no problem. `on_progress` counts the archives.
    """

    def compare(archive: Archive) -> list[str]:
        sealed = read_sealed(archive.location)
        return list(_differences(archive, sealed.records if sealed else [], snapshot))

    unreadable: list[Unreadable] = []
    with settings_from(snapshot.study.root):
        archives = list_archives(where or snapshot.study.derived / "evals", missing_ok=not where)
        found = list(chain(*read_each(archives, compare, unreadable, on_progress)))
    return [*found, *map(str, unreadable)]


def _differences(
    archive: Archive, records: list[ResponseRecord], snapshot: Snapshot
) -> Iterator[str]:
    """Yield a sentence if the log lacks some of an archive's answers, or differs on them."""
    unlike = [record.response_id for record in records if not snapshot.holds(record)]
    name = displayed_path(archive.location)
    if missing := [one for one in unlike if one not in snapshot.log]:
        yield (
            f"{name}: the log lacks {len(missing):,} of its answers, such as {missing[0]}. "
            "Restore them with `panoptes import`."
        )
    if other := [one for one in unlike if one in snapshot.log]:
        yield (
            f"{name}: the log has other content for {len(other):,} of its answers, such as "
            f"{other[0]}. The log was edited, or was lost and its answers bought again."
        )
