"""The findings as a picture: the grid of verdicts, and the small chart beside each sentence."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from panoptes.analysis.charts import ChartAxis, axis_figure
from panoptes.analysis.correction import rank_outcome
from panoptes.analysis.effects import AVERAGE, OTHERS
from panoptes.analysis.evidence import Verdict
from panoptes.analysis.findings import Finding, LevelEstimate
from panoptes.analysis.layout import POOLED
from panoptes.analysis.results import Results
from panoptes.analysis.wording import change, coming_first, joined, level, percent, span
from panoptes.core.text import counted

VERDICTS = {"moved": "Moved", "no_clear_effect": "No clear effect", "cannot_tell": "Cannot tell"}

_MAX_NAMED = 4  # models with one verdict, beside a sentence; more are counted
_GRID_CHARACTERS = 88  # of small type, across all the columns of the grid
_MAX_BARS = 24
_MAX_GROUPED_BARS = 12
_RARE = 0.1  # rates that all lie under this get an axis that ends here

# The most rows and columns with which the first screen has room for each size of cell.
_SIZES = {"full": (7, 4), "brief": (11, 6)}


class ModelGroup(Struct, frozen=True):
    """The models that have one verdict."""

    verdict: Verdict
    names: str  # a few words
    members: list[str]


class VerdictCell(Struct, frozen=True, kw_only=True):
    """What the grid of verdicts says about one factor and one code."""

    finding: Finding
    words: str  # its verdict
    gist: str  # what moved, or why the data cannot tell
    rates: str  # from which to which it moved
    models: list[ModelGroup]  # empty where the models have one verdict


class VerdictGrid(Struct, frozen=True):
    """The table at the top of the page: a cell for each factor and code, or None if untested."""

    columns: list[str]
    rows: list[tuple[str, list[VerdictCell | None]]]

    @property
    def size(self) -> str:
        """How much text fits in each cell: "full", "brief", or "tiny" for a symbol alone."""
        for size, (rows, columns) in _SIZES.items():
            if len(self.rows) <= rows and len(self.columns) <= columns:
                return size
        return "tiny"

    @property
    def cells(self) -> list[VerdictCell]:
        """The cells that have a verdict, row by row."""
        return [cell for _, cells in self.rows for cell in cells if cell]

    @property
    def findings(self) -> list[Finding]:
        """The finding that each cell shows."""
        return [cell.finding for cell in self.cells]


def verdict_grid(results: Results) -> VerdictGrid:
    """Return the grid of verdicts for each factor, the models, and the notable interactions.

    That a factor's effect depends on the model is told in the factor's own cell.
    """
    labels, layout = results.labels, results.layout
    asked: dict[tuple[str, str], dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in results.findings:
        if finding.by == "model" and finding.verdict == "moved" and not finding.primary:
            asked[finding.factor, ""][finding.code].append(finding)
        else:
            asked[finding.factor, finding.by][finding.code].append(finding)
    crossed = [
        question
        for question, by_code in asked.items()
        if any(f.primary or f.verdict == "moved" for own in by_code.values() for f in own)
    ]
    plain = [(factor.name, "") for factor in (*layout.factors, layout.model)]
    questions = [one for one in dict.fromkeys([*plain, *crossed]) if one in asked]
    codes = [judged.code.name for judged in results.measured]
    codes = [code for code in codes if any(code in asked[one] for one in questions)]

    is_transposed = len(codes) > max(
        len(questions), _SIZES["brief"][1]
    )  # there is more room downwards
    room = _GRID_CHARACTERS // max(len(questions if is_transposed else codes), 1)
    code_names = [labels.heading(labels.code(code)) for code in codes]
    names = [_question_name(results, *question) for question in questions]
    cells = [
        [_verdict_cell(results, asked[one][code], room) for code in codes] for one in questions
    ]
    if is_transposed:
        transposed = map(list, zip(*cells, strict=True))
        return VerdictGrid(names, list(zip(code_names, transposed, strict=True)))
    return VerdictGrid(code_names, list(zip(names, cells, strict=True)))


def _question_name(results: Results, factor: str, by: str) -> str:
    """Return the grid's heading for a factor or, with `by`, for an interaction."""
    labels = results.labels
    name = labels.heading(labels.factor(factor))
    if name in ("model", "family", "turn", "speaker"):
        name = f"The {name}"
    return f"{name} \N{MULTIPLICATION SIGN} {labels.factor(by)}" if by else name


