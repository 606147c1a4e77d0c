"""The sheets that came back. They are the originals: codes are parsed from them on every read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.codebook import load_codebook
from panoptes.coding.rounds.sampling import coded_shares
from panoptes.coding.rounds.store import (
    Round,
    RoundFiles,
    check_version,
    read_key,
    read_population,
    read_rounds,
)
from panoptes.coding.sheets.reading import CodedSheet, load_coded, reread
from panoptes.coding.values import plain
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError
from panoptes.core.records import Answer
from panoptes.core.spelling import choose_from, counted
from panoptes.study.folder import Study
from panoptes.study.logs.durable import write_whole
from panoptes.study.tables.reader import MAX_BYTES
from panoptes.study.text import reading


class Loaded(Struct, frozen=True, kw_only=True):
    """A file that was loaded, and is now `kept` in the study."""

    round: str
    coder: str
    coded: int
    uncoded: int
    kept: Path
    supersedes: Path | None = None
    is_new: bool = True  # false if the same file was loaded last time
    warnings: tuple[str, ...] = ()


def receive(
    study: Study, codebook: Codebook, rounds: Sequence[Round], path: Path, coder: str
) -> Loaded:
    """Check a file and, if it has no fault, keep it as it came, after the coder's earlier ones."""
    coder = _known_coder(study, rounds, coder)
    with reading(path, MAX_BYTES):
        content = path.read_bytes()
    sheet = load_coded(study, rounds, path, coder)
    if path.read_bytes() != content:
        raise InputError("it changed while it was read", where=path, fix="Load it again.")
    files = RoundFiles(study, sheet.round)
    number, last = max(files.returns(coder).items(), default=(0, None))
    if last and last.read_bytes() == content:
        kept, last = last, None
        is_new = False
    else:
        kept = files.coded / f"{coder}.{number + 1:03}{path.suffix.lower() or '.csv'}"
        is_new = True
        write_whole(kept, content)
    return Loaded(
        round=sheet.round.name,
        coder=coder,
        coded=len(sheet.rows),
        uncoded=len(sheet.key) - len(sheet.rows),
        kept=kept,
        supersedes=last,
        is_new=is_new,
        warnings=tuple(_warnings(sheet, last, codebook)),
    )


def _known_coder(study: Study, rounds: Sequence[Round], coder: str) -> str:
    if not rounds:
        fix = "Make some with `panoptes code sheets`."
        raise InputError("no sheets have gone out", where=study.root, fix=fix)
    known = {name.casefold(): name for round_ in rounds for name in round_.coders}
    if (name := known.get(coder.strip().casefold())) is None:
        fix = choose_from(coder, known.values())
        raise InputError(f'no sheet was made for "{coder}"', where=study.root, fix=fix)
    return name


def _warnings(sheet: CodedSheet, superseded: Path | None, codebook: Codebook) -> Iterator[str]:
    if not sheet.rows:
        yield "no row is coded. Is this the sheet as it went out, and not the one that came back?"
    if superseded:
        try:
            before = {row.blind_id for row in reread(sheet.round, superseded, sheet.key)}
        except InputError:  # it was damaged after it was loaded, and this file is the cure
            before = set()
        if lost := before - {row.blind_id for row in sheet.rows}:
            yield (
                f"{superseded} had coded {counted(len(lost), 'row')} that this file leaves "
                "uncoded. Only the last file counts: to undo this, load that one again."
            )
    if (version := sheet.round.codebook.version) != codebook.version:
        yield (
            f"{sheet.round.name} went out under codebook {version}. Its codes are kept, but are "
            f"not used while the version is {codebook.version}."
        )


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


_Logged = dict[str, tuple[int, int]]


def problems(study: Study) -> Iterator[str]:
    """What is wrong with a study's coding, a line each."""
    try:
        rounds = read_rounds(study)
        yield from _orphans(study, rounds)
        records = study.logs.records() if rounds else ()
        logged = {record.response_id: (record.epoch, record.turn) for record in records}
        for round_ in rounds:
            yield from _round_problems(study, round_, logged)
        if study.spec.codebook is not None:
            check_version(study, load_codebook(study), rounds)
    except InputError as error:
        yield from str(error).splitlines()


def _orphans(study: Study, rounds: Sequence[Round]) -> Iterator[str]:
    known = {RoundFiles(study, round_).key for round_ in rounds}
    for key in sorted(set((study.root / "keys").glob("round-*.csv")) - known):
        yield f"{key}: this key has no record, coding/{key.stem}/round.json, so it is not used"


def _round_problems(study: Study, round_: Round, logged: _Logged) -> Iterator[str]:
    files = RoundFiles(study, round_)
    try:
        key, population = read_key(study, round_).values(), read_population(study, round_)
        strays = [row for row in key if logged.get(row.response_id) != (row.epoch, row.turn)]
        if strays:
            yield f"{files.key}: the log does not match {counted(len(strays), 'row')}"
        if outside := [row for row in key if row.response_id not in population]:
            yield f"{files.population}: it lacks {counted(len(outside), 'row')} of the key"
        for coder in round_.coders:
            for path in list(files.returns(coder).values())[-1:]:
                load_coded(study, [round_], path, coder)
    except InputError as error:
        yield from str(error).splitlines()
    loaded = {path for coder in round_.coders for path in files.returns(coder).values()}
    for path in sorted(set(files.coded.glob("[!.~]*")) - loaded):
        yield f"{path}: this file is not used. Load it with `panoptes code load`, and move it away"
