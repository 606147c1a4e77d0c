"""A round's key, which joins blind ids to responses, and the population it was drawn from."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from panoptes.coding.rounds import Round, RoundFiles
from panoptes.core.errors import InputError
from panoptes.study.append import write_whole
from panoptes.study.folder import Study
from panoptes.study.spreadsheet import write_csv
from panoptes.study.tables import read_table
from panoptes.study.text import MB, read_text


class KeyRow(msgspec.Struct, frozen=True, gc=False):
    """One row of one coder's sheet. `model` to `turn` repeat the log, for people to read."""

    blind_id: str
    coder: str
    response_id: str
    model: str
    vignette_id: str
    epoch: int
    turn: int
    probability: float  # of being drawn for this round
    text_digest: str
    disputed: str = ""  # the codes that an adjudicator must settle, with spaces between


def write_key(files: RoundFiles, rows: Iterable[KeyRow], population: Iterable[str]) -> None:
    write_csv(files.key, KeyRow.__struct_fields__, map(msgspec.structs.astuple, rows))
    write_whole(files.population, "".join(f"{one}\n" for one in sorted(population)).encode())


def read_key(study: Study, round_: Round) -> dict[str, KeyRow]:
    """The key's rows by blind id."""
    table = read_table(_kept(RoundFiles(study, round_).key), KeyRow.__struct_fields__[:-1])
    key = {}
    for blind_id, row in table.by_id("blind_id").items():
        try:
            key[blind_id] = msgspec.convert(row.cells, KeyRow, strict=False)
        except msgspec.ValidationError as error:
            fix = "Restore the key from a copy."
            raise InputError(f"damaged ({error})", where=table.where(row), fix=fix) from None
    return key


def read_population(study: Study, round_: Round) -> set[str]:
    """The ids of the responses that the round stands for, whether they were drawn or not."""
    return set(read_text(_kept(RoundFiles(study, round_).population), 1_000 * MB).split())


def _kept(path: Path) -> Path:
    if not path.exists():
        raise InputError(
            "this file is missing, and its round's sheets cannot be used without it",
            where=path,
            fix="Put it back, or restore it from a copy.",
        )
    return path
