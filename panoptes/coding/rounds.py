"""Rounds of coding: their records, keys, blind ids and files, and which responses they draw.

A round is one set of sheets under one codebook.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from secrets import randbelow
from typing import Literal, TypeVar

import msgspec
from filelock import FileLock

from panoptes.core.codebook import Codebook
from panoptes.core.errors import InputError, refuse_newer
from panoptes.core.records import Answer
from panoptes.core.specs import Show
from panoptes.core.text import listed
from panoptes.study.files import MB, read_text, write_whole
from panoptes.study.folder import Study
from panoptes.study.table_reader import read_table
from panoptes.study.tables import write_csv

# From 2, sheets show no reasoning and a row may skip codes. From 3, a key has `text_hash`.
ROUND_VERSION = 3
MAX_CODERS = 200

SheetFormat = Literal["xlsx", "csv", "html"]
RoundKind = Literal["person", "adjudicator", "model"]

T = TypeVar("T")

_NAME = re.compile(r"round-(\d+)")
_CODER = re.compile(r"[^\W_](?:[\w .'-]{0,58}\w)?")
# The characters of a blind id, without 0, O, 1, I and L. Their number is prime, so the check
# character catches any one mistyped character and any swap of two.
_ALPHABET = "23456789ABCDEFGHJKMNPQRSTUVWXYZ"
_RANDOM = 7
_FORM = re.compile(f"R([{_ALPHABET}]{{4}})([{_ALPHABET}]{{4}})")
_ESCAPE = re.compile(r"_x[0-9a-f]{4}_")  # a spreadsheet may decode these
_NOT_LETTERS = re.compile(r"[\W_]+")
_COMPARED = 8_000  # characters: far fewer than a spreadsheet keeps


class Round(msgspec.Struct, frozen=True, kw_only=True):
    """A round's settings and codebook, as stored in `coding/<name>/round.json`."""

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
        """The round's name, such as `round-2`, which is also its folder's."""
        return f"round-{self.number}"

    @property
    def is_random_sample(self) -> bool:
        """Whether people coded a random sample in it, and not disputes or what a rule missed."""
        return self.kind == "person" and self.uncoded_by is None


class RoundFiles:
    """The paths of a round's files. Those under `keys/` unblind it."""

    def __init__(self, study: Study, round_: Round) -> None:
        self.folder = study.root / "coding" / round_.name
        self.record = self.folder / "round.json"
        self.sheets = {c: self.folder / "sheets" / f"{c}.{round_.format}" for c in round_.coders}
        self.images = self.folder / "sheets" / "images"
        self.coded = self.folder / "coded"
        self.key = study.root / "keys" / f"{round_.name}.csv"
        self.population = study.root / "keys" / f"{round_.name}.population.txt"

    def returns(self, coder: str) -> dict[int, Path]:
        """Return the files that `coder` sent back, by their numbers, from first to last."""
        name = re.compile(re.escape(coder) + r"\.(\d{3,})(?:\.encoding-[\w-]+)?\.[^.]+")
        found = ((name.fullmatch(path.name), path) for path in self.coded.glob("*"))
        return dict(sorted((int(match[1]), path) for match, path in found if match))

    def next_return(self, coder: str, suffix: str, encoding: str | None) -> Path:
        """Return the path at which to keep the next file that `coder` sends back.

        A file is kept byte for byte, so its name records any encoding that it needs.
        """
        number = max(self.returns(coder), default=0) + 1
        mark = f".encoding-{encoding}" if encoding else ""
        return self.coded / f"{coder}.{number:03}{mark}{suffix.lower() or '.csv'}"


def encoding_of(returned: Path) -> str | None:
    """Return the text encoding that the name of a kept sheet records, if any."""
    found = re.search(r"\.\d{3,}\.encoding-([\w-]+)$", returned.stem)
    return found[1] if found else None


class _FormatVersion(msgspec.Struct):
    """The version of a stored file's format, read before the rest of it."""

    v: int


def read_rounds(study: Study) -> list[Round]:
    """Return a study's rounds of coding in order, skipping folders that have no `round.json`.

    Such a folder was left by an interrupted command.
    """
    records = (study.root / "coding").glob("round-*/round.json")
    rounds = (_read_round(path) for path in records if _NAME.fullmatch(path.parent.name))
    return sorted(rounds, key=lambda round_: round_.number)


def checked_rounds(study: Study, codebook: Codebook) -> list[Round]:
    """Return a study's rounds, and refuse a codebook edited without a new version."""
    rounds = read_rounds(study)
    check_version(study, codebook, rounds)
    return rounds


