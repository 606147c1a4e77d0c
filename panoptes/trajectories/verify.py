"""Comparing sealed archives with the log."""

from collections.abc import Iterator
from pathlib import Path

from panoptes.core.records import ResponseRecord
from panoptes.study.folder import Study
from panoptes.trajectories import store
from panoptes.trajectories.locations import Archive, shown
from panoptes.trajectories.sealed.archive import seal_of, sealed_records
from panoptes.trajectories.sealed.parts import Shelf, shelved


def problems(study: Study, where: str | Path | None = None) -> Iterator[str]:
    """What is wrong with the archives at `where`, by default the study's own.

    Answers that were logged after the last seal are no problem.
    """
    archives = store.list_archives(where or study.derived / "evals", missing_ok=where is None)
    if not archives:
        return
    with shelved(study.logs.records()) as shelf:
        for archive in archives:
            try:
                yield from _differences(archive, _records(archive), shelf)
            except store.UnreadableError as error:
                yield str(error)


def _records(archive: Archive) -> list[ResponseRecord]:
    with store.reading(archive.location):
        log = store.read_archive(archive)
        return sealed_records(log) if seal_of(log) else []


def _differences(archive: Archive, records: list[ResponseRecord], shelf: Shelf) -> Iterator[str]:
    logged = [(record, shelf.record(record.response_id)) for record in records]
    name = shown(archive.location)
    if missing := [record.response_id for record, line in logged if line is None]:
        yield (
            f"{name}: the log lacks {len(missing):,} of its answers, such as {missing[0]}. "
            "Restore them with `panoptes import`."
        )
    if other := [record.response_id for record, line in logged if line and line != record]:
        yield (
            f"{name}: the log has other content for {len(other):,} of its answers, such as "
            f"{other[0]}. The log was edited, or was lost and its answers bought again."
        )
