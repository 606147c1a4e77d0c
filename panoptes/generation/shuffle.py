"""The order in which cells are bought, such that a sweep that stops early is still an experiment.

It goes epoch by epoch, in a seeded shuffle within each. The very first cells are picked to spread
over every factor's levels, for pilots. All models share the order, so their pilots compare.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np

from panoptes.core.vignettes import spelling
from panoptes.generation.design import Design
from panoptes.generation.space import Numbers

_BLOCK = 1 << 14  # a small design's epochs are shuffled this many cells at a time
_OPENING = 64
_CANDIDATES = 512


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