def read_record(path: Path, type_: type[T], newest: int, *, what: str) -> T:
    """Return a JSON file as `type_`.

    Raises `InputError` if it is damaged, or newer than `newest`.
    """
    content = path.read_bytes()
    try:
        refuse_newer(
            msgspec.json.decode(content, type=_FormatVersion).v, newest, what=what, where=path
        )
        return msgspec.json.decode(content, type=type_)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"damaged ({error})", where=path, fix="Restore it from a copy.") from None


def _read_round(path: Path) -> Round:
    """Return the round in a `round.json`, which must be in the folder of that name."""
    round_ = read_record(path, Round, ROUND_VERSION, what="this round")
    if round_.name != path.parent.name:
        fix = f"Name its folder {round_.name} again."
        raise InputError(f"this is the record of {round_.name}", where=path, fix=fix)
    return round_


def find_round(rounds: Sequence[Round], name: str | int) -> Round:
    """Return the round with this name or number, or raise `InputError`."""
    for round_ in rounds:
        if str(name).strip().lower() in (round_.name, str(round_.number)):
            return round_
    known = listed([round_.name for round_ in rounds]) or "none yet"
    raise InputError(f'there is no round "{name}"', fix=f"The rounds are: {known}.")


def next_number(study: Study) -> int:
    """Return the next round's number, past even what an interrupted command left behind."""
    paths = (*(study.root / "coding").glob("round-*"), *(study.root / "keys").glob("round-*"))
    return max((int(found[1]) for p in paths if (found := _NAME.match(p.name))), default=0) + 1


def coder_names(study: Study, known: Iterable[str], names: Iterable[str]) -> tuple[str, ...]:
    """Return `names` checked, and spelt like the `known` ones so that Alice and alice are one."""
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
    """Hold the study's lock for adding a round or a returned file, waiting for it if need be."""
    study.logs.folder.mkdir(exist_ok=True)
    with FileLock(study.logs.folder / ".coding.lock"):
        yield


def check_version(study: Study, codebook: Codebook, rounds: Sequence[Round]) -> None:
    """Refuse a codebook that differs from the one that went out under its version."""
    for round_ in rounds:
        sent = round_.codebook
        if sent.version == codebook.version and (changed := _changed_codes(sent, codebook)):
            raise InputError(
                f"{listed(changed)} changed after {round_.name} went out, "
                f'but the version is still "{codebook.version}"',
                where=study.root / str(study.spec.codebook),
                fix="Give the codebook a new version, or undo the edit: "
                f"{RoundFiles(study, round_).record} has what coders saw.",
            )


def _changed_codes(old: Codebook, new: Codebook) -> list[str]:
    """Return the codes whose definitions differ between two codebooks, and any "instructions".

    Masks, the codes' order and where they are asked change no judgement, and are not compared.
    """
    before, after = ({c.name: c.as_defined() for c in book.codes} for book in (old, new))
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if old.instructions != new.instructions:
        changed.append("instructions")
    return changed


class KeyRow(msgspec.Struct, frozen=True, gc=False):
    """A row of the key, which links a sheet's blind id to the response that it shows.

    The fields from `model` to `turn` repeat the log, for people who read the key.
    """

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
    text_hash: str = ""  # of the logged text that the row shows


