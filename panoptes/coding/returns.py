"""The files that came back. They are the originals: codes are parsed from them on every read."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from panoptes.coding.coded import CodedSheet, reread
from panoptes.coding.keys import read_key
from panoptes.coding.rounds import Round, RoundFiles
from panoptes.coding.sampling import coded_shares
from panoptes.coding.values import plain
from panoptes.core.codebook import Codebook
from panoptes.core.codings import Coding
from panoptes.core.records import Answer
from panoptes.study.folder import Study


def latest_sheets(study: Study, round_: Round) -> Iterator[CodedSheet]:
    """Each coder's last file of a round. One who has sent none has no rows."""
    files, whole_key = RoundFiles(study, round_), read_key(study, round_)
    for coder in round_.coders:
        key = {blind_id: row for blind_id, row in whole_key.items() if row.coder == coder}
        returned = list(files.returns(coder).values())
        rows = reread(round_, returned[-1], key) if returned else []
        yield CodedSheet(round_, coder, key, rows)


def current_rounds(study: Study, codebook: Codebook, rounds: Sequence[Round]) -> list[Round]:
    """Those under this codebook. Simulated coders give way once a real person's sheet is back."""
    current = [round_ for round_ in rounds if round_.codebook.version == codebook.version]
    real = [round_ for round_ in current if not round_.simulated]
    people = [round_ for round_ in real if round_.kind == "person"]
    return real if any(_has_returns(study, round_) for round_ in people) else current


def sheet_codings(
    study: Study, codebook: Codebook, rounds: Sequence[Round], answers: Sequence[Answer]
) -> list[Coding]:
    """What the current rounds say of `answers`. A later round overrides an earlier one."""
    wanted = {answer.record.response_id for answer in answers}
    found: dict[tuple[str, str, str], Coding] = {}
    for round_ in current_rounds(study, codebook, rounds):
        if not _has_returns(study, round_):
            continue
        for sheet in latest_sheets(study, round_):
            for coding in _codings(sheet):
                if coding.response_id in wanted:
                    _supersede(found, coding)
    coded = {coding.response_id for coding in found.values() if coding.kind == "person"}
    shares = probabilities(study, codebook, rounds, answers, coded)
    return [
        coding if coding.kind == "model" else replace(coding, probability=shares[response_id])
        for (response_id, _, _), coding in found.items()
    ]


def probabilities(
    study: Study,
    codebook: Codebook,
    rounds: Sequence[Round],
    answers: Sequence[Answer],
    coded: set[str],
) -> dict[str, float]:
    """Each answer's chance of being among those that people `coded`."""
    current = [r for r in current_rounds(study, codebook, rounds) if r.kind == "person"]
    # A round that repeats another inherits its chances, which earlier rounds had shaped.
    inherited = max((round_.recodes or 0 for round_ in current), default=0)
    draws = [r for r in rounds if r in current or (r.number <= inherited and r.kind == "person")]
    return coded_shares(study, draws if coded else (), answers, coded)


def _has_returns(study: Study, round_: Round) -> bool:
    return any(map(RoundFiles(study, round_).returns, round_.coders))


def _codings(sheet: CodedSheet) -> Iterator[Coding]:
    for row in sheet.rows:
        yield Coding(
            response_id=sheet.key[row.blind_id].response_id,
            coder=sheet.coder,
            kind=sheet.round.kind,
            codes={name: plain(value) for name, value in row.codes.items()},
            anchors=row.anchors,
            notes=row.notes,
            simulated=sheet.round.simulated,
            round=sheet.round.name,
        )


def _supersede(found: dict[tuple[str, str, str], Coding], coding: Coding) -> None:
    """A response has one ruling, to which a later adjudication adds."""
    is_ruling = coding.kind == "adjudicator"
    place = (coding.response_id, coding.kind, "" if is_ruling else coding.coder)
    if is_ruling and (earlier := found.get(place)):
        codes, anchors = earlier.codes | coding.codes, earlier.anchors | coding.anchors
        coding = replace(coding, codes=codes, anchors=anchors)
    found[place] = coding
