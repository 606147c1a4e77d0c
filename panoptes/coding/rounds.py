"""A round: one set of sheets, sent out under one codebook. Nothing in it is ever rewritten."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from filelock import FileLock

from panoptes.core.codebook import Codebook
from panoptes.core.coders import Show
from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.spelling import listed
from panoptes.study.folder import Study

ROUND_VERSION = 1

SheetFormat = Literal["xlsx", "csv", "html"]
RoundKind = Literal["person", "adjudicator", "model"]

_NAME = re.compile(r"round-(\d+)")


class Round(msgspec.Struct, frozen=True, kw_only=True):
    """`coding/<name>/round.json`. It says nothing of any one response."""

    v: int = ROUND_VERSION
    number: int
    kind: RoundKind = "person"  # who fills in the sheets
    created_at: datetime
    coders: tuple[str, ...]
    format: SheetFormat
    show: Show = "response"
    turn: int | None = None
    sample: int | None = None
    seed: int | None = None
    overlap: float = 1.0
    recodes: int | None = None  # the number of the round whose responses it repeats
    simulated: bool = False
    codebook: Codebook

    @property
    def name(self) -> str:
        return f"round-{self.number}"


class RoundFiles:
    """Where a round's files are. Those under `keys/` unblind it."""

    def __init__(self, study: Study, round_: Round) -> None:
        self.folder = study.root / "coding" / round_.name
        self.record = self.folder / "round.json"
        self.sheets = {c: self.folder / "sheets" / f"{c}.{round_.format}" for c in round_.coders}
        self.coded = self.folder / "coded"
        self.key = study.root / "keys" / f"{round_.name}.csv"
        self.population = study.root / "keys" / f"{round_.name}.population.txt"

    def returns(self, coder: str) -> dict[int, Path]:
        """The files that `coder` sent back, by their numbers, from first to last."""
        name = re.compile(re.escape(coder) + r"\.(\d{3,})\.[^.]+")
        found = ((name.fullmatch(path.name), path) for path in self.coded.glob("*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))


class _Versioned(msgspec.Struct):
    v: int


def read_rounds(study: Study) -> list[Round]:
    """Every round, from first to last. A folder with no record was interrupted, and is none."""
    records = (study.root / "coding").glob("round-*/round.json")
    rounds = (_read(path) for path in records if _NAME.fullmatch(path.parent.name))
    return sorted(rounds, key=lambda round_: round_.number)


def _read(path: Path) -> Round:
    content = path.read_bytes()
    try:
        version = msgspec.json.decode(content, type=_Versioned).v
        refuse_newer(version, ROUND_VERSION, what="this round", where=path)
        round_ = msgspec.json.decode(content, type=Round)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"damaged ({error})", where=path, fix="Restore it from a copy.") from None
    if round_.name != path.parent.name:
        fix = f"Name its folder {round_.name} again."
        raise InputError(f"this is the record of {round_.name}", where=path, fix=fix)
    return round_


def find_round(rounds: Sequence[Round], name: str | int) -> Round:
    for round_ in rounds:
        if str(name).strip().lower() in (round_.name, str(round_.number)):
            return round_
    known = listed([round_.name for round_ in rounds]) or "none yet"
    raise InputError(f'there is no round "{name}"', fix=f"The rounds are: {known}.")


def next_number(study: Study) -> int:
    """Past every name in use, so that even what an interrupted command left is not overwritten."""
    paths = (*(study.root / "coding").glob("round-*"), *(study.root / "keys").glob("round-*"))
    return max((int(found[1]) for p in paths if (found := _NAME.match(p.name))), default=0) + 1


@contextmanager
def changing_rounds(study: Study) -> Iterator[None]:
    """Wait for any other command that adds a round or a returned file."""
    study.logs.folder.mkdir(exist_ok=True)
    with FileLock(study.logs.folder / ".coding.lock"):
        yield


def check_version(study: Study, codebook: Codebook, rounds: Sequence[Round]) -> None:
    """Refuse a codebook that differs from the one that went out under its version."""
    for round_ in rounds:
        sent = round_.codebook
        if sent.version == codebook.version and (changed := _changes(sent, codebook)):
            raise InputError(
                f"{listed(changed)} changed after {round_.name} went out, "
                f'but the version is still "{codebook.version}"',
                where=study.root / str(study.spec.codebook),
                fix="Give the codebook a new version, or undo the edit: "
                f"{RoundFiles(study, round_).record} has what coders saw.",
            )


def _changes(old: Codebook, new: Codebook) -> list[str]:
    """What would change a coder's judgement. Masks and the order of the codes would not."""
    before, after = ({code.name: code for code in book.codes} for book in (old, new))
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return changed + (["instructions"] if old.instructions != new.instructions else [])
