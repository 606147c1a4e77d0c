"""Which rows of a table of answers are new to the study's log, and their records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.core.identity import imported_id, text_sha256
from panoptes.core.records import ResponseRecord
from panoptes.core.spelling import listed
from panoptes.generation.imports.rows import AnswerRow

_Key = tuple[str, str]  # a model and a vignette


def new_records(
    answers: Sequence[AnswerRow], logged: Iterable[ResponseRecord], family: str, path: Path
) -> list[ResponseRecord]:
    """Rows are matched by what they say, so sorting or extending a file repeats nothing.

    A row with no epoch takes the first that its cell has free.
    """
    taken: dict[_Key, dict[int, str]] = defaultdict(dict)
    unclaimed: Counter[tuple[_Key, str]] = Counter()
    columns: set[str] = set()
    for record in logged:
        if record.origin == "imported" and record.family == family:
            columns |= _known_by(record)
            cell, content = (record.model, record.vignette_id), _content(record)
            taken[cell][record.epoch] = content
            unclaimed[cell, content] += 1
    if taken:
        _check_same_columns(columns, answers, path)
    _check_epochs(answers, path)
    free: Counter[_Key] = Counter()
    records, now = [], datetime.now(UTC)
    for answer in answers:
        cell, content, epoch = (answer.model, answer.vignette_id), _content(answer), answer.epoch
        if epoch is None and unclaimed[cell, content]:
            unclaimed[cell, content] -= 1
            continue
        if epoch is None:
            while free[cell] in taken[cell]:
                free[cell] += 1
            epoch = free[cell]
        if epoch not in taken[cell]:
            taken[cell][epoch] = content
            records.append(_record(answer, epoch, family, path, now))
        elif taken[cell][epoch] != content:
            raise InputError(
                f"the study has another answer from {answer.model} "
                f"for {answer.vignette_id}, epoch {epoch}",
                where=f"{path}, row {answer.row}",
                fix="Give the row an epoch of its own, or import under another --family.",
            )
    return records


def _content(answer: AnswerRow | ResponseRecord) -> str:
    """Saving a file again may change its line breaks, which makes no new answer."""
    return text_sha256(f"{answer.prompt}\0{answer.response}".replace("\r\n", "\n"))


def _known_by(answer: AnswerRow | ResponseRecord) -> frozenset[str]:
    return frozenset((*answer.params, *(["prompt"] if answer.prompt else [])))


def _check_same_columns(earlier: set[str], answers: Sequence[AnswerRow], path: Path) -> None:
    """Under other columns the same answers would look new, and be counted twice."""
    if earlier != (now := set().union(*map(_known_by, answers))):
        before, after = (listed(sorted(names)) or "no others" for names in (earlier, now))
        raise InputError(
            f"this family was imported with other columns ({before}) than these ({after})",
            where=path,
            fix="Name the same factors and prompt; or, if these are other answers, "
            "another --family.",
        )


def _check_epochs(answers: Sequence[AnswerRow], path: Path) -> None:
    rows: dict[tuple[str, str, int], int] = {}
    for answer in answers:
        if answer.epoch is not None:
            first = rows.setdefault((answer.model, answer.vignette_id, answer.epoch), answer.row)
            if first != answer.row:
                raise InputError(
                    f"row {first} has the same model, levels and epoch",
                    where=f"{path}, row {answer.row}",
                    fix="Add the factor that tells them apart to --factors, or delete one.",
                )


def _record(
    answer: AnswerRow, epoch: int, family: str, path: Path, now: datetime
) -> ResponseRecord:
    return ResponseRecord(
        response_id=imported_id(
            answer.model, answer.vignette_id, answer.prompt, answer.response, epoch
        ),
        vignette_id=answer.vignette_id,
        family=family,
        model=answer.model,
        epoch=epoch,
        params=answer.params,
        prompt=answer.prompt,
        prompt_sha256=text_sha256(answer.prompt),
        response=answer.response,
        stop_reason="unknown",
        origin="imported",
        run_id=f"import-{now:%Y%m%dT%H%M%S}",
        run_at=now,
        extra={"file": path.name.encode(errors="replace").decode(), "row": answer.row},
    )
