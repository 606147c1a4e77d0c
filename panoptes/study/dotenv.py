"""A folder's `.env`: the keys and addresses of its providers."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import StringIO
from pathlib import Path
from threading import Lock

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from panoptes.core.errors import InputError
from panoptes.study.text import MB, read_text

_CURLY = ("\u201c", "\u2018")
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:([^/@]+)@")

# What each open `exported` block needs from `os.environ`, beyond the process's own variables.
_exports: list[dict[str, str]] = []
_exporting = Lock()


def environment(folder: Path) -> dict[str, str]:
    """The variables of `folder/.env` and of the process, whose own values win."""
    values = _read(folder / ".env")
    with _exporting:
        return values | {
            name: value for name, value in _own().items() if value or name not in values
        }


def secrets_of(folder: Path) -> dict[str, str]:
    """The keys and passwords in `folder/.env`, by the name of their variable."""
    return secrets_among(_read(folder / ".env"))


def secrets_among(env: Mapping[str, str]) -> dict[str, str]:
    urls = {name: _PASSWORD_IN_URL.search(value) for name, value in env.items()}
    named = {name: value for name, value in env.items() if value and _SECRET_NAME.search(name)}
    return {name: found[1] for name, found in urls.items() if found} | named


@contextmanager
def exported(env: Mapping[str, str]) -> Iterator[None]:
    """Put `env` in `os.environ` for a while, for code that looks nowhere else: plugins, boto3."""
    with _exporting:
        own = _own()
        added = {name: value for name, value in env.items() if value and not own.get(name)}
        for name, value in added.items():
            if any(other.get(name, value) != value for other in _exports):
                raise InputError(
                    f"another run in this process has a different {name}, and a plugin can read "
                    "it only from the environment that they share",
                    fix="Run the two in turn, or in separate processes.",
                )
        _exports.append(added)
        os.environ.update(added)
    try:
        yield
    finally:
        with _exporting:
            _exports.remove(added)
            for name in set(added).difference(*_exports):
                os.environ.pop(name, None)


def _own() -> dict[str, str]:
    lent = set[str]().union(*_exports)
    return {name: value for name, value in os.environ.items() if name not in lent}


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
