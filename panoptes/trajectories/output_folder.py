"""Checking where results are to go, before the slow work of making them."""

from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.trajectories.locations import is_s3, locate


def output_folder(path: str | Path) -> Path:
    """`path` as a folder on this machine, which need not exist yet."""
    if is_s3(locate(path)):
        fix = "Name a local folder, and upload it afterwards."
        raise InputError("this cannot be on S3", where=path, fix=fix)
    folder = Path(path).expanduser()
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError("this is a file", where=nearest, fix="Name a folder.")
    return folder
