"""How far each coder has got."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from panoptes.coding.coders.models import ModelCoder, read_replies
from panoptes.coding.coders.rules import RuleCoder
from panoptes.coding.rounds.returns import current_rounds, latest_sheets
from panoptes.coding.rounds.store import Round
from panoptes.coding.stimuli import of_turn
from panoptes.core.codebook import Codebook, CoderKind
from panoptes.core.records import Answer
from panoptes.study.folder import Study


class CoderStatus(Struct, frozen=True, kw_only=True):
    coder: str
    kind: CoderKind
    round: str | None = None  # None for the coders of study.toml
    codebook_version: str
    assigned: int
    coded: int
    unreadable: dict[str, int] = {}  # the responses that a model or a rule gave up on, by cause
    simulated: bool = False
    in_use: bool = True  # false under an earlier codebook, and for simulated coders who gave way

    @property
    def remaining(self) -> int:
        return self.assigned - self.coded - sum(self.unreadable.values())


def sheet_statuses(
    study: Study, codebook: Codebook, rounds: Sequence[Round]
) -> Iterator[CoderStatus]:
    current = current_rounds(study, codebook, rounds)
    for round_ in rounds:
        for sheet in latest_sheets(study, round_):
            yield CoderStatus(
                coder=sheet.coder,
                kind=round_.kind,
                round=round_.name,
                codebook_version=round_.codebook.version,
                assigned=len(sheet.key),
                coded=len(sheet.rows),
                simulated=round_.simulated,
                in_use=round_ in current,
            )


def automatic_status(
    study: Study, name: str, codebook: Codebook, answers: Sequence[Answer]
) -> CoderStatus:
    spec = study.spec.coders[name]
    assigned = len(of_turn(answers, spec.turn))
    if spec.rules:
        codings = list(RuleCoder(study, name, codebook).codings(answers))
        unread = assigned - len(codings)
        unreadable = {"the rules found no value, or more than one": unread} if unread else {}
    else:
        progress = ModelCoder(name, spec, codebook, answers).progress(read_replies(study))
        codings, unreadable = progress.codings, dict(progress.unreadable.most_common())
    return CoderStatus(
        coder=name,
        kind="rule" if spec.rules else "model",
        codebook_version=codebook.version,
        assigned=assigned,
        coded=len(codings),
        unreadable=unreadable,
        simulated=any(coding.simulated for coding in codings),
    )
