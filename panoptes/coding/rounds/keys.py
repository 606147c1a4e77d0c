"""A round's key: which response each blind id stands for, and which could have been drawn."""

import re
from collections.abc import Iterable
from pathlib import Path
from secrets import randbelow

import msgspec

from panoptes.coding.rounds.store import Round, RoundFiles
from panoptes.core.errors import InputError
from panoptes.study.folder import Study
from panoptes.study.logs.durable import write_whole
from panoptes.study.tables.reader import read_table
from panoptes.study.tables.writer import write_csv
from panoptes.study.text import MB, read_text

# The characters of a blind id, without 0, O, 1, I and L. Their number is prime, so the check
# character catches any one mistyped character and any swap of two.
_ALPHABET = "23456789ABCDEFGHJKMNPQRSTUVWXYZ"
_RANDOM = 7
_FORM = re.compile(f"R([{_ALPHABET}]{{4}})([{_ALPHABET}]{{4}})")
_NOISE = re.compile(r"[\W_]")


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
    skip: str = ""  # the codes that the row does not ask for, likewise


def write_key(files: RoundFiles, rows: Iterable[KeyRow], population: Iterable[str]) -> None:
    write_csv(files.key, KeyRow.__struct_fields__, map(msgspec.structs.astuple, rows))
    write_whole(files.population, "".join(f"{one}\n" for one in sorted(population)).encode())


def read_key(study: Study, round_: Round) -> dict[str, KeyRow]:
    """The key's rows by blind id."""
    columns = [field.name for field in msgspec.structs.fields(KeyRow) if field.required]
    table = read_table(_kept(RoundFiles(study, round_).key), columns)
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


def new_blind_id(taken: set[str]) -> str:
    """A random id such as `R-7K3M-Q9XD` that is not in `taken`, to which it is added."""
    base = len(_ALPHABET)
    while True:
        number = randbelow(base**_RANDOM)
        body = "".join(_ALPHABET[number // base**place % base] for place in range(_RANDOM))
        blind_id = f"R-{body[:4]}-{body[4:]}{_check(body)}"
        if blind_id not in taken:
            taken.add(blind_id)
            return blind_id


def read_blind_id(cell: str) -> str | None:
    """The blind id in a cell, whatever its case and dashes, or None if it is mistyped."""
    found = _FORM.fullmatch(_NOISE.sub("", cell).upper())
    if not found or _check(found[1] + found[2][:-1]) != found[2][-1]:
        return None
    return f"R-{found[1]}-{found[2]}"


def _check(body: str) -> str:
    total = sum(weight * _ALPHABET.index(char) for weight, char in enumerate(body, start=1))
    return _ALPHABET[total % len(_ALPHABET)]
