"""The look of every chart: one colour-blind safe palette, one figure style, and SVG out."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

INK = "#1c2430"
MUTED = "#5b6573"
RULE = "#c9ced6"
WASH = "#f3f5f8"

# Okabe and Ito's colours. Series differ by marker too, so a figure survives a grey printer.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY = "#e69f00", "#56b4e9"
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY)
MARKERS = ("o", "s", "^", "v", "P", "X", "*")
HEAT = LinearSegmentedColormap.from_list("heat", ["#f7fafd", "#a6cbe6", "#2b7fb8", "#08306b"])

PAGE_WIDTH = 7.2  # inches: the two columns of a journal page

_STYLE: Any = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 8,
    "text.color": INK,
    "text.parse_math": False,  # a level may be called "$5 to $10"
    "text.usetex": False,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "grid.color": RULE,
    "grid.linewidth": 0.4,
    "legend.frameon": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "svg.fonttype": "none",  # text stays text, which an editor can change
    "svg.hashsalt": "panoptes",  # the same data gives the same bytes
}


def series(index: int) -> tuple[str, str]:
    """The colour and the marker of a chart's `index`th series."""
    return COLOURS[index % len(COLOURS)], MARKERS[index % len(MARKERS)]


@contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this block. A notebook's own style is left as it was."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The reader's fonts draw the text, so a glyph that ours lack does no harm.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def to_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def data_url(svg: bytes) -> str:
    """For an `<img>`, in which nothing that a figure holds can run or clash with the page."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode("ascii")
