"""Reading the files that people wrote, and writing files so that a crash cannot damage them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

import msgspec

from panoptes.core.errors import InputError, PanoptesError
from panoptes.core.text import clipped, did_you_mean

MB = 1_000_000

# A control character; or a tab or line break that goes on like the rest of a LaTeX command.
_LOST_BACKSLASH = re.compile(
    r"[\b\f][A-Za-z]{0,20}"
    r"|\t(?:imes|heta|ilde|riangle|au|frac|ext(?:bf|it|rm|tt)?)(?![a-z])"
    r"|\r(?:ight(?:arrow)?|ho|angle|floor|ceil)(?![a-z])"
    r"|\n(?:eq|abla|otin)(?![a-z])"
)
_ESCAPES = {"\b": "b", "\f": "f", "\t": "t", "\r": "r", "\n": "n"}


@contextmanager
def reading(
    path: Path, max_bytes: int, *, encoding: str | None = None, option: str | None = None
) -> Iterator[None]:
    """Check that `path` is a file within `max_bytes`, and turn read errors into `InputError`.

    `encoding` is the one that the user stated, and `option` shows how to state one.
    """
    try:
        if not path.exists():
            nearby = [file.name for file in path.parent.glob("*")]
            fix = did_you_mean(path.name, nearby) or "Check the path."
            raise InputError("there is no such file", where=path, fix=fix)
        if path.is_dir():
            raise InputError("this is a folder", where=path, fix="Name a file.")
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(
                f"the file has {size / MB:,.1f} MB, and the limit is {max_bytes / MB:,.0f} MB",
                where=path,
                fix="Shorten or split it.",
            )
        yield
    except UnicodeError as error:
        cause, fix = f"this is not {encoding or 'UTF-8'} text", "Save it again as UTF-8."
        if isinstance(error, UnicodeDecodeError):
            cause += f" (it has the byte 0x{error.object[error.start]:02X})"
        if option:
            fix = (
                f"Name its encoding, as in {option} (Excel's CSV in western Europe and the "
                'Americas) or utf-16 (its "Unicode Text"); or save it again as "CSV UTF-8".'
            )
        raise InputError(cause, where=path, fix=fix) from None
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror or error})", where=path) from None


def named_file(folder: Path, name: str) -> Path:
    """Return the path that a spec in `folder` means by `name`, with either kind of slash."""
    return folder / name.replace("\\", "/")


def read_text(path: Path, max_bytes: int = 50 * MB) -> str:
    """Return the text of a UTF-8 file, with no BOM and with every line ending as a line feed."""
    with reading(path, max_bytes):
        return path.read_text(encoding="utf-8-sig")


def text_lines(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """Yield a file's lines, with no BOM. Call it inside `reading`, which explains the errors."""
    try:
        file = path.open(encoding=encoding or "utf-8", newline=newline)
    except (LookupError, ValueError):
        fix = "Name one such as utf-8, cp1252, mac-roman, shift-jis or utf-16."
        cause = f'there is no encoding "{clipped(encoding or "")}"'
        raise InputError(cause, where=path, fix=fix) from None
    with file:
        if first := file.readline().removeprefix("\ufeff"):
            yield first
        yield from file


def lost_backslash(text: str) -> str | None:
    r"""Return what went wrong, if TOML or JSON has read something like `\frac` as an escape."""
    if not (found := _LOST_BACKSLASH.search(text)):
        return None
    typed = f"\\{_ESCAPES[found[0][0]]}{found[0][1:]}"
    return f"{typed} is read as a control character" + (f' and "{typed[2:]}"' if typed[2:] else "")


_CHUNK = 1 << 16
_encode_lines = msgspec.json.Encoder().encode_lines


class NotWritableError(PanoptesError):
    """A file cannot be written, as when the disk is full."""

    def __init__(self, path: Path, error: OSError) -> None:
        super().__init__(
            f"cannot write ({error.strerror or error})",
            where=path,
            fix="Free some space or restore write access, then run again.",
        )


def append_lines(path: Path, entries: Sequence[msgspec.Struct]) -> None:
    """Append entries to a log as JSON lines, and fsync. The caller must be its only writer.

    The file is opened afresh each time, so a log that was moved or made read-only is noticed.
    """
    try:
        is_new = not path.exists()
        with path.open("a+b") as file:
            _set_aside_torn_tail(path, file)
            file.write(_encode_lines(entries))
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            _sync_folder(path.parent)
    except OSError as error:
        raise NotWritableError(path, error) from None


def is_deleted(file: BinaryIO) -> bool:
    """Return whether an open file has been deleted, as at the end of a move to another disk."""
    return os.fstat(file.fileno()).st_nlink == 0


def is_torn(path: Path) -> bool:
    """Return whether a log ends in the middle of a line."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        return _end_of_last_line(file, size) != size


@contextmanager
def replacing(path: Path, *, within: Path | None = None) -> Iterator[Path]:
    """Yield a scratch path that becomes `path`, whole, only if the block succeeds.

    Missing folders are made. With `within`, only those below it are, so that a study which has
    just been moved does not come back at its old path.
    """
    if within is None:
        path.parent.mkdir(parents=True, exist_ok=True)
    else:
        for folder in reversed(path.relative_to(within).parents[:-1]):
            (within / folder).mkdir(exist_ok=True)
    scratch = path.with_name(f".{token_hex(4)}.{path.name}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
        _sync_folder(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes, *, within: Path | None = None) -> None:
    """Write a file atomically, so that it has either its old content or all of the new.

    `within` is as for `replacing`.
    """
    with replacing(path, within=within) as scratch:
        scratch.write_bytes(content)


def _set_aside_torn_tail(path: Path, file: BinaryIO) -> None:
    """Make a log end with a whole line, by finishing its last or moving that to `set-aside/`."""
    size = file.seek(0, os.SEEK_END)
    whole = _end_of_last_line(file, size)
    if whole == size:
        return
    file.seek(whole)
    torn = file.read()
    try:
        msgspec.json.decode(torn)
    except (msgspec.DecodeError, UnicodeDecodeError):
        aside = set_aside_path(path, f"torn-{sha256(torn).hexdigest()[:12]}")
        write_whole(aside, torn, within=path.parent)
        file.truncate(whole)
    else:
        file.write(b"\n")  # only the newline was missing, and the answer was paid for


def _end_of_last_line(file: BinaryIO, size: int) -> int:
    """Return the offset just past a file's last newline, or 0 if it has none."""
    end, step = size, 1  # the last byte nearly always settles it
    while end:
        start = file.seek(max(0, end - step))
        if (found := file.read(end - start).rfind(b"\n")) >= 0:
            return start + found + 1
        end, step = start, _CHUNK
    return 0


def _sync_folder(folder: Path) -> None:
    """Fsync a folder, so that a file's new name in it survives a crash."""
    with suppress(OSError):  # Windows cannot open a folder, and does not need to
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def set_aside_path(log: Path, label: str) -> Path:
    """Return where the bytes of a torn or damaged line are kept."""
    return log.parent / "set-aside" / f"{log.stem}-{label}.txt"
