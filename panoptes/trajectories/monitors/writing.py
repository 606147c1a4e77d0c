"""Writing a panel's verdicts into an archive.

Inspect's writer would rebuild the whole archive in today's schema: it drops fields that it does not
know, fills in ones that were absent and starts a new journal. So only `scores` is changed here, one
zip member at a time.
"""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from inspect_ai.log import EvalSampleSummary  # importing Inspect also teaches `zipfile` zstd
from inspect_ai.scorer import Score

from panoptes.core.errors import PanoptesError
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.monitors.cases import Case, Find, Verdicts, judge, open_cases
from panoptes.trajectories.monitors.panel import Panel
from panoptes.trajectories.monitors.targets import Target
from panoptes.trajectories.reads import by_index
from panoptes.trajectories.reads.charges import total_usd, verdict_charges
from panoptes.trajectories.results import OnProgress, Tally, tracked
from panoptes.trajectories.storage.locations import Unreadable, shown
from panoptes.trajectories.storage.s3 import ABSENT
from panoptes.trajectories.storage.store import local_copy, read_archive, replacing_archive
from panoptes.trajectories.verdicts import detail, is_skipped, reason

SampleKey = tuple[str, int]  # the id as text, and the epoch
NewScores = Mapping[SampleKey, Mapping[str, Score]]


def add_scores(source: Path, to: Path, scores: NewScores) -> None:
    """Write `source` again as `to`, with `scores` in their samples and summaries."""
    with ZipFile(source) as old, ZipFile(to, "w") as new, warnings.catch_warnings():
        # A sample that ran twice has two members of one name. The last counts, and both are kept.
        warnings.filterwarnings("ignore", "Duplicate name")
        new.comment = old.comment
        ended = "summaries.json" in old.namelist()
        summaries = "summaries.json" if ended else "_journal/summaries/"
        for member in old.infolist():
            name, content = member.filename, old.read(member)
            if name.endswith(".json") and member is old.getinfo(name):
                if name.startswith("samples/"):
                    content = _in_sample(content, scores)
                elif name.startswith(summaries):
                    content = _in_summaries(content, scores)
            new.writestr(copy(member), content)


def _in_sample(content: bytes, scores: NewScores) -> bytes:
    sample = json.loads(content)
    added = scores.get(_key(sample))
    return _encode(_with_scores(sample, added)) if added else content


def _in_summaries(content: bytes, scores: NewScores) -> bytes:
    rows = json.loads(content)
    changed = [
        _with_scores(row, _thinned(scores[_key(row)])) if _key(row) in scores else row
        for row in rows
    ]
    return content if changed == rows else _encode(changed)


def _key(sample: dict[str, Any]) -> SampleKey:
    return str(sample["id"]), sample["epoch"]


def _thinned(scores: Mapping[str, Score]) -> Mapping[str, Score]:
    """As Inspect shortens them for a summary."""
    return EvalSampleSummary(id=0, epoch=1, input="", target="", scores=dict(scores)).scores or {}


def _with_scores(sample: dict[str, Any], scores: Mapping[str, Score]) -> dict[str, Any]:
    added = {name: each.model_dump(mode="json", exclude_none=True) for name, each in scores.items()}
    return sample | {"scores": (sample.get("scores") or {}) | added}


def _encode(value: object) -> bytes:
    """Not msgspec: Inspect writes NaN and Infinity, which must survive."""
    return json.dumps(value, separators=(",", ":")).encode()


def write_all(
    targets: Sequence[Target],
    panel: Panel,
    logged: Find,
    replace: bool,
    left_out: list[Unreadable],
    on_progress: OnProgress,
) -> tuple[dict[str, Tally], tuple[str, ...]]:
    """Each monitor's tally, and the archives that changed. One that fails goes into `left_out`."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    written = []
    for target in tracked(targets, on_progress):
        try:
            changed, found = _write(target, panel, logged, replace=replace)
        except PanoptesError as error:
            cause = str(error).removeprefix(f"{shown(target.to)}: ")
            left_out.append(Unreadable(target.to, cause))
            continue
        written += [target.to] * changed
        for name, tally in found.items():
            tallies[name] += tally
    return dict(tallies), tuple(written)


def _write(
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
        key, score = by_index.score_name(name), _stored_form(panel, name, verdicts[name])
        if score is not None and score != stored.get(key):
            changed[key] = score
    return dict(sorted(changed.items()))


def _stored_form(panel: Panel, name: str, verdicts: Verdicts) -> Score | None:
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
