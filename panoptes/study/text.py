"""Reading a file that a person wrote, with the same errors for every kind of file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.core.spelling import clipped, did_you_mean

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
    """Check that `path` is a file of a fit size, and explain what goes wrong in reading it.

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


def read_text(path: Path, max_bytes: int = 50 * MB) -> str:
    """The text of a UTF-8 file, with no BOM and with every line ending as a line feed."""
    with reading(path, max_bytes):
        return path.read_text(encoding="utf-8-sig")


def text_lines(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[str]:
    """A file's lines, with no BOM. Read them inside `reading`, which explains the errors."""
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
    r"""What went wrong, if TOML or JSON has read something like `\frac` as an escape."""
    if not (found := _LOST_BACKSLASH.search(text)):
        return None
    typed = f"\\{_ESCAPES[found[0][0]]}{found[0][1:]}"
    return f"{typed} is read as a control character" + (f' and "{typed[2:]}"' if typed[2:] else "")
