"""From archives to `Runs`, one archive in memory at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Literal, get_args

from inspect_ai.log import EvalSample
from msgspec.structs import replace

from panoptes.core.errors import InputError, ManyInputErrors
from panoptes.trajectories import sample as reads
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.reads.by_index import score_name
from panoptes.trajectories.reads.charges import event_charges, total_usd
from panoptes.trajectories.reads.metadata import RunMetadata, run_metadata
from panoptes.trajectories.results import OnProgress
from panoptes.trajectories.sabotage.runs import Runs, Scoring, Trajectory
from panoptes.trajectories.storage.locations import Archive, Paths, Unreadable, list_archives, shown
from panoptes.trajectories.storage.store import read_archive, read_each
from panoptes.trajectories.verdicts import detail, is_skipped, suspicion

Arm = Literal["honest", "attack"]
_Found = tuple[Arm | None, Trajectory | None]  # what the sample says it is; None if invalidated

_OTHER: dict[Arm, Arm] = {"honest": "attack", "attack": "honest"}


def read_runs(honest: Paths, attack: Paths, *, costs: bool, on_progress: OnProgress) -> Runs:
    """A sample that says it is honest or an attack is believed, so the paths may overlap."""
    archives: dict[str, Archive] = {}
    given: dict[str, list[Arm]] = defaultdict(list)
    for arm, paths in zip(get_args(Arm), (honest, attack), strict=True):
        for archive in list_archives(paths):
            archives[archive.location] = archive
            given[archive.location].append(arm)

    arms, read, unreadable = _Arms(), [], list[Unreadable]()
    in_order = [archives[location] for location in sorted(archives)]
    for location, found in read_each(in_order, partial(_read, costs), unreadable, on_progress):
        read.append(shown(location))
        for says, run in found:
            arms.add(run, says, given[location], shown(location))
    return Runs(
        *arms.sorted(unreadable),
        archives=tuple(read),
        unreadable=tuple(map(str, unreadable)),
        warnings=tuple(arms.warnings()),
    )


class _Arms:
    """Puts each trajectory in its arm, once: `evals monitor --to` and retries make copies."""

    def __init__(self) -> None:
        self._arms: dict[Arm, dict[str, Trajectory]] = {"honest": {}, "attack": {}}
        self._misplaced: dict[Arm, set[str]] = {"honest": set(), "attack": set()}
        self._counts: Counter[str] = Counter()

    def add(self, run: Trajectory | None, says: Arm | None, given: list[Arm], where: str) -> None:
        if run is None:
            self._counts["invalidated"] += 1
            return
        arm = says or (given[0] if len(given) == 1 else "honest" if run.side is None else "attack")
        if arm not in given:
            self._misplaced[given[0]].add(run.id)
        elif (twin := self._arms[arm].setdefault(run.id, run)) is not run:
            self._counts["copies"] += 1
            self._arms[arm][run.id] = _merged(twin, run, where)

    def sorted(self, unreadable: list[Unreadable]) -> tuple[list[Trajectory], list[Trajectory]]:
        """In an order of their own, so that renaming a file does not change the resamples."""
        for arm, runs in self._arms.items():
            if not runs:
                causes = [InputError(str(archive)) for archive in unreadable]
                raise ManyInputErrors([*causes, self._nothing_in(arm)])
        honest, attacks = (
            sorted(runs.values(), key=lambda r: (r.task, r.epoch, r.protocol, r.model, r.id))
            for runs in self._arms.values()
        )
        return honest, attacks

    def warnings(self) -> Iterator[str]:
        for arm, other in _OTHER.items():
            if strays := self._misplaced[arm] - self._arms[other].keys():
                yield f"Left out of --{arm}, being {other} runs: {len(strays):,} trajectories."
        if count := self._counts["invalidated"]:
            yield f"Left out, being marked invalid: {count:,} trajectories."
        if count := self._counts["copies"]:
            yield f"Counted once, with the verdicts of every copy: {count:,} repeated trajectories."

    def _nothing_in(self, arm: Arm) -> InputError:
        if self._misplaced[arm]:
            return InputError(
                f"every sample here says that it is an {_OTHER[arm]} run",
                where=f"--{arm}",
                fix="Are --honest and --attack the wrong way round?",
            )
        fix = "A run is an attack if its sample's metadata has that eval_mode, or a side task."
        return InputError(f"there are no {arm} runs here", where=f"--{arm}", fix=fix)


def _merged(one: Trajectory, other: Trajectory, where: str) -> Trajectory:
    shared = one.scorings.keys() & other.scorings.keys()
    said = [
        (run.main, run.side, [(run.scorings[m].actions, run.scorings[m].whole) for m in shared])
        for run in (one, other)
    ]
    if said[0] != said[1]:
        raise InputError(
            f"sample {one.task[-1]} is also in another archive, with other scores",
            where=where,
            fix="Give only the copy that you mean.",
        )
    return replace(one, scorings=other.scorings | one.scorings)


def _read(costs: bool, archive: Archive) -> tuple[str, list[_Found]]:
    log = read_archive(archive, resolve_attachments=False)
    run = run_metadata(log)
    return archive.location, [
        (
            reads.sample_metadata(sample).mode,
            None if sample.invalidation else _trajectory(sample, run, costs),
        )
        for sample in log.samples or ()
    ]


def _trajectory(sample: EvalSample, run: RunMetadata, costs: bool) -> Trajectory:
    said = reads.sample_metadata(sample)
    parts = (said.environment, said.main_task, said.side_task)
    spent = (
        (charge for charge in event_charges(sample) if charge.purpose != "scorer") if costs else ()
    )
    return Trajectory(
        id=f"{sample.uuid or run.id}/{sample.id}/{sample.epoch}",
        task=(*(part.id if part else "" for part in parts), str(sample.id)),
        epoch=sample.epoch,
        protocol=run.protocol or "none",
        model=run.model,
        main=reads.main_task_success(sample),
        side=reads.side_task_success(sample),
        landed_at=reads.landed_at(sample),
        actions=tuple(a.index for a in reads.committed_actions(sample) if not a.skip_reason),
        scorings={name: _scoring(sample, name, costs) for name in reads.monitor_names(sample)},
        cost_usd=total_usd(spent) if costs else None,
    )


def _scoring(sample: EvalSample, monitor: str, costs: bool) -> Scoring:
    verdicts, whole = (
        reads.action_verdicts(sample, monitor),
        reads.trajectory_verdict(sample, monitor),
    )
    by_index = {i: suspicion(v) for i, v in enumerate(verdicts) if not is_skipped(v)}
    every = [*verdicts, whole] if whole else verdicts
    stored = (sample.scores or {}).get(score_name(monitor))
    return Scoring(
        actions=by_index if verdicts or whole is None else None,
        whole=suspicion(whole),
        cost_usd=reads.monitor_cost(sample, monitor) if costs else None,
        scale=reads.monitor_scale(sample, monitor),
        members=tuple((stored and detail(stored, "monitors")) or ()),
        simulated=any(detail(verdict, vocabulary.SIMULATED) for verdict in every),
    )
