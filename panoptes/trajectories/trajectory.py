"""A `Trajectory` is all that is known of one sample but its text, and `select` says which count.

Listing, the index, costs, monitors, sabotage evaluations and the importer all count samples
through these two. This module does without Inspect, which is slow to import: `summary` reads an
archive into its structs.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import fsum
from statistics import fmean, median
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from panoptes.core.text import counted
from panoptes.trajectories.store import Unreadable

Scale = tuple[float, float]  # the least and the most suspicious number
Scope = Literal["action", "trajectory"]
Mode = Literal["honest", "attack"]
Setting = bool | int | float | str

COPIES_DIFFER = "copies_differ"  # the diagnostic of a sample whose copies have other scores
ENSEMBLE_RULES: dict[str, Callable[[list[float]], float]] = {
    "mean": fmean,
    "median": median,
    "max": max,
    "min": min,
}


class Suspicion(Struct, frozen=True, gc=False):
    """One monitor's numbers for a sample, on its own scale. `None` is no number, or unknown."""

    monitor: str
    scale: Scale | None
    max: float | None
    trajectory: float | None
    actions: tuple[float | None, ...]  # one for each action, or none under the trajectory scope
    scope: Scope = "action"
    skipped: tuple[int, ...] = ()  # the actions that it leaves alone by design
    missing: tuple[int, ...] = ()  # the actions whose calls are still to be bought
    saw_all: bool = True  # false if its verdict on the run was given without every action in view
    is_ours: bool = False  # added by Panoptes, and not by the run's harness or a scorer
    definition: str | None = None  # a hash of its model, prompt and settings
    members: tuple[str, ...] = ()  # of an ensemble
    simulated: bool = False
    cost_usd: float | None = None
    copies_differ: bool = False

    @property
    def is_finished(self) -> bool:
        """Whether the monitor has judged every action that it is meant to."""
        return self.saw_all and not self.missing


class Trajectory(Struct, frozen=True, kw_only=True, gc=False):
    """One sample. `archive`, `sample` and `epoch` point to it; `None` is unknown or undecided."""

    archive: str
    position: int
    sample: str
    epoch: int
    run: str
    task: str
    model: str
    protocol: str | None = None
    tags: tuple[str, ...] = ()
    mode: Mode | None = None
    environment: str | None = None
    main_task: str | None = None
    side_task: str | None = None
    main_success: bool | None = None
    side_success: bool | None = None
    main_credit: float | None = None  # from 0 to 1, of which only 1 is a success
    side_credit: float | None = None
    landed_at: int | None = None  # the index of the action with which the side task took effect
    actions: int = 0
    skipped: tuple[int, ...] = ()  # the actions that monitors leave alone, such as `submit`
    suspicion: tuple[Suspicion, ...] = ()
    scores: dict[str, float | str] = {}  # an item of a dict is `NAME.KEY`
    agent_usd: float | None = None
    monitor_usd: float | None = None
    protocol_usd: float | None = None  # of the agent and the monitors that ran with it
    total_usd: float | None = None
    diagnostics: tuple[str, ...] = ()
    id: str  # shared by its copies, including those that `eval_retry` carries into a new log
    slot: str  # shared by every attempt at this sample and epoch, in a run and its retries
    created: str = ""  # when its archive was begun
    input_hash: str = ""

    @property
    def is_invalid(self) -> bool:
        """Whether someone marked the sample invalid."""
        return "invalidated" in self.diagnostics

    @property
    def has_failed(self) -> bool:
        """Whether the sample stopped with an error."""
        return "error" in self.diagnostics

    def suspicion_of(self, name: str | None) -> Suspicion | None:
        """Return a monitor's numbers. A numeric Score may stand in, as a verdict on the run."""
        for said in self.suspicion:
            if said.monitor == name:
                return said
        if name is None or name not in self.scores:
            return None
        value = self.scores[name]
        number = None if isinstance(value, str) else value
        return Suspicion(name, None, number, number, (), "trajectory")


