"""Telling a caller how far a slow job has come."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

OnProgress = Callable[[int, int], None]  # done, and out of how many


def quietly(done: int, total: int) -> None:
    """The `OnProgress` of a caller who shows none."""


def tracked(items: Sequence[T], on_progress: OnProgress) -> Iterator[T]:
    """Each item in turn, counted from 0 up to all of them."""
    for done, item in enumerate(items):
        on_progress(done, len(items))
        yield item
    on_progress(len(items), len(items))
