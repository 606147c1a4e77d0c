"""The manifest and the prompt files. They are for people to read: nothing depends on them."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from panoptes.core.vignettes import Vignette
from panoptes.generation.design import Design
from panoptes.study.spreadsheet import write_csv

MOST_PROMPT_FILES = 100_000

_FOLDERS = ("prompts", "turns")


def write_manifest(
    design: Design, derived: Path, *, prompt_files: bool, each: Callable[[Vignette], None]
) -> Path:
    """Render every vignette once, and pass it to `each`. If one fails, nothing is changed."""
    labels = list(
        dict.fromkeys(
            (name, label)
            for family in design.families
            for name, factor in family.factors.items()
            if factor.kind == "order"
            for label in family.labels(name)
        )
    )
    header = ["vignette_id", "family", *design.factors, "prompt_sha256"]
    header += [f"{name}.{label}" for name, label in labels]

    def rows(scratch: Path) -> Iterator[list[object]]:
        for vignette in design.vignettes():
            each(vignette)
            if prompt_files:
                _write_texts(vignette, scratch)
            stood_for = {
                (name, option.label): option.name
                for name, options in vignette.options.items()
                for option in options
            }
            yield [
                vignette.vignette_id,
                vignette.family,
                *map(vignette.params.get, design.factors),
                vignette.prompt_sha256,
                *map(stood_for.get, labels),
            ]

    with TemporaryDirectory(dir=derived.parent, prefix=".generating-") as name:
        scratch = Path(name)
        for folder in _FOLDERS:
            (scratch / folder).mkdir()
        write_csv(scratch / "manifest.csv", header, rows(scratch))
        derived.mkdir(exist_ok=True)
        for folder in _FOLDERS:
            if (derived / folder).exists():
                shutil.rmtree(derived / folder)
            if any((scratch / folder).glob("*")):
                shutil.move(scratch / folder, derived / folder)
        shutil.move(scratch / "manifest.csv", derived / "manifest.csv")
    return derived / "manifest.csv"


def _write_texts(vignette: Vignette, folder: Path) -> None:
    """As bytes, so that on every system a file's SHA-256 is the manifest's."""
    name = vignette.vignette_id
    (folder / f"prompts/{name}.txt").write_bytes(vignette.prompt.encode())
    if vignette.system:
        (folder / f"turns/{name}.system.txt").write_bytes(vignette.system.encode())
    for turn, prompt in enumerate(vignette.prompts[1:], 1):
        (folder / f"turns/{name}.turn{turn}.txt").write_bytes(prompt.encode())
