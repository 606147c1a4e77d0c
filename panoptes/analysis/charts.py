"""Four kinds of chart, for a report or a leaderboard: forest plots, lines, diagonals, heat maps.

They know nothing of studies. Each takes plain figures and names, and returns a `Drawing` that is
no wider than a journal's page.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from panoptes.analysis.svg import (
    INK,
    MUTED,
    PAGE_WIDTH,
    RULE,
    WASH,
    Drawing,
    blend,
    series_style,
    shortened,
    text_width,
    ticks,
    widest,
    wrapped,
)

_MARGIN = 6
_GUTTER = 18  # between panels: the last figure of an axis must clear the first of the next
_LINE = 9  # the height of a line of text
_SMALL = 7
_TITLE = 8
_NARROWEST = 340  # room for a legend and an axis's title
_HEAT = ("#f7fafd", "#a6cbe6", "#2b7fb8", "#08306b")


class Series(Struct, frozen=True):
    """One line or set of marks in a chart, with its colour and marker."""

    name: str
    colour: str
    marker: str


class Mark(Struct, frozen=True, kw_only=True):
    """An estimate with its interval, either of which may be NaN, and its place in a chart."""

    estimate: float
    low: float
    high: float
    row: str  # in a chart of lines, the level along the bottom
    series: str = ""
    panel: str = ""
    group: str = ""  # a heading over several rows
    solid: bool = True


class ChartAxis(Struct, frozen=True):
    """A chart's scale: its title, its range, and the unit of its figures."""

    title: str
    low: float
    high: float
    reference: float | None = None  # where to draw a line, such as at no effect
    unit: str = ""  # follows each figure

    def share(self, value: float) -> float:
        """Return how far along the axis `value` lies, from 0 to 1. NaN stays NaN."""
        share = (value - self.low) / (self.high - self.low)
        return share if math.isnan(share) else min(max(share, 0), 1)

    def ticks(self, most: int) -> dict[float, str]:
        """Return up to `most` round values along the axis, each with its label."""
        return {tick: axis_figure(tick) + self.unit for tick in ticks(self.low, self.high, most)}


def styled_series(names: Iterable[str]) -> list[Series]:
    """Return a series for each distinct name, in the palette's order."""
    return [Series(name, *series_style(n)) for n, name in enumerate(dict.fromkeys(names))]


def axis_figure(value: float) -> str:
    """Return a number as an axis prints it, with a true minus sign."""
    text = f"{value:,.10g}" if abs(value) < 1e7 else f"{value:.3g}"
    return text.replace("-", "\N{MINUS SIGN}", value < 0)


def _write_lines(drawing: Drawing, x: float, bottom: float, lines: Sequence[str]) -> None:
    """Write a panel's title, with its last line centred on `bottom`."""
    for above, line in enumerate(reversed(lines)):
        drawing.text(x, bottom - above * _LINE, line, size=_TITLE, bold=True)


def _legend(drawing: Drawing, series: Sequence[Series], x: float, y: float, room: float) -> float:
    """Draw a key to several series, on as many lines as it needs, and return its height."""
    if len(series) < 2:
        return 0
    across, down = 0.0, 0.0
    for one in series:
        name = shortened(one.name, min(room - 16, 190))
        if across and across + 16 + text_width(name) > room:
            across, down = 0, down + 11
        left, middle = x + across, y + down + 5
        drawing.line([(left, middle), (left + 12, middle)], one.colour)
        drawing.marker(left + 6, middle, one.marker, one.colour)
        drawing.text(left + 16, middle, name)
        across += 26 + text_width(name)
    return down + 14


# Forest plots

_ROW_NAMES = 150  # the most room for a row's name, on each of two lines
_SERIES_STEP = 4.6
_WIDEST_FOREST = 270


class _RowBand(Struct, frozen=True):
    """One row of a forest plot. `top` is measured from the top of its panel."""

    name: list[str]
    heading: str  # of its group, if it is the group's first row
    top: float
    height: float
    series: list[str]


