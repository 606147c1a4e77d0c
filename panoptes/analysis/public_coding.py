"""The coding of a published study: its finished rounds, with people under pseudonyms."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from panoptes.coding.imported import read_imported
from panoptes.coding.rounds import (
    Round,
    RoundFiles,
    encoding_of,
    read_blind_id,
    read_key,
    read_population,
    read_rounds,
    write_key,
)
from panoptes.core.errors import InputError
from panoptes.core.text import counted, listed
from panoptes.dataset.snapshot import Snapshot
from panoptes.study.files import write_whole
from panoptes.study.folder import Study
from panoptes.study.table_reader import read_table
from panoptes.study.tables import write_csv

_NOTES = "coder_notes"


def refuse_open_rounds(snapshot: Snapshot) -> None:
    """Raise `InputError` if somebody is still coding. The log alone would unblind their sheet."""
    if snapshot.study.spec.codebook is None:
        return
    still_out = [
        f"{sheet.coder} has {counted(left, 'row')} of {sent.round.name} to code"
        for sent in snapshot.code_table.in_use
        if _is_by_people(sent.round)
        for sheet in sent.sheets
        if (left := len(sheet.key.keys() - sheet.rows.keys() - sheet.notes.keys()))
    ]
    if still_out:
        raise InputError(
            f"{listed(still_out, 5)}, and a package shows which model and condition each is from",
            where=snapshot.study.root,
            fix="Load their sheets first. If no more codes will come, give --unblind.",
        )


def write_coding(study: Study, root: Path) -> dict[str, str]:
    """Write a study's rounds and imported codes to `root`, and return each person's name there."""
    rounds, imports = read_rounds(study), read_imported(study)
    people = {coder for one in rounds if _is_by_people(one) for coder in one.coders}
    people |= {one.coder for one in imports if one.kind != "model"}
    others = {coder for one in rounds for coder in one.coders} | {one.coder for one in imports}
    pseudonyms = _pseudonyms(people, taken={*study.spec.coders, *(others - people)})
    for round_ in rounds:
        _write_round(study, round_, replace(study, root=root), pseudonyms)
    for number, one in enumerate(imports, 1):
        named = replace(one, coder=pseudonyms.get(one.coder, one.coder))
        _write_json(root / "coding" / "imported" / f"{number:03}.json", named)
    return pseudonyms


def _is_by_people(round_: Round) -> bool:
    """Return whether real people coded a round."""
    return round_.kind != "model" and not round_.simulated


def _pseudonyms(people: set[str], taken: set[str]) -> dict[str, str]:
    """Return a name for each person. They sort as the real ones do, so tables keep their order."""
    named = sorted(name for name in people if name.casefold() != "adjudicator")
    stem = "coder-"
    while any(name.startswith(stem) for name in taken):
        stem = f"human-{stem}"
    width = len(str(len(named)))
    return {name: f"{stem}{number:0{width}}" for number, name in enumerate(named, 1)}


def _write_round(study: Study, round_: Round, copy: Study, pseudonyms: dict[str, str]) -> None:
    """Copy a round's record, key and returned sheets, with pseudonyms for its coders."""
    public = replace(round_, coders=tuple(pseudonyms.get(name, name) for name in round_.coders))
    theirs, ours = RoundFiles(study, round_), RoundFiles(copy, public)
    _write_json(ours.record, public)
    key = read_key(study, round_).values()
    rows = (replace(row, coder=pseudonyms.get(row.coder, row.coder)) for row in key)
    write_key(ours, rows, read_population(study, round_))
    for coder, name in zip(round_.coders, public.coders, strict=True):
        for path in theirs.returns(coder).values():
            _write_sheet(path, round_, ours.next_return(name, ".csv", None))


def _write_sheet(path: Path, round_: Round, to: Path) -> None:
    """Copy the codes and quotes of a coder's returned sheet to a CSV file.

    The text of its notes, its other columns and its author are left out.
    """
    wanted = ["blind_id", *round_.codebook.columns]
    table = read_table(path, ["blind_id"], optional=[*wanted, _NOTES], encoding=encoding_of(path))
    columns = [name for name in wanted if name in table]
    rows = []
    for row in table.rows:
        cells, note = [row[name] for name in columns], row.cells.get(_NOTES, "").strip()
        if read_blind_id(row["blind_id"]):
            rows.append([*cells, "(left out)" if note not in ("", "NA") else note])
    write_csv(to, [*columns, _NOTES], rows)


def _write_json(path: Path, record: msgspec.Struct) -> None:
    """Write a record as indented JSON."""
    write_whole(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