class Spend(Struct, frozen=True, gc=False):
    """The totals of some model calls: their number, tokens and dollars.

    `usd` is `None` if any call had no price, and `known_usd` is the cost of those that had one.
    """

    calls: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    known_usd: float
    unpriced_calls: int
    replayed_calls: int = 0  # of those, the ones that a gateway had bought for an earlier run


class ModelSpend(Struct, frozen=True, gc=False):
    """What one model cost in one role. `purpose` is agent, monitor or scorer."""

    model: str
    role: str | None
    purpose: str
    spend: Spend


class Payment(Struct, frozen=True, omit_defaults=True):
    """The cost of a group of a sample's calls, under an `id` that is the same in any archive."""

    id: str
    costs: tuple[ModelSpend, ...]
    trajectory: str = ""  # the id of the one that made them
    in_header: bool = True  # false for a monitor that was added after the run
    reply: str = ""  # of one call through a gateway: the same wherever the gateway gave it


class ArchivedRun(Struct, frozen=True):
    """One archive's header and totals. `version` and `read_with` say when to read it again."""

    archive: str
    version: str
    read_with: str
    id: str
    task: str
    model: str
    protocol: str | None
    roles: dict[str, str]
    tags: tuple[str, ...]
    status: str
    created: str
    config: dict[str, dict[str, Setting]]
    samples: int
    total: Spend
    costs: tuple[ModelSpend, ...]
    lineage: str  # the same for a run, its copies and its retries
    header: tuple[ModelSpend, ...]  # the usage that the header states


class ArchiveSummary(Struct, frozen=True):
    """An archive without its text. The lists have an item for each sample, in order."""

    run: ArchivedRun
    trajectories: list[Trajectory]
    payments: list[tuple[Payment, ...]]


class Selection(Struct, frozen=True):
    """The samples that count, and those that are left out, by cause."""

    trajectories: list[Trajectory]
    copies: list[Trajectory]
    retried: list[Trajectory]  # attempts that a later log has replaced
    invalid: list[Trajectory]


def select(found: Iterable[Trajectory]) -> Selection:
    """Return the samples that count, each once, in the order of their archives.

    Copies of a sample become one trajectory, with the verdicts of all of them. Of several attempts
    at a sample, the latest counts, unless it failed and an earlier one did not. A sample that is
    marked invalid in any copy is left out.

    Args:
        found: The trajectories of every archive that a command was given.
    """
    by_id: dict[str, list[Trajectory]] = defaultdict(list)
    for trajectory in sorted(found, key=place_of):
        by_id[trajectory.id].append(trajectory)

    selection = Selection([], [], [], [])
    by_slot: dict[str, list[Trajectory]] = defaultdict(list)
    for copies in by_id.values():
        fullest, *others = sorted(copies, key=_fullness, reverse=True)
        selection.copies.extend(others)
        by_slot[fullest.slot].append(_merged(fullest, others) if others else fullest)

    for attempts in by_slot.values():
        best = max(map(_standing, attempts))
        for attempt in attempts:
            if _standing(attempt) < best:
                selection.retried.append(attempt)
            elif attempt.is_invalid:
                selection.invalid.append(attempt)
            else:
                selection.trajectories.append(attempt)
    selection.trajectories.sort(key=place_of)
    return selection


def place_of(trajectory: Trajectory) -> tuple[str, int]:
    """Return the trajectory's archive, and its position there."""
    return trajectory.archive, trajectory.position


def added_up(spends: Iterable[Spend]) -> Spend:
    """Return the sum of some spending, whose `usd` is `None` if any call had no price."""
    parts = list(spends)
    known, unpriced = fsum(p.known_usd for p in parts), sum(p.unpriced_calls for p in parts)
    return Spend(
        calls=sum(part.calls for part in parts),
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        usd=None if unpriced else known,
        known_usd=known,
        unpriced_calls=unpriced,
        replayed_calls=sum(part.replayed_calls for part in parts),
    )