def forest(marks: Sequence[Mark], series: Sequence[Series], axis: ChartAxis) -> Drawing:
    """Draw estimates as rows of intervals, in a panel for each `Mark.panel`.

    Args:
        marks: What to draw. Panels and rows keep the order in which they first appear.
        series: The style of each `Mark.series`. Those with no mark are left out of the legend.
        axis: The scale that all the panels share.
    """
    series = [one for one in series if any(mark.series == one.name for mark in marks)]
    panels = list(dict.fromkeys(mark.panel for mark in marks))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    bands = _bands(marks, series)
    names = widest(line for band in bands.values() for line in band.name) + 14
    headings = widest((band.heading for band in bands.values()), bold=True) + 6
    left = _MARGIN + max(names, headings)
    width = min((PAGE_WIDTH - left) / columns - _GUTTER, _WIDEST_FOREST)
    drawing = Drawing(max(left + columns * (width + _GUTTER), _NARROWEST), 0)
    titles = {panel: wrapped(panel, width + 8, _TITLE, bold=True) for panel in panels if panel}
    above = _LINE * max(map(len, titles.values()), default=0) + 6
    height = max(band.top + band.height for band in bands.values()) + 2

    top = 3 + _legend(drawing, series, left, 3, drawing.width - left)
    for index, panel in enumerate(panels):
        down, across = divmod(index, columns)
        x, y = left + across * (width + _GUTTER), top + above + down * (above + height + 20)
        if across == 0:
            _name_bands(drawing, bands.values(), y)
        _write_lines(drawing, x, y - 7, titles.get(panel, ()))
        own = [mark for mark in marks if mark.panel == panel]
        _forest_panel(drawing, own, series, bands, axis, (x, y, width, height))
        drawing.height = y + height + 32
    title = shortened(axis.title, drawing.width - 2 * _MARGIN)
    middle = min((left + drawing.width - _GUTTER) / 2, drawing.width - text_width(title) / 2)
    drawing.text(middle, drawing.height - 9, title, anchor="middle")
    return drawing


def _bands(marks: Sequence[Mark], series: Sequence[Series]) -> dict[tuple[str, str], _RowBand]:
    """Lay out a forest plot's rows: return each one's name, heading, top and height."""
    present: dict[tuple[str, str], set[str]] = {}
    for mark in marks:
        present.setdefault((mark.group, mark.row), set()).add(mark.series)
    bands, top, last_group = {}, 0.0, ""
    for (group, row), names in present.items():
        heading = "" if group == last_group else shortened(group, _ROW_NAMES + 20, bold=True)
        if heading:
            top += 13
        lines = wrapped(row, _ROW_NAMES)
        height = max(7 + _SERIES_STEP * len(names), 4 + _LINE * len(lines))
        ordered = [one.name for one in series if one.name in names]
        bands[group, row] = _RowBand(lines, heading, top, height, ordered)
        top, last_group = top + height, group
    return bands


def _name_bands(drawing: Drawing, bands: Iterable[_RowBand], y: float) -> None:
    """Write the names of a forest plot's rows, and their groups' headings, on the left."""
    for band in bands:
        if band.heading:
            drawing.text(_MARGIN, y + band.top - 5.5, band.heading, bold=True)
        first = y + band.top + (band.height - _LINE * (len(band.name) - 1)) / 2
        for number, line in enumerate(band.name):
            drawing.text(_MARGIN + 7, first + number * _LINE, line)


