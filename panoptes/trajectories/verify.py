"""Comparing sealed archives with the log."""

from collections.abc import Iterator
from pathlib import Path

from panoptes.core.records import ResponseRecord
from panoptes.study.folder import Study
from panoptes.trajectories.sealed.archive import seal_of, sealed_records
from panoptes.trajectories.sealed.parts import AnswerStore, answer_store
from panoptes.trajectories.storage.locations import Archive, Unreadable, list_archives, shown
from panoptes.trajectories.storage.s3 import settings_from
from panoptes.trajectories.storage.store import read_archive, read_each


def problems(study: Study, where: str | Path | None = None) -> list[str]:
    """What is wrong with the archives at `where`, by default the study's own.

    Answers that were logged after the last seal are no problem.
    """
    with settings_from(study.root):
        return list(_problems(study, where))


def _problems(study: Study, where: str | Path | None) -> Iterator[str]:
    archives = list_archives(where or study.derived / "evals", missing_ok=where is None)
    if not archives:
        return
    unreadable: list[Unreadable] = []
    with answer_store(study.logs.records()) as logged:
        for archive, records in read_each(archives, _records, unreadable):
            yield from _differences(archive, records, logged)
    yield from map(str, unreadable)


def _records(archive: Archive) -> tuple[Archive, list[ResponseRecord]]:
    log = read_archive(archive)
    return archive, sealed_records(log) if seal_of(log) else []


def _differences(
    archive: Archive, records: list[ResponseRecord], logged: AnswerStore
) -> Iterator[str]:
    pairs = [(record, logged.record(record.response_id)) for record in records]
    name = shown(archive.location)
    if missing := [record.response_id for record, line in pairs if line is None]:
        yield (
            f"{name}: the log lacks {len(missing):,} of its answers, such as {missing[0]}. "
            "Restore them with `panoptes import`."
        )
    if other := [record.response_id for record, line in pairs if line and line != record]:
        yield (
            f"{name}: the log has other content for {len(other):,} of its answers, such as "
            f"{other[0]}. The log was edited, or was lost and its answers bought again."
        )
