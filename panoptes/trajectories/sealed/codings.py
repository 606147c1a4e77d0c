"""A study's codings, one archive at a time.

They are those of `coding.all_codings`, which holds every answer in memory to work out sampling
probabilities. An archive needs none.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from panoptes.coding.codebook import load_codebook
from panoptes.coding.coders.models import ModelCoder, Reply
from panoptes.coding.coders.rules import RuleCoder
from panoptes.coding.codings import applicable, stored_codings
from panoptes.coding.rounds.keys import read_key
from panoptes.coding.rounds.returns import current_rounds
from panoptes.coding.rounds.store import RoundFiles, check_version, read_rounds
from panoptes.core.codebook import Coding
from panoptes.core.records import Answer
from panoptes.generation.answers import Matcher
from panoptes.study.folder import Study
from panoptes.study.logs.reader import Tail
from panoptes.trajectories.sealed.parts import AnswerStore, SealedAnswer


class Replies(Mapping[str, Reply]):
    """Model coders' replies by their ids, kept on disk."""

    def __init__(self, database: sqlite3.Connection, replies: Iterable[Reply]) -> None:
        self._query = database.execute
        self._query("CREATE TABLE replies (id TEXT PRIMARY KEY, reply BLOB)")
        rows = ((reply.response_id, msgspec.json.encode(reply)) for reply in replies)
        database.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", rows)
        self._size: int = self._query("SELECT count(*) FROM replies").fetchone()[0]

    def __getitem__(self, key: str) -> Reply:
        for (reply,) in self._query("SELECT reply FROM replies WHERE id = ?", (key,)):
            return msgspec.json.decode(reply, type=Reply)
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return (key for (key,) in self._query("SELECT id FROM replies"))

    def __len__(self) -> int:
        return self._size


class Coders:
    """Everyone who has coded the study, whose spec must name a codebook."""

    def __init__(self, study: Study, logged: AnswerStore, match: Matcher) -> None:
        self.codebook = load_codebook(study)
        self._study, self._match = study, match
        self._on_sheets = self._sheet_codings(logged)
        self._replies = Replies(logged.database, Tail(study.logs.path("coders"), Reply).read())
        self._rules = [
            RuleCoder(study, name, self.codebook)
            for name, spec in study.spec.coders.items()
            if spec.rules
        ]
        # A model coder's prompt hides every model's name, so each must be among its answers.
        current = filter(None, map(match, study.logs.records())) if self._replies else ()
        self._one_per_model = {answer.record.model: answer for answer in current}

    def codings(self, entries: Sequence[SealedAnswer]) -> dict[str, list[Coding]]:
        """The judgements of each entry that has some, by response id."""
        records = {r.response_id: r for entry in entries for r in (*entry.earlier, entry.record)}
        answers = list(filter(None, map(self._match, records.values())))
        found = {
            entry.record.response_id: list(self._on_sheets.get(entry.record.response_id, ()))
            for entry in entries
        }
        for coding in self._automatic(answers, entries[0].record.model):
            found.get(coding.response_id, []).append(coding)
        return {response_id: codings for response_id, codings in found.items() if codings}

    def _automatic(self, answers: list[Answer], model: str) -> Iterator[Coding]:
        for rules in self._rules:
            yield from rules.codings(answers)
        others = [answer for name, answer in self._one_per_model.items() if name != model]
        for name, spec in self._study.spec.coders.items():
            if self._replies and not spec.rules:
                coder = ModelCoder(name, spec, self.codebook, answers + others)
                yield from coder.progress(self._replies).codings

    def _sheet_codings(self, logged: AnswerStore) -> dict[str, list[Coding]]:
        study, rounds = self._study, read_rounds(self._study)
        check_version(study, self.codebook, rounds)
        sent_out = {
            row.response_id
            for round_ in current_rounds(study, self.codebook, rounds)
            if any(map(RoundFiles(study, round_).returns, round_.coders))
            for row in read_key(study, round_).values()
        }
        answers = filter(None, map(self._match, filter(None, map(logged.record, sent_out))))
        found = defaultdict(list)
        for coding in applicable(
            stored_codings(study, self.codebook, rounds), self.codebook, answers
        ):
            found[coding.response_id].append(replace(coding, probability=None))
        return found