def _forest_panel(
    drawing: Drawing,
    marks: Sequence[Mark],
    series: Sequence[Series],
    bands: dict[tuple[str, str], _RowBand],
    axis: ChartAxis,
    box: tuple[float, float, float, float],
) -> None:
    """Draw one panel of a forest plot in `box`: its axis, and each estimate and interval."""
    x, y, width, height = box

    def across(value: float) -> float:
        return x + axis.share(value) * width

    estimated = {(mark.group, mark.row) for mark in marks if not math.isnan(mark.estimate)}
    for key, band in bands.items():
        drawing.box(x, y + band.top + 0.8, width, band.height - 1.6, WASH)
        if key not in estimated:
            middle = y + band.top + band.height / 2
            drawing.text(x + 3, middle, "undefined", size=_SMALL, colour=MUTED)
    bottom = y + height
    drawing.line([(x, bottom), (x + width, bottom)], MUTED, 0.6)
    room = widest(axis.ticks(7).values(), _SMALL) + 4
    for tick, text in axis.ticks(min(int(width / room), 7)).items():
        drawing.line([(across(tick), bottom), (across(tick), bottom + 2.5)], MUTED, 0.6)
        to_edge = min(across(tick) - x, x + width - across(tick))
        if text_width(text, _SMALL) < 2 * to_edge + _GUTTER:
            drawing.text(across(tick), bottom + 8, text, size=_SMALL, anchor="middle")
    if axis.reference is not None:
        drawing.line([(across(axis.reference), y), (across(axis.reference), bottom)], MUTED, 0.6)
    styles = {one.name: one for one in series}
    for mark in marks:
        band, style = bands[mark.group, mark.row], styles[mark.series]
        offset = band.series.index(mark.series) - (len(band.series) - 1) / 2
        middle = y + band.top + band.height / 2 + offset * _SERIES_STEP
        drawing.line([(across(mark.low), middle), (across(mark.high), middle)], style.colour)
        drawing.marker(across(mark.estimate), middle, style.marker, style.colour, solid=mark.solid)


# Lines

_PLOT_HEIGHT = 110
_AXIS_ROOM = 40  # for the figures up the side


class LinePanel(Struct, frozen=True, kw_only=True):
    """One panel of a line chart, with a line for each `Mark.series` and `Mark.row` along x."""

    title: str
    along: str  # what the levels are of
    marks: Sequence[Mark]
    unit: str = ""
    numbers: dict[str, float] | None = None  # of the levels, which are then placed by their size


def lines(panels: Sequence[LinePanel]) -> Drawing:
    """Draw means with their intervals as lines, two panels to a row."""
    columns = min(len(panels), 2)
    cell = PAGE_WIDTH / 2 if columns == 2 else _NARROWEST
    width = cell - _AXIS_ROOM - _GUTTER
    drawing = Drawing(cell * columns, 0)
    for first in range(0, len(panels), columns):
        row = dict(zip((_AXIS_ROOM, _AXIS_ROOM + cell), panels[first:][:columns], strict=False))
        top, legends = drawing.height + 18, []
        for x, panel in row.items():
            _write_lines(drawing, x, top - 8, [shortened(panel.title, width, _TITLE, bold=True)])
            series = styled_series(mark.series for mark in panel.marks)
            legends.append(_legend(drawing, series, x, top, width + _GUTTER))
        top += max(legends) + 4
        for x, panel in row.items():
            _line_panel(drawing, panel, x, top, width)
        drawing.height = top + _PLOT_HEIGHT + 38
    return drawing


def _line_panel(drawing: Drawing, panel: LinePanel, x: float, y: float, width: float) -> None:
    """Draw one panel of a line chart, with a line and intervals for each series."""
    figures = (value for mark in panel.marks for value in (mark.low, mark.estimate, mark.high))
    ends = [value for value in figures if math.isfinite(value)] or [0]
    spare = (max(ends) - min(ends)) * 0.05 or abs(ends[0]) * 0.05 or 1
    axis = ChartAxis("", min(ends) - spare, max(ends) + spare, unit=panel.unit)
    bottom = y + _PLOT_HEIGHT

    def up(value: float) -> float:
        return bottom - axis.share(value) * _PLOT_HEIGHT

    for tick, text in axis.ticks(5).items():
        drawing.line([(x, up(tick)), (x + width, up(tick))], RULE, 0.4)
        drawing.text(x - 3, up(tick), text, size=_SMALL, anchor="end")
    drawing.line([(x, y), (x, bottom), (x + width, bottom)], MUTED, 0.6)
    places = _level_places(panel, x, width)
    _name_levels(drawing, places, bottom, width)
    along = shortened(panel.along, width)
    drawing.text(x + width / 2, bottom + 29, along, anchor="middle", colour=MUTED)

    series = styled_series(mark.series for mark in panel.marks)
    step = min(width / len(places) / len(series) / 2, 4)  # sets the lines' intervals apart
    for index, style in enumerate(series):
        shift = step * (index - (len(series) - 1) / 2)
        own = [(places[m.row] + shift, m) for m in panel.marks if m.series == style.name]
        drawing.line(sorted((at, up(mark.estimate)) for at, mark in own), style.colour, 1)
        for at, mark in own:
            drawing.line([(at, up(mark.low)), (at, up(mark.high))], style.colour, 0.8)
            drawing.marker(at, up(mark.estimate), style.marker, style.colour)


