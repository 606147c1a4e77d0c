"""The calls that a study's specs ask for, in an order that is balanced wherever it stops.

It goes epoch by epoch, in a seeded shuffle within each. The very first cells are picked to spread
over every factor's levels, for pilots. All models share the order, so their pilots compare.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from itertools import chain, compress, pairwise

import jinja2
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint, model_hash, question_hash, response_id
from panoptes.core.sources import Cell, Shortcuts, Source
from panoptes.core.vignettes import Vignette, spelling
from panoptes.generation.conversation import ConversationCell
from panoptes.generation.design import Design, load_design, require_vignettes
from panoptes.generation.history import PlannedTurn, ScriptedCell
from panoptes.generation.setup import Setup
from panoptes.generation.space import Numbers
from panoptes.generation.stops import planned_epochs
from panoptes.study.cache import ArrayCache
from panoptes.study.folder import Study, partner_name

MIN_CACHED_CELLS = 4096  # the ids of fewer are worked out in less time than they are read
_BLOCK = 1 << 14  # a small design's epochs are shuffled this many cells at a time
_FIRST_STRETCH, _STRETCH = 1 << 9, 1 << 16
_OPENING = 64
_CANDIDATES = 512
_SETUPS_KEPT = 4096
_MAX_QUESTION_BYTES = 48_000_000


class Stretch(Struct, frozen=True):
    """Some consecutive cells of a plan: the epoch of each, and its vignette's position."""

    epochs: Numbers
    positions: Numbers

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return zip(self.epochs.tolist(), self.positions.tolist(), strict=True)


