"""What the commands over archives return. Inspect is slow to import, and these do without it."""

from typing import Literal

from msgspec import Struct

from panoptes.trajectories.index.documents import Trajectory
from panoptes.trajectories.storage.locations import Unreadable


class Sealed(Struct, frozen=True):
    """`left_alone` are archives that could not be replaced without the risk of a loss."""

    folder: str
    answers: int
    written: tuple[str, ...]
    unchanged: int
    left_alone: tuple[Unreadable, ...]


class Indexed(Struct, frozen=True):
    """Counts of archives, and of the samples in those that were added or changed."""

    added: int
    changed: int
    removed: int
    unchanged: int
    samples: int
    unreadable: tuple[Unreadable, ...]


class Passage(Struct, frozen=True):
    kind: Literal["message", "reasoning", "substep", "action", "result", "verdict"]
    title: str
    text: str


class Transcript(Struct, frozen=True):
    """One sample, in reading order. `notes` are its diagnostics."""

    about: Trajectory
    passages: tuple[Passage, ...]
    notes: tuple[str, ...]


class Transcripts(Struct, frozen=True):
    transcripts: tuple[Transcript, ...]
    unreadable: tuple[Unreadable, ...]
