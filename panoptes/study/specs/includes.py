"""Text that templates share: `{% include "rules.txt" %}`, from the study's folder."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.core.families import File, Text
from panoptes.study.specs.sandbox import MAX_BYTES
from panoptes.study.text import read_text

# Only these, so that a spec from someone else cannot put a file of keys into a prompt.
TEXT_FILES = (".jinja", ".jinja2", ".j2", ".txt", ".md")
MAX_INCLUDES = 200  # in one template, with those of the files that it includes

_INCLUDE = re.compile(r"""\{%[-+]?\s*include\s*(["'])(.+?)\1""")


def study_folder(family: Path) -> Path:
    """The nearest folder above a family's file that has a `study.toml`, or else its own."""
    return next((each for each in family.parents if (each / "study.toml").is_file()), family.parent)


def read_included(folder: Path, name: str, where: object) -> tuple[Path, str]:
    """The file and its text, less the last line break, so that it can stand within a sentence."""
    file = folder / name.replace("\\", "/")
    if not file.resolve().is_relative_to(folder.resolve()):
        fix = "Move it there: a study's folder holds all of its text."
        raise InputError(f'"{name}" is outside the study\'s folder', where=where, fix=fix)
    if file.resolve().suffix.lower() not in TEXT_FILES:
        fix = f"Its name must end in one of {', '.join(TEXT_FILES)}."
        raise InputError(f'"{name}" is not a template file', where=where, fix=fix)
    if not file.is_file():
        fix = "The path starts at the study's folder."
        raise InputError(f'there is no file "{name}" to include', where=where, fix=fix)
    return file, read_text(file, MAX_BYTES).removesuffix("\n")


def included_files(texts: Iterable[Text], family: Path) -> list[Path]:
    """The files that a family's texts include, at any depth. One that is at fault is left out."""
    folder, found, sources = study_folder(family), [], []
    for text in texts:
        with suppress(InputError):
            if isinstance(text, File):
                text = read_text(family.parent / text.file.replace("\\", "/"), MAX_BYTES)
            sources.append(text)
    while sources:
        for _, name in _INCLUDE.findall(sources.pop()):
            with suppress(InputError):
                file, source = read_included(folder, name, family)
                if file not in found:
                    found.append(file)
                    sources.append(source)
    return found
