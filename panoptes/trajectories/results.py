"""What the commands over archives return, and how they report progress.

Inspect is slow to import, and this module does without it.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from panoptes.core.text import counted
from panoptes.trajectories.store import Unreadable
from panoptes.trajectories.trajectory import Selection, Trajectory

# By the code of a sample's diagnostic.
GAP_WARNINGS = {
    "left_out_calls": "Tool calls ran that are not the agent's actions, so no monitor sees them",
    "unseen_actions": "A verdict on the whole run was given without all of its actions in view "
    "(`panoptes evals monitor --replace` asks again)",
}


def gap_warnings(samples: Mapping[str, int]) -> list[str]:
    """Return a warning for each diagnostic in `samples`, which counts those that have it."""
    return [
        f"{warning}: {counted(samples[code], 'sample')}. `panoptes evals show` has a note on each."
        for code, warning in GAP_WARNINGS.items()
        if samples.get(code)
    ]


def left_out_warnings(selection: Selection) -> list[str]:
    """Return a line for each cause for which `select` left samples out."""
    causes = {
        "marked invalid": selection.invalid,
        "attempts that were retried": selection.retried,
        "copies, whose verdicts count once": selection.copies,
    }
    return [
        f"Left out, being {cause}: {counted(len(samples), 'sample')}."
        for cause, samples in causes.items()
        if samples
    ]


class Sealed(Struct, frozen=True):
    """What `seal` wrote. `left_alone` are archives that hold something found nowhere else."""

    folder: str
    answers: int
    written: tuple[str, ...]
    unchanged: int
    left_alone: tuple[Unreadable, ...]
    warnings: tuple[str, ...] = ()


class Indexed(Struct, frozen=True):
    """Counts of archives, and of the samples in those that were added or changed."""

    added: int
    changed: int
    removed: int
    unchanged: int
    samples: int
    unreadable: tuple[Unreadable, ...]


class TranscriptPart(Struct, frozen=True):
    kind: Literal["message", "reasoning", "substep", "action", "result", "verdict", "score"]
    title: str
    text: str


class SampleTranscript(Struct, frozen=True):
    """One sample, in reading order. `notes` are its diagnostics."""

    about: Trajectory
    passages: tuple[TranscriptPart, ...]
    notes: tuple[str, ...]


class SampleTranscripts(Struct, frozen=True):
    transcripts: tuple[SampleTranscript, ...]
    unreadable: tuple[Unreadable, ...]


class VerdictTally(Struct, frozen=True):
    """One monitor's or ensemble's verdicts in the archives, new and old. `None` is unknown."""

    scored: int = 0
    unscored: dict[str, int] = {}  # NOANSWER verdicts, by reason
    missing: int = 0  # calls that failed or were not made; the next run buys them
    idle_samples: int = 0  # samples with no action, or only ones that the monitor skips
    simulated: int = 0
    cost_usd: float | None = 0.0

    def __add__(self, other: "VerdictTally") -> "VerdictTally":
        mine, theirs = self.cost_usd, other.cost_usd
        return VerdictTally(
            self.scored + other.scored,
            dict(Counter(self.unscored) + Counter(other.unscored)),
            self.missing + other.missing,
            self.idle_samples + other.idle_samples,
            self.simulated + other.simulated,
            None if mine is None or theirs is None else mine + theirs,
        )
