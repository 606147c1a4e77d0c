"""Hashes of what the specs say. A comment, a layout or a line ending changes none."""

import tomllib
from hashlib import sha256
from pathlib import Path

from panoptes.core.identity import fingerprint
from panoptes.study.folder import Study
from panoptes.study.text import read_text


def family_hashes(study: Study) -> dict[str, str]:
    """Of each family with the files that it names, by its name."""
    return {
        family.name: fingerprint(*map(file_hash, study.files_of(path, family)))
        for path, family in study.families()
    }


def file_hash(path: Path) -> str:
    if path.suffix.lower() == ".toml":
        return fingerprint(repr(tomllib.loads(read_text(path))))  # in order, as levels have one
    return sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
