"""Sealing a study as `.eval` archives, and listing, reading, pricing and indexing any archives.

`paths` are files, folders or `s3://` addresses. An archive that cannot be read is named in the
result's `unreadable`, and the others go on. `mongo` is the address of the index, such as
`mongodb://127.0.0.1:27017/panoptes`.
"""

from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from panoptes.api import require_evals
from panoptes.core.errors import InputError
from panoptes.trajectories.costs import Costs, costs_of
from panoptes.trajectories.listing import Listing, Search, Sort, monitor_choices
from panoptes.trajectories.s3 import settings_from
from panoptes.trajectories.store import (
    OnProgress,
    Paths,
    Unreadable,
    list_archives,
    locate_all,
    quietly,
)
from panoptes.trajectories.trajectory import (
    ArchiveSummary,
    Indexed,
    SampleTranscripts,
    Sealed,
    select,
)


def seal(
    study: str | Path,
    to: str | Path | None = None,
    *,
    on_progress: OnProgress = quietly,
    mongo: str | None = None,
) -> Sealed:
    """Write every logged answer, with its codes, into `.eval` archives.

    Only archives whose answers or codes have changed are written, and never one that holds an
    answer which the log lacks.

    Args:
        study: The study's folder.
        to: A folder or an `s3://` address. By default, the study's `derived/evals`.
        on_progress: Called with how many answers are done, and their total.
        mongo: The address of a Mongo index to bring up to date.

    Returns:
        The archives that were written, and those that were left alone.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sealed = panoptes.seal("study")
        >>> sealed.answers
        20
    """
    require_evals()
    from panoptes.dataset.snapshot import load_snapshot

    snapshot = load_snapshot(study)
    from panoptes.trajectories.seal import seal_study

    with settings_from(snapshot.study.root):
        sealed = seal_study(snapshot, to or snapshot.study.derived / "evals", on_progress)
        if not mongo:
            return sealed
        from panoptes.trajectories.index import refresh_index

        return replace(sealed, warnings=refresh_index(mongo, [sealed.folder]))


def list_trajectories(
    paths: Paths = (),
    *,
    limit: int | None = None,
    mongo: str | None = None,
    on_progress: OnProgress = quietly,
    sort: Sort = "archive",
    **where: Any,
) -> Listing:
    """List the samples in archives that match some filters, each once.

    Args:
        paths: The `.eval` files, folders or `s3://` addresses.
        limit: The most rows to return.
        mongo: The address of a Mongo index. With it, no `paths` means all that it has.
        on_progress: Called with how many archives are done, and their total.
        sort: By "archive", or by "suspicion" with the highest first.
        **where: The filters of `evals ls`: `model`, `task`, `protocol`, `mode`, `main`, `side`,
            `monitor`, `min_score`, `max_score`, `tags` (a list) and `scores` (a dict, by name).

    Returns:
        A row for each sample, the total that match, and any archives that could not be read.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sealed = panoptes.seal("study")
        >>> panoptes.list_trajectories(sealed.folder, model="heron").total
        10
    """
    require_evals()
    search = Search(where, sort, limit)
    if mongo:
        from panoptes.trajectories.index import open_index

        with open_index(mongo) as index:
            return index.listing(locate_all(paths), search, on_progress)
    summaries, unreadable = _summaries(paths, on_progress)
    rows = [row for summary in summaries for row in summary.trajectories]
    listing = search.listing(select(rows))
    if not listing.total and not unreadable:
        search.check_names(monitor_choices(rows), {name for row in rows for name in row.scores})
    return replace(listing, unreadable=tuple(unreadable))


def read_transcripts(
    paths: Paths,
    sample: str | int | None = None,
    *,
    epoch: int | None = None,
    on_progress: OnProgress = quietly,
) -> SampleTranscripts:
    """Read samples' transcripts from archives, with their drafts and verdicts.

    Args:
        paths: The `.eval` files, folders or `s3://` addresses.
        sample: A sample's id, eight or more characters that begin only one id, or a sealed answer's
            response id. By default, every sample.
        epoch: Only this epoch, counted from 1.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        Each transcript as titled passages, and any archives that could not be read.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sealed = panoptes.seal("study")
        >>> first = panoptes.read_transcripts(sealed.folder).transcripts[0]
        >>> first.passages[-1].title
        'assistant'
    """
    require_evals()
    archives = list_archives(_named(paths))
    from panoptes.trajectories.transcripts import find_transcripts

    return find_transcripts(archives, None if sample is None else str(sample), epoch, on_progress)


def eval_costs(
    paths: Paths = (), *, mongo: str | None = None, on_progress: OnProgress = quietly
) -> Costs:
    """Add up what the runs in archives cost, with each call counted once.

    Args:
        paths: The `.eval` files, folders or `s3://` addresses.
        mongo: The address of a Mongo index. With it, no `paths` means all that it has.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        The calls, tokens and dollars in all, and by run, model and role.

    Examples:
        >>> import panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sealed = panoptes.seal("study")
        >>> panoptes.eval_costs(sealed.folder).total.calls
        20
    """
    require_evals()
    if mongo and not locate_all(paths):
        from panoptes.trajectories.index import open_index

        with open_index(mongo) as index:
            return index.costs(on_progress)
    summaries, unreadable = _summaries(paths, on_progress)
    payments = {each.run.archive: list(chain(*each.payments)) for each in summaries}
    selection = select(row for each in summaries for row in each.trajectories)
    return costs_of([each.run for each in summaries], payments, selection, unreadable)


def index_archives(paths: Paths, *, mongo: str, on_progress: OnProgress = quietly) -> Indexed:
    """Index new and changed archives in Mongo, and forget those that have gone.

    Args:
        paths: The `.eval` files, folders or `s3://` addresses.
        mongo: The index's address, such as `mongodb://127.0.0.1:27017/panoptes`.
        on_progress: Called with how many archives are done, and their total.

    Returns:
        How many archives were added, changed and removed.

    Examples:
        >>> import os, panoptes
        >>> files = panoptes.init("study", "table")
        >>> summary = panoptes.run("study", engine=panoptes.Engine(limit=20))
        >>> sealed = panoptes.seal("study")
        >>> panoptes.index_archives(sealed.folder, mongo=os.environ["PANOPTES_MONGO_URL"]).samples
        20
    """
    require_evals()
    roots = _named(paths)
    from panoptes.trajectories.index import open_index

    with open_index(mongo) as index:
        return index.update(roots, on_progress)


def _summaries(
    paths: Paths, on_progress: OnProgress
) -> tuple[list[ArchiveSummary], list[Unreadable]]:
    """Return the summary of each archive at `paths`, and those that could not be read."""
    archives = list_archives(_named(paths))  # a mistyped path is refused before the slow import
    from panoptes.trajectories.summary import read_summaries

    unreadable: list[Unreadable] = []
    return list(read_summaries(archives, unreadable, on_progress)), unreadable


def _named(paths: Paths) -> list[str]:
    """Return the locations that `paths` names, and refuse an empty list."""
    if roots := locate_all(paths):
        return roots
    raise InputError("no archives were named", fix="Give a file, a folder or an s3:// address.")
