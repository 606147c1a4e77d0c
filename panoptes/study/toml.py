"""Reading a TOML file into a struct."""

import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from panoptes.core.errors import InputError

T = TypeVar("T")


def read_toml(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), kind)
    except (OSError, ValueError) as error:
        raise InputError(str(error), where=path) from None
