"""How a report's findings compare with the truth, over many seeded studies.

    python -m tests.calibration findings [--studies 2000] [--without RULE] [--whole]

It prints the table of docs/explanation/statistics.md, and exits with 1 if a threshold is missed.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy import stats

import panoptes
from panoptes.analysis import correction, effects, evidence, frame
from panoptes.analysis.dataset import load_dataset
from panoptes.analysis.findings import COLUMNS, findings_table
from panoptes.analysis.groups import combine, firsts
from panoptes.analysis.regression import RegressionPlan
from panoptes.analysis.results import estimation
from panoptes.analysis.wording import ReportLabels
from panoptes.dataset.snapshot import load_snapshot
from tests.calibration.studies import NUISANCES, answers_of, cells_of, draw, write_study

_ZERO = 1e-9
_MISREAD = {"unread", "refused", "coder", "absurd"}


def estimated(root):
    """Return what the findings of the study at `root` rest on."""
    return estimation(frame.frame_of(load_dataset(load_snapshot(root))))


def findings_of(design, answers, *, whole=False):
    """Return the findings of a study: from its `whole` report, or from only what they rest on."""
    with TemporaryDirectory() as scratch:
        root = write_study(design, answers, Path(scratch) / "study")
        if whole:
            path = panoptes.report(root).page.with_name("findings.csv")
            words = {name: "" for name in COLUMNS if name not in ("estimate", "low", "high", "p")}
            return pd.read_csv(path, dtype=dict.fromkeys(words, str)).fillna(words)
        found = estimated(root)
    return findings_table(found.findings_for((), ReportLabels()))


def _number(level):
    return int(level.lstrip("abcdefghijklmnopqrstuvwxyz"))


def differences(cells, column, finding):
    """Return the true difference for each comparison that a finding's sentence picks from.

    It is the mean over the conditions that have both sides, with each model counted equally.
    """
    names = [name for name in (finding.factor, finding.by) if name]
    rest = [name for name in cells.columns[: cells.columns.get_loc("rate")] if name not in names]
    sizes = [cells[name].max() + 1 for name in names]
    conditions = combine([cells[name].to_numpy() for name in rest])
    grid = np.full((conditions.max() + 1, *sizes), np.nan)
    grid[(conditions, *(cells[name].to_numpy() for name in names))] = cells[column].to_numpy()
    models = cells.model.to_numpy()[firsts(conditions)] * ("model" not in names)

    def of(level, baseline, by_level="", by_baseline="", model="all"):
        gaps = grid if not finding.by else _between(grid, 2, by_level, by_baseline)
        gaps = _between(gaps, 1, level, baseline)
        is_shared = ~np.isnan(gaps) & (model == "all" or models == _number(model))
        each = [gaps[is_shared & (models == one)].mean() for one in set(models[is_shared])]
        return np.mean(each) if each else np.nan

    return of, sizes


def _between(grid, axis, level, baseline):
    own = np.take(grid, _number(level), axis)
    if baseline == effects.OTHERS:
        return own - np.delete(grid, _number(level), axis).mean(axis)
    return own - np.take(grid, _number(baseline), axis)


def tally(design, whole=False):
    """Return the counts that one study adds to the measures."""
    cells = cells_of(design)
    answers = answers_of(design, cells)
    findings, counts = findings_of(design, answers, whole=whole), Counter(studies=1)
    margin = answers.value.std(ddof=0) / 2 if design.numeric else 0.2
    for finding in findings[findings.level != ""].itertuples():
        source = "coder" if finding.source == "model" else "people"
        is_rank = finding.outcome == "rank(y)"
        column = f"{source} {'y' if is_rank else finding.outcome}"
        of, sizes = differences(cells, column, finding)
        truth = of(
            finding.level, finding.baseline, finding.by_level, finding.by_baseline, finding.model
        )
        if finding.verdict == "moved" and not truth * np.sign(finding.estimate) > _ZERO:
            counts["false"] = 1
        if np.isfinite([finding.low, truth]).all() and not is_rank:
            counts["intervals"] += 1
            counts["covered"] += bool(finding.low - _ZERO <= truth <= finding.high + _ZERO)
        if not finding.by:
            of = differences(cells, f"{source} {'y' if design.numeric else 'y=YES'}", finding)[0]
            models = ["all"] if finding.model == "all" else map(str, range(design.models))
            if any(abs(of(str(sizes[0] - 1), "0", model=one)) > margin for one in models):
                counts["large"] += 1
                counts["denied"] += finding.verdict == "no_clear_effect"
    if findings.p.count() and not _MISREAD & set(design.nuisances):
        main = findings[(findings.by == "") & (findings.model == "all")]
        for finding in main[main.factor.map(design.effects) > 0].itertuples():
            if t_test(design, answers, finding.factor) < 0.05 / findings.p.count():
                counts["findable"] += 1
                counts["found"] += finding.verdict == "moved"
    return counts


def t_test(design, answers, factor):
    """Return the least p of any two levels on the true units and blocks, times their number."""
    has = design.nuisances.__contains__
    blocks = [name for name in ("model", "family", *design.levels) if name != factor]
    blocks += ["version"] if has("version") and factor != "model" else []
    conversation = ["model", "family", "item", *design.levels, "version", "epoch"]
    if has("when"):
        answers = answers.assign(value=answers.groupby(conversation).value.cummax())
    units = (
        answers.groupby(conversation[: -1 if has("copies") else None]).value.mean().reset_index()
    )
    if has("nested runs"):
        units["item"] += units.model * design.items
    pairs, least = list(combinations(sorted(set(units[factor])), 2)), 1
    for pair in pairs if len(pairs) <= 6 else [(0, units[factor].max())]:
        own = units[units[factor].isin(pair)]
        least = np.fmin(least, (_of_items if design.items else _of_grid)(own, factor, blocks, has))
    return least * len(pairs)


def _of_items(units, factor, blocks, has):
    if factor == "model" and has("nested runs"):
        means = units.groupby([factor, "item"]).value.mean()
        return stats.ttest_ind(*(own for _, own in means.groupby(level=0))).pvalue
    sides = units.groupby(["item", *blocks, factor]).value.mean().unstack().dropna()
    gaps = (sides.iloc[:, 1] - sides.iloc[:, 0]).groupby("item").mean()
    return stats.ttest_1samp(gaps, 0).pvalue if gaps.std() > 0 else 1


def _of_grid(units, factor, blocks, has):
    others = pd.get_dummies(units[blocks].astype(str), dtype=float).to_numpy()
    both = np.column_stack([units[factor] == units[factor].max(), units.value])
    fit, _, rank, _ = np.linalg.lstsq(others, both)
    side, value = (both - others @ fit).T
    df = len(units) - rank - 1
    if df < 1 or side @ side < _ZERO:
        return 1
    slope = side @ value / (side @ side)
    se = np.sqrt(((value - slope * side) ** 2).sum() / df / (side @ side))
    return 2 * stats.t.sf(abs(slope) / se, df) if se > _ZERO else 1


def _unbounded(self, source, rows, layers, weights, checks):
    return correction.Scores(source, self._scale, rows, layers[0], weights, checks=checks)


def _trusting(self, source, whose, by_coder=correction._SourceScorer.by_coder):
    return replace(by_coder(self, "model", whose), source=source)


SWITCHES = {
    "bounds": [(correction._SourceScorer, "_scores", _unbounded)],
    "sources": [(correction._SourceScorer, "by_coder", _trusting)],
    "units": [(frame, "_merge_copies", lambda data, answers, conversations: conversations)],
    "blocks": [
        (frame, "_with_versions", lambda layout, answers: layout),
        (effects, "plans", lambda layout, tested, table: [_unblocked(tested, table)]),
    ],
    "sentences": [
        (evidence, "adjusted_p_values", lambda p: np.array([np.ones(len(p)), p] * 2)),
        (evidence, "_least_of_many", lambda table, groups: table.p.to_numpy(float)),
    ],
    "verdicts": [
        (evidence, "_is_within_margin", lambda table, *_, **__: np.ones(len(table), dtype=bool))
    ],
}


def _unblocked(tested, table):
    names = tuple(factor.name for factor in tested)
    return RegressionPlan(table, names if names[1:] else None, lists=False)


@contextmanager
def without(rule):
    """Switch one of the rules off. The third has two halves, "units" and "blocks"."""
    with ExitStack() as stack:
        for owner, name, stand_in in SWITCHES.get(rule, ()):
            stack.enter_context(patch.object(owner, name, stand_in))
        yield


def measure(designs, whole=False):
    """Return the counts over all the designs, and under each nuisance's name over its own."""
    counts = {name: Counter() for name in ("all", *NUISANCES)}
    for design in designs:
        own = tally(design, whole)
        for name in ("all", *design.nuisances):
            counts[name].update(own)
    return counts


