"""Codes that came with imported answers. They are kept as they were given, and parsed on read."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from panoptes.coding.codebook import load_codebook
from panoptes.coding.rounds.store import (
    Round,
    RoundKind,
    changing_rounds,
    checked_rounds,
    coder_names,
    read_record,
)
from panoptes.coding.values import CellParser, plain
from panoptes.core.codebook import Codebook, Coding
from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from
from panoptes.study.folder import Study
from panoptes.study.logs.durable import write_whole
from panoptes.study.specs.toml import raise_all
from panoptes.study.tables.reader import column_key

IMPORTED = "imported"  # stands where other codings have their round's name
IMPORTED_VERSION = 1

_NAME = re.compile(r"(\d{3,})\.json")


class ImportedCodes(msgspec.Struct, frozen=True, kw_only=True):
    """`coding/imported/<NNN>.json`: one coder's codes from one import."""

    v: int = IMPORTED_VERSION
    coder: str
    kind: RoundKind
    codebook_version: str
    cells: dict[str, dict[str, str]]  # by response id, then by code; "" where there was none

    def is_under(self, codebook: Codebook) -> bool:
        return self.codebook_version == codebook.version


def check_imported_codes(
    study: Study,
    coder: str,
    rows: Iterable[tuple[str, str, Mapping[str, str]]],
    *,
    model_labelled: bool = False,
) -> ImportedCodes:
    """Check `rows` of a place for errors, a response id, and cells by code. Nothing is written.

    The codes count as a person's, unless they are `model_labelled` or the coder is "adjudicator".
    """
    codebook = load_codebook(study)
    (coder,) = coder_names(study, known_coders(study, checked_rounds(study, codebook)), [coder])
    names, parse = [code.name for code in codebook.codes], CellParser(codebook)
    cells, errors = {}, []
    for where, response_id, given in rows:
        for name in given.keys() - names:
            cause = f'the codebook has no code "{name}"'
            raise InputError(cause, where=study.path, fix=choose_from(name, names))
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
    )


def store_imported_codes(study: Study, checked: ImportedCodes) -> int:
    """Keep the codes, unless they would change nothing. Returns how many answers they code."""
    codebook = load_codebook(study)
    with changing_rounds(study):
        earlier = read_imported(study)
        if _merged([*earlier, checked], codebook) != _merged(earlier, codebook):
            path = _folder(study) / f"{max(_files(study), default=0) + 1:03}.json"
            write_whole(path, msgspec.json.format(msgspec.json.encode(checked)) + b"\n")
    return sum(1 for _ in imported_codings([checked], codebook))


def read_imported(study: Study) -> list[ImportedCodes]:
    """Every import of codes, from first to last."""
    return [_read(path) for path in _files(study).values()]


def imported_codings(imports: Sequence[ImportedCodes], codebook: Codebook) -> Iterator[Coding]:
    """Each coder's codes under this codebook."""
    parse = CellParser(codebook)
    for (coder, response_id), (kind, cells) in _merged(imports, codebook).items():
        judgement = parse(_by_column(cells), required=())
        for name, cause in judgement.faults:
            raise InputError(
                f"{name} changed after {coder}'s codes were imported: {cause}",
                where="the codebook",
                fix="Undo the edit, or give the codebook a new version and import them again.",
            )
        if codes := {name: plain(value) for name, value in judgement.codes.items()}:
            yield Coding(
                response_id=response_id,
                coder=coder,
                kind=kind,
                codes=codes,
                round=IMPORTED,
                skipped=tuple(code.name for code in codebook.codes if code.name not in codes),
            )


def known_coders(study: Study, rounds: Sequence[Round]) -> list[str]:
    """Everyone who has had a sheet, or whose codes were imported."""
    on_sheets = (coder for round_ in rounds for coder in round_.coders)
    return [*(one.coder for one in read_imported(study)), *on_sheets]


def _merged(
    imports: Sequence[ImportedCodes], codebook: Codebook
) -> dict[tuple[str, str], tuple[RoundKind, dict[str, str]]]:
    """The kind and cells, by coder and response id. A later import overrides what it has."""
    merged: dict[tuple[str, str], tuple[RoundKind, dict[str, str]]] = {}
    for one in imports:
        for response_id, cells in one.cells.items() if one.is_under(codebook) else ():
            _, earlier = merged.get((one.coder, response_id), (None, {}))
            merged[one.coder, response_id] = one.kind, earlier | cells
    return merged


def _by_column(cells: Mapping[str, str]) -> dict[str, str]:
    return {column_key(name): cell for name, cell in cells.items()}


def _folder(study: Study) -> Path:
    return study.root / "coding" / IMPORTED


def _files(study: Study) -> dict[int, Path]:
    found = ((_NAME.fullmatch(path.name), path) for path in _folder(study).glob("*.json"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def _read(path: Path) -> ImportedCodes:
    return read_record(path, ImportedCodes, IMPORTED_VERSION, what="this file of codes")
