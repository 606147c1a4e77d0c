"""Dividing a log into archives, in a scratch database so that memory stays flat.

An archive holds consecutive answers of one model to one family. The log only grows, so a full
archive keeps its answers for good, and new ones go into the last.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from hashlib import sha256

import msgspec
from msgspec import Struct

from panoptes.core.identity import fingerprint, model_hash, question_hash, response_id
from panoptes.core.models import ModelSpec
from panoptes.core.records import ResponseRecord
from panoptes.generation.answers import Matcher

MAX_ANSWERS = 500  # Inspect's writer slows with the square of this
MAX_BYTES = 8 << 20  # an archive closes once its answers have passed this

_encode = msgspec.json.Encoder().encode
_decode_record = msgspec.json.Decoder(ResponseRecord).decode

_SCHEMA = """
    CREATE TABLE answers (id TEXT PRIMARY KEY, part TEXT, turn TEXT, record BLOB);
    CREATE INDEX answers_by_part ON answers (part);
    CREATE INDEX answers_by_turn ON answers (turn);
"""


class Part(Struct):
    """The name and size of one archive, before it is written."""

    name: str
    model: str
    number: int
    answers: int = 0
    size: int = 0


class SealedAnswer(Struct, frozen=True):
    """An answer, after the `earlier` turns of its conversation."""

    record: ResponseRecord
    earlier: list[ResponseRecord]
    name: str | None  # its model's name in reports, or None if the specs no longer ask for it


class AnswerStore:
    """A study's answers, sorted into parts. Get one from `answer_store`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.parts: list[Part] = []
        self.database = database
        self._open: dict[str, Part] = {}

    def add_answers(self, records: Iterable[ResponseRecord]) -> None:
        for record in records:
            if self.record(record.response_id) is None:
                line = _encode(record)
                part = self._part_for(record)
                part.answers, part.size = part.answers + 1, part.size + len(line)
                row = (record.response_id, part.name, _turn_key(record, record.turn), line)
                self.database.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", row)

    def record(self, response_id: str) -> ResponseRecord | None:
        lines = self._column("SELECT record FROM answers WHERE id = ?", response_id)
        return _decode_record(lines[0]) if lines else None

    def entries(self, part: Part, match: Matcher) -> list[SealedAnswer]:
        lines = self._column("SELECT record FROM answers WHERE part = ? ORDER BY rowid", part.name)
        records = map(_decode_record, lines)
        return [SealedAnswer(one, self._earlier(one), match.name_of(one)) for one in records]

    def _earlier(self, record: ResponseRecord) -> list[ResponseRecord]:
        """The turns before `record`. A reworded turn is logged twice, and the ids tell which."""
        if record.context is not None:
            earlier = [record]
            while parent := self.record(earlier[-1].parent_id or ""):
                earlier.append(parent)
            return earlier[:0:-1]
        chains: list[list[ResponseRecord]] = [[]]
        for turn in range(record.turn):
            lines = self._column(
                "SELECT record FROM answers WHERE turn = ?", _turn_key(record, turn)
            )
            longer = ([*chain, each] for each in map(_decode_record, lines) for chain in chains)
            chains = list(filter(_leads_to_last, longer))
            if not chains:
                break
        return next(
            (chain for chain in chains if not chain or _leads_to_last([*chain, record])), []
        )

    def _part_for(self, record: ResponseRecord) -> Part:
        series = fingerprint(record.family, record.model, _settings(record))[:8]
        part = self._open.get(series)
        if part is None or part.answers >= MAX_ANSWERS or part.size >= MAX_BYTES:
            number = part.number + 1 if part else 1
            name = f"{_slug(record.family or 'imported')}_{_slug(record.model)}_{series}"
            part = self._open[series] = Part(f"{name}_{number:04}.eval", record.model, number)
            self.parts.append(part)
        return part

    def _column(self, query: str, key: str) -> list[bytes]:
        return [value for (value,) in self.database.execute(query, (key,))]


@contextmanager
def answer_store(records: Iterable[ResponseRecord]) -> Iterator[AnswerStore]:
    with closing(sqlite3.connect("")) as database:  # on disk, and gone when it closes
        database.executescript(_SCHEMA)
        logged = AnswerStore(database)
        logged.add_answers(records)
        yield logged


def digest(*contents: object) -> str:
    return sha256(_encode(contents)).hexdigest()


def _settings(record: ResponseRecord) -> tuple[object, ...]:
    return record.api, record.max_tokens, record.options


def _turn_key(record: ResponseRecord, turn: int) -> str:
    return fingerprint(record.vignette_id, record.model, _settings(record), record.epoch, turn)[:24]


def _leads_to_last(turns: list[ResponseRecord]) -> bool:
    last = turns[-1]
    prompts, schemas = [turn.prompt for turn in turns], [turn.schema for turn in turns]
    question = question_hash(last.vignette_id, last.system, prompts, schemas)
    model = model_hash(ModelSpec(last.model, last.api, last.max_tokens or 0, last.options))
    return response_id(question, model, last.epoch, last.turn) == last.response_id


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:60] or "x"
