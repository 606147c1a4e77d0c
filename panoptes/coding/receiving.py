"""Taking in a sheet that has come back."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.coding.coded import CodedSheet, load_coded, reread
from panoptes.coding.rounds import Round, RoundFiles
from panoptes.core.codebook import Codebook
from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from, counted
from panoptes.study.append import write_whole
from panoptes.study.folder import Study
from panoptes.study.tables import MOST_BYTES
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
    with reading(path, MOST_BYTES):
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