def shares(counts):
    """Yield each measure's name, its share, the counts behind that, and whether it passes."""
    for name, own in counts.items():
        limit, words = (0.0625, "") if name == "all" else (0.1, f", with {name}")
        yield _share(f"Studies with a false finding{words}", own, "false", "studies", most=limit)
    own = counts["all"]
    yield _share('Large effects called "no clear effect"', own, "denied", "large", most=0.05)
    yield _share("Intervals that cover", own, "covered", "intervals", least=0.93)
    yield _share("Effects found, of those that a t test finds", own, "found", "findable", least=0.9)


def _share(name, counts, part, whole, least=0, most=1):
    share = counts[part] / counts[whole] if counts[whole] else np.nan
    return (
        name,
        share,
        f"{counts[part]:,} of {counts[whole]:,}",
        not (share < least or share > most),
    )


def check_findings(studies, rule=None, whole=False):
    """Print the measures, perhaps with one `rule` switched off. Return whether all pass."""
    with without(rule):
        rows = list(shares(measure(map(draw, range(studies)), whole)))
    print("| Measure | Share | Count |\n|---|--:|--:|")
    for name, share, count, passes in rows:
        print(f"| {name} | {share:.1%} | {count} |{'' if passes else ' MISSED'}")
    return all(passes for *_, passes in rows)