def _level_places(panel: LinePanel, x: float, width: float) -> dict[str, float]:
    """Return each level's position across a panel: by its number, or else evenly spaced."""
    levels = list(dict.fromkeys(mark.row for mark in panel.marks))
    numbers = panel.numbers or {level: place for place, level in enumerate(levels)}
    lowest, highest = min(numbers.values()), max(numbers.values())
    edge = width / min(len(levels), 8) / 2
    scale = (width - 2 * edge) / (highest - lowest or 1)
    return {level: x + edge + (numbers[level] - lowest) * scale for level in levels}


def _name_levels(drawing: Drawing, places: dict[str, float], y: float, width: float) -> None:
    """Tick every level, and name each that has room beside the last one named."""
    room, taken = width / min(len(places), 8) - 2, -math.inf
    for level, x in sorted(places.items(), key=lambda item: item[1]):
        drawing.line([(x, y), (x, y + 2.5)], MUTED, 0.6)
        name = wrapped(level, room, _SMALL)
        half = widest(name, _SMALL) / 2
        if x - half > taken + 1:
            taken = x + half
            for number, line in enumerate(name):
                drawing.text(x, y + 8 + number * 8, line, size=_SMALL, anchor="middle")


# Diagonals

_WIDEST_SQUARE = 230
_FEW_DOTS = 150  # with more, their intervals would hide them


class Dot(Struct, frozen=True, kw_only=True):
    """A point of a scatter plot, whose x and y are each an (estimate, low, high) triple."""

    across: tuple[float, float, float]
    up: tuple[float, float, float]
    panel: str
    series: str = ""


def diagonal(
    dots: Sequence[Dot],
    series: Sequence[Series],
    axis: ChartAxis,
    sides: tuple[str, str],
    notes: Mapping[str, str],
) -> Drawing:
    """Draw one estimate against another in square panels, where equal ones lie on the diagonal.

    Args:
        dots: What to draw. Panels keep the order in which they first appear.
        series: The style of each `Dot.series`.
        axis: The scale of both sides.
        sides: Whose estimates run across, and whose run up.
        notes: A few words for a corner of each panel.
    """
    panels = list(dict.fromkeys(dot.panel for dot in dots))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    left, gap = 22 + widest(axis.ticks(6).values(), _SMALL), 14
    side = min((PAGE_WIDTH - left) / columns - gap, _WIDEST_SQUARE)
    drawing = Drawing(left + columns * (side + gap), 0)
    top = 3 + _legend(drawing, series, left, 3, drawing.width - left)
    for index, panel in enumerate(panels):
        down, across = divmod(index, columns)
        x, y = left + across * (side + gap), top + 14 + down * (side + 32)
        note = notes.get(panel, "")
        title = shortened(panel, side - text_width(note) - 6, _TITLE, bold=True)
        _write_lines(drawing, x, y - 7, [title])
        drawing.text(x + side, y - 7, note, anchor="end", colour=MUTED)
        _square(drawing, axis, (x, y, side), has_figures=across == 0)
        _dots(drawing, [dot for dot in dots if dot.panel == panel], series, axis, (x, y, side))
        drawing.height = y + side + 30
    width, height = drawing.width - left - gap, drawing.height - top - 44
    bottom, upright = (f"{whose}: {axis.title}" for whose in sides)
    drawing.text(left + width / 2, drawing.height - 9, shortened(bottom, width), anchor="middle")
    upright = shortened(upright, height + 24)
    drawing.text(8, top + 14 + height / 2, upright, anchor="middle", angle=90)
    return drawing


