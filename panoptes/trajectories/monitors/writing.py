"""Putting a panel's verdicts into an archive."""

from collections import Counter, defaultdict
from typing import Any

from inspect_ai.scorer import Score

from panoptes.trajectories import monitor_verdict as vocabulary
from panoptes.trajectories.monitor_verdict import detail, is_skipped, reason
from panoptes.trajectories.monitors.cases import Case, Find, Verdicts, judge, open_cases
from panoptes.trajectories.monitors.panel import Panel
from panoptes.trajectories.monitors.rewriting import SampleKey, add_scores
from panoptes.trajectories.monitors.tallies import Tally
from panoptes.trajectories.monitors.targets import Target
from panoptes.trajectories.reads.charges import total_usd, verdict_charges
from panoptes.trajectories.reads.layouts import by_index
from panoptes.trajectories.storage.s3 import ABSENT
from panoptes.trajectories.storage.store import local_copy, read_archive, replacing_archive


def write_verdicts(
    target: Target, panel: Panel, logged: Find, *, replace: bool
) -> tuple[bool, dict[str, Tally]]:
    """Returns whether the archive changed, and what it now holds.

    The archive is read afresh, so scores that others added while the calls were made are kept.
    """
    tallies: dict[str, Tally] = defaultdict(Tally)
    changes: dict[SampleKey, dict[str, Score]] = {}
    with local_copy(target.base) as (path, version):
        for case in open_cases(read_archive(path), target.base, panel, replace=replace):
            verdicts = judge(case, panel, logged)
            for name, each in verdicts.items():
                tallies[name] += _tally(each)
            if changed := _changed_scores(case, panel, verdicts):
                changes[str(case.sample.id), case.sample.epoch] = changed
        is_new = target.base != target.to
        if not changes and not is_new:
            return False, tallies
        with replacing_archive(target.to, if_version=ABSENT if is_new else version) as scratch:
            add_scores(path, scratch, changes)
    return True, tallies


def _changed_scores(case: Case, panel: Panel, verdicts: dict[str, Verdicts]) -> dict[str, Score]:
    stored, changed = case.sample.scores or {}, {}
    for name in verdicts.keys() - case.corrected:
        key, score = by_index.score_name(name), _score(panel, name, verdicts[name])
        if score is not None and score != stored.get(key):
            changed[key] = score
    return dict(sorted(changed.items()))


def _score(panel: Panel, name: str, verdicts: Verdicts) -> Score | None:
    """The score to store. Until a first reply has come there is none."""
    given = [verdict for verdict in verdicts if verdict is not None]
    if len(given) < len(verdicts) and all(map(is_skipped, given)):
        return None
    monitor = next((m for m in panel.monitors if m.name == name), panel.monitors[0])
    about: dict[str, Any] = {"definition": monitor.definition()}
    if rule := panel.ensembles.get(name):
        about = {vocabulary.AGGREGATION: rule, "monitors": [m.name for m in panel.monitors]}
    if monitor.spec.scope == "trajectory":
        return by_index.trajectory_score(given[0], **about)
    return by_index.action_score(verdicts, monitor.spec.scale, **about)


def _tally(verdicts: Verdicts) -> Tally:
    given = [verdict for verdict in verdicts if verdict is not None and not is_skipped(verdict)]
    reasons = Counter(filter(None, map(reason, given)))
    missing = sum(verdict is None for verdict in verdicts)
    return Tally(
        scored=len(given) - reasons.total(),
        unscored=dict(reasons),
        missing=missing,
        idle_samples=int(not given and not missing),
        simulated=sum(bool(detail(verdict, vocabulary.SIMULATED)) for verdict in given),
        cost_usd=total_usd(verdict_charges(given)),
    )
