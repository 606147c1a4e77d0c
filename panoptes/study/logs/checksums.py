"""The checksums that come with a replication package."""

from collections.abc import Iterator
from hashlib import file_digest
from pathlib import Path

from panoptes.study.text import read_text

CHECKSUMS = "SHA256SUMS"


def changed_files(root: Path) -> Iterator[str]:
    """How a folder differs from the package that it was unpacked from, if it was."""
    for line in read_text(root / CHECKSUMS).splitlines() if (root / CHECKSUMS).is_file() else ():
        digest, _, name = line.partition("  ")
        path = root / name
        if not (path.resolve().is_relative_to(root.resolve()) and path.is_file()):
            yield f"{path}: the package had this file, and it is missing."
            continue
        with path.open("rb") as file:
            if file_digest(file, "sha256").hexdigest() != digest:
                yield f"{path}: this is not as it was packaged. If so meant, delete {CHECKSUMS}."
