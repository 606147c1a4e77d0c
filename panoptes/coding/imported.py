"""Codes that came with imported answers. They are kept as they were given, and parsed on read."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from panoptes.coding.rounds import (
    Round,
    RoundKind,
    changing_rounds,
    checked_rounds,
    coder_names,
    read_record,
    read_rounds,
)
from panoptes.coding.values import CellParser, plain
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError
from panoptes.core.text import choose_from
from panoptes.study.files import write_whole
from panoptes.study.folder import Study
from panoptes.study.tables import column_key
from panoptes.study.toml import raise_all

IMPORTED = "imported"  # stands where other codings have their round's name
IMPORTED_VERSION = 2  # from 2, a file has `definitions`

_NAME = re.compile(r"(\d{3,})\.json")


class ImportedCodes(msgspec.Struct, frozen=True, kw_only=True):
    """One coder's codes from one import, as stored in `coding/imported/<NNN>.json`."""

    v: int = IMPORTED_VERSION
    coder: str
    kind: RoundKind
    codebook_version: str
    cells: dict[str, dict[str, str]]  # by response id, then by code; "" where there was none
    definitions: dict[str, str] = {}  # the hash of each code's, by its name

    def current_codes(self, codebook: Codebook, rounds: Sequence[Round]) -> set[str]:
        """Return the names of the codes whose definitions are unchanged since this import.

        An older file has no hashes, and borrows those of a round that went out under its version.
        """
        now = codebook.definitions()
        if self.codebook_version == codebook.version:
            return set(now)
        alike = (r.codebook for r in rounds if r.codebook.version == self.codebook_version)
        then = self.definitions or next((book.definitions() for book in alike), {})
        return {name for name, _ in now.items() & then.items()}


def check_imported_codes(
    study: Study,
    codebook: Codebook,
    coder: str,
    rows: Iterable[tuple[str, str, Mapping[str, str]]],
    *,
    model_labelled: bool = False,
) -> ImportedCodes:
    """Return imported codes ready to store, or raise `InputError` for every invalid one.

    Each of `rows` has its place for errors, a response id, and its cells by code. The codes count
    as a person's, unless they are `model_labelled` or the coder is "adjudicator".
    """
    (coder,) = coder_names(study, known_coders(study, checked_rounds(study, codebook)), [coder])
    names, parse = [code.name for code in codebook.codes], CellParser(codebook)
    cells, errors = {}, []
    for where, response_id, given in rows:
        if unknown := sorted(given.keys() - names):
            cause = f'the codebook has no code "{unknown[0]}"'
            raise InputError(cause, where=study.path, fix=choose_from(unknown[0], names))
        faults = parse(_by_column(given), required=()).faults
        errors += [InputError(cause, where=f"{where}, {name}") for name, cause in faults]
        cells[response_id] = dict(given)
    raise_all(errors)
    kind: RoundKind = "adjudicator" if coder.casefold() == "adjudicator" else "person"
    return ImportedCodes(
        coder=coder,
        kind="model" if model_labelled else kind,
        codebook_version=codebook.version,
        cells=cells,
        definitions=codebook.definitions(),
    )


def store_imported_codes(study: Study, codebook: Codebook, checked: ImportedCodes) -> int:
    """Store imported codes unless the study has them, and return how many answers they code."""
    with changing_rounds(study):
        earlier, rounds = read_imported(study), read_rounds(study)
        known = {
            (coding.response_id, name): (coding.kind, value)
            for coding in imported_codings(earlier, codebook, rounds)
            for name, value in coding.codes.items()
            if coding.coder == checked.coder
        }
        codings = list(imported_codings([checked], codebook, rounds))
        given = {(c.response_id, n): (c.kind, v) for c in codings for n, v in c.codes.items()}
        covered = {one for file in earlier if file.coder == checked.coder for one in file.cells}
        if not (given.items() <= known.items() and covered.issuperset(checked.cells)):
            path = _folder(study) / f"{max(_files(study), default=0) + 1:03}.json"
            write_whole(path, msgspec.json.format(msgspec.json.encode(checked)) + b"\n")
    return len(codings)


def read_imported(study: Study) -> list[ImportedCodes]:
    """Return every stored import of codes, from first to last."""
    what, paths = "this file of codes", _files(study).values()
    return [read_record(path, ImportedCodes, IMPORTED_VERSION, what=what) for path in paths]


def imported_codings(
    imports: Sequence[ImportedCodes], codebook: Codebook, rounds: Sequence[Round]
) -> Iterator[Coding]:
    """Yield a `Coding` for each answer of each import, less any codes redefined since.

    An imported answer's id is a hash of its text, so these codes cannot pass to another text.
    """
    # Importing the same codes again can correct who is said to have made them.
    kinds = {
        (one.coder, response_id, name): one.kind
        for one in imports
        for response_id, cells in one.cells.items()
        for name in cells
    }
    for one in imports:
        parse = CellParser(codebook.limited_to(one.current_codes(codebook, rounds)))
        for response_id, cells in one.cells.items():
            own = {
                n: cell for n, cell in cells.items() if kinds[one.coder, response_id, n] == one.kind
            }
            parsed = parse(_by_column(own), required=())
            if parsed.faults:
                name, cause = parsed.faults[0]
                raise InputError(
                    f"{name} changed after {one.coder}'s codes were imported: {cause}",
                    where="the codebook",
                    fix="Undo the edit, or give the codebook a new version and import them again.",
                )
            if codes := {name: plain(value) for name, value in parsed.codes.items()}:
                yield Coding(
                    response_id=response_id,
                    coder=one.coder,
                    kind=one.kind,
                    codes=codes,
                    round=IMPORTED,
                )


def known_coders(study: Study, rounds: Sequence[Round]) -> list[str]:
    """Return the name of everyone who has had a sheet, or whose codes were imported."""
    on_sheets = (coder for round_ in rounds for coder in round_.coders)
    return [*(one.coder for one in read_imported(study)), *on_sheets]


def _by_column(cells: Mapping[str, str]) -> dict[str, str]:
    """Return cells keyed by their code's column key, in place of its name."""
    return {column_key(name): cell for name, cell in cells.items()}


def _folder(study: Study) -> Path:
    """Return the folder that holds a study's imported codes."""
    return study.root / "coding" / IMPORTED


def _files(study: Study) -> dict[int, Path]:
    """Return the files of imported codes by their numbers, from first to last."""
    found = ((_NAME.fullmatch(path.name), path) for path in _folder(study).glob("*.json"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))