def _verdict_cell(results: Results, findings: Sequence[Finding], room: int) -> VerdictCell | None:
    """Return the grid's cell for the most important of these findings, or None if there are none.

    It prefers a finding that moved, then a primary one, then one that is no interaction, and then
    one pooled over the models.
    """
    if not findings:
        return None
    finding = min(
        findings, key=lambda f: (f.verdict != "moved", not f.primary, f.by, f.model != POOLED)
    )
    words, gist, rates = VERDICTS[finding.verdict], finding.cause, ""
    if finding.verdict == "moved":
        if any(other.by == "model" and not other.primary for other in findings):
            words += " unevenly"
        elif finding.model != POOLED:
            words += " some models"
        is_median = finding.outcome == rank_outcome(finding.code)
        gist = "mean" if finding.numeric else results.labels.outcome(finding.outcome)
        if finding.outcome in results.choices:
            gist = coming_first(results.code(finding.code))
        if finding.ends and not finding.by:
            gist = "median" if is_median else gist
            between = " vs " if finding.factor == "model" else " \N{RIGHTWARDS ARROW} "
            rates = between.join(level(end, finding.numeric or is_median) for end in finding.ends)
    told = next((one for one in (finding, *findings) if one.by_model), finding)
    models = _fitted_groups(model_groups(told), room)
    return VerdictCell(finding=finding, words=words, gist=gist, rates=rates, models=models)


def model_groups(finding: Finding) -> list[ModelGroup]:
    """Return the models grouped by their own verdicts, or [] if they did not differ.

    Models that all moved by similar amounts do not differ, even if only some of their effects are
    significant alone.
    """
    by_model, groups = finding.by_model, []
    if finding.moved_each_model and "no_clear_effect" not in by_model.values():
        return []
    for verdict in get_args(Verdict):
        if names := [name for name, own in by_model.items() if own == verdict]:
            is_short = verdict == "moved" or len(names) <= _MAX_NAMED
            few = joined(names, 3 * _MAX_NAMED) if is_short else counted(len(names), "model")
            groups.append(ModelGroup(verdict, few, names))
    return groups if len(groups) > 1 else []


def _fitted_groups(groups: Sequence[ModelGroup], room: int) -> list[ModelGroup]:
    """Return the groups with their names shortened, or only counted, to fit `room` characters."""
    short = _without_vendors([name for group in groups for name in group.members])
    names = [", ".join(short[name] for name in group.members) for group in groups]
    sizes = [len(group.members) for group in groups]
    counts = [counted(size, "model") for size in sizes]
    fitting = [names, names[:1] + counts[1:], names[:1] + list(map(str, sizes[1:])), counts]
    texts = next(
        (texts for texts in fitting if sum(len(text) + 3 for text in texts) <= room),
        list(map(str, sizes)),
    )
    return [replace(group, names=text) for group, text in zip(groups, texts, strict=True)]


def _without_vendors(models: Sequence[str]) -> dict[str, str]:
    """Return each model's name without its vendor's prefix, unless two would then be alike."""
    short = {name: name.rpartition("/")[2] for name in models}
    return short if len(set(short.values())) == len(short) else {name: name for name in models}


class Bar(Struct, frozen=True, kw_only=True):
    """One rate or mean in a finding's chart, with its interval.

    `places` has the positions of the interval's low end, the estimate and the high end, as shares
    of the axis from 0 to 1.
    """

    group: str  # the level of an interaction's second factor
    name: str
    value: str
    interval: str
    places: tuple[float, ...]
    quoted: bool  # in the sentence


class Difference(Struct, frozen=True):
    """A row under a finding's chart, with a difference or another figure that it quotes."""

    name: str
    value: str
    interval: str = ""


class RateChart(Struct, frozen=True, kw_only=True):
    """The figures behind one sentence: a row for each rate, and a row for each difference."""

    title: str
    ends: tuple[str, str]  # of the axis
    filled: bool  # whether the bars start at 0; else each is a dot
    bars: list[Bar]
    differences: list[Difference]


