"""A study's design: its families taken together, their counts by level, and the manifest."""

import shutil
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import Struct, structs

from panoptes.core.calls import Level
from panoptes.core.errors import InputError, Problem
from panoptes.core.text import counted
from panoptes.core.vignettes import (
    Condition,
    DrawnName,
    Factor,
    Option,
    Vignette,
    drawn_name,
    spelling,
)
from panoptes.generation.family import Family
from panoptes.generation.preview import Conversation, sample_conversation, sample_vignette
from panoptes.generation.setup import CodeReader, Resources, Setup
from panoptes.generation.space import Coordinates, Numbers
from panoptes.study.folder import Study
from panoptes.study.tables import write_csv
from panoptes.study.toml import place

MAX_CALLS = 100_000_000
MAX_PROMPT_FILES = 100_000

_SAMPLED_SETUPS = 200
_FOLDERS = ("prompts", "turns")


class Design:
    """All the vignettes of a study's families, as one sequence.

    Each is rendered when it is asked for. Imported answers are no part of it.
    """

    def __init__(self, study: Study, families: Sequence[Family], rules: CodeReader | None) -> None:
        self.study, self.families, self._rules = study, tuple(families), rules
        self.factors = _merged(family.factors for family in families)
        self.drawn_factors = _merged(family.drawn_factors for family in families)
        self._starts = [0, *accumulate(map(len, families))]

    @cached_property
    def drawn_names(self) -> dict[str, DrawnName]:
        """Each name such as `order.A.job`, mapped to its parts: order, label and factor."""
        return {
            drawn_name(order.name, label, name): DrawnName(order.name, label, name)
            for order in filter(None, (family.drawn for family in self.families))
            for label in order.labels
            for name in order.factors
        }

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Vignette:
        family, within = self.locate(position)
        return self.vignette(family, family.cells[within])

    def vignette(self, family: Family, cell: Coordinates) -> Vignette:
        """Return a cell's vignette, with sample prompts where they depend on answers."""
        if family.is_scripted:
            return family.vignette(cell)
        return sample_vignette(self.setup(family, cell))

    def setup(self, family: Family, cell: Coordinates) -> Setup:
        """Return the seats and turns of a cell's conversation."""
        return Setup(family, cell, self.resources)

    def preflight(self) -> Iterator[int]:
        """Yield the positions of the vignettes to test-render for errors before any call."""
        for family, span in zip(self.families, self.spans(), strict=True):
            yield from (span[position] for position in family.preflight)

    def some_setups(self, family: Family) -> Iterator[Setup]:
        """Yield the `Setup` of a family's longest vignette, and of a sample of its others."""
        positions = family.preflight
        spread = positions[1 :: len(positions) // _SAMPLED_SETUPS + 1]
        return (self.setup(family, family.cells[at]) for at in (*positions[:1], *spread))

    def with_families(self, families: Sequence[Family]) -> "Design":
        """Return the design of the same study with other families."""
        return Design(self.study, families, self._rules)

    @cached_property
    def resources(self) -> Resources:
        """The models, rules and images that conversations use, checked against each family."""
        resources = Resources(self.study, self._rules)
        for family in self.reacting:
            resources.check(family)
        return resources

    def images(self) -> dict[str, Path]:
        """Return the file of each image that a vignette shows, by its SHA-256."""
        for family in (family for family in self.reacting if any(family.outline.images())):
            for cell in family.cells:
                self.setup(family, cell)
        return self.resources.images.paths

    @property
    def reacting(self) -> list[Family]:
        """The families that are more than a fixed list of text prompts."""
        return [family for family in self.families if not family.is_scripted]

    def locate(self, position: int) -> tuple[Family, int]:
        """Return the family of the vignette at `position`, and its position in that family."""
        number = bisect_right(self._starts, position) - 1
        return self.families[number], position - self._starts[number]

    def spans(self) -> list[range]:
        """Return a range for each family, with the positions of its vignettes in the design."""
        return [range(*self._starts[n : n + 2]) for n in range(len(self.families))]

    def condition(self, position: int) -> Condition:
        """Return one vignette's id, family and levels. Nothing is rendered."""
        family, within = self.locate(position)
        cell = family.cells[within]
        return Condition(family.vignette_id(cell), family.name, family.space.params(cell))

    def conditions(self) -> Iterator[Condition]:
        """Yield every vignette's id, family and levels, without rendering any."""
        return (condition for family in self.families for condition in family.conditions())

    def vignettes(self) -> Iterator[Vignette]:
        """Yield every vignette, rendered."""
        return (self.vignette(family, cell) for family in self.families for cell in family.cells)

    def find(self, vignette_id: str) -> tuple[Family, Coordinates] | None:
        """Return the family and the cell of the vignette with this id, or `None`."""
        for family in self.families:
            if (position := family.find(vignette_id)) is not None:
                return family, family.cells[position]
        return None

    def options(self, vignette_id: str) -> dict[str, tuple[Option, ...]]:
        """Return the options of each order factor, as this vignette shows them."""
        found = self.find(vignette_id)
        return found[0].options(found[0].scope(found[1])) if found else {}


def _merged(of_families: Iterable[Mapping[str, Factor]]) -> dict[str, Factor]:
    """Return several families' factors, with those of one name merged into one."""
    factors: dict[str, Factor] = {}
    for own in of_families:
        for name, factor in own.items():
            if (first := factors.setdefault(name, factor)) is not factor:
                levels = {spelling(level): level for level in (*first.levels, *factor.levels)}
                factors[name] = structs.replace(first, levels=tuple(levels.values()))
    return factors


def load_design(study: Study, rules: CodeReader | None = None) -> Design:
    """Read the study's families. A study of imports alone has an empty design.

    `rules` reads the codes of an answer for the turns that depend on them.
    """
    families: dict[str, Family] = {}
    for path, spec in study.families():
        if first := families.get(spec.name.casefold()):
            raise InputError(
                f'the family "{spec.name}" is also defined by {first.path}',
                where=place(path, "name"),
                fix="List each file once, and give each family a name of its own.",
            )
        families[spec.name.casefold()] = Family(spec, path, study.spec.seed)
    return Design(study, list(families.values()), rules)


def require_vignettes(study: Study, design: Design) -> None:
    """Refuse a design with nothing to ask, or with more calls than a run can keep track of."""
    if not design.families:
        fix = 'List them above the first [table]: families = ["FILE.toml"].'
        raise InputError("the study has no families", where=study.path, fix=fix)
    if not len(design):
        where = design.families[0].path
        cause = "the design is empty: every cell is excluded"
        raise InputError(cause, where=where, fix="Loosen or remove an exclusion.")
    turns = sum(len(family) * len(family.outline.steps) for family in design.families)
    models, epochs = len(study.spec.models), study.spec.epochs
    if (calls := turns * models * epochs) > MAX_CALLS:
        sizes = counted(turns, "prompt"), counted(models, "model"), counted(epochs, "epoch")
        raise InputError(
            f"the plan has {calls:,} calls ({' x '.join(sizes)}), and the limit is {MAX_CALLS:,}",
            where=study.path,
            fix="Lower `epochs`, which can be raised later at no loss; or draw a `sample`.",
        )


def _level_numbers(family: Family, name: str) -> Numbers:
    """Return, for each cell, the index of its level of the factor `name`."""
    axis = family.axis_of(name)
    numbers = {level: number for number, level in enumerate(family.factors[name].levels)}
    by_point = [numbers[point.params[name]] for point in family.axes[axis].points]
    return np.array(by_point, dtype=np.min_scalar_type(len(numbers)))[family.cells.columns[axis]]


def level_counts(family: Family, name: str) -> dict[Level, int]:
    """Return how many of a family's vignettes have each level of a factor."""
    levels = family.factors[name].levels
    counts = np.bincount(_level_numbers(family, name), minlength=len(levels))
    return dict(zip(levels, counts.tolist(), strict=True))


def cross_counts(family: Family, first: str, second: str) -> Numbers:
    """Return a table that counts vignettes by the levels of two factors."""
    rows, columns = (len(family.factors[name].levels) for name in (first, second))
    row, column = (_level_numbers(family, name).astype(np.int64) for name in (first, second))
    return np.bincount(row * columns + column, minlength=rows * columns).reshape(rows, columns)


def write_manifest(
    design: Design, derived: Path, *, prompt_files: bool, each: Callable[[Vignette], None]
) -> Path:
    """Write `manifest.csv` and any prompt files, and return the manifest's path.

    Every vignette is rendered once and passed to `each`. If one fails, nothing is changed.
    """
    labels = dict.fromkeys(
        (name, label) for f in design.families for name in f.spec.orders for label in f.labels(name)
    )
    header = ["vignette_id", "family", *design.factors, "prompt_sha256"]
    header += [f"{name}.{label}" for name, label in labels]
    header += design.drawn_names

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
                *map(vignette.params.get, design.drawn_names),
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
    """Write a vignette's prompts as bytes, so that their SHA-256 is the manifest's."""
    name = vignette.vignette_id
    (folder / f"prompts/{name}.txt").write_bytes(vignette.prompt.encode())
    if vignette.system:
        (folder / f"turns/{name}.system.txt").write_bytes(vignette.system.encode())
    for turn, prompt in enumerate(vignette.prompts[1:], 1):
        (folder / f"turns/{name}.turn{turn}.txt").write_bytes(prompt.encode())


_MAX_SHOWN = 3


class FamilyCounts(Struct, frozen=True):
    """How many vignettes one family has, in all and by level.

    `grid` counts every combination of levels, and `levels` counts vignettes by factor and level.
    """

    name: str
    title: str
    vignettes: int
    grid: int
    sampled: bool
    turns: int
    levels: dict[str, dict[Level, int]]
    sample: Conversation | None = None  # with stand-in answers, where the prompts depend on them
    sets: int = 0  # of drawn options
    drawn: dict[str, dict[Level, int]] = {}  # the options of those sets, by factor and level


class Generated(Struct, frozen=True):
    """What `generate` wrote, and how many calls the study will make.

    `calls` counts every turn, for all models and epochs. Where turns react to answers, it is the
    most that there can be.
    """

    families: tuple[FamilyCounts, ...]
    vignettes: int
    models: int
    epochs: int
    calls: int
    manifest: Path
    prompts: Path | None
    warnings: tuple[str, ...]


def generate_design(
    design: Design, warnings: Sequence[Problem], on_progress: Callable[[int, int], None] | None
) -> Generated:
    """Write a checked design's files. `on_progress` is told the vignettes done, and their total."""
    study, prompt_files = design.study, len(design) <= MAX_PROMPT_FILES
    repeats = Repeats(design)

    def each(vignette: Vignette) -> None:
        repeats.add(vignette)
        if on_progress and len(repeats) % 500 == 0:
            on_progress(len(repeats), len(design))

    manifest = write_manifest(design, study.derived, prompt_files=prompt_files, each=each)
    families = tuple(_counts(design, family) for family in design.families)
    models, epochs = len(study.spec.models), study.spec.epochs
    return Generated(
        families=families,
        vignettes=len(design),
        models=models,
        epochs=epochs,
        calls=sum(family.vignettes * family.turns for family in families) * models * epochs,
        manifest=manifest,
        prompts=study.derived / "prompts" if prompt_files else None,
        warnings=(*map(str, warnings), *repeats.warnings()),
    )


class Repeats:
    """Finds vignettes that have the same prompts. `add` takes each in the design's order."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._hashes = array("q")
        self._reacting = {family.name for family in design.reacting}

    def __len__(self) -> int:
        return len(self._hashes)

    def add(self, vignette: Vignette) -> None:
        """Remember the next vignette's prompts by their hash."""
        is_sample = vignette.family in self._reacting
        texts = vignette.system, vignette.prompts
        self._hashes.append(hash(vignette.vignette_id if is_sample else texts))

    def warnings(self) -> Iterator[str]:
        """Yield a warning that names some vignettes with the same prompts, if there are any."""
        hashes = np.frombuffer(self._hashes, dtype=np.int64)
        order = hashes.argsort(kind="stable")
        again = np.flatnonzero(np.diff(hashes[order]) == 0)
        if not len(again):
            return
        earliest = again[order[again + 1].argsort()[:_MAX_SHOWN]]
        pairs = "; ".join(
            " and ".join(self.design.condition(int(n)).vignette_id for n in order[at : at + 2])
            for at in earliest
        )
        more = f"; and {len(again) - _MAX_SHOWN:,} more" if len(again) > _MAX_SHOWN else ""
        yield f"Some cells have the same prompt, and each is paid for: {pairs}{more}."


def _counts(design: Design, family: Family) -> FamilyCounts:
    """Return a family's counts, with a sample conversation if its turns react."""
    setups = [] if family.is_scripted else list(design.some_setups(family))
    return FamilyCounts(
        name=family.name,
        title=family.spec.title,
        vignettes=len(family),
        grid=family.space.size,
        sampled=len(family) == family.sample_size,
        turns=max((setup.max_calls for setup in setups), default=len(family.outline.steps)),
        sample=sample_conversation(setups[0]) if setups else None,
        levels={name: level_counts(family, name) for name in family.factors},
        sets=len(family.drawn.sets) if family.drawn else 0,
        drawn=family.drawn.level_counts() if family.drawn else {},
    )
