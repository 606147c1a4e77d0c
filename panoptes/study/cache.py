"""Arrays that took long to work out, kept in a study's `derived/index/`."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from panoptes import __version__
from panoptes.core.records import fingerprint
from panoptes.study.files import replacing

Arrays = dict[str, NDArray[Any]]


class ArrayCache:
    """A disk cache of NumPy arrays about one `subject`, such as a log's index.

    An entry is valid while `terms`, the inputs that it depends on, and the version are the same.
    Nothing depends on the files: one that is missing, damaged or cannot be written is passed over.
    """

    def __init__(self, root: Path, subject: str, terms: str) -> None:
        self._root, self._folder, self._subject = root, root / "derived" / "index", subject
        self._prefix = f"{subject}-{fingerprint(__version__, terms)[:16]}-"

    def read(self, name: str) -> Arrays | None:
        """Return what was written under `name`, or `None`."""
        path = self._path(name)
        # The archive has a checksum for each array, and damage raises errors of many kinds.
        with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
            arrays: Arrays = dict(stored)
            names = [path.name, *sorted(arrays.keys() - {"contents"})]
            return arrays if arrays.pop("contents").tolist() == names else None
        return None

    def write(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Store `arrays` under `name`, and delete the subject's outdated cache files."""
        path = self._path(name)
        named: dict[str, Any] = {**arrays, "contents": np.array([path.name, *sorted(arrays)])}
        with suppress(OSError):
            with replacing(path, within=self._root) as scratch:
                np.savez(scratch, **named)
            (self._folder / ".gitignore").write_text("*\n")
            for other in self._folder.glob(f"{self._subject}-*"):
                if not other.name.startswith(self._prefix):
                    other.unlink()

    def _path(self, name: str) -> Path:
        """Return the file that holds the arrays stored under `name`."""
        return self._folder / f"{self._prefix}{name}.npz"
