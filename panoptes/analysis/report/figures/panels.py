"""Grids of panels, placed by the inch: matplotlib's own layout takes most of a second a figure."""

from collections.abc import Iterable, Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from panoptes.analysis.style import PAGE_WIDTH

MARGIN = 0.08
_GUTTER = 0.26  # the last figure of an axis must clear the first of the next
_NARROWEST = 4.8  # room for a key


def label(text: str, most: int = 32) -> str:
    """On one line, cut in the middle, since names often differ only at an end."""
    text = "".join(filter(str.isprintable, " ".join(text.split())))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def width_of(texts: Iterable[str], size: float = 8, weight: str = "normal") -> float:
    """The inches that the widest of `texts` needs, with room for a reader's wider font."""
    font = FontProperties(size=size, weight=weight)
    widths = (
        max(text_to_path.get_text_width_height_descent(text, font, False)[0], 0)
        + size * 0.3 * sum(character >= "\u2e80" for character in text)
        for text in set(texts)
    )
    return max(widths, default=0) * 1.04 / 72


def inches(axes: Axes) -> float:
    return float(axes.bbox.width / axes.figure.dpi)


def panels(
    count: int,
    columns: int,
    *,
    left: float,
    widest: float,
    height: float,
    above: float,
    below: float,
    header: float = 0,
    footer: float = 0,
    gutter: float = _GUTTER,
) -> tuple[Figure, list[Axes]]:
    """`above` and `below` are kept clear for each row, `header` and `footer` for the figure."""
    rows = -(-count // columns)
    total = header + rows * (above + height + below) + footer
    spare = left + 2 * MARGIN + gutter * (columns - 1)
    width = min((PAGE_WIDTH - spare) / columns, widest)
    across = max(spare + width * columns, _NARROWEST)
    figure = Figure(figsize=(across, total))

    def boxes() -> Iterator[tuple[float, float, float, float]]:
        for index in range(count):
            row, column = divmod(index, columns)
            x = left + column * (width + gutter)
            y = total - header - row * (above + height + below) - above - height
            yield x / across, y / total, width / across, height / total

    return figure, [figure.add_axes(box) for box in boxes()]
