"""A seeded, balanced sample of a space that may be too large to enumerate.

The draws form one endless sequence, of which a sample is the start: so a larger sample keeps the
cells of a smaller one. Only `Random.random` is used, whose stream Python promises to keep.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import mul
from random import Random

Cell = tuple[int, ...]

_STRICT_TRIES = 8
_EASING_TRIES = 16


class _Deck:
    """The points of one axis. It offers only those that have been drawn the least."""

    def __init__(self, points: Sequence[int], random: Callable[[], float]) -> None:
        self.points, self.random = points, random
        self.counts = dict.fromkeys(points, 0)
        self.least = 0
        self.left = list(points)

    def least_drawn(self) -> int:
        left, counts = self.left, self.counts
        while True:
            if not left:
                self.least = least = min(counts.values())
                left += [point for point in self.points if counts[point] == least]
            index = int(self.random() * len(left))
            if counts[point := left[index]] == self.least:
                return point
            left[index] = left[-1]
            left.pop()

    def any(self) -> int:
        return self.points[int(self.random() * len(self.points))]


def draws(
    choices: Sequence[Sequence[int]],
    order: Sequence[int],
    is_valid: Callable[[Cell], bool] | None,
    seed: int,
    patience: int,
) -> Iterator[Cell]:
    """Distinct valid cells, of which every prefix is as even over each axis as validity allows.

    Axes take their turns at the random stream in `order`. The cells end when one draw has
    failed `patience` times.
    """
    random = Random(f"sample:{seed}").random
    decks = [_Deck(choices[axis], random) for axis in order]
    places = [order.index(axis) for axis in range(len(order))]
    strides = list(accumulate((max(points) + 1 for points in choices), mul, initial=1))
    seen: set[int] = set()  # each cell as one number, which takes a third of the memory
    while True:
        for attempt in range(patience):
            if attempt < _STRICT_TRIES:
                picks = [deck.least_drawn() for deck in decks]
            else:  # the even choices are taken or excluded: let more and more axes go
                ease = (attempt + 1 - _STRICT_TRIES) / _EASING_TRIES
                picks = [deck.any() if random() < ease else deck.least_drawn() for deck in decks]
            cell = tuple(map(picks.__getitem__, places))
            number = sum(map(mul, cell, strides))
            if number not in seen and (is_valid is None or is_valid(cell)):
                break
        else:
            return
        seen.add(number)
        for deck, point in zip(decks, picks, strict=True):
            deck.counts[point] += 1
        yield cell
