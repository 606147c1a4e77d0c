"""What a template is given for a level that is more than a bare value."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from panoptes.core.calls import Level
from panoptes.core.vignettes import Option
from panoptes.study.sandbox import Fields
from panoptes.study.tables import column_key


class Worded(Fields, str):
    """Prints as its wording and compares as its `level`: `{% if tone == "calm" %}{{ tone }}`."""

    __slots__ = ("fields", "level")

    def __new__(cls, text: str, level: Level, fields: Mapping[str, Any]) -> Self:
        self = super().__new__(cls, text)
        self.level, self.fields = level, fields
        return self

    def __eq__(self, other: object) -> bool:
        return self.level == (other.level if isinstance(other, Worded) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.level)

    def __bool__(self) -> bool:
        return self.level if isinstance(self.level, bool) else len(self) > 0

    def field(self, name: str) -> Any | None:
        """A table's column answers to its header in any capitals."""
        return self.fields[name] if name in self.fields else self.fields.get(column_key(name))


class Ordered(Fields):
    """Options in one order. Prints a line for each, and gives one as `order.A` or `order[0]`."""

    def __init__(self, level: str, options: tuple[Option, ...]) -> None:
        self.level, self.options = level, options
        self._shown = [
            Worded(option.text, option.name, {"label": option.label, "name": option.name})
            for option in options
        ]
        self.fields = {shown.fields["label"]: shown for shown in self._shown}

    def __str__(self) -> str:
        return "\n".join(f"{option.label}. {option.text}" for option in self.options)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return self.level == other

    def __hash__(self) -> int:
        return hash(self.level)

    def __getitem__(self, index: int) -> Worded:
        return self._shown[index]

    def __iter__(self) -> Iterator[Worded]:
        return iter(self._shown)

    def __len__(self) -> int:
        return len(self._shown)


class Menu(tuple[str, ...]):
    """A list that prints as `MONITOR, MANEUVER`."""

    def __str__(self) -> str:
        return ", ".join(self)
