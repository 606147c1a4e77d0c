"""Checking a study's logs, keys and archives against each other and against its specs."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from panoptes.api.extras import require_evals
from panoptes.coding.rounds.returns import problems as coding_problems
from panoptes.core.sources import Job
from panoptes.core.spelling import counted
from panoptes.dispatch.log_index import LogIndex
from panoptes.dispatch.runner import status_of
from panoptes.generation.answers import Matcher
from panoptes.generation.design import load_design
from panoptes.generation.plan import plan
from panoptes.study.folder import Study, open_study
from panoptes.study.logs.audit import bad_lines, missing_images
from panoptes.study.logs.checksums import changed_files
from panoptes.study.logs.durable import is_torn
from panoptes.study.logs.locks import hold, owner


class Verified(Struct, frozen=True, kw_only=True):
    """The counts are left at 0 while the logs have bad lines."""

    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # worth knowing, and no fault
    bad_lines: int = 0
    answers: int = 0
    outdated: int = 0  # logged answers that the specs no longer ask for
    missing: int = 0  # planned cells that have no answer yet


def verify(
    study: str | Path, *, archives: str | Path | None = None, set_aside: bool = False
) -> Verified:
    """Check every line, hash, key, coded sheet and sealed archive of a study.

    With `set_aside`, bad lines are copied to `logs/set-aside/` and from then on passed over,
    so that the next run buys their cells again. `archives` are by default the study's own.
    """
    opened = open_study(study)
    logs = opened.logs
    notes = list(_set_aside(opened)) if set_aside else []
    if bad := [str(line) for line in bad_lines(logs)]:
        return Verified(problems=tuple(bad), notes=tuple(notes), bad_lines=len(bad))
    if is_torn(logs.path("responses")) and not owner(logs, "writer"):
        notes.append("The log ends in a line that a crash cut short. The next run sets it aside.")
    logged = {receipt.response_id for receipt in logs.receipts()}
    match = Matcher(opened, load_design(opened))
    current = len({record.response_id for record in logs.records() if match.name_of(record)})
    job = Job(opened.root, plan(opened), {})
    progress = status_of(job, LogIndex(job))
    if progress.duplicates:
        twice = counted(progress.duplicates, "answer")
        notes.append(f"{twice} went to cells that had one already. The first in the log counts.")
    return Verified(
        problems=(
            *changed_files(opened.root),
            *missing_images(logs),
            *coding_problems(opened),
            *_archive_problems(opened, archives),
        ),
        notes=tuple(notes),
        answers=len(logged),
        outdated=len(logged) - current,
        missing=progress.planned - progress.done,
    )


def _set_aside(study: Study) -> Iterator[str]:
    with hold(study.logs, "run"), hold(study.logs, "writer"):
        for line in list(bad_lines(study.logs)):
            line.set_aside()
            yield f"Set aside {line}"


def _archive_problems(study: Study, archives: str | Path | None) -> Iterator[str]:
    if archives or (study.derived / "evals").exists():
        require_evals()
        from panoptes.trajectories.verify import problems

        yield from problems(study, archives)
