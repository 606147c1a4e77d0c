"""Starting a study, and looking at what it asks and what it was told."""

from pathlib import Path

from panoptes.study.examples import copy_example


def init(folder: str | Path, example: str = "ca_geo") -> tuple[Path, ...]:
    """Copy an example into `folder`, to edit. Returns the files; none is ever overwritten.

    The examples are `ca_geo`, `table`, `two_turn` and `control`.
    """
    return tuple(copy_example(example, Path(folder)))
