"""Starting a study, and looking at what it asks and what it was told."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.coding.codebook import load_codebook
from panoptes.coding.coders.rules import RuleCoder
from panoptes.core.calls import Level, Params
from panoptes.core.errors import InputError
from panoptes.core.vignettes import Vignette, spelling
from panoptes.generation.browsing import Conversation, conversations
from panoptes.generation.checks import Repeats, rehearse, slips, weaknesses
from panoptes.generation.design import (
    MAX_PROMPT_FILES,
    level_counts,
    load_design,
    require_vignettes,
    write_manifest,
)
from panoptes.generation.family import Family
from panoptes.study.examples import copy_example
from panoptes.study.folder import open_study


class FamilyCounts(Struct, frozen=True):
    """`grid` counts every combination of levels; `levels` counts vignettes by factor and level."""

    name: str
    title: str
    vignettes: int
    grid: int
    sampled: bool
    turns: int
    levels: dict[str, dict[Level, int]]


class Generated(Struct, frozen=True):
    """`calls` counts every turn, for all models and epochs."""

    families: tuple[FamilyCounts, ...]
    vignettes: int
    models: int
    epochs: int
    calls: int
    manifest: Path
    prompts: Path | None
    warnings: tuple[str, ...]


def init(folder: str | Path, example: str = "ca_geo") -> tuple[Path, ...]:
    """Copy an example into `folder`, to edit. Returns the files; none is ever overwritten.

    The examples are `ca_geo`, `table`, `two_turn` and `control`.
    """
    return tuple(copy_example(example, Path(folder)))


def generate(
    study: str | Path, *, on_progress: Callable[[int, int], None] | None = None
) -> Generated:
    """Check a study's design, and write `derived/manifest.csv` and `derived/prompts/`.

    Past 100,000 vignettes there are no prompt files. `on_progress` is told the vignettes done
    and their total.
    """
    opened = open_study(study)
    design = load_design(opened)
    require_vignettes(opened, design)
    if not (prompt_files := len(design) <= MAX_PROMPT_FILES):
        for position in rehearse(design):  # so that a fault is not found an hour in
            design[position]
    repeats = Repeats(design)

    def each(vignette: Vignette) -> None:
        repeats.add(vignette)
        if on_progress and len(repeats) % 500 == 0:
            on_progress(len(repeats), len(design))

    manifest = write_manifest(design, opened.derived, prompt_files=prompt_files, each=each)
    families = tuple(map(_counts, design.families))
    models, epochs = len(opened.spec.models), opened.spec.epochs
    return Generated(
        families=families,
        vignettes=len(design),
        models=models,
        epochs=epochs,
        calls=sum(family.vignettes * family.turns for family in families) * models * epochs,
        manifest=manifest,
        prompts=opened.derived / "prompts" if prompt_files else None,
        warnings=(*slips(design), *weaknesses(design), *repeats.warnings()),
    )


def _counts(family: Family) -> FamilyCounts:
    return FamilyCounts(
        name=family.name,
        title=family.spec.title,
        vignettes=len(family),
        grid=family.space.size,
        sampled=len(family) == family.sample_size,
        turns=len(family.prompts),
        levels={name: level_counts(family, name) for name in family.factors},
    )


def vignettes(study: str | Path) -> Iterator[Vignette]:
    """Every vignette of a study's design, rendered one at a time. Nothing is written."""
    return load_design(open_study(study)).vignettes()


def all_params(study: str | Path) -> Iterator[Params]:
    """The levels of every cell in each family's grid, before exclusions and sampling."""
    families = load_design(open_study(study)).families
    return (params for family in families for params in family.all_params())


def show(
    study: str | Path,
    *,
    models: Sequence[str] = (),
    where: Mapping[str, Level | Collection[Level]] | None = None,
    answers: bool = True,
    limit: int | None = None,
    uncoded_by: str | None = None,
) -> Iterator[Conversation]:
    """A study's current conversations, by vignette, model and epoch.

    `where` keeps those with a level, or one of several, of each factor that it names; it may also
    name `family`, `vignette` and `epoch`. Without `answers`, or before the study has any, these are
    the design's prompts alone. `uncoded_by` keeps those with an answer that this rule coder could
    not read.
    """
    opened = open_study(study)
    given = {**(where or {}), **({"model": models} if models else {})}
    wanted = {
        name: [spelling(level) for level in ([some] if isinstance(some, Level) else some)]
        for name, some in given.items()
    }
    if uncoded_by is None:
        return conversations(opened, wanted, limit, answers=answers)
    if not answers:
        raise InputError("a rule reads answers, and not prompts", fix="Leave out --prompts.")
    rules = RuleCoder(opened, uncoded_by, load_codebook(opened))
    return conversations(opened, wanted, limit, having=lambda answer: bool(rules.uncoded([answer])))
