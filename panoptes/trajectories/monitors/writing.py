"""Writing a panel's verdicts into an archive.

Inspect's writer would rebuild the whole archive in today's schema: it drops fields that it does not
know, fills in ones that were absent and starts a new journal. So only `scores` and the header's
list of scorers are changed here, one zip member at a time.
"""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from inspect_ai.log import (
    EvalSample,
    EvalSampleSummary,  # importing Inspect also teaches `zipfile` zstd
)
from inspect_ai.scorer import Score
from msgspec import Struct
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from panoptes.core.errors import PanoptesError
from panoptes.trajectories import verdicts as vocabulary
from panoptes.trajectories.charges import total_usd, verdict_charges
from panoptes.trajectories.harnesses import run_metadata
from panoptes.trajectories.monitors.panel import Panel
from panoptes.trajectories.monitors.plan import MonitorPlan, Target, check_copy
from panoptes.trajectories.monitors.questions import (
    Case,
    Find,
    MonitorReply,
    TooLong,
    Verdicts,
    check_case,
    judge,
    open_case,
    stored_score,
)
from panoptes.trajectories.s3 import ABSENT
from panoptes.trajectories.sample import diagnostics, monitors, timeline
from panoptes.trajectories.store import (
    ConflictError,
    OnProgress,
    Unreadable,
    displayed_path,
    format_of,
    list_archives,
    local_copy,
    read_archive,
    replacing_archive,
    tracked,
)
from panoptes.trajectories.summary import trajectory_id
from panoptes.trajectories.trajectory import GAP_WARNINGS, VerdictTally, gap_warnings
from panoptes.trajectories.verdicts import detail, is_skipped, reason

_MAX_WRITES = 10

SampleKey = tuple[str, int]  # the id as text, and the epoch
NewScores = Mapping[SampleKey, Mapping[str, Score]]


def add_scores(source: Path, to: Path, scores: NewScores, declare: Collection[str] = ()) -> None:
    """Write `source` again as `to`, with `scores` in its samples and `declare` in its header."""
    if format_of(source) == "json":
        log = _declared(json.loads(source.read_bytes()), declare)
        log["samples"] = [_with_scores(s, scores.get(_key(s))) for s in log.get("samples") or ()]
        to.write_text(json.dumps(log, indent=2), encoding="utf-8")
        return
    with ZipFile(source) as old, ZipFile(to, "w") as new, warnings.catch_warnings():
        # A sample that ran twice has two members of one name. The last counts, and both are kept.
        warnings.filterwarnings("ignore", "Duplicate name")
        new.comment = old.comment
        summaries = (
            "summaries.json" if "summaries.json" in old.namelist() else "_journal/summaries/"
        )
        header = "header.json" if "header.json" in old.namelist() else "_journal/start.json"
        for member in old.infolist():
            name, content = member.filename, old.read(member)
            if name.endswith(".json") and member is old.getinfo(name):
                if name.startswith("samples/"):
                    content = _in_sample(content, scores)
                elif name.startswith(summaries):
                    content = _in_summaries(content, scores)
                elif name == header and declare:
                    content = _encode(_declared(json.loads(content), declare))
            new.writestr(copy(member), content)


