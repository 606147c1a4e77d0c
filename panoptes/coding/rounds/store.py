"""A round is one set of sheets under one codebook. This is its record, and where its files are."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from filelock import FileLock
from msgspec.structs import replace

from panoptes.coding.stimuli import shown_text
from panoptes.core.codebook import Codebook
from panoptes.core.coders import Show
from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.records import ResponseRecord
from panoptes.core.spelling import listed
from panoptes.study.folder import Study

ROUND_VERSION = 2  # from 2, sheets show no reasoning and a row may skip codes
MAX_CODERS = 200

SheetFormat = Literal["xlsx", "csv", "html"]
RoundKind = Literal["person", "adjudicator", "model"]

T = TypeVar("T")

_NAME = re.compile(r"round-(\d+)")
_CODER = re.compile(r"[^\W_](?:[\w .'-]{0,58}\w)?")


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
    uncoded_by: str | None = None  # the rule coder whose uncoded responses it holds
    simulated: bool = False
    codebook: Codebook

    @property
    def name(self) -> str:
        return f"round-{self.number}"

    @property
    def is_random_sample(self) -> bool:
        """Whether people's codes from it can stand for the responses that it did not draw."""
        return self.kind == "person" and self.uncoded_by is None

    def shown(self, record: ResponseRecord) -> str:
        """The part of a response that its sheets hold, before masking."""
        if self.v == 1:
            return record.response
        return shown_text(record)


class RoundFiles:
    """Where a round's files are. Those under `keys/` unblind it."""

    def __init__(self, study: Study, round_: Round) -> None:
        self.folder = study.root / "coding" / round_.name
        self.record = self.folder / "round.json"
        self.sheets = {c: self.folder / "sheets" / f"{c}.{round_.format}" for c in round_.coders}
        self.images = self.folder / "sheets" / "images"
        self.coded = self.folder / "coded"
        self.key = study.root / "keys" / f"{round_.name}.csv"
        self.population = study.root / "keys" / f"{round_.name}.population.txt"

    def returns(self, coder: str) -> dict[int, Path]:
        """The files that `coder` sent back, by their numbers, from first to last."""
        name = re.compile(re.escape(coder) + r"\.(\d{3,})(?:\.encoding-[\w-]+)?\.[^.]+")
        found = ((name.fullmatch(path.name), path) for path in self.coded.glob("*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def next_return(self, coder: str, suffix: str, encoding: str | None) -> Path:
        """A file is kept byte for byte, so its name records any encoding that it needs."""
        number = max(self.returns(coder), default=0) + 1
        mark = f".encoding-{encoding}" if encoding else ""
        return self.coded / f"{coder}.{number:03}{mark}{suffix.lower() or '.csv'}"


def encoding_of(returned: Path) -> str | None:
    """What `RoundFiles.next_return` recorded."""
    found = re.search(r"\.\d{3,}\.encoding-([\w-]+)$", returned.stem)
    return found[1] if found else None


class _Versioned(msgspec.Struct):
    v: int


def read_rounds(study: Study) -> list[Round]:
    """Every round, from first to last. A folder with no record was interrupted, and is none."""
    records = (study.root / "coding").glob("round-*/round.json")
    rounds = (_read(path) for path in records if _NAME.fullmatch(path.parent.name))
    return sorted(rounds, key=lambda round_: round_.number)


def checked_rounds(study: Study, codebook: Codebook) -> list[Round]:
    """Every round, once `codebook` is known to be the one that went out under its version."""
    rounds = read_rounds(study)
    check_version(study, codebook, rounds)
    return rounds


def read_record(path: Path, type_: type[T], newest: int, *, what: str) -> T:
    """A JSON file with a version `v`, which may be no later than `newest`."""
    content = path.read_bytes()
    try:
        refuse_newer(msgspec.json.decode(content, type=_Versioned).v, newest, what=what, where=path)
        return msgspec.json.decode(content, type=type_)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"damaged ({error})", where=path, fix="Restore it from a copy.") from None


def _read(path: Path) -> Round:
    round_ = read_record(path, Round, ROUND_VERSION, what="this round")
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


def coder_names(study: Study, known: Iterable[str], names: Iterable[str]) -> tuple[str, ...]:
    """`names`, checked, and spelt like the `known` ones, so that Alice and alice are one coder."""
    earlier = {coder.casefold(): coder for coder in known}
    declared = {name.casefold() for name in study.spec.coders}
    chosen: dict[str, str] = {}
    for name in filter(None, map(str.strip, names)):
        folded = name.casefold()
        if not _CODER.fullmatch(name):
            fix = "It names a file: use up to 60 letters, digits, spaces, - and _."
            raise InputError(f'"{name}" cannot be a coder\'s name', fix=fix)
        if folded in declared:
            fix = f"Run it with `panoptes code auto --coder {name}`, or choose another name."
            raise InputError(f'"{name}" is a coder of study.toml, and needs no sheet', fix=fix)
        if folded in chosen:
            raise InputError(f'the coder "{name}" is named twice', fix="Name each once.")
        chosen[folded] = earlier.get(folded, name)
    if not 1 <= len(chosen) <= MAX_CODERS:
        raise InputError(f"a round has 1 to {MAX_CODERS} coders", fix="Write --coders alice,bob.")
    return tuple(chosen.values())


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
    """What would change a judgement. Masks, the codes' order and where they are asked would not."""
    before, after = (
        {code.name: replace(code, families=(), turn=None) for code in book.codes}
        for book in (old, new)
    )
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return changed + (["instructions"] if old.instructions != new.instructions else [])
