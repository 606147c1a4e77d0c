"""Reading a file that a person wrote, with the same errors for every kind of file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.core.spelling import did_you_mean

MB = 1_000_000


@contextmanager
def reading(path: Path, most_bytes: int) -> Iterator[None]:
    """Check that `path` is a file of a fit size, and explain what goes wrong in reading it."""
    try:
        if not path.exists():
            nearby = [file.name for file in path.parent.glob("*")]
            fix = did_you_mean(path.name, nearby) or "Check the path."
            raise InputError("there is no such file", where=path, fix=fix)
        if path.is_dir():
            raise InputError("this is a folder", where=path, fix="Name a file.")
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(
                f"the file has {size / MB:,.1f} MB, and the limit is {most_bytes / MB:,.0f} MB",
                where=path,
                fix="Shorten or split it.",
            )
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"this is not UTF-8 text (it has the byte 0x{error.object[error.start]:02X})",
            where=path,
            fix='Save it again as UTF-8; a spreadsheet calls that "CSV UTF-8".',
        ) from None
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror or error})", where=path) from None


def read_text(path: Path, most_bytes: int = 50 * MB) -> str:
    """The text of a UTF-8 file, with no BOM and with every line ending as a line feed."""
    with reading(path, most_bytes):
        return path.read_text(encoding="utf-8-sig")
