"""Checking every line of the logs against its type and its own hashes."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from hashlib import file_digest
from pathlib import Path
from typing import Any, get_args

import msgspec

from panoptes.core.calls import LogName, Schema
from panoptes.core.records import (
    Failure,
    ResponseRecord,
    SpendLine,
    context_hash,
    model_hash,
    new_checksum,
    question_hash,
    refuse_newer_line,
    response_id,
    text_sha256,
)
from panoptes.study.files import read_text, set_aside_path, write_whole
from panoptes.study.log_reader import Tail
from panoptes.study.logs import ImageStore, Logs

_Script = tuple[list[str], list[Schema | None]]  # a conversation's prompts and schemas so far


class BadLine(msgspec.Struct, frozen=True):
    """A line of a log that is damaged or contradicts its own hashes."""

    path: Path
    number: int
    content: bytes
    cause: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}: {self.cause}"

    def set_aside(self) -> None:
        """Make readers skip this line from now on. The log itself is not changed."""
        write_whole(set_aside_path(self.path, f"line-{self.number}"), self.content)


def bad_lines(logs: Logs) -> Iterator[BadLine]:
    """Yield each line of the logs that is damaged, or whose id or hashes do not match it."""
    for name, kind in (("failures", Failure), ("spend", SpendLine)):
        for entry, _, _ in _entries(logs.path(name), kind):
            if isinstance(entry, BadLine):
                yield entry
    for log in get_args(LogName):
        path, firsts = logs.path(log), dict[str, _FirstLine]()
        ids = _IdChecker(path) if log == "responses" else None
        for entry, number, line in _entries(path, ResponseRecord):
            if isinstance(entry, BadLine):
                yield entry
            elif text_sha256(entry.prompt) != entry.prompt_sha256:
                yield BadLine(path, number, line, "its prompt does not match its prompt_sha256")
            elif ids and not ids.is_correct(entry):
                yield BadLine(path, number, line, "its response_id is not that of its request")
            elif entry.sha256 and entry.sha256 != new_checksum(entry):
                yield BadLine(path, number, line, "its answer does not match its sha256")
            elif (first := firsts.get(entry.response_id)) is None:
                firsts[entry.response_id] = _FirstLine(
                    number, hash(entry.run_id), hash(entry.response)
                )
            elif first.clashes(entry):
                cause = f"it repeats the response_id of line {first.number}, with another answer"
                yield BadLine(path, number, line, cause)


def lines_at(logs: Logs, starts: Collection[int], cause: str) -> Iterator[BadLine]:
    """Yield a `BadLine` with this `cause` for each line of answers at the byte offsets `starts`."""
    if not starts:
        return
    tail = Tail(logs.path("responses"), ResponseRecord)
    for line in tail.lines():
        if tail.start in starts:
            yield BadLine(tail.path, tail.number, line, cause)


class _FirstLine(msgspec.Struct, frozen=True, gc=False):
    """The number of the first line with some response id, and hashes of its run and answer."""

    number: int
    run: int
    text: int

    def clashes(self, record: ResponseRecord) -> bool:
        """Return whether `record` is another answer from the same run, which no run ever logs.

        A merge can only copy a line, or bring another run's answer.
        """
        return self.run == hash(record.run_id) and self.text != hash(record.response)


def _entries(path: Path, kind: Any) -> Iterator[tuple[Any, int, bytes]]:
    """Yield each line of a log decoded as `kind` (or a `BadLine`), with its number and bytes."""
    tail, decode = Tail(path, kind), msgspec.json.Decoder(kind).decode
    for line in tail.lines():
        refuse_newer_line(line, path, tail.number)
        try:
            entry = decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            entry = BadLine(path, tail.number, line, f"it is damaged ({error})")
        yield entry, tail.number, line


class _IdChecker:
    """Recomputes the response ids of a log. A later turn's id covers the prompts before it."""

    def __init__(self, path: Path) -> None:
        entries = (entry for entry, *_ in _entries(path, ResponseRecord))
        self._continued = {
            e.vignette_id for e in entries if isinstance(e, ResponseRecord) and e.turn
        }
        self._scripts: defaultdict[tuple[str, int], dict[str, _Script]] = defaultdict(dict)

    def is_correct(self, record: ResponseRecord) -> bool:
        """Return whether a record's id is the one that its request gives.

        Pass them in log order.
        """
        if record.origin == "imported":
            return True
        model = record.settings
        if record.context is not None:
            question = context_hash(record, record.system, record.prompt, record.schema)
            asked = response_id(question, model_hash(model), record.epoch, record.turn)
            return asked == record.response_id
        vignette, turn = record.vignette_id, record.turn
        earlier = list(self._scripts[vignette, turn - 1].values()) if turn else [([], [])]
        if not earlier:
            return True  # nothing can be said without its history, which the `Snapshot` misses
        for prompts, schemas in earlier:
            script = [*prompts, record.prompt], [*schemas, record.schema]
            question = question_hash(vignette, record.system, *script)
            if response_id(question, model_hash(model), record.epoch, turn) == record.response_id:
                if vignette in self._continued:
                    self._scripts[vignette, turn][question] = script
                return True
        return False


def missing_images(logs: Logs) -> Iterator[str]:
    """Yield a message for each image that a logged prompt showed and that is no longer stored."""
    store = ImageStore(logs)
    records = Tail(logs.path("responses"), ResponseRecord).read()
    for digest in dict.fromkeys(each for record in records for each in record.images):
        if not store.path(digest):
            yield f"{store.folder}: the image {digest} is missing or damaged."


CHECKSUMS = "SHA256SUMS"


def changed_files(root: Path) -> Iterator[str]:
    """Yield a message for each file that differs from the package that `root` was unpacked from."""
    if not (root / CHECKSUMS).is_file():
        return
    for line in read_text(root / CHECKSUMS).splitlines():
        digest, _, name = line.partition("  ")
        path = root / name
        if not (path.resolve().is_relative_to(root.resolve()) and path.is_file()):
            yield f"{path}: the package had this file, and it is missing."
            continue
        with path.open("rb") as file:
            if file_digest(file, "sha256").hexdigest() != digest:
                yield f"{path}: this is not as it was packaged. If so meant, delete {CHECKSUMS}."
