"""A folder's `.env`: the keys and addresses of its providers."""

import os
from io import StringIO
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from panoptes.core.errors import InputError
from panoptes.study.text import MB, read_text

_CURLY = ("\u201c", "\u2018")
_loaded: dict[str, str] = {}


def load_dotenv(folder: Path) -> None:
    """Add `folder/.env` to the environment, whose own values win.

    It takes the place of the last folder's, so that in a notebook one study's key is never sent to
    another study's address.
    """
    values = _read(folder / ".env")
    for name, value in list(_loaded.items()):
        if values.get(name) != value:
            del _loaded[name]
            if os.environ.get(name) == value:
                del os.environ[name]
    for name, value in values.items():
        if not os.environ.get(name):
            os.environ[name] = _loaded[name] = value


def _read(path: Path) -> dict[str, str]:
    if not path.is_file():  # a virtual environment often has this name
        return {}
    text = read_text(path, MB)
    for entry in parse_stream(StringIO(text)):
        line = entry.original.string
        has_value = entry.value is not None and not entry.value.startswith(_CURLY)
        if entry.error or (entry.key and not has_value) or "\0" in line:
            blank = line[: len(line) - len(line.lstrip())].count("\n")
            raise InputError(  # the line is not shown: it may hold a key
                "this line is not a setting",
                where=f"{path}, line {entry.original.line + blank}",
                fix="Write NAME=value, with straight quotes or none, or start the line with #.",
            )
    return {name: value for name, value in dotenv_values(stream=StringIO(text)).items() if value}