def _square(
    drawing: Drawing, axis: ChartAxis, box: tuple[float, float, float], *, has_figures: bool
) -> None:
    """Draw a scatter plot's square, with its grid and the diagonal of equality."""
    x, y, side = box
    bottom = y + side
    drawing.box(x, y, side, side, WASH)
    for tick, text in axis.ticks(6).items():
        along = axis.share(tick) * side
        colour, width = (MUTED, 0.5) if tick == axis.reference else ("#fff", 0.7)
        drawing.line([(x + along, y), (x + along, bottom)], colour, width)
        drawing.line([(x, bottom - along), (x + side, bottom - along)], colour, width)
        drawing.text(x + along, bottom + 7, text, size=_SMALL, anchor="middle")
        if has_figures:
            drawing.text(x - 3, bottom - along, text, size=_SMALL, anchor="end")
    drawing.line([(x, y), (x, bottom), (x + side, bottom)], MUTED, 0.6)
    drawing.line([(x, bottom), (x + side, y)], INK, 0.6)


def _dots(
    drawing: Drawing,
    dots: Sequence[Dot],
    series: Sequence[Series],
    axis: ChartAxis,
    box: tuple[float, float, float],
) -> None:
    """Draw a scatter plot's points, with their intervals if the points are few."""
    x, y, side = box
    styles = {one.name: one for one in series}

    def at(across: float, up: float) -> tuple[float, float]:
        return x + axis.share(across) * side, y + side - axis.share(up) * side

    if len(dots) <= _FEW_DOTS:
        for dot in dots:
            pale = blend((styles[dot.series].colour, WASH), 0.5)
            drawing.line([at(end, dot.up[0]) for end in dot.across[1:]], pale, 0.6)
            drawing.line([at(dot.across[0], end) for end in dot.up[1:]], pale, 0.6)
    for dot in dots:
        style = styles[dot.series]
        drawing.marker(*at(dot.across[0], dot.up[0]), style.marker, style.colour)


# Heat maps

_ROW = 12
_NARROWEST_CELL = 15  # holds three digits


class HeatMap(Struct, frozen=True, kw_only=True):
    """Grids of figures that share their rows and columns. NaN is an empty cell."""

    grids: dict[str, Sequence[Sequence[float]]]  # by title
    stub: Sequence[tuple[str, Sequence[str]]]  # each factor, and its level in each row
    columns: Sequence[str]
    scale: ChartAxis
    digits: int


