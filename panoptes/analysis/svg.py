"""Drawing in SVG: the palette of every chart, a canvas measured in points, and text that fits.

Charts are written directly, since matplotlib took a third of a second for each. Their text stays
text, which an editor can change, and the same data gives the same bytes.
"""

import math
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import Literal

INK = "#1c2430"
MUTED = "#5b6573"
RULE = "#c9ced6"
WASH = "#f3f5f8"

# Okabe and Ito's colours, which are safe for the colour-blind.
BLUE, VERMILION, GREEN, PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
ORANGE, SKY = "#e69f00", "#56b4e9"
COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY)
FONTS = ("Helvetica", "Arial", "Liberation Sans", "DejaVu Sans")

PAGE_WIDTH = 518  # 7.2 inches: the two columns of a journal page
TEXT_SIZE = 7.5

# Series differ by marker too, so a figure survives a grey printer. The keys are matplotlib's.
_MARKERS = {
    "o": "m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0z",
    "s": "m-1.8-1.8h3.6v3.6h-3.6z",
    "^": "m0-2.4l2.3 4.2h-4.6z",
    "v": "m0 2.4l2.3-4.2h-4.6z",
    "P": "m-.8-2.3h1.6v1.5h1.5v1.6h-1.5v1.5h-1.6v-1.5h-1.5v-1.6h1.5z",
    "X": "m0-1.1l1.2-1.2 1.1 1.1-1.2 1.2 1.2 1.2-1.1 1.1-1.2-1.2-1.2 1.2-1.1-1.1 1.2-1.2-1.2-1.2"
    " 1.1-1.1z",
    "D": "m0-2.5l2.5 2.5-2.5 2.5-2.5-2.5z",
}

# The widths of characters, as shares of the font's size, in the widest of `FONTS`.
_WIDTHS = {
    **dict.fromkeys(" !'(),-./:;I[]fijlrt|", 0.35),
    **dict.fromkeys("ABCDEFGHJKLNOPQRSTUVXYZ", 0.69),
    **dict.fromkeys("%&@MWmw…", 0.95),
}
_USUAL_WIDTH = 0.61
_FIRST_WIDE_CHARACTER = "\u2e80"  # Chinese, Japanese and Korean, and emoji
_BOLD = 1.14


class Drawing:
    """An SVG that grows as it is drawn on. Positions are in points from the top left."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self._elements: list[str] = []

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        size: float = TEXT_SIZE,
        anchor: Literal["start", "middle", "end"] = "start",
        colour: str = INK,
        bold: bool = False,
        angle: int = 0,
    ) -> None:
        """Write one line, centred on `y`. It rises through (`x`, `y`) at `angle` degrees."""
        style = f'font-size="{size}" fill="{colour}" text-anchor="{anchor}"'
        if bold:
            style += ' font-weight="bold"'
        if angle:
            style += f' transform="rotate(-{angle} {x:.1f} {y:.1f})"'
        place = f'x="{x:.1f}" y="{y + 0.35 * size:.1f}"'
        self._elements.append(f"<text {place} {style}>{escape(one_line(text), False)}</text>")

    def line(self, points: Iterable[tuple[float, float]], colour: str, width: float = 0.9) -> None:
        """Join the points. Any that is not finite is left out."""
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points if math.isfinite(x + y))
        style = f'fill="none" stroke="{colour}" stroke-width="{width}"'
        self._elements.append(f'<polyline points="{path}" {style}/>')

    def box(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        """Add a filled rectangle."""
        size = f'width="{width:.1f}" height="{height:.1f}"'
        self._elements.append(f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{colour}"/>')

    def marker(self, x: float, y: float, marker: str, colour: str, *, solid: bool = True) -> None:
        """Add a point's marker, filled or hollow, unless its position is undefined."""
        if math.isfinite(x + y):
            style = f'fill="{colour if solid else "#fff"}" stroke="{colour}" stroke-width="0.7"'
            self._elements.append(f'<path d="M{x:.1f} {y:.1f}{_MARKERS[marker]}" {style}/>')

    def svg(self) -> bytes:
        """Return the drawing as an SVG file, on white."""
        width, height = math.ceil(self.width), math.ceil(self.height)
        opening = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" '
            f'viewBox="0 0 {width} {height}" font-family="{", ".join(FONTS)}, sans-serif">'
        )
        paper = f'<rect width="{width}" height="{height}" fill="#fff"/>'
        return "\n".join([opening, paper, *self._elements, "</svg>\n"]).encode()


def data_url(svg: bytes) -> str:
    """Return an SVG as a base64 `data:` URL for an `<img>`, where no script in it can run."""
    return "data:image/svg+xml;base64," + b64encode(svg).decode("ascii")


def series_style(index: int) -> tuple[str, str]:
    """Return the colour and the marker of a chart's `index`th series."""
    return COLOURS[index % len(COLOURS)], list(_MARKERS)[index % len(_MARKERS)]


def one_line(text: str) -> str:
    """Return `text` without line breaks, or any character that XML cannot hold."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def text_width(text: str, size: float = TEXT_SIZE, *, bold: bool = False) -> float:
    """Return the most points that `text` is likely to take, in whichever font draws it."""
    ems = sum(
        1 if character >= _FIRST_WIDE_CHARACTER else _WIDTHS.get(character, _USUAL_WIDTH)
        for character in text
    )
    return ems * size * (_BOLD if bold else 1)


def widest(texts: Iterable[str], size: float = TEXT_SIZE, *, bold: bool = False) -> float:
    """Return the width of the widest of these texts, in points."""
    return max((text_width(text, size, bold=bold) for text in texts), default=0)


def shortened(text: str, room: float, size: float = TEXT_SIZE, *, bold: bool = False) -> str:
    """Return `text` cut to fit `room`: in the middle, since names often differ only at an end."""
    shown = text = one_line(text)
    kept = min(len(text), int(room))
    while text_width(shown, size, bold=bold) > room and kept > 2:
        kept -= 1
        shown = f"{text[: kept - kept // 2]}…{text[-(kept // 2) :]}"
    return shown


def wrapped(text: str, room: float, size: float = TEXT_SIZE, *, bold: bool = False) -> list[str]:
    """Return `text` on one line or, if it needs more `room`, on the two most even lines."""
    text = one_line(text)
    breaks = [at + 1 for at, character in enumerate(text[:-1]) if character in "_ /-"]
    lines = [text]
    if breaks and text_width(text, size, bold=bold) > room:
        spaces = [at for at in breaks if text[at - 1] == " "]
        at = min(spaces or breaks, key=lambda at: abs(2 * at - len(text)))
        lines = [text[:at], text[at:]]
    return [shortened(line, room, size, bold=bold) for line in lines]


def ticks(low: float, high: float, most: int) -> list[float]:
    """Return round numbers from `low` to `high`, with at most `most` steps between them."""
    least_step = (high - low) / max(most, 1)
    power = 10 ** math.floor(math.log10(least_step))
    step = next(power * size for size in (1, 2, 2.5, 5, 10) if power * size >= least_step * 0.999)
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [number * step for number in range(first, last + 1)]


def blend(colours: Sequence[str], share: float) -> str:
    """Return the colour that lies `share` of the way along a ramp of `colours`."""
    place = min(max(share, 0), 1) * (len(colours) - 1)
    index = min(int(place), len(colours) - 2)
    before, after = (bytes.fromhex(colour[1:]) for colour in colours[index : index + 2])
    mixed = (round(a + (b - a) * (place - index)) for a, b in zip(before, after, strict=True))
    return f"#{bytes(mixed).hex()}"