def rate_chart(results: Results, finding: Finding) -> RateChart:
    """Return the small chart of rates and differences that stands beside a finding."""
    labels, points = results.labels, _shown_points(finding)
    axis = _chart_axis(results, finding, points)
    names = {point.level: labels.level(finding.factor, point.level) for point in points}
    if finding.factor == "model":
        names = _without_vendors(list(names))
    bars = [
        Bar(
            group=labels.condition(finding.by, point.by_level) if finding.by else "",
            name=names[point.level],
            value=level(point.estimate, finding.numeric),
            interval=span(*(level(end, finding.numeric) for end in (point.low, point.high))),
            places=tuple(map(axis.share, (point.low, point.estimate, point.high))),
            quoted=_is_quoted(finding, point),
        )
        for point in points
    ]
    outcome = labels.outcome(finding.outcome)
    if finding.numeric:
        title = f"Mean of {outcome}"
    elif finding.outcome in results.choices:
        title = f"An option's chance of being {coming_first(results.code(finding.code))}"
    elif finding.outcome in labels.codes:
        title = labels.heading(outcome)
    else:
        title = f"{labels.heading(labels.code(finding.code))}: {outcome}"
    end = axis_figure if finding.numeric else percent
    return RateChart(
        title=title if finding.model == POOLED else f"{title}, for {finding.model}",
        ends=(end(axis.low), end(axis.high)),
        filled=not finding.numeric,
        bars=bars,
        differences=list(_differences(results, finding)),
    )


def _is_quoted(finding: Finding, point: LevelEstimate) -> bool:
    """Return whether a point is one of those that the finding's sentence compares."""
    sides, groups = (finding.level, finding.baseline), (finding.by_level, finding.by_baseline)
    return point.level in sides and point.by_level in groups


def _shown_points(finding: Finding) -> list[LevelEstimate]:
    """Return the points that fit a finding's chart, always with the quoted ones among them."""
    points = [point for point in finding.points if not math.isnan(point.estimate)]
    if finding.by:
        if len(points) > _MAX_GROUPED_BARS:
            points = [point for point in points if _is_quoted(finding, point)]
        groups = [point.by_level for point in points]
        return sorted(points, key=lambda point: groups.index(point.by_level))
    if finding.factor == "model" and len(points) > 2:
        points.sort(key=lambda point: -point.estimate)
    step = math.ceil(len(points) / _MAX_BARS)
    return [one for at, one in enumerate(points) if at % step == 0 or _is_quoted(finding, one)]


def _chart_axis(results: Results, finding: Finding, points: Sequence[LevelEstimate]) -> ChartAxis:
    """Return the axis of a finding's chart: the whole scale, or else one that holds the points."""
    figures = [x for one in points for x in (one.low, one.estimate, one.high) if math.isfinite(x)]
    if not finding.numeric:
        return ChartAxis("", 0, _RARE if max(figures, default=1) <= _RARE else 1)
    code = results.code(finding.code)
    if code.kind == "ordinal":
        return ChartAxis("", int(code.values[0]), int(code.values[-1]))
    low, high = min(figures, default=0), max(figures, default=0)
    spread = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(spread))
    low = math.floor(low / unit) * unit
    return ChartAxis("", low, max(math.ceil(high / unit) * unit, low + unit))


def _differences(results: Results, finding: Finding) -> Iterator[Difference]:
    """Yield the rows under a finding's chart, for the quoted figures that have no bar."""
    labels, numeric = results.labels, finding.numeric
    if math.isnan(finding.estimate):
        return
    if finding.by:
        for group, size in zip((finding.by_baseline, finding.by_level), finding.ends, strict=False):
            name = group if group == OTHERS else labels.condition(finding.by, group)
            yield Difference(f"Change, {name}", change(size, numeric))
    elif finding.outcome == rank_outcome(finding.code):
        for side, median in zip((finding.baseline, finding.level), finding.ends, strict=False):
            yield Difference(f"Median, {labels.level(finding.factor, side)}", level(median, True))
    elif finding.baseline == OTHERS and finding.ends:
        yield Difference("Mean of the others", level(finding.ends[0], numeric))
    elif finding.baseline == AVERAGE and finding.ends:
        yield Difference("Over all the levels", level(finding.ends[0], numeric))

    def row(name: str, effect: Finding | LevelEstimate) -> Difference:
        ends = (change(end, numeric, signed=False) for end in (effect.low, effect.high))
        return Difference(name, change(effect.estimate, numeric), span(*ends))

    name = "Gap between the changes" if finding.by else "Difference"
    yield row(name if numeric else f"{name}, in points", finding)
    effects = list(finding.model_effects)
    if len(effects) > _MAX_NAMED:
        effects.sort(key=lambda effect: effect.estimate)
        effects = [effects[0], effects[-1]]
    yield from (row(f"for {effect.level}", effect) for effect in effects)
