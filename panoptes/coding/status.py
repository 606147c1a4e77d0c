"""How far each coder has got."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from panoptes.coding.codebook import scope_warnings
from panoptes.coding.codes import CodeTable, open_disputes
from panoptes.coding.imported import IMPORTED, imported_codings
from panoptes.coding.model_coder import ModelCoder, self_coding_warnings
from panoptes.coding.rendering import ONLY_REASONING, is_only_reasoning
from panoptes.coding.rule_coder import RuleCoder
from panoptes.core.answers import read_answer
from panoptes.core.codebook import CoderKind, Value, place_of
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.text import listed


class CoderStatus(Struct, frozen=True, kw_only=True):
    """One coder's progress: in one round, or over all answers for a coder of `study.toml`."""

    coder: str
    kind: CoderKind
    round: str | None = None  # None for the coders of study.toml
    codebook_version: str
    assigned: int
    coded: int
    unreadable: dict[str, int] = {}  # the responses that a model or a rule gave up on, by cause
    simulated: bool = False
    in_use: bool = True  # false once all its codes are redefined, or a simulated coder gives way
    uncoded_by: str | None = None  # the rule coder that this round completes
    notes: int = 0  # on responses that were left uncoded

    @property
    def remaining(self) -> int:
        """How many of the assigned responses are neither coded nor given up on."""
        return self.assigned - self.coded - sum(self.unreadable.values())


class CodingStatus(Struct, frozen=True, kw_only=True):
    """Where a study's coding stands."""

    codebook_version: str
    responses: int
    coders: tuple[CoderStatus, ...]
    disagreements: int  # the responses on which people disagree, and that nobody has settled
    warnings: tuple[str, ...] = ()


def study_status(table: CodeTable, answers: Sequence[Answer]) -> CodingStatus:
    """Return every coder's progress, the number of open disagreements, and any warnings."""
    study, codebook = table.study, table.codebook
    automatic = (automatic_status(table, name, answers) for name in study.spec.coders)
    codings = [coding for answer in answers for coding in table.stored(answer)]
    warnings = *scope_warnings(codebook, answers), *self_coding_warnings(study, answers)
    return CodingStatus(
        codebook_version=codebook.version,
        responses=len(answers),
        coders=(*_imported_statuses(table), *_sheet_statuses(table), *automatic),
        disagreements=len(open_disputes(codebook, codings)),
        warnings=(*warnings, *table.unused(answers)),
    )


def automatic_status(table: CodeTable, name: str, answers: Sequence[Answer]) -> CoderStatus:
    """Return how far a model or rule coder of `study.toml` has got."""
    if table.study.spec.coders[name].rules:
        return _rule_status(table.rule_coder(name), table.codebook.version, answers)
    return _model_status(table.model_coder(name), answers)


def _sheet_statuses(table: CodeTable) -> Iterator[CoderStatus]:
    """Yield the progress of each coder in each round of sheets."""
    for sent in table.sent:
        round_ = sent.round
        for sheet in sent.sheets:
            yield CoderStatus(
                coder=sheet.coder,
                kind=round_.kind,
                round=round_.name,
                codebook_version=round_.codebook.version,
                assigned=len(sheet.key),
                coded=len(sheet.rows),
                simulated=round_.simulated,
                in_use=sent in table.in_use,
                uncoded_by=round_.uncoded_by,
                notes=len(sheet.notes),
            )


def _imported_statuses(table: CodeTable) -> Iterator[CoderStatus]:
    """Yield a status for each coder whose codes were imported, with nothing left to do."""
    codebook, rounds = table.codebook, table.rounds
    coded: dict[tuple[str, CoderKind, str], set[str]] = defaultdict(set)
    for coding in imported_codings(table.imports, codebook, rounds):
        coded[coding.coder, coding.kind, codebook.version].add(coding.response_id)
    for one in table.imports:
        rows = {key: cells for key, cells in one.cells.items() if any(cells.values())}
        if rows and all(map(one.current_codes(codebook, rounds).isdisjoint, rows.values())):
            coded[one.coder, one.kind, one.codebook_version].update(rows)
    for (coder, kind, version), ids in coded.items():
        yield CoderStatus(
            coder=coder,
            kind=kind,
            round=IMPORTED,
            codebook_version=version,
            assigned=len(ids),
            coded=len(ids),
            in_use=version == codebook.version,
        )


def _model_status(coder: ModelCoder, answers: Sequence[Answer]) -> CoderStatus:
    """Return how many answers a model coder has coded, and why it gave up on any."""
    standings = [one for one in map(coder.standing, answers) if one.coding or one.missing]
    return CoderStatus(
        coder=coder.name,
        kind="model",
        codebook_version=coder.codebook.version,
        assigned=len(standings),
        coded=sum(not standing.missing for standing in standings),
        unreadable=dict(Counter(one.given_up for one in standings if one.given_up).most_common()),
        simulated=any(one.coding and one.coding.simulated for one in standings),
    )


def _rule_status(coder: RuleCoder, version: str, answers: Sequence[Answer]) -> CoderStatus:
    """Return how many answers a rule coder read every code of, and why it failed on the rest."""
    read = [(answer.record, coder.read(answer.record, place_of(answer))) for answer in answers]
    causes = Counter(_why_unread(record, codes) for record, codes in read if None in codes.values())
    assigned = sum(bool(codes) for _, codes in read)
    return CoderStatus(
        coder=coder.name,
        kind="rule",
        codebook_version=version,
        assigned=assigned,
        coded=assigned - causes.total(),
        unreadable=dict(causes.most_common()),
    )


def _why_unread(record: ResponseRecord, codes: Mapping[str, Value | None]) -> str:
    """Return why the rules left some of an answer's `codes` as None."""
    content = read_answer(record)
    if is_only_reasoning(record):
        return ONLY_REASONING
    if content.has_lost_call:
        return "the server left a tool call as text, or dropped it"
    if not content.is_complete and record.stop_reason != "refusal":
        return 'the response was cut off before its choice was sure ("A. ..." may begin a list)'
    unread = [name for name, value in codes.items() if value is None]
    return f"the rule for {listed(unread)} found no value, or more than one"
