"""Which vignettes to render before any call, so that a template's faults cost nothing."""

from collections.abc import Iterator

import numpy as np

from panoptes.generation.design import Design
from panoptes.generation.family import Family

ALL_UP_TO = 25_000


def rehearse(design: Design) -> Iterator[int]:
    """Positions in the design: all of a family's, or of a very large one those that tell most."""
    for family, span in zip(design.families, design.spans(), strict=True):
        yield from (span[position] for position in telling_cells(family))


def telling_cells(family: Family) -> list[int]:
    """The largest cell, a cell for each level and table row, and a random spread of the others.

    The spread all but surely holds every pair and triple of the levels of small factors.
    """
    if not len(family):
        return []
    sizes = np.zeros(len(family), dtype=np.float32)
    for axis, column in zip(family.axes, family.cells.columns, strict=True):
        sizes += np.array([point.size for point in axis.points], dtype=np.float32)[column]
    positions = [int(sizes.argmax())]
    if len(family) <= ALL_UP_TO:
        return [*positions, *range(len(family))]
    positions += np.random.default_rng(0).integers(len(family), size=ALL_UP_TO // 2).tolist()
    for axis, column in zip(family.axes, family.cells.columns, strict=True):
        some_cell = np.full(len(axis.points), positions[0], dtype=np.uint32)
        some_cell[column] = np.arange(len(family), dtype=np.uint32)
        positions += some_cell.tolist()
    return list(dict.fromkeys(positions))
