"""Bringing the index up to date with the archives."""

from collections.abc import Sequence

from panoptes.trajectories.index.describe import describe_all, read_with
from panoptes.trajectories.index.mongo import Index
from panoptes.trajectories.progress import OnProgress
from panoptes.trajectories.results import Indexed
from panoptes.trajectories.storage.locations import Unreadable, list_archives


def update(index: Index, roots: Sequence[str], on_progress: OnProgress) -> Indexed:
    """Read only what is new or changed below `roots`, and forget what has gone from there."""
    # An empty place is a mistake, unless it is where indexed archives used to be.
    for root in roots:
        if not index.archives([root]):
            list_archives(root)
    archives = list_archives(roots, missing_ok=True)
    index.prepare()
    known = {run.archive: (run.version, run.read_with) for run in index.runs(roots)}
    gone = index.archives(roots) - {archive.location for archive in archives}
    for location in gone:
        index.remove(location)

    due = [each for each in archives if known.get(each.location) != (each.version, read_with())]
    unreadable: list[Unreadable] = []
    added = changed = samples = 0
    for run, rows in describe_all(due, unreadable, on_progress):
        index.put(run, rows)
        changed += run.archive in known
        added += run.archive not in known
        samples += len(rows)
    for archive in unreadable:
        index.remove(archive.location)  # a fresh index would not have it either
    return Indexed(added, changed, len(gone), len(archives) - len(due), samples, tuple(unreadable))