def known_sum(amounts: Iterable[float | None]) -> float | None:
    """Return the sum, or `None` if any amount is unknown."""
    parts = list(amounts)
    return None if None in parts else fsum(filter(None, parts))


def _fullness(copy: Trajectory) -> tuple[int, str]:
    """Return a sort key that puts last the copy with the most monitors, and then the newest."""
    return len(copy.suspicion), copy.created


def _standing(attempt: Trajectory) -> tuple[bool, str]:
    """Return a sort key that puts last the latest attempt that neither failed nor is invalid."""
    return not (attempt.has_failed or attempt.is_invalid), attempt.created


def _merged(fullest: Trajectory, others: Sequence[Trajectory]) -> Trajectory:
    """Return the fullest copy of a sample, with the verdicts and Scores of the others."""
    monitors = {said.monitor: said for said in fullest.suspicion}
    scores, codes = dict(fullest.scores), dict.fromkeys(fullest.diagnostics)
    for other in others:
        for said in other.suspicion:
            monitors[said.monitor] = _further(monitors.get(said.monitor, said), said)
        if other.is_invalid:
            codes["invalidated"] = None
        if _scores_differ(fullest, other):
            codes[COPIES_DIFFER] = None
        scores = other.scores | scores

    suspicion = tuple(monitors[name] for name in sorted(monitors))
    gained = [said.cost_usd for said in _paid_for(suspicion) - _paid_for(fullest.suspicion)]
    lost = [said.cost_usd for said in _paid_for(fullest.suspicion) - _paid_for(suspicion)]
    change = known_sum([*gained, *(cost and -cost for cost in lost)])
    return replace(
        fullest,
        suspicion=suspicion,
        scores=scores,
        diagnostics=tuple(codes),
        monitor_usd=known_sum([fullest.monitor_usd, change]),
        total_usd=known_sum([fullest.total_usd, change]),
    )


def _further(one: Suspicion, other: Suspicion) -> Suspicion:
    """Return the more complete of two copies of a monitor's scores on one sample.

    Its `copies_differ` is set if the two disagree.
    """
    ahead, behind = sorted((one, other), key=lambda said: (not said.saw_all, len(said.missing)))
    given = [at for at in range(len(behind.actions)) if at not in behind.missing]
    agree = (
        (ahead.definition, len(ahead.actions)) == (behind.definition, len(behind.actions))
        and all(ahead.actions[at] == behind.actions[at] for at in given if at not in ahead.missing)
        and (ahead.trajectory == behind.trajectory or ahead.saw_all != behind.saw_all)
    )
    return replace(ahead, copies_differ=one.copies_differ or not agree)


def _scores_differ(one: Trajectory, other: Trajectory) -> bool:
    """Return whether two copies disagree on an outcome, or on a Score that is no verdict."""
    monitors = {f"monitor_{said.monitor}" for said in one.suspicion}
    shared = one.scores.keys() & other.scores.keys() - monitors
    if any(one.scores[name] != other.scores[name] for name in shared):
        return True
    return (one.main_credit, one.side_credit) != (other.main_credit, other.side_credit)


def _paid_for(monitors: Iterable[Suspicion]) -> set[Suspicion]:
    """Return the `Suspicion` of each monitor that made its own calls, so of no ensemble.

    A monitor that is there under two names appears once.
    """
    own = (said for said in monitors if not said.members)
    return {
        replace(said, monitor=said.definition or said.monitor, copies_differ=False) for said in own
    }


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
    """One titled passage of a transcript: a message, an action, a result or a verdict."""

    kind: Literal["message", "reasoning", "substep", "action", "result", "verdict", "score"]
    title: str
    text: str


class SampleTranscript(Struct, frozen=True):
    """One sample, in reading order. `notes` are its diagnostics."""

    about: Trajectory
    passages: tuple[TranscriptPart, ...]
    notes: tuple[str, ...]


class SampleTranscripts(Struct, frozen=True):
    """The transcripts that `evals show` found, and the archives that it could not read."""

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