def text_digest(text: str) -> str:
    """Return a hash of a text's first letters and digits, which a spreadsheet leaves alone."""
    start = _ESCAPE.sub("", text.lstrip("' \t\r\n")[:_COMPARED].casefold())
    letters = _NOT_LETTERS.sub("", start.replace(" ", ""))  # spaces first, which is much quicker
    return "t" + sha256(letters[: _COMPARED // 4].encode()).hexdigest()[:15]


def write_key(files: RoundFiles, rows: Iterable[KeyRow], population: Iterable[str]) -> None:
    """Write a round's key, and the ids of all the responses that it could have drawn."""
    write_csv(files.key, KeyRow.__struct_fields__, map(msgspec.structs.astuple, rows))
    write_whole(files.population, "".join(f"{one}\n" for one in sorted(population)).encode())


def read_key(study: Study, round_: Round) -> dict[str, KeyRow]:
    """Return the rows of a round's key, by blind id."""
    columns = [field.name for field in msgspec.structs.fields(KeyRow) if field.required]
    table = read_table(_required_file(RoundFiles(study, round_).key), columns)
    key = {}
    for blind_id, row in table.by_id("blind_id").items():
        try:
            key[blind_id] = msgspec.convert(row.cells, KeyRow, strict=False)
        except msgspec.ValidationError as error:
            fix = "Restore the key from a copy."
            raise InputError(f"damaged ({error})", where=table.where(row), fix=fix) from None
    return key


def read_population(study: Study, round_: Round) -> set[str]:
    """Return the ids of all the responses that a round could have drawn."""
    return set(read_text(_required_file(RoundFiles(study, round_).population), 1_000 * MB).split())


def _required_file(path: Path) -> Path:
    """Return the path of one of a round's key files, or raise `InputError` if it is missing."""
    if not path.exists():
        raise InputError(
            "this file is missing, and its round's sheets cannot be used without it",
            where=path,
            fix="Put it back, or restore it from a copy.",
        )
    return path


def new_blind_id(taken: set[str]) -> str:
    """Return a random id such as `R-7K3M-Q9XD` that is not in `taken`, and add it there."""
    base = len(_ALPHABET)
    while True:
        number = randbelow(base**_RANDOM)
        body = "".join(_ALPHABET[number // base**place % base] for place in range(_RANDOM))
        blind_id = f"R-{body[:4]}-{body[4:]}{_check_character(body)}"
        if blind_id not in taken:
            taken.add(blind_id)
            return blind_id


def read_blind_id(cell: str) -> str | None:
    """Return the blind id in a cell, whatever its case and dashes, or None if it is mistyped."""
    found = _FORM.fullmatch(_NOT_LETTERS.sub("", cell).upper())
    if not found or _check_character(found[1] + found[2][:-1]) != found[2][-1]:
        return None
    return f"R-{found[1]}-{found[2]}"


def _check_character(body: str) -> str:
    """Return the last character of a blind id, by which a typing mistake is caught."""
    total = sum(weight * _ALPHABET.index(char) for weight, char in enumerate(body, start=1))
    return _ALPHABET[total % len(_ALPHABET)]


def draw_sample(
    answers: Sequence[Answer], size: int | None, seed: str
) -> list[tuple[Answer, float]]:
    """Return a sample of answers, stratified by model, each with its chance of being drawn.

    It depends on the seed and the answers' ids, and not on the order of the log. It comes model
    by model, in random order within each.
    """
    strata = defaultdict(list)
    for answer in answers:
        strata[answer.name].append(answer)
    sizes = {name: len(strata[name]) for name in sorted(strata)}
    shares = sizes if size is None or size >= len(answers) else _allocate(sizes, size)

    def rank(answer: Answer) -> bytes:
        return sha256(f"{seed}:{answer.record.response_id}".encode()).digest()

    return [
        (answer, share / sizes[name])
        for name, share in shares.items()
        for answer in sorted(strata[name], key=rank)[:share]
    ]


def _allocate(sizes: dict[str, int], size: int) -> dict[str, int]:
    """Return how many of `size` answers to draw per model: in proportion to `sizes`, at least 1."""
    if size < len(sizes):
        raise InputError(
            f"a sample of {size} cannot hold an answer from each of {len(sizes)} models",
            fix=f"Sample at least {len(sizes)}.",
        )
    total = sum(sizes.values())
    due = {name: size * count / total for name, count in sizes.items()}
    shares = {name: max(1, int(share)) for name, share in due.items()}
    while sum(shares.values()) < size:
        shares[max(shares, key=lambda name: due[name] - shares[name])] += 1
    while sum(shares.values()) > size:
        spare = [name for name in shares if shares[name] > 1]
        shares[min(spare, key=lambda name: due[name] - shares[name])] -= 1
    return shares


def assign_to_coders(size: int, coders: Sequence[str], overlap: float) -> dict[str, list[int]]:
    """Return, by coder, the indexes of the sampled answers that they are to code.

    A share `overlap` goes to every coder, and each other answer to just one. Both parts are spread
    evenly along the sample, so that no coder is confounded with a model.
    """
    shared = round(size * overlap)
    hands: dict[str, list[int]] = {coder: [] for coder in coders}
    dealt = 0
    for place in range(size):
        if (place + 1) * shared // size > place * shared // size:
            for hand in hands.values():
                hand.append(place)
        else:
            hands[coders[dealt % len(coders)]].append(place)
            dealt += 1
    return hands


def coded_shares(
    populations: Sequence[Collection[str]], answers: Sequence[Answer], coded: Collection[str]
) -> dict[str, float]:
    """Return each answer's probability of being among the `coded`, by response id.

    `populations` are the ids that each round could have drawn. Answers of one model that are in
    the same ones all had the same chance, however many rounds it took, whoever got the row, and
    wherever in a shuffled sheet a coder stopped. So it is the share of them that came back coded.
    """
    strata = {
        answer.record.response_id: (
            answer.name,
            *(answer.record.response_id in population for population in populations),
        )
        for answer in answers
    }
    sizes = Counter(strata.values())
    returned = Counter(strata[response_id] for response_id in coded if response_id in strata)
    return {response_id: returned[key] / sizes[key] for response_id, key in strata.items()}
