"""The calls that a study's specs ask for, in an order that is balanced wherever it stops.

It goes epoch by epoch, in a seeded shuffle within each. The very first cells are picked to spread
over every factor's levels, for pilots. All models share the order, so their pilots compare.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, repeat
from typing import cast

import numpy as np
from msgspec.structs import replace

from panoptes.core.errors import InputError
from panoptes.core.identity import model_hash, response_id, response_ids
from panoptes.core.models import ModelSpec
from panoptes.core.sources import Cell, Shortcuts, Source
from panoptes.core.vignettes import Vignette, spelling
from panoptes.generation.answers import Questions
from panoptes.generation.checks import preflight, some_setups
from panoptes.generation.conversations.match import Match
from panoptes.generation.conversations.scripted import Conversation, Turn
from panoptes.generation.conversations.setup import Setup
from panoptes.generation.design import Design, load_design, require_vignettes
from panoptes.generation.space import Numbers
from panoptes.generation.stops import planned_epochs
from panoptes.study.folder import Study, partner_name

_BLOCK = 1 << 14  # a small design's epochs are shuffled this many cells at a time
_OPENING = 64
_CANDIDATES = 512
_SETUPS_KEPT = 4096


class Shuffle:
    def __init__(self, design: Design, seed: int) -> None:
        self.design = design
        self.seed = seed % 2**64
        self._epochs_per_block = max(1, _BLOCK // len(design))
        self._block = lru_cache(maxsize=2)(self._shuffled_block)

    def cells(self, epochs: int) -> Iterator[tuple[int, list[int]]]:
        """Runs of positions in the design, each with its epoch."""
        opening = self._opening
        yield 0, opening
        for epoch in range(epochs):
            block, row = divmod(epoch, self._epochs_per_block)
            order = self._block(block)[row]
            for start in range(0, len(order), _BLOCK):
                run = order[start : start + _BLOCK]
                yield epoch, (run if epoch else run[~np.isin(run, opening)]).tolist()

    def _shuffled_block(self, block: int) -> Numbers:
        positions = np.arange(len(self.design), dtype=np.uint32)
        rows = np.tile(positions, (self._epochs_per_block, 1))
        np.random.default_rng([self.seed, 0, block]).permuted(rows, axis=1, out=rows)
        return rows

    @cached_property
    def _opening(self) -> list[int]:
        """Of some random cells, each time the one whose levels have been seen the least."""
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
        family, within = self.design.locate(position)
        params = family.space.params(family.cells[within])
        return [("family", family.name), *((k, spelling(level)) for k, level in params.items())]


def plan(
    study: Study, design: Design | None = None, up_to: Mapping[str, int] | None = None
) -> tuple[Source, ...]:
    """A source for each model; none for a study of imports alone. Spec errors are raised here.

    `up_to` names the models to plan for, each with its number of epochs.
    """
    if study.is_gateway or not (study.spec.families or study.spec.models):
        return ()
    design = load_design(study) if design is None else design
    require_vignettes(study, design)
    if not study.spec.models:
        fix = 'Add one, as in [models.demo] with model = "sim/demo".'
        raise InputError("the study has no models", where=study.path, fix=fix)
    cells, sources = _Cells(design), []
    for name, epochs in (planned_epochs(study) if up_to is None else up_to).items():
        model = study.spec.models[name]
        walk = partial(cells.walk, model, epochs)
        shortcuts = Shortcuts(partial(_ids, model, epochs, cells.questions, cells.shuffle), walk)
        source = Source(name, model, len(design) * epochs, walk, shortcuts=shortcuts)
        if design.reacting:
            read, fit = design.resources.images.read, partial(cells.some_matches, model)
            source = replace(source, shortcuts=None, read_image=read, must_fit=fit)
        sources.append(source)
    partners = (
        Source(partner_name(name), model, 0, ().__iter__, is_partner=True)
        for name, model in cells.partners.items()
    )
    return (*sources, *partners)


class _Cells:
    """Builds any model's cells. Making it renders enough of them to find the specs' faults."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self.shuffle = Shuffle(design, design.study.spec.seed)
        self.questions = Questions(self._scripted)
        self.partners: dict[str, ModelSpec] = {}
        self._setup = lru_cache(_SETUPS_KEPT)(self._new_setup)
        for position in preflight(design):
            if not self.questions[position]:
                seats = Match(self._setup(position), ModelSpec(""), 0).advance({}).setup.seats
                self.partners |= {s.played_by: s.partner for s in seats.values() if s.partner}

    def walk(
        self, model: ModelSpec, epochs: int, wanted: Iterable[int] | None = None
    ) -> Iterator[Cell]:
        asked, cells = model_hash(model), _cells(epochs, self.shuffle)
        for epoch, position in cells if wanted is None else compress(cells, wanted):
            if not (question := self.questions[position]):
                yield Match(self._setup(position), model, epoch)
                continue
            v, hashes = question.vignette, question.hashes
            turns = tuple(
                Turn(response_id(hashes[turn], asked, epoch, turn), prompt, v.schemas[turn])
                for turn, prompt in enumerate(v.prompts)
            )
            yield Conversation(model, turns, v.vignette_id, v.system, v.family, v.params, epoch)

    def some_matches(self, model: ModelSpec) -> Iterator[Match]:
        setups = (some_setups(self._design, family) for family in self._design.reacting)
        return (Match(setup, model, 0) for setup in chain.from_iterable(setups))

    def _scripted(self, position: int) -> Vignette | None:
        family, within = self._design.locate(position)
        return family.vignette(family.cells[within]) if family.is_scripted else None

    def _new_setup(self, position: int) -> Setup:
        family, within = self._design.locate(position)
        return self._design.setup(family, family.cells[within])


def _ids(
    model: ModelSpec, epochs: int, questions: Questions[int], shuffle: Shuffle
) -> Iterator[tuple[list[str], list[int]]]:
    asked = model_hash(model)
    for epoch, run in shuffle.cells(epochs):
        cells = [question.hashes for at in run if (question := questions[at])]
        turns = response_ids(chain.from_iterable(map(enumerate, cells)), asked, epoch)
        yield turns, list(map(len, cells))


def _cells(epochs: int, shuffle: Shuffle) -> Iterator[tuple[int, int]]:
    """Each cell's epoch, and its vignette's position in the design."""
    return chain.from_iterable(zip(repeat(epoch), run) for epoch, run in shuffle.cells(epochs))


def conversations(study: Study, design: Design | None = None) -> Iterator[Conversation]:
    """Every cell of a plan that is all scripted text, model by model."""
    cells = (source.cells() for source in plan(study, design))
    return cast("Iterator[Conversation]", chain.from_iterable(cells))
