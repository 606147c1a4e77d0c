"""A line of the table."""

from collections.abc import Iterable

from msgspec import Struct


class Row(Struct, frozen=True):
    """A row with no target is there for comparison."""

    name: str
    measured: str
    target: str = ""
    met: bool = True

    @property
    def verdict(self) -> str:
        return "" if not self.target else "pass" if self.met else "MISS"


def markdown(rows: Iterable[Row]) -> str:
    lines = [("What", "Target", "Measured", "Result")]
    lines += [(row.name, row.target, row.measured, row.verdict) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [list(map(str.ljust, line, widths)) for line in lines]
    padded.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