def heat_map(heat: HeatMap) -> Drawing:
    """Draw each grid as shaded figures, side by side as far as they fit."""
    stub = _stub(heat.stub)
    left = _MARGIN + sum(width for _, _, width in stub)
    columns = [shortened(name, 110, _SMALL) for name in heat.columns]
    room, name_width = PAGE_WIDTH - left, widest(columns, _SMALL)
    narrowest = max(_NARROWEST_CELL, 3 + text_width(f"{heat.scale.high:,.{heat.digits}f}", 6))
    title_room = min(0.55 * widest(heat.grids, _TITLE, bold=True), 75)  # on each of two lines
    fitting = max(room // (max(len(columns) * narrowest, title_room) + 10), 1)
    across = math.ceil(len(heat.grids) / math.ceil(len(heat.grids) / fitting))
    cell = min((room / across - 10) / len(columns), max(name_width + 8, 50))
    slanted = name_width + 2 > cell
    width, height = cell * len(columns), _ROW * len(heat.stub[0][1])
    below = 0.72 * name_width + 10 if slanted else 14
    drawing = Drawing(max(left + across * (width + 10), _NARROWEST), 0)

    for index, (title, grid) in enumerate(heat.grids.items()):
        down, place = divmod(index, across)
        x, y = left + place * (width + 10), 24 + down * (24 + height + below)
        if place == 0:
            _name_conditions(drawing, stub, y, left)
        _write_lines(drawing, x, y - 7, wrapped(title, width + 6, _TITLE, bold=True))
        for row, values in enumerate(grid):
            for column, value in enumerate(values):
                _heat_cell(drawing, heat, value, x + column * cell, y + row * _ROW, cell)
        for column, name in enumerate(columns):
            at = x + (column + 0.5) * cell, y + height + 6
            drawing.text(
                *at, name, size=_SMALL, anchor="end" if slanted else "middle", angle=45 * slanted
            )
        drawing.height = y + height + below + 24
    _heat_key(drawing, heat.scale)
    return drawing


def _stub(factors: Sequence[tuple[str, Sequence[str]]]) -> list[tuple[list[str], list[str], float]]:
    """Return the heading lines, row labels and width of each factor's column in a heat map.

    A label is blank where it and all those to its left repeat the row above.
    """
    room = min(290 / len(factors), 140)
    stub, changed = [], {0}
    for name, levels in factors:
        changed |= {row for row in range(1, len(levels)) if levels[row] != levels[row - 1]}
        cut = {level: shortened(level, room, _SMALL) for level in set(levels)}
        texts = [cut[level] if row in changed else "" for row, level in enumerate(levels)]
        heading = wrapped(name, min(max(widest(texts, _SMALL), 65), room), _SMALL)
        stub.append((heading, texts, widest([*heading, *texts], _SMALL) + 6))
    return stub


def _name_conditions(
    drawing: Drawing, stub: Sequence[tuple[list[str], list[str], float]], y: float, right: float
) -> None:
    """Write the levels that name each row of a heat map, under their factors' names."""
    x: float = _MARGIN
    for heading, texts, width in stub:
        for above, line in enumerate(reversed(heading)):
            drawing.text(x, y - 7 - above * 8, line, size=_SMALL, colour=MUTED)
        for row, text in enumerate(texts):
            if text:
                drawing.text(x, y + (row + 0.5) * _ROW, text, size=_SMALL)
            if text and x == _MARGIN:
                drawing.line([(x, y + row * _ROW), (right - 3, y + row * _ROW)], RULE, 0.5)
        x += width


def _heat_cell(
    drawing: Drawing, heat: HeatMap, value: float, x: float, y: float, width: float
) -> None:
    """Draw one cell of a heat map, shaded and labelled by its value."""
    text, colour = "\N{EN DASH}", INK
    if not math.isnan(value):
        shade = heat.scale.share(value)
        drawing.box(x, y, width - 0.5, _ROW - 0.5, blend(_HEAT, shade))
        text, colour = f"{value:,.{heat.digits}f}", "#fff" if shade > 0.58 else INK
    if value or heat.digits:  # a grid of zeros hides the few figures that matter
        drawing.text(x + width / 2, y + _ROW / 2, text, size=6.5, anchor="middle", colour=colour)


def _heat_key(drawing: Drawing, scale: ChartAxis) -> None:
    """Draw the key that says which shade of a heat map stands for which value."""
    steps, step = 20, 4
    x, y = drawing.width - steps * step - 18, drawing.height - 19
    for number in range(steps):
        drawing.box(x + number * step, y, step + 0.2, 5, blend(_HEAT, (number + 0.5) / steps))
    low, high = (axis_figure(float(f"{end:.4g}")) for end in (scale.low, scale.high))
    drawing.text(x, y + 11, low, size=_SMALL)
    drawing.text(x + steps * step, y + 11, high, size=_SMALL, anchor="end")
    drawing.text(x - 8, y + 2.5, shortened(scale.title, x - 14), anchor="end")
