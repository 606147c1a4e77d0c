"""Bringing a folder of archives up to date with a study's log."""

from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.generation.answers import Matcher
from panoptes.generation.design import load_design
from panoptes.study.folder import Study
from panoptes.trajectories.progress import OnProgress
from panoptes.trajectories.results import Sealed
from panoptes.trajectories.sealed.archive import (
    Additions,
    Contents,
    added_to,
    seal_of,
    sealed_log,
    sealed_records,
)
from panoptes.trajectories.sealed.codings import Coders
from panoptes.trajectories.sealed.parts import Shelf, shelved
from panoptes.trajectories.storage import store
from panoptes.trajectories.storage.locations import (
    Archive,
    Unreadable,
    is_s3,
    join,
    list_archives,
    locate,
    shown,
)
from panoptes.trajectories.storage.s3 import ABSENT


def seal_study(study: Study, to: str | Path, on_progress: OnProgress) -> Sealed:
    folder = locate(to)
    in_a_file = not is_s3(folder) and any(map(Path.is_file, Path(folder, "_").parents))
    if in_a_file or folder.endswith(".eval"):
        fix = "A study makes many archives: name a folder for them."
        raise InputError("this is a file, or inside one", where=shown(folder), fix=fix)
    present = {archive.name: archive for archive in list_archives(folder, missing_ok=True)}
    match = Matcher(study, load_design(study))
    written, unchanged, left = [], 0, list[Unreadable]()
    with shelved(study.logs.records()) as shelf:
        if not shelf.parts:
            fix = "Run the study first, or restore its log with `panoptes import`."
            raise InputError("there are no answers to seal", where=study.root, fix=fix)
        coders = Coders(study, shelf, match) if study.spec.codebook else None
        done, total = 0, sum(part.answers for part in shelf.parts)
        for part in shelf.parts:
            on_progress(done, total)
            entries = shelf.entries(part, match)
            codings, codebook = (coders.codings(entries), coders.codebook) if coders else ({}, None)
            contents = Contents(part, entries, codings, codebook, study.prices.get(part.model))
            location = join(folder, part.name)
            try:
                if _refresh(location, present.get(part.name), contents, shelf):
                    written.append(location)
                else:
                    unchanged += 1
            except store.UnreadableError as error:
                left.append(error.unreadable)
            done += part.answers
    return Sealed(folder, total, tuple(written), unchanged, tuple(left))


def _refresh(location: str, present: Archive | None, contents: Contents, shelf: Shelf) -> bool:
    """Write the archive if it has changed, and never over something that only it holds."""
    if present is None:
        store.write_archive(sealed_log(contents, Additions()), location, if_version=ABSENT)
        return True
    with store.reading(location):
        seal = seal_of(store.read_archive(present, header_only=True))
        if seal == contents.seal:
            return False
        if seal is None:
            raise InputError("Panoptes did not seal it")
        old = store.read_archive(present)
        if lost := sum(shelf.record(each.response_id) != each for each in sealed_records(old)):
            raise InputError(
                f"{lost:,} of its answers are not in the log",
                fix="Restore them with `panoptes import`.",
            )
    kept, version = added_to(old), old.etag
    del old  # so that one archive is in memory, not two
    store.write_archive(sealed_log(contents, kept), location, if_version=version)
    return True