class Shuffle:
    """The order in which a design's cells are bought."""

    def __init__(self, design: Design, seed: int) -> None:
        self.design = design
        self.seed = seed % 2**64
        self._epochs_per_block = max(1, _BLOCK // len(design))
        self._block = lru_cache(maxsize=2)(self._shuffled_block)

    def stretches(self, epochs: int, first: int = 0) -> Iterator[Stretch]:
        """Yield the cells of the epochs from `first` up to `epochs`, in order."""
        size = self._epochs_per_block
        for block in range(first // size, -(-epochs // size)):
            wanted = range(max(first, block * size), min(epochs, (block + 1) * size))
            rows = self._block(block)[wanted.start % size :][: len(wanted)]
            positions = rows.ravel()
            epoch = np.array(wanted, dtype=np.uint32).repeat(len(self.design))
            cuts = {*range(0, len(positions), _STRETCH), len(positions)}
            if not block:  # a short stretch first, which is all that a pilot needs
                cuts.add(min(_FIRST_STRETCH, len(positions)))
            for start, end in pairwise(sorted(cuts)):
                yield Stretch(epoch[start:end], positions[start:end])

    def _shuffled_block(self, block: int) -> Numbers:
        """Return the order of the vignettes in each epoch of one block, a row for each."""
        positions = np.arange(len(self.design), dtype=np.uint32)
        rows = np.tile(positions, (self._epochs_per_block, 1))
        np.random.default_rng([self.seed, 0, block]).permuted(rows, axis=1, out=rows)
        if not block:
            is_opening = np.zeros(len(self.design), np.bool_)
            is_opening[self._opening] = True
            rows[0] = np.concatenate([self._opening, rows[0][~is_opening[rows[0]]]])
        return rows

    @cached_property
    def _opening(self) -> list[int]:
        """The positions of the vignettes to buy first, picked to cover many levels early."""
        random = np.random.default_rng([self.seed, 1])
        drawn = [
            span[within]
            for span in self.design.spans()
            for within in random.choice(len(span), min(len(span), _CANDIDATES), replace=False)
        ]
        candidates = {position: self._levels(position) for position in drawn}
        unseen = {level: 1.0 for levels in candidates.values() for level in levels}
        opening: list[int] = []

        def novelty(position: int) -> float:
            levels = candidates[position]
            return sum(map(unseen.__getitem__, levels)) / len(levels)

        while candidates and len(opening) < _OPENING:
            opening.append(max(candidates, key=novelty))
            for level in candidates.pop(opening[-1]):
                unseen[level] /= 8
        return opening

    def _levels(self, position: int) -> list[tuple[str, str]]:
        """Return the family and the levels of the vignette at `position`."""
        family, within = self.design.locate(position)
        params = family.space.params(family.cells[within])
        return [("family", family.name), *((k, spelling(level)) for k, level in params.items())]


class Question(Struct, frozen=True):
    """A scripted vignette, with the hash of what is asked up to each of its turns."""

    vignette: Vignette
    hashes: tuple[str, ...]


class _Questions(dict[int, Question | None]):
    """Renders and hashes each vignette once for all models and epochs, while memory allows.

    When full it evicts nothing: cells come in a shuffle, so no policy would hit more often.
    """

    def __init__(self, render: Callable[[int], Vignette | None]) -> None:
        self._render = render
        self._room = _MAX_QUESTION_BYTES

    def __missing__(self, position: int) -> Question | None:
        vignette = self._render(position)
        question = _hashed(vignette) if vignette else None
        if self._room > 0:
            self[position] = question
            self._room -= _bytes(vignette) if vignette else 200
        return question


def _hashed(vignette: Vignette) -> Question:
    """Return a vignette with the hash of what is asked up to each of its turns."""
    asked = vignette.vignette_id, vignette.system
    hashes = [
        question_hash(*asked, vignette.prompts[:turns], vignette.schemas[:turns])
        for turns in range(1, len(vignette.prompts) + 1)
    ]
    return Question(vignette, tuple(hashes))


def _bytes(vignette: Vignette) -> int:
    """Return roughly the memory that a cached vignette takes."""
    options = [option.text for shown in vignette.options.values() for option in shown]
    texts = (vignette.system or "", *vignette.prompts, *options)
    return 600 + 40 * len(vignette.params) + sum(150 + text.__sizeof__() for text in texts)


class Plan:
    """Builds any model's cells from a design that has some vignettes.

    The ids of a long plan are kept under `derived/`, unless it is not the study's own.
    """

    def __init__(self, design: Design, *, is_cached: bool = True) -> None:
        self.design = design
        self.shuffle = Shuffle(design, design.study.spec.seed)
        self._questions = _Questions(self._scripted)
        self._setup = lru_cache(_SETUPS_KEPT)(self._new_setup)
        self._cache = ArrayCache(design.study.root, "plan", _wording_hash(design))
        self._is_cached = is_cached

    def source(self, name: str, epochs: int, *, first: int = 0) -> Source:
        """Return the cells of the model called `name`, in the epochs from `first` to `epochs`."""
        design, model = self.design, self.design.study.spec.models[name]
        walk = partial(self._walk, model, epochs, first)
        source = Source(name, model, len(design) * (epochs - first), walk, epochs=epochs - first)
        if design.reacting:
            read, some = design.resources.images.read, partial(self._with_images, model)
            return replace(source, read_image=read, with_images=some)
        return replace(source, shortcuts=Shortcuts(partial(self._ids, model, epochs, first), walk))

    def partners(self) -> Iterator[Source]:
        """Yield an empty `Source` for each model that plays a seat but is not under study there."""
        if not self.design.reacting:
            return
        models: dict[str, ModelSpec] = {}
        for position in self.design.preflight():
            if not self._questions[position]:
                seats = self.conversation(ModelSpec(""), 0, position).advance({}).setup.seats
                models |= {seat.played_by: seat.partner for seat in seats.values() if seat.partner}
        for name, model in models.items():
            yield Source(partner_name(name), model, 0, ().__iter__, is_partner=True)

    def conversation(self, model: ModelSpec, epoch: int, position: int) -> ConversationCell:
        """Return the cell of a vignette whose turns depend on answers."""
        return ConversationCell(self._setup(position), model, epoch)

    def _walk(
        self, model: ModelSpec, epochs: int, first: int, wanted: Iterable[int] | None = None
    ) -> Iterator[Cell]:
        """Yield a model's cells in the plan's order. `wanted` has a true or false for each cell."""
        asked, cells = model_hash(model), chain.from_iterable(self.shuffle.stretches(epochs, first))
        for epoch, position in cells if wanted is None else compress(cells, wanted):
            if not (question := self._questions[position]):
                yield self.conversation(model, epoch, position)
                continue
            v, hashes = question.vignette, question.hashes
            turns = tuple(
                PlannedTurn(response_id(hashes[turn], asked, epoch, turn), prompt, v.schemas[turn])
                for turn, prompt in enumerate(v.prompts)
            )
            yield ScriptedCell(model, turns, v.vignette_id, v.system, v.family, v.params, epoch)

    def _ids(
        self, model: ModelSpec, epochs: int, first: int
    ) -> Iterator[tuple[NDArray[np.bytes_], NDArray[np.int64]]]:
        """Yield two arrays for each block of cells: response ids, and each cell's turn count."""
        asked, spans = model_hash(model), self.design.spans()
        turns = np.array([len(family.outline.steps) for family in self.design.families])
        for stretch in self.shuffle.stretches(epochs, first):
            families = np.searchsorted([span.stop for span in spans], stretch.positions, "right")
            yield self._stored_ids(asked, stretch), turns[families]

    def _stored_ids(self, model: str, stretch: Stretch) -> NDArray[np.bytes_]:
        """Return a stretch's response ids, from the cache on disk if it is long."""
        if len(stretch.positions) < MIN_CACHED_CELLS or not self._is_cached:
            return self._new_ids(model, stretch)
        cells = stretch.epochs.tobytes() + stretch.positions.tobytes()
        name = sha256(model.encode() + cells).hexdigest()[:32]
        if (stored := self._cache.read(name)) is None:
            self._cache.write(name, stored := {"ids": self._new_ids(model, stretch)})
        return stored["ids"]

    def _new_ids(self, model: str, stretch: Stretch) -> NDArray[np.bytes_]:
        """Work out the response id of each turn of a stretch's cells."""
        ids = [
            response_id(asked, model, epoch, turn)
            for epoch, position in stretch
            if (question := self._questions[position])
            for turn, asked in enumerate(question.hashes)
        ]
        return np.array(ids, dtype=np.bytes_)

    def _with_images(self, model: ModelSpec) -> Iterator[ConversationCell]:
        """Yield an example cell of this model for each distinct use of images in the design."""
        return (ConversationCell(setup, model, 0) for setup in self._setups_with_images)

    @cached_property
    def _setups_with_images(self) -> list[Setup]:
        """One example `Setup` for each distinct sequence of players and the images shown them."""
        families = (each for each in self.design.reacting if any(each.outline.images()))
        setups = (self.design.setup(family, cell) for family in families for cell in family.cells)
        distinct = {
            tuple((p.seat.played_by, p.images) for turn in setup.turns for p in turn.prompts): setup
            for setup in setups
        }
        return list(distinct.values())

    def _scripted(self, position: int) -> Vignette | None:
        """Return the vignette at `position`, or `None` if its prompts depend on answers."""
        family, within = self.design.locate(position)
        return family.vignette(family.cells[within]) if family.is_scripted else None

    def _new_setup(self, position: int) -> Setup:
        """Return the seats and turns of the vignette at `position`."""
        family, within = self.design.locate(position)
        return self.design.setup(family, family.cells[within])


def _wording_hash(design: Design) -> str:
    """Return a hash of everything that decides the words of the vignette at each position."""
    study, digest = design.study, sha256()
    for family in design.families:
        parts = [path.read_bytes() for path in study.files_of(family.path, family.spec)]
        parts += [repr(template.tree).encode() for template in family.outline.templates()]
        parts.append(repr(family.spec).encode())
        parts += [column.tobytes() for column in family.cells.columns]
        for part in parts:
            digest.update(sha256(part).digest())
    return fingerprint(digest.hexdigest(), study.spec.seed, jinja2.__version__)


def plan(
    study: Study, design: Design | None = None, up_to: Mapping[str, int] | None = None
) -> tuple[Source, ...]:
    """Return a source for each model, and none for a study of imports.

    `up_to` names the models to plan for, each with its number of epochs.
    """
    if study.is_gateway or not (study.spec.families or study.spec.models):
        return ()
    design = load_design(study) if design is None else design
    require_vignettes(study, design)
    if not study.spec.models:
        fix = 'Add one, as in [models.demo] with model = "sim/demo".'
        raise InputError("the study has no models", where=study.path, fix=fix)
    cells, epochs = Plan(design), planned_epochs(study) if up_to is None else up_to
    return (*(cells.source(name, epochs[name]) for name in epochs), *cells.partners())
