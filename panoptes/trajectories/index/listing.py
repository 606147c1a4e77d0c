"""The same rows, from the index or from the archives themselves."""

from collections.abc import Sequence

from panoptes.trajectories.index.documents import Listing, Trajectory
from panoptes.trajectories.index.filters import Condition
from panoptes.trajectories.progress import OnProgress
from panoptes.trajectories.storage.locations import Unreadable, is_s3, list_archives


def from_index(
    url: str, roots: Sequence[str], conditions: Sequence[Condition], limit: int | None
) -> Listing:
    from panoptes.trajectories.index.mongo import open_index

    with open_index(url) as index:
        index.require(roots)
        rows, total = index.select(roots, conditions, limit)
        # Looking at local files takes no time. S3 is left alone, so that it need not be up.
        local = [root for root in roots if not is_s3(root)]
        indexed = index.versions(local) if local else {}
    present = {each.location: each.version for each in list_archives(local, missing_ok=True)}
    stale = {location for location, _ in indexed.items() ^ present.items()}
    return Listing(rows, total, stale=tuple(sorted(stale)))


def from_archives(
    roots: Sequence[str],
    conditions: Sequence[Condition],
    limit: int | None,
    on_progress: OnProgress,
) -> Listing:
    archives = list_archives(roots)  # a mistyped path is refused before Inspect's slow import
    from panoptes.trajectories.index.describe import describe_all

    unreadable: list[Unreadable] = []
    rows: list[Trajectory] = []
    total = 0
    for _, described in describe_all(archives, unreadable, on_progress):
        matches = [row for row in described if all(each.holds(row) for each in conditions)]
        total += len(matches)
        rows += matches[: None if limit is None else limit - len(rows)]
    return Listing(rows, total, tuple(unreadable))
