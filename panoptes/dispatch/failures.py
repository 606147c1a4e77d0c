"""The failures that no answer has mended, grouped by model and cause."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct

from panoptes.core.calls import LogName
from panoptes.core.records import Failure
from panoptes.dispatch.log_index import Backlog
from panoptes.study.log_index import LogIndex


class FailureGroup(Struct, frozen=True, kw_only=True):
    """The cells of one model that lack an answer for one cause. The wording is the latest one's."""

    name: str  # in the study; a coder or a monitor goes by its model
    model: str
    log: LogName
    cause: str
    failed: int  # cells that a run gave up on
    unfinished: int  # cells whose last try failed, and that were due another
    message: str
    fix: str | None
    status: int | None
    last_at: datetime
    vignette_ids: tuple[str, ...]


def group_failures(
    index: LogIndex, backlogs: Sequence[Backlog], imported: Sequence[Failure] = ()
) -> list[FailureGroup]:
    """Return the failures that no answer has mended, with those of `imported` calls."""
    alike: defaultdict[tuple[str, LogName, str], list[Failure]] = defaultdict(list)
    for name, failure in (*_unmended(index, backlogs), *((f.model, f) for f in imported)):
        alike[name, failure.log, failure.cause].append(failure)
    groups = [_group(name, failures) for (name, _, _), failures in alike.items()]
    return sorted(groups, key=lambda group: (-group.failed, -group.unfinished, group.name))


def _unmended(index: LogIndex, backlogs: Sequence[Backlog]) -> Iterator[tuple[str, Failure]]:
    """Where a log has a plan, a call that the plan no longer asks for is left out too."""
    for backlog in backlogs:
        yield from ((backlog.source.name, failure) for failure in backlog.failures.values())
    planned = {backlog.source.log for backlog in backlogs}
    for call_id, failure in index.failures.items():
        if not (failure.log in planned or failure.labels or call_id in index.answers[failure.log]):
            yield failure.model, failure


def _group(name: str, failures: list[Failure]) -> FailureGroup:
    latest = max(failures, key=lambda failure: failure.run_at)
    failed = sum(failure.is_final for failure in failures)
    return FailureGroup(
        name=name,
        model=latest.model,
        log=latest.log,
        cause=latest.cause,
        failed=failed,
        unfinished=len(failures) - failed,
        message=latest.message,
        fix=latest.fix,
        status=latest.status,
        last_at=latest.run_at,
        vignette_ids=tuple(sorted({failure.vignette_id for failure in failures})),
    )