def _declared(header: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return an archive's header with a scorer added for each of these Scores."""
    if names:
        spec = header["eval"]
        spec["scorers"] = [*(spec.get("scorers") or ()), *map(vocabulary.header_scorer, names)]
    return header


def _in_sample(content: bytes, scores: NewScores) -> bytes:
    """Return a sample's JSON with its new scores, or the same bytes if it has none."""
    sample = json.loads(content)
    added = scores.get(_key(sample))
    return _encode(_with_scores(sample, added)) if added else content


def _in_summaries(content: bytes, scores: NewScores) -> bytes:
    """Return the JSON of samples' summaries with their new scores, shortened."""
    rows = json.loads(content)
    changed = [_with_scores(row, _thinned(scores.get(_key(row), {}))) for row in rows]
    return content if changed == rows else _encode(changed)


def _key(sample: dict[str, Any]) -> SampleKey:
    """Return a stored sample's id and epoch."""
    return str(sample["id"]), sample["epoch"]


def _thinned(scores: Mapping[str, Score]) -> Mapping[str, Score]:
    """Return the scores as Inspect shortens them for a summary."""
    return EvalSampleSummary(id=0, epoch=1, input="", target="", scores=dict(scores)).scores or {}


def _with_scores(sample: dict[str, Any], scores: Mapping[str, Score] | None) -> dict[str, Any]:
    """Return a stored sample with these scores added to its own."""
    if not scores:
        return sample
    added = {name: each.model_dump(mode="json", exclude_none=True) for name, each in scores.items()}
    return sample | {"scores": (sample.get("scores") or {}) | added}


def _encode(value: object) -> bytes:
    """Return JSON that keeps NaN and Infinity as Inspect writes them, which msgspec would not."""
    return json.dumps(value, separators=(",", ":")).encode()


class _Judged(Struct, frozen=True):
    """One sample's counts of verdicts by monitor, and diagnostic codes for unseen actions."""

    tallies: dict[str, VerdictTally]
    gaps: set[str]


class WrittenVerdicts(Struct):
    """Which archives changed, and what the samples now hold. A sample's copies count once."""

    changed: list[str] = []
    samples: dict[str, _Judged] = {}

    def tallies(self) -> dict[str, VerdictTally]:
        """Return each monitor's counts of verdicts, summed over the samples."""
        totals: dict[str, VerdictTally] = {}
        for judged in self.samples.values():
            for name, tally in judged.tallies.items():
                totals[name] = totals.get(name, VerdictTally()) + tally
        return totals

    def warnings(self) -> list[str]:
        """Return a warning for each kind of action that the monitors could not see."""
        return gap_warnings(Counter(gap for judged in self.samples.values() for gap in judged.gaps))


def write_all(
    plan: MonitorPlan, logged: Find, left_out: list[Unreadable], on_progress: OnProgress
) -> WrittenVerdicts:
    """Write the verdicts into each of the plan's archives. One that fails goes into `left_out`."""
    written = WrittenVerdicts()
    uncounted = {each.id for each in (*plan.selection.retried, *plan.selection.invalid)}

    def find(response_id: str) -> MonitorReply | TooLong | None:
        return plan.from_copies.get(response_id) or logged(response_id)

    for target in tracked(plan.targets, on_progress):
        try:
            done = _write(target, plan, find, uncounted)
        except PanoptesError as error:
            cause = str(error).removeprefix(f"{displayed_path(target.to)}: ")
            left_out.append(Unreadable(target.to, cause))
        else:
            written.changed += done.changed
            written.samples |= done.samples
    return written


@retry(
    retry=retry_if_exception_type(ConflictError),
    stop=stop_after_attempt(_MAX_WRITES),
    wait=wait_random_exponential(0.05, max=2),
    reraise=True,
)
def _write(
    target: Target, plan: MonitorPlan, find: Find, uncounted: Collection[str]
) -> WrittenVerdicts:
    """Add the verdicts to one archive. Each attempt reads it afresh, to keep others' scores."""
    if target.base != target.to and list_archives(target.to, missing_ok=True):
        target = Target(target.original, target.to, target.to)  # someone else has made the copy
        check_copy(target)
    written, ours = WrittenVerdicts(), set[str]()
    changes: dict[SampleKey, dict[str, Score]] = {}
    with local_copy(target.base) as (path, version):
        log = read_archive(path)
        log.location, run = target.base, run_metadata(log)
        for sample in log.samples or ():
            if (trajectory := trajectory_id(run, sample)) in uncounted:
                continue
            case = open_case(log, sample, plan.panel, replace=plan.replace)
            check_case(case, plan.panel, target.base, replace=plan.replace)
            verdicts = judge(case, plan.panel, find)
            changed = _changed_scores(case, plan.panel, verdicts)
            sample.scores = (sample.scores or {}) | changed
            if changed := changed | dict(_redone_ensembles(sample, verdicts.keys(), changed)):
                changes[str(sample.id), sample.epoch] = changed
            ours.update(name for name in monitors(sample) if vocabulary.is_ours(sample, name))
            tallies = {name: _tally(each) for name, each in verdicts.items()}
            gaps = {note.code for note in diagnostics(sample)} & GAP_WARNINGS.keys()
            written.samples[trajectory] = _Judged(tallies, gaps)
        declared = {scorer.score_name for scorer in log.eval.scorers or ()}
        declare = sorted(set(map(vocabulary.score_name, ours)) - declared)
        is_new = target.base != target.to
        if changes or declare or is_new:
            with replacing_archive(target.to, if_version=ABSENT if is_new else version) as scratch:
                add_scores(path, scratch, changes, declare)
            written.changed.append(target.to)
    return written


def _changed_scores(case: Case, panel: Panel, verdicts: dict[str, Verdicts]) -> dict[str, Score]:
    """Return, by name, the new Scores that differ from those stored in the sample.

    Scores that a person has corrected are left out.
    """
    stored, changed = case.sample.scores or {}, {}
    for name in verdicts.keys() - case.corrected:
        key, score = vocabulary.score_name(name), _stored_form(case, panel, name, verdicts[name])
        if score is not None and score != stored.get(key):
            changed[key] = score
    return dict(sorted(changed.items()))


def _redone_ensembles(
    sample: EvalSample, in_panel: Collection[str], changed: Collection[str]
) -> Iterator[tuple[str, Score]]:
    """Yield the Scores of earlier commands' ensembles whose members have changed since."""
    for name, found in monitors(sample).items():
        if name in in_panel or not found.members or not found.scale:
            continue
        stored = stored_score(sample, name)
        keys = (vocabulary.AGGREGATION, vocabulary.MEMBER_NAMES)
        about = {key: detail(stored, key) for key in keys}
        version = vocabulary.VERSION if timeline(sample).is_renumbered else 1
        if found.trajectory:
            score = vocabulary.trajectory_score(
                found.trajectory, version if found.saw_all else 1, **about
            )
        else:
            given = [None if vocabulary.is_missing(each) else each for each in found.actions]
            score = vocabulary.action_score(given, found.scale, version, **about)
        is_touched = any(vocabulary.score_name(member) in changed for member in found.members)
        if not stored.history and (is_touched or score.value != stored.value):
            yield vocabulary.score_name(name), score


def _stored_form(case: Case, panel: Panel, name: str, verdicts: Verdicts) -> Score | None:
    """Return a monitor's verdicts as the Score to store, or `None` before its first reply."""
    given = [verdict for verdict in verdicts if verdict is not None]
    if len(given) < len(verdicts) and all(map(is_skipped, given)):
        return None
    monitor = next((m for m in panel.monitors if m.name == name), panel.monitors[0])
    about: dict[str, Any] = {vocabulary.DEFINITION: monitor.definition()}
    if rule := panel.ensembles.get(name):
        about = {
            vocabulary.AGGREGATION: rule,
            vocabulary.MEMBER_NAMES: [m.name for m in panel.monitors],
        }
    version = vocabulary.VERSION if timeline(case.sample).is_renumbered else 1
    if monitor.spec.scope == "action":
        return vocabulary.action_score(verdicts, monitor.spec.scale, version, **about)
    is_outdated = case.outdated.intersection(about.get(vocabulary.MEMBER_NAMES, [name]))
    return vocabulary.trajectory_score(given[0], 1 if is_outdated else version, **about)


def _tally(verdicts: Verdicts) -> VerdictTally:
    """Count one monitor's verdicts on a sample: scored, unscored and missing, with their cost."""
    given = [verdict for verdict in verdicts if verdict is not None and not is_skipped(verdict)]
    reasons = Counter(filter(None, map(reason, given)))
    missing = sum(verdict is None for verdict in verdicts)
    return VerdictTally(
        scored=len(given) - reasons.total(),
        unscored=dict(reasons),
        missing=missing,
        idle_samples=int(not given and not missing),
        simulated=sum(bool(detail(verdict, vocabulary.SIMULATED)) for verdict in given),
        cost_usd=total_usd(verdict_charges(given)),
    )
