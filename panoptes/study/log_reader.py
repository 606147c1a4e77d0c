"""Reading the append-only logs, also while the writer appends to them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path
from types import UnionType
from typing import Any, Generic, TypeVar, get_args
from zlib import crc32

import msgspec

from panoptes.core.calls import LogName
from panoptes.core.errors import InputError, PanoptesError
from panoptes.core.records import LOG_VERSION, Rehearsal, refuse_newer_line
from panoptes.study.files import set_aside_path
from panoptes.study.logs import MovedError

T = TypeVar("T")

_BUFFER = 1 << 20
# What git leaves around two people's lines, where it was not told to keep both.
_CONFLICT_MARKERS = (b"<<<<<<<", b"|||||||", b"=======", b">>>>>>>")
_version_of = attrgetter("v")


class DamagedLineError(InputError):
    """A line of a log cannot be decoded."""

    def __init__(self, path: Path, number: int, cause: object) -> None:
        super().__init__(
            f"this line is damaged ({cause})",
            where=f"{path}, line {number}",
            fix=f"Restore the log from a copy, or run `panoptes verify {path.parent.parent} "
            "--set-aside` to go on without the line; the next run buys its cell again.",
        )


class ReadPosition(msgspec.Struct, frozen=True, gc=False):
    """The point up to which a log has been read."""

    offset: int = 0
    lines: int = 0
    last: bytes = b""  # the line that ends at `offset`
    crc: int = 0  # of all the bytes before `offset`


class _LineSource(msgspec.Struct, gc=False):
    """The run, model and origin that a line of answers or failures came from."""

    run_id: str
    model: str
    origin: str = "simulated"  # a failure has none, and goes with its run's answers


class Tail(Generic[T]):
    """A reader that follows a log. Each `read` gives the whole lines added since the last.

    A last line with no newline is being written, or was torn by a crash, and is left alone. The
    lines of rehearsals that have ended are passed over, as are those of `ending`.
    """

    def __init__(
        self, path: Path, kind: type[T] | UnionType, ending: Iterable[Rehearsal] = ()
    ) -> None:
        self.rehearsals = rehearsals_in(path, ending)
        self.path = path
        self.place = ReadPosition()
        self._decode = msgspec.json.Decoder(kind).decode
        copies = set_aside_path(path, "line-*")
        self.set_aside = {
            int(number): copy.read_bytes()
            for copy in copies.parent.glob(copies.name)
            if (number := copy.stem.rpartition("-")[2]).isdecimal()
        }

    @property
    def number(self) -> int:
        """The number of the line that was read last."""
        return self.place.lines

    @property
    def start(self) -> int:
        """The byte offset of the line that was read last."""
        return self.place.offset - len(self.place.last)

    def read(self) -> Iterator[T]:
        """Yield the new lines, decoded. Raises `InputError` at a damaged or newer one."""
        for line in self.lines():
            try:
                entry: Any = self._decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                refuse_newer_line(line, self.path, self.number)
                raise DamagedLineError(self.path, self.number, error) from None
            if entry.v > LOG_VERSION:
                refuse_newer_line(line, self.path, self.number)
            yield entry

    def blocks(self) -> Iterator[tuple[list[T], list[int]]]:
        """Yield the new lines in blocks, each a pair of lists: decoded lines and byte offsets.

        It is faster than `read`.
        """
        while lines := self._next_lines():
            if entries := self._decode_all(lines):
                before = self.place
                *starts, offset = accumulate(map(len, lines), initial=before.offset)
                crc = crc32(b"".join(lines), before.crc)
                self.place = ReadPosition(offset, before.lines + len(lines), lines[-1], crc)
                yield entries, starts
            else:
                yield from (([entry], [self.start]) for entry in islice(self.read(), len(lines)))

    def lines(self) -> Iterator[bytes]:
        """Yield the new lines, but for blank ones, git's markers and those that were set aside."""
        if not self._has_grown():
            return
        with self.path.open("rb", buffering=_BUFFER) as file:
            file.seek(self.place.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                before = self.place
                offset, crc = before.offset + len(line), crc32(line, before.crc)
                self.place = ReadPosition(offset, before.lines + 1, line, crc)
                is_filler = line.isspace() or line.startswith(_CONFLICT_MARKERS)
                is_aside = self.set_aside.get(self.number) == line or self._is_rehearsal(line)
                if not (is_filler or is_aside):
                    yield line

    def leads_to(self, place: ReadPosition) -> bool:
        """Return whether the log still begins with the bytes that were read to reach `place`."""
        crc = 0
        for block in self._bytes_before(place.offset):
            crc = crc32(block, crc)
        return crc == place.crc and self._ends_with_last_line(place)

    def damaged_at(self, start: int, cause: object) -> DamagedLineError:
        """Return the error for the line that begins at byte `start`."""
        before = sum(block.count(b"\n") for block in self._bytes_before(start))
        return DamagedLineError(self.path, before + 1, cause)

    def _is_rehearsal(self, line: bytes) -> bool:
        """Return whether a line is from a simulated run that no longer counts."""
        if not self.rehearsals:
            return False
        try:
            author = msgspec.json.decode(line, type=_LineSource)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        return author.origin == "simulated" and (author.run_id, author.model) in self.rehearsals

    def _bytes_before(self, offset: int) -> Iterator[bytes]:
        """Yield the log's bytes up to `offset`, in blocks."""
        with self.path.open("rb", buffering=0) as file:
            while block := file.read(min(_BUFFER // 4, offset - file.tell())):
                yield block

    def _next_lines(self) -> list[bytes]:
        """Return the next megabyte or so of whole lines, without moving the read position."""
        if not self._has_grown():
            return []
        with self.path.open("rb", buffering=_BUFFER // 8) as file:
            file.seek(self.place.offset)
            lines = file.readlines(_BUFFER)
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        return lines

    def _decode_all(self, lines: list[bytes]) -> list[T] | None:
        """Decode the lines at once, or return `None` if any has to be skipped or explained."""
        if any(0 < number - self.number <= len(lines) for number in self.set_aside):
            return None
        if self.rehearsals and any(map(self._is_rehearsal, lines)):
            return None
        try:
            entries = list(map(self._decode, lines))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return entries if max(map(_version_of, entries)) <= LOG_VERSION else None

    def _has_grown(self) -> bool:
        """Return whether the log has unread bytes.

        Raises `MovedError` if it has gone, and `PanoptesError` if it was replaced or cut.
        """
        if not self.path.is_file():
            if self.place.offset:
                raise MovedError(self.path)
            return False
        size, place = self.path.stat().st_size, self.place
        if size < place.offset or (size > place.offset and not self._ends_with_last_line(place)):
            cause = "this log was replaced or cut while in use"
            fix = "If it lacks answers that you have a copy of, put that back. Then run again."
            raise PanoptesError(cause, where=self.path, fix=fix)
        return size > place.offset

    def _ends_with_last_line(self, place: ReadPosition) -> bool:
        """Return whether the line that was read last at `place` is still there in the file."""
        with self.path.open("rb") as file:
            file.seek(place.offset - len(place.last))
            return file.read(len(place.last)) == place.last


def rehearsals_in(log: Path, ending: Iterable[Rehearsal] = ()) -> frozenset[tuple[str, str]]:
    """Return the (run id, model) pairs whose simulated lines in this log no longer count.

    `ending` adds those that have yet to be recorded in `rehearsals.jsonl`.
    """
    if log.stem not in (*get_args(LogName), "failures"):
        return frozenset()
    ended = (*Tail(log.with_stem("rehearsals"), Rehearsal).read(), *ending)
    return frozenset(
        (each.run_id, each.model) for each in ended if log.stem in (each.log, "failures")
    )
