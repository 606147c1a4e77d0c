"""Reading the append-only logs, also while the writer appends to them."""

from collections.abc import Iterator
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path
from types import UnionType
from typing import Any, Generic, TypeVar

import msgspec

from panoptes.core.calls import LogName
from panoptes.core.errors import InputError, PanoptesError, refuse_newer
from panoptes.core.records import LOG_VERSION, Failure, Receipt, ResponseRecord

T = TypeVar("T")

_BUFFER = 1 << 20
# What git leaves around two people's lines, where it was not told to keep both.
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")
_version_of = attrgetter("v")


class DamagedLineError(InputError):
    def __init__(self, path: Path, number: int, cause: object) -> None:
        super().__init__(
            f"this line is damaged ({cause})",
            where=f"{path}, line {number}",
            fix=f"Restore the log from a copy, or run `panoptes verify {path.parent.parent} "
            "--set-aside` to go on without the line; the next run buys its cell again.",
        )


class Tail(Generic[T]):
    """Follows a log. Each `read` gives the whole lines that have been added since the last.

    A last line with no newline is being written, or was torn by a crash, and is left alone.
    """

    def __init__(self, path: Path, kind: type[T] | UnionType) -> None:
        self.path = path
        self.number = 0  # of the line given last
        self.start = 0  # where that line begins
        self._offset = 0
        self._last = b""  # the line that ends at `_offset`
        self._decode = msgspec.json.Decoder(kind).decode
        copies = set_aside_path(path, "line-*")
        self._aside = {
            int(number): copy.read_bytes()
            for copy in copies.parent.glob(copies.name)
            if (number := copy.stem.rpartition("-")[2]).isdecimal()
        }

    def read(self) -> Iterator[T]:
        for line in self.lines():
            try:
                entry: Any = self._decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                self.refuse_newer(line)
                raise DamagedLineError(self.path, self.number, error) from None
            if entry.v > LOG_VERSION:
                self.refuse_newer(line)
            yield entry

    def blocks(self) -> Iterator[tuple[list[T], list[int]]]:
        """What `read` gives, many lines at a time and faster, with where each line begins."""
        while lines := self._next_lines():
            if entries := self._all_sound(lines):
                *starts, self._offset = accumulate(map(len, lines), initial=self._offset)
                self.start, self.number = starts[-1], self.number + len(lines)
                self._last = lines[-1]
                yield entries, starts
            else:
                yield from (([entry], [self.start]) for entry in islice(self.read(), len(lines)))

    def _next_lines(self) -> list[bytes]:
        if not self._has_grown():
            return []
        with self.path.open("rb", buffering=_BUFFER // 8) as file:
            file.seek(self._offset)
            lines = file.readlines(_BUFFER)
        whole = len(lines) - (not lines[-1].endswith(b"\n")) if lines else 0
        return lines[:whole]

    def _all_sound(self, lines: list[bytes]) -> list[T] | None:
        if any(0 < number - self.number <= len(lines) for number in self._aside):
            return None
        try:
            entries = list(map(self._decode, lines))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return entries if max(map(_version_of, entries)) <= LOG_VERSION else None

    def _has_grown(self) -> bool:
        size = self.path.stat().st_size if self.path.is_file() else 0
        if size < self._offset or (size > self._offset and not self._last_line_stands()):
            cause = "this log was replaced, moved or cut while in use"
            fix = "If it lacks answers that you have a copy of, put that back. Then run again."
            raise PanoptesError(cause, where=self.path, fix=fix)
        return size > self._offset

    def _last_line_stands(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(self._offset - len(self._last))
            return file.read(len(self._last)) == self._last

    def lines(self) -> Iterator[bytes]:
        """The new lines, but for blank ones, git's markers and those that were set aside."""
        if not self._has_grown():
            return
        with self.path.open("rb", buffering=_BUFFER) as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.start = self._offset
                self._offset += len(line)
                self.number += 1
                self._last = line
                is_filler = line.isspace() or line.startswith(_CONFLICT_MARKERS)
                if not is_filler and self._aside.get(self.number) != line:
                    yield line

    def refuse_newer(self, line: bytes) -> None:
        where = f"{self.path}, line {self.number}"
        refuse_newer(_version(line), LOG_VERSION, what="this line", where=where)


class _Versioned(msgspec.Struct):
    v: int


def _version(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Versioned).v
    except (msgspec.DecodeError, UnicodeDecodeError):
        return 0


def set_aside_path(log: Path, label: str) -> Path:
    """Where the bytes of a torn or damaged line are kept."""
    return log.parent / "set-aside" / f"{log.stem}-{label}.txt"


class Logs:
    """The `logs/` of a study, or of any other folder that the engine works in."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / "logs"

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def records(self, log: LogName = "responses") -> Iterator[ResponseRecord]:
        return Tail(self.path(log), ResponseRecord).read()

    def receipts(self, log: LogName = "responses") -> Iterator[Receipt]:
        return Tail(self.path(log), Receipt).read()

    def record_at(self, log: LogName, start: int) -> ResponseRecord:
        """The record whose line begins at byte `start`."""
        with self.path(log).open("rb") as file:
            file.seek(start)
            return msgspec.json.decode(file.readline(), type=ResponseRecord)

    def failures(self) -> Iterator[Failure]:
        return Tail(self.path("failures"), Failure).read()
